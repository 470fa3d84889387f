//! One ractor_cluster session on a stream of ours.
//!
//! ractor_cluster's `NodeServer` always opens a TCP port, shares one name and cookie among all sessions, and
//! collides with a second one in the process. So each session gets a small supervisor in its place.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use ractor::{Actor, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};
use ractor_cluster::node::{NodeConnectionMode, NodeServerSessionInformation, SessionCheckReply};
use ractor_cluster::{NetworkStream, NodeServerMessage, NodeSession};
use rankwise_proto::messages::link::LinkId;
use tokio::io::BufReader;
use tokio::sync::oneshot;

use super::endpoint;
use super::packet::{self, Cast};
use super::severable::Severable;
use crate::net::Stream;

/// Room for the placement of the largest config.
pub(super) const MAX_MESSAGE: usize = 256 << 20;

/// No secret: streams are authenticated before a session reads a byte of them.
const COOKIE: &str = "rankwise";

/// Starts high, clear of the ids that a `NodeServer` of the user's own would give out.
static NEXT_NODE_ID: AtomicU64 = AtomicU64::new(1 << 48);

pub(super) struct Session {
    remote: ActorRef<Cast>,
    stream: CloseOnDrop,
}

/// Ends the session too, whose reader then sees the end of the stream.
struct CloseOnDrop(Severable);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.sever();
    }
}

impl Session {
    pub async fn start(stream: impl Stream, side: Side, link: LinkId) -> io::Result<Self> {
        let stream = CloseOnDrop(Severable::new(stream));
        let node_id = NEXT_NODE_ID.fetch_add(1, Ordering::Relaxed);
        let (ready, is_ready) = oneshot::channel();
        let supervisor = SessionOwner { node_id, side, link };
        Actor::spawn(None, supervisor, (stream.0.clone(), ready)).await.map_err(io::Error::other)?;
        let hangup = || io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection");
        is_ready.await.map_err(|_| hangup())?;
        let remote = ractor::pg::get_members(&packet::GROUP.to_owned())
            .into_iter()
            .find(|actor| matches!(actor.get_id(), ActorId::Remote { node_id: node, .. } if node == node_id))
            .ok_or_else(hangup)?;
        // Or each further session would list this one's peer again.
        ractor::pg::leave(packet::GROUP.to_owned(), vec![remote.clone()]);
        Ok(Self { remote: remote.into(), stream })
    }

    /// The peer's endpoint.
    pub fn remote(&self) -> &ActorRef<Cast> {
        &self.remote
    }

    pub fn sever(&self) {
        self.stream.0.sever();
    }
}

/// A default of the type of `field`, which ractor_cluster uses in public but does not export.
fn default_like<T: Default>(_field: fn(NodeServerSessionInformation) -> Option<T>) -> T {
    T::default()
}

/// A session is told of every actor that starts or joins a group in its process, to tell its peer. That has the endpoint
/// by now, and needs no other. With many links, the telling would grow with the square of their number.
fn stop_monitoring(session: ActorId) {
    ractor::registry::pid_registry::demonitor(session);
    ractor::pg::demonitor(ractor::pg::ALL_GROUPS_NOTIFICATION.to_owned(), session);
    ractor::pg::demonitor_scope(ractor::pg::ALL_SCOPES_NOTIFICATION.to_owned(), session);
}

struct SessionOwner {
    node_id: u64,
    side: Side,
    link: LinkId,
}

impl Actor for SessionOwner {
    type Msg = NodeServerMessage;
    type State = Option<oneshot::Sender<()>>;
    type Arguments = (Severable, oneshot::Sender<()>);

    async fn pre_start(
        &self,
        myself: ActorRef<Self::Msg>,
        (stream, ready): Self::Arguments,
    ) -> Result<Self::State, ActorProcessingErr> {
        // Equal names would be taken for a connection to itself.
        let mut name = default_like(|session| session.peer_name);
        name.name = format!("{:?}@rankwise", self.side);
        name.connection_string.clone_from(&name.name);
        let is_server = self.side == Side::Server;
        let mode = NodeConnectionMode::Isolated;
        let session =
            NodeSession::new(self.node_id, is_server, COOKIE.to_owned(), myself.clone(), name, mode)
                .with_max_inbound_frame_size(MAX_MESSAGE as u64 + 1024);
        let stream = NetworkStream::External {
            peer_label: None,
            local_label: None,
            reader: Box::new(BufReader::new(stream.clone())),
            writer: Box::new(stream),
        };
        Actor::spawn_linked(None, session, stream, myself.get_cell()).await?;
        Ok(Some(ready))
    }

    async fn handle(
        &self,
        _: ActorRef<Self::Msg>,
        message: Self::Msg,
        ready: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            NodeServerMessage::CheckSession { reply, .. } => {
                let _ = reply.send(SessionCheckReply::NoOtherConnection);
            }
            NodeServerMessage::ConnectionReady(session) => {
                stop_monitoring(session);
                if let Some(ready) = ready.take() {
                    let _ = ready.send(());
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        myself: ActorRef<Self::Msg>,
        event: SupervisionEvent,
        _: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        if matches!(event, SupervisionEvent::ActorTerminated(..) | SupervisionEvent::ActorFailed(..)) {
            endpoint::close(self.link);
            myself.stop(None);
        }
        Ok(())
    }
}

/// Which end of the stream this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The end that dialled, or the child.
    Client,
    /// The end that accepted, or the parent.
    Server,
}
