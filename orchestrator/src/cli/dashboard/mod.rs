//! `rankwise dashboard`: one read-only page, and Prometheus metrics, behind the token.

mod failed_jobs;
mod metrics;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, Request, State};
use axum::http::StatusCode;
use axum::http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::Engine;
use rankwise_core::stacks;
use rankwise_node::os::signals::TerminationSignals;
use rankwise_node::os::{env, folders, token};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::JobId;
use rankwise_proto::messages::stack::StackFilter;
use rankwise_proto::messages::status::{ChosenRank, FailedJob, Inspection};
use rankwise_transport::runtime::{CONTROL, Task};
use rankwise_worker::timeline;

use self::failed_jobs::FailedJobs;
use super::json;
use super::output::{print, system};
use super::overview::{Heads, Inspector};

macro_rules! files {
    ($($route:literal => $name:literal, $kind:literal;)*) => {
        [$(($route, concat!("text/", $kind, "; charset=utf-8"), include_str!(concat!("page/", $name)))),*]
    };
}

/// Each with its route, its content type and its text.
const PAGE: [(&str, &str, &str); 10] = files! {
    "/" => "page.html", "html";
    "/page.css" => "page.css", "css";
    "/page.js" => "page.js", "javascript";
    "/alerts.js" => "alerts.js", "javascript";
    "/dom.js" => "dom.js", "javascript";
    "/jobs.js" => "jobs.js", "javascript";
    "/nodes.js" => "nodes.js", "javascript";
    "/plots.js" => "plots.js", "javascript";
    "/timeline.js" => "timeline.js", "javascript";
    "/words.js" => "words.js", "javascript";
};

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    heads: Heads,
    /// Where to serve. It speaks plain HTTP, so reach it from elsewhere through an ssh tunnel. Port 0 takes a free one
    #[arg(long, default_value = "127.0.0.1:7680", value_name = "ADDRESS:PORT")]
    listen: SocketAddr,
}

/// The rank whose details are open.
#[derive(serde::Deserialize)]
struct Chosen {
    job: Option<u64>,
    group: Option<String>,
    rank: Option<usize>,
}

/// The failed jobs that a page has already, or has dismissed.
#[derive(serde::Deserialize)]
struct KnownJobs {
    /// Their ids, between commas.
    #[serde(default)]
    known: String,
}

struct Dashboard {
    inspector: Inspector,
    failed_jobs: Arc<FailedJobs>,
    /// Of the token. Hashes are compared in constant time.
    key: blake3::Hash,
}

/// A browser gives the token as the password, and Prometheus as a bearer token.
fn offered_token(request: &Request) -> Option<Vec<u8>> {
    let (scheme, value) = request.headers().get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(value.into());
    }
    let pair = base64::engine::general_purpose::STANDARD.decode(value).ok()?;
    Some(pair.splitn(2, |&byte| byte == b':').nth(1)?.into())
}

async fn guard(State(dashboard): State<Arc<Dashboard>>, request: Request, next: Next) -> Response {
    if offered_token(&request).is_none_or(|token| blake3::hash(&token) != dashboard.key) {
        let challenge = [(WWW_AUTHENTICATE, "Basic realm=\"Rankwise\"")];
        return (
            StatusCode::UNAUTHORIZED,
            challenge,
            "Sign in with any name, and the Rankwise token as the password.\n",
        )
            .into_response();
    }
    let policy = "default-src 'self'; img-src data:; frame-ancestors 'none'";
    (
        [(CONTENT_SECURITY_POLICY, policy), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CACHE_CONTROL, "no-store")],
        next.run(request).await,
    )
        .into_response()
}

fn unreachable(cause: Error) -> (StatusCode, String) {
    (StatusCode::BAD_GATEWAY, cause.to_string())
}

async fn status(
    State(dashboard): State<Arc<Dashboard>>,
    Query(Chosen { job, group, rank }): Query<Chosen>,
) -> Result<impl IntoResponse, (StatusCode, String)> {
    let chosen =
        job.zip(group).zip(rank).map(|((job, group), rank)| ChosenRank { job: JobId(job), group, rank });
    let wanted = Inspection { watch: true, with_history: true, chosen, stacks: None };
    let (overview, silent) = dashboard.inspector.overview(&wanted).await.map_err(unreachable)?;
    dashboard.failed_jobs.note(&overview);
    let json::Status { nodes, jobs } = json::status(overview);
    Ok(Json(serde_json::json!({"now": timeline::now(), "silent": silent, "nodes": nodes, "jobs": jobs})))
}

