//! What a relay is given, and what its tasks tell it.

use std::time::Duration;

use futures::future::BoxFuture;
use rankwise_proto::ids::{JobId, LaunchId, NodeId};
use rankwise_proto::messages::relay::Up;
use rankwise_proto::token::Token;
use rankwise_transport::lane::Frame;

use crate::agent::lanes::Lanes;

pub(in crate::agent) struct RelaySetup {
    pub job: JobId,
    /// For the nodes that it forwards to.
    pub token: Token,
    pub liveness: Duration,
    pub take_lanes: Box<dyn Fn(LaunchId) -> BoxFuture<'static, Option<Lanes>> + Send + Sync>,
}

pub(super) enum Event {
    LanesTaken(LaunchId, Option<Lanes>),
    /// This rank's lane is worth a look.
    Notified(usize),
    /// The rank's process has ended, which the agent reports.
    LaneClosed(usize),
    Forwarded(NodeId, Frame<Up>),
    /// With the reason.
    ForwardingEnded(NodeId, String),
}
