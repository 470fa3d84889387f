//! Tells dashboards of the jobs that a failing driver takes with it.
//!
//! A program that passes an error up drops its cluster first. Only its exit status, a moment later, shows the failure.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rankwise_node::head::{KEPT_FAILED_JOBS, announce_failure};
use rankwise_proto::address::HeadAddress;
use rankwise_proto::exit_cause::signal_name;
use rankwise_proto::messages::head::Opening;
use rankwise_proto::messages::status::FailedJob;
use rankwise_proto::token::Token;
use rankwise_worker::timeline;

use super::head_client::HeadClient;
use super::services::JobServices;

/// An exit that comes later after a job's shutdown says nothing about that job.
pub(crate) const EXIT_FOLLOWS_WITHIN: Duration = Duration::from_secs(10);

/// How long the exit waits for a head or a dashboard.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

struct EndedJob {
    ended: Instant,
    /// With no cause yet.
    job: FailedJob,
    head: HeadAddress,
    token: Option<Token>,
}

static ENDED: Mutex<Vec<EndedJob>> = Mutex::new(Vec::new());

/// For a job that has been shut down.
pub(super) fn remember(services: &JobServices) {
    let mut metrics = services.metric_views(true);
    metrics.iter_mut().for_each(|metric| metric.latest = Vec::new());
    let job = FailedJob {
        id: services.id,
        name: services.name.clone(),
        time: timeline::now(),
        cause: String::new(),
        failures: services.failure_views(),
        metrics,
    };
    let (head, token) = (services.head.address.clone(), services.agents.token().cloned());
    let mut all = ENDED.lock();
    if all.len() == KEPT_FAILED_JOBS {
        all.remove(0);
    }
    all.push(EndedJob { ended: Instant::now(), job, head, token });
}

/// Call it on the control runtime, with the status that this process is about to exit with.
pub(crate) async fn report(status: i32) {
    let cause = match status.checked_sub(128) {
        _ if status == 0 => return,
        // Whoever pressed Ctrl-C knows.
        Some(libc::SIGINT) => return,
        Some(signal @ 1..32) => format!("its driver got {}", signal_name(signal)),
        _ => format!("its driver exited with status {status}"),
    };
    let all = std::mem::take(&mut *ENDED.lock());
    let recent = all.into_iter().filter(|one| one.ended.elapsed() < EXIT_FOLLOWS_WITHIN);
    let telling = recent.map(|EndedJob { job, head, token, .. }| {
        tell(FailedJob { cause: cause.clone(), ..job }, head, token)
    });
    let _ = tokio::time::timeout(REPORT_TIMEOUT, futures::future::join_all(telling)).await;
}

async fn tell(job: FailedJob, head: HeadAddress, token: Option<Token>) {
    if matches!(head, HeadAddress::Local(_)) {
        return announce_failure(job).await;
    }
    let linking =
        HeadClient::link_for::<FailedJob, ()>(&Opening::Failed, &head, token.as_ref(), EXIT_FOLLOWS_WITHIN);
    if let Ok((sender, _inbox)) = linking.await {
        sender.send(&job);
        sender.flush().await;
    }
}