/// It has a route of its own, since it may take seconds.
async fn stack(
    State(dashboard): State<Arc<Dashboard>>,
    Query(Chosen { job, group, rank }): Query<Chosen>,
) -> Result<impl IntoResponse, (StatusCode, String)> {
    let wanted = Inspection {
        stacks: Some(StackFilter { job: job.map(JobId), group, rank }),
        ..Inspection::default()
    };
    let (overview, _) = dashboard.inspector.overview(&wanted).await.map_err(unreachable)?;
    let groups = overview.jobs.into_iter().filter_map(|job| job.detail).flat_map(|detail| detail.stacks);
    let lines: Vec<String> = groups.flat_map(|group| stacks::lines(&group.stacks)).collect();
    Ok(Json(serde_json::json!({"time": timeline::now(), "lines": lines})))
}

/// It has a route of its own, since it answers when the head is gone.
async fn failed(
    State(dashboard): State<Arc<Dashboard>>,
    Query(KnownJobs { known }): Query<KnownJobs>,
) -> impl IntoResponse {
    let (known, all) = (Vec::from_iter(known.split(',')), dashboard.failed_jobs.list());
    let ids: Vec<_> = all.iter().map(|job| json::job_id(job.id)).collect();
    let unknown = all.iter().filter(|job| !known.contains(&&*json::job_id(job.id)));
    let jobs: Vec<_> = unknown.map(|job| json::failed_job(FailedJob::clone(job))).collect();
    Json(serde_json::json!({"ids": ids, "jobs": jobs}))
}

async fn measures(
    State(dashboard): State<Arc<Dashboard>>,
) -> Result<impl IntoResponse, (StatusCode, String)> {
    let (answer, failed) =
        (dashboard.inspector.overview(&Inspection::default()).await, dashboard.failed_jobs.list());
    let text = match answer {
        Ok((overview, _)) => metrics::text(Some(&overview), &failed),
        // A job's own head ends with it.
        Err(_) if !failed.is_empty() => metrics::text(None, &failed),
        Err(cause) => return Err(unreachable(cause)),
    };
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// Whether or not a page is open, so that the card of a driver that is killed has recent figures.
async fn keep_noting(dashboard: Arc<Dashboard>) {
    loop {
        tokio::time::sleep(Duration::from_secs(10)).await;
        let wanted = Inspection { with_history: true, ..Inspection::default() };
        if let Ok((overview, _)) = dashboard.inspector.overview(&wanted).await {
            dashboard.failed_jobs.note(&overview);
        }
    }
}

async fn serve(Options { heads, listen }: Options) -> Result<i32, Error> {
    let key = blake3::hash(token::secret()?.as_bytes());
    let failed_jobs = Arc::<FailedJobs>::default();
    let _following = match heads.head.clone() {
        Some(head) => Task::spawn(failed_jobs.clone().follow_remote_head(head, token::load()?)),
        None => Task::spawn(failed_jobs.clone().follow_local_heads()),
    };
    let dashboard = Arc::new(Dashboard { inspector: Inspector::new(heads), failed_jobs, key });
    let _noting = Task::spawn(keep_noting(dashboard.clone()));
    let mut routes = Router::new();
    for (route, kind, text) in PAGE {
        routes = routes.route(route, get(move || std::future::ready(([(CONTENT_TYPE, kind)], text))));
    }
    let routes = routes
        .route("/status.json", get(status))
        .route("/stack.json", get(stack))
        .route("/failed.json", get(failed))
        .route("/metrics", get(measures))
        .layer(axum::middleware::from_fn_with_state(dashboard.clone(), guard))
        .with_state(dashboard);
    let taken = |cause| {
        error(
            ErrorKind::Config,
            format!("cannot listen on {listen}: {cause}; choose another with `--listen`"),
        )
    };
    let listener = tokio::net::TcpListener::bind(listen).await.map_err(taken)?;
    let mut signals = TerminationSignals::listen().map_err(system)?;
    let source = match env::variable("RANKWISE_TOKEN") {
        Some(_) => "RANKWISE_TOKEN".to_owned(),
        None => folders::config().unwrap_or_default().join("token").display().to_string(),
    };
    let warning = if listen.ip().is_loopback() {
        ""
    } else {
        "\nwarning: beyond loopback, the token crosses the network unencrypted"
    };
    print(|out| {
        writeln!(
            out,
            "serving http://{}/\nsign in with any name, and as the password the token in {source}{warning}",
            listener.local_addr()?
        )
    })?;
    tokio::select! {
        served = axum::serve(listener, routes).into_future() => served.map(|()| 0).map_err(system),
        number = signals.next() => Ok(128 + number),
    }
}

pub(super) fn run(options: Options) -> Result<i32, Error> {
    CONTROL.wait(serve(options)).map_err(system)?
}
