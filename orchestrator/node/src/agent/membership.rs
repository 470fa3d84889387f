//! How an agent joins its head, and what it does when the head is gone.

use std::io::Write;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use ractor::ActorRef;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::messages::head::{FromHead, NodeInfo, Opening, ToHead};
use rankwise_proto::resources::Health;
use rankwise_transport::link::{self, Side};
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT, Listener, NetError};
use rankwise_transport::runtime::Task;
use tokio::sync::{oneshot, watch};

use super::actor::{Membership, Message};
use super::spec::{AgentSpec, NodeLifetime};
use super::{accept, log_readers};

/// How a membership ended.
enum End {
    Finished(i32),
    Refused(Report),
    Lost(String),
}

fn say(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stderr(), "rankwise: {text}");
}

/// Stays a member for as long as `spec` says. Returns the exit status.
pub(super) async fn serve(
    spec: AgentSpec,
    agent: ActorRef<Message>,
    health: watch::Receiver<Health>,
    is_signalled: watch::Receiver<bool>,
) -> i32 {
    let mut first_refusal = None;
    loop {
        let end = match reach_head(&spec).await {
            Ok(head) => be_member(&spec, head, &agent, &health, &is_signalled)
                .await
                .unwrap_or_else(|cause| End::Lost(cause.to_string())),
            Err(report) => End::Refused(report),
        };
        if let (End::Refused(report), NodeLifetime::Job(limit)) = (&end, &spec.lifetime)
            && report.kind == ErrorKind::Placement
        {
            let since = first_refusal.get_or_insert_with(|| {
                say(format_args!("node {} is waiting for a place: {report}", spec.name));
                Instant::now()
            });
            if since.elapsed() < *limit {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        }
        // Nothing of the old head's may hold a device when the next head counts them as free.
        let (cleared, is_clear) = oneshot::channel();
        let _ = agent.cast(Message::Evict(None, cleared));
        match (end, &spec.lifetime) {
            (End::Finished(1), NodeLifetime::Job(_)) if spec.script.is_some() => {
                say(format_args!("the job failed; the launcher at {} reports the first cause", spec.head));
                return 1;
            }
            (End::Finished(status), _) => return status,
            (End::Refused(report), _) => {
                say(format_args!("node {} cannot join: {report}", spec.name));
                return if report.kind == ErrorKind::Config { 2 } else { 1 };
            }
            (End::Lost(_), NodeLifetime::Attached) => return 1,
            (End::Lost(why), lifetime) => {
                say(format_args!(
                    "node {} is ending its workers, because the head at {} {why}",
                    spec.name, spec.head
                ));
                if matches!(lifetime, NodeLifetime::Job(_)) {
                    return 1;
                }
            }
        }
        let _ = is_clear.await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

async fn reach_head(spec: &AgentSpec) -> Result<Connection, Report> {
    let started = Instant::now();
    let mut pause = Duration::from_millis(20);
    let mut next_notice = Duration::from_secs(5);
    let timeout = match spec.lifetime {
        NodeLifetime::Attached => Duration::ZERO,
        NodeLifetime::Job(timeout) => timeout,
        NodeLifetime::Standing => Duration::MAX,
    };
    loop {
        let token = spec.network.as_ref().map(|network| &network.token);
        let limit = if timeout.is_zero() {
            HANDSHAKE_TIMEOUT
        } else {
            timeout.saturating_sub(started.elapsed()).max(pause)
        };
        let attempt = tokio::time::timeout(
            limit.min(2 * HANDSHAKE_TIMEOUT),
            Connection::dial_head(&spec.head, token, &Opening::Link),
        )
        .await;
        let failure = match attempt.unwrap_or_else(|late| Err(NetError::Io(late.into()))) {
            Ok(head) => return Ok(head),
            Err(failure) => failure,
        };
        let report = failure.report(format_args!("the head at {}", spec.head));
        if !matches!(failure, NetError::Io(_)) {
            return Err(report);
        }
        if started.elapsed() >= timeout {
            return Err(report
                .note("gave up at `placement_timeout`; check that node 0 runs, and that the port is open"));
        }
        if started.elapsed() >= next_notice {
            say(format_args!("node {} is still trying: {report}", spec.name));
            next_notice *= 2;
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}

async fn report_health(mut health: watch::Receiver<Health>, head: link::Sender<ToHead>) {
    while health.changed().await.is_ok() {
        head.send(&ToHead::Health(health.borrow_and_update().clone()));
    }
}

async fn report_leaving(mut is_signalled: watch::Receiver<bool>, head: link::Sender<ToHead>) {
    if is_signalled.wait_for(|is_signalled| *is_signalled).await.is_ok() {
        head.send(&ToHead::Leaving);
    }
}

async fn be_member(
    spec: &AgentSpec,
    head: Connection,
    agent: &ActorRef<Message>,
    health: &watch::Receiver<Health>,
    is_signalled: &watch::Receiver<bool>,
) -> std::io::Result<End> {
    let accepting_agent = agent.clone();
    let own_ip = head.local_ip();
    let token = spec.network.as_ref().map(|network| network.token.clone());
    let mut listener = Listener::new(move |connection| {
        tokio::spawn(accept::accept(connection, accepting_agent.clone(), token.clone()));
    });
    let local = listener.listen_locally("agent")?;
    let mut bound = None;
    if let Some(network) = &spec.network {
        // A head that is named by a loopback address has no peers on other machines.
        let beside_head = own_ip.filter(|_| spec.head.is_loopback());
        let ip = network.listen.or(network.advertise).or(beside_head).unwrap_or(Ipv6Addr::UNSPECIFIED.into());
        match listener.listen((ip, network.port).into(), &network.token) {
            Ok(address) => bound = Some(address),
            Err(cause) => {
                let problem = format!(
                    "cannot listen on {ip}, port {}: {cause}; check RANKWISE_ADDRESS and RANKWISE_NODE_PORT",
                    network.port
                );
                return Ok(End::Refused(Report::new(ErrorKind::Config, problem)));
            }
        }
    }
    let linking = link::establish::<ToHead, FromHead>(head, Side::Client);
    let (head, mut inbox) = tokio::time::timeout(HANDSHAKE_TIMEOUT, linking).await??;
    let port = bound.map(|bound| bound.port());
    let chosen = spec.network.as_ref().and_then(|network| network.advertise);
    let AgentSpec { name, in_job, inventory, .. } = spec.clone();
    head.send(&ToHead::Join(Box::new(NodeInfo {
        name,
        in_job,
        share: spec.share(),
        inventory,
        local,
        port,
        chosen,
        own_ip,
    })));
    let mut reporting = Vec::new();
    loop {
        match inbox.recv().await {
            Ok(FromHead::Joined(id, name)) => {
                let _ = agent.cast(Message::Joined(Box::new(Membership {
                    id,
                    name,
                    listen: bound.map(|bound| bound.ip()),
                    script: spec.script.clone(),
                })));
                head.send(&ToHead::Ready(health.borrow().clone()));
                reporting.push(Task::spawn(report_health(health.clone(), head.clone())));
                if matches!(spec.lifetime, NodeLifetime::Standing) {
                    reporting.push(Task::spawn(report_leaving(is_signalled.clone(), head.clone())));
                }
            }
            // Within a machine a closed socket tells all, and a driver that is merely suspended keeps its workers.
            Ok(FromHead::Liveness(limit)) if own_ip.is_some() => head.watch(limit),
            Ok(FromHead::Evict(job)) => {
                let (cleared, is_clear) = oneshot::channel();
                let _ = agent.cast(Message::Evict(Some(job), cleared));
                let head = head.clone();
                tokio::spawn(async move {
                    if is_clear.await.is_ok() {
                        head.send(&ToHead::Vacated(job));
                    }
                });
            }
            Ok(FromHead::Signalled(number)) => {
                let (cleared, is_clear) = oneshot::channel();
                let _ = agent.cast(Message::HeadSignalled(number, cleared));
                let head = head.clone();
                tokio::spawn(async move {
                    let _ = is_clear.await;
                    head.send(&ToHead::WoundDown);
                });
            }
            Ok(FromHead::LogsWanted(request_id)) => {
                let token = spec.network.as_ref().map(|network| network.token.clone());
                log_readers::serve(spec.head.clone(), token, request_id);
            }
            Ok(FromHead::Finished(status)) => return Ok(End::Finished(status)),
            Ok(FromHead::Refused(report)) => return Ok(End::Refused(*report)),
            Ok(_) => {}
            Err(closed) => return Ok(End::Lost(closed.to_string())),
        }
    }
}
