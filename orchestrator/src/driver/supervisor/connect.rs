//! Makes the routes by which calls reach the ranks that a node has started.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rankwise_proto::address::PeerAddress;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{JobId, JobNode, RemoteId};
use rankwise_proto::messages::agent::{Ask, Hello};
use rankwise_proto::messages::call::Owner;
use rankwise_proto::messages::relay::Attachment;
use rankwise_proto::token::Token;
use rankwise_transport::lane::{LaneEnd, accept_lane};
use rankwise_transport::limits::Shortage;
use rankwise_transport::net::{Connection, NetError};
use rankwise_transport::runtime::DATA;

use super::node_launch::{LaunchResult, NodeLaunch, OnLoss};
use super::relays::Relays;
use crate::driver::agent_link::AgentLink;
use crate::driver::calls::{OwnerHandle, RelayEnd, Route, SharedGroup};
use crate::driver::services::JobServices;

struct RankProcess {
    launch: Arc<NodeLaunch>,
    job: JobId,
    rank: usize,
    token: Token,
    liveness: Duration,
}

impl OwnerHandle for RankProcess {
    fn describe(&self, address: PeerAddress) -> Owner {
        Owner {
            group: self.launch.group.clone(),
            rank: self.rank,
            address,
            node: JobNode(self.job, self.launch.agent.contact.id),
            ip: self.launch.agent.contact.ip,
            token: self.token.clone(),
            liveness: self.liveness,
        }
    }

    fn free(&self, id: RemoteId) {
        self.launch.agent.free(self.launch.id, self.rank, id);
    }
}

/// For a launch on this machine.
async fn ask_for_lanes(launch: Arc<NodeLaunch>, job: JobId) -> Result<Vec<LaneEnd>, NetError> {
    let Connection::Local(socket) = launch.agent.open(&Hello::Lanes(job, launch.id)).await? else {
        return Err(io::Error::from(io::ErrorKind::InvalidData).into());
    };
    let mut ends = Vec::with_capacity(launch.ranks.len());
    for _ in &launch.ranks {
        ends.push(accept_lane(&socket).await?);
    }
    Ok(ends)
}

fn unreadable(cause: &io::Error) -> String {
    match Shortage::of(cause) {
        Some(shortage) => {
            format!("is given up, because the driver could not take in a reply: the driver is {shortage}")
        }
        None => format!("sent a reply that cannot be read: {cause}"),
    }
}

/// `first` is the agent that the relay leads to.
async fn report_relay_end(launch: Arc<NodeLaunch>, first: Arc<AgentLink>, end: RelayEnd, on_loss: OnLoss) {
    let (node, forwarder) = (&launch.agent.contact.name, &first.contact.name);
    let broken = if let RelayEnd::Own(_) = end { &first } else { &launch.agent };
    // A node that does not answer this either is lost, and that is the better report.
    let answer = broken.ask(launch.id, Ask::Vitals).await;
    let is_behind = broken.contact.id != launch.agent.contact.id;
    let through = if is_behind { format!(", which forwards to node {node},") } else { String::new() };
    let report = match (answer, end) {
        (Err(_), _) if !is_behind => return,
        (Err(why), _) => {
            // By then, the loss of that node's own ranks is reported, which is the first cause.
            first.lost().await;
            launch.blame(format!("is out of reach: its calls went through node {forwarder}, whose agent {why}"))
        }
        (Ok(_), RelayEnd::Damaged(rank, cause)) => {
            let problem = format!("is given up, because the agent of node {node} could not take in a reply: {cause}");
            return on_loss(launch.loss(Report::new(ErrorKind::WorkerLost, problem).in_group(&launch.group).on_rank(rank)));
        }
        (Ok(_), RelayEnd::Forwarded(cause)) => launch.blame(format!(
            "is out of reach: the stream of calls from node {forwarder} to node {node} ended ({cause}), though its agent answers"
        )),
        (Ok(_), RelayEnd::Own(cause)) if Shortage::of(&cause).is_some() || cause.kind() == io::ErrorKind::InvalidData => {
            launch.blame(unreadable(&cause))
        }
        (Ok(_), RelayEnd::Own(cause)) => {
            let what = if cause.kind() == io::ErrorKind::TimedOut { "stalled" } else { "broke off" };
            launch
                .blame(format!("is out of reach: the stream of calls to node {forwarder}{through} {what} ({cause}), though its agent answers"))
                .note("if only large messages fail, check that the MTU is the same along the way")
        }
    };
    on_loss(launch.loss_with_node(broken, report));
}

/// `on_loss` hears if a route fails later.
pub(super) async fn routes_to(
    launch: &Arc<NodeLaunch>,
    (services, relays): (&JobServices, &Relays),
    group: &Arc<SharedGroup>,
    on_loss: &OnLoss,
) -> LaunchResult<Vec<Route>> {
    let unconnected = |cause: NetError| {
        let whose = if cause.shortage().is_some() { "the driver is " } else { "" };
        Box::new(launch.blame(format!("could not be connected to: {whose}{cause}")))
    };
    let ranks = launch.ranks.iter().map(|&rank| {
        let process = RankProcess {
            launch: launch.clone(),
            job: services.id,
            rank,
            token: services.peer_token.clone(),
            liveness: services.settings.liveness_timeout,
        };
        (rank, Arc::new(process) as Arc<dyn OwnerHandle>)
    });
    let Some(address) = launch.agent.address else {
        let ends = DATA.run(ask_for_lanes(launch.clone(), services.id)).await;
        let ends = ends.map_err(NetError::from).flatten().map_err(unconnected)?;
        let route = |((rank, owner), end): ((usize, _), LaneEnd)| {
            let (launch, on_loss) = (launch.clone(), on_loss.clone());
            let on_damage = move |cause| {
                let report = Report::new(ErrorKind::WorkerLost, unreadable(&cause));
                on_loss(launch.loss(report.in_group(&launch.group).on_rank(rank)));
            };
            group.route_by_lane(rank, owner, end.open_as_caller(services.settings.max_message)?, on_damage)
        };
        return ranks
            .zip(ends)
            .map(route)
            .collect::<io::Result<_>>()
            .map_err(|cause| unconnected(cause.into()));
    };
    let attach = || async move {
        let (first, relay) = relays.to(&launch.agent, services, group).await;
        let node = launch.agent.contact.id;
        let elsewhere = (first.contact.id != node).then_some((node, address));
        let (watched, on_loss, runtime) =
            (launch.clone(), on_loss.clone(), tokio::runtime::Handle::current());
        let on_end = move |end| _ = runtime.spawn(report_relay_end(watched, first, end, on_loss));
        let attachment = Attachment { launch: launch.id, ranks: launch.ranks.clone(), elsewhere };
        let attached = match relay {
            Ok(relay) => relay.attach(attachment, on_end).await.map_err(|why| io::Error::other(why).into()),
            Err(cause) => Err(cause),
        };
        (attached, elsewhere.is_some())
    };
    let attached = match attach().await {
        // A node that cannot be reached through another gets a relay of its own.
        (Err(_), true) => attach().await.0,
        (attached, _) => attached,
    };
    let attached = attached.map_err(unconnected)?;
    Ok(ranks.map(|(rank, owner)| Route::by_relay(rank, owner, attached.clone())).collect())
}
