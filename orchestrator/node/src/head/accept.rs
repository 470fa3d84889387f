//! Finds out what a new connection to the head is for.

use std::io;
use std::sync::Arc;

use ractor::ActorRef;
use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::head::{FromHead, Opening};
use rankwise_transport::link::{self, Side};
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT, read_message, write_message};
use rankwise_transport::random::random_u64;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::actor::{Message, NodeLinks};
use super::job_events;
use super::published::{Published, Publisher};
use super::splices::Splices;

/// A failure here concerns one connection, whose other end will report it.
pub(super) async fn accept(
    mut connection: Connection,
    head: ActorRef<Message>,
    published: Arc<Published>,
    splices: Arc<Splices>,
) -> io::Result<()> {
    match timeout(HANDSHAKE_TIMEOUT, read_message(&mut connection)).await?? {
        Opening::Link => establish_link(connection, head).await,
        Opening::Find(name) => {
            write_message(&mut connection, &published.find(&name).map(|publisher| publisher.job)).await
        }
        Opening::Attach(name) => {
            let Some(Publisher { driver, liveness, .. }) = published.find(&name) else { return Ok(()) };
            splices.run(connection, liveness, |id| driver.send(&FromHead::Attaching(id, name))).await
        }
        Opening::Nodes => {
            let names: Vec<String> = nodes(&head).await?.by_name.into_keys().collect();
            write_message(&mut connection, &names).await
        }
        Opening::Logs(name) => {
            let NodeLinks { mut by_name, liveness } = nodes(&head).await?;
            let Some(node) = by_name.remove(&name) else { return Ok(()) };
            drop(by_name);
            splices.run(connection, liveness, move |id| node.send(&FromHead::LogsWanted(id))).await
        }
        Opening::Accept(request_id) => {
            splices.accept(request_id, connection);
            Ok(())
        }
        Opening::Follow => job_events::serve_follower(connection).await,
        Opening::Failed => job_events::receive_failure(connection).await,
    }
}

async fn nodes(head: &ActorRef<Message>) -> io::Result<NodeLinks> {
    let (reply, nodes) = oneshot::channel();
    let _ = head.cast(Message::ListNodes(reply));
    nodes.await.map_err(io::Error::other)
}

async fn establish_link(connection: Connection, head: ActorRef<Message>) -> io::Result<()> {
    let reached_at = connection.local_ip();
    let (sender, inbox) = timeout(HANDSHAKE_TIMEOUT, link::establish(connection, Side::Server)).await??;
    let _ = head.cast(Message::Connected(NodeId(random_u64()?), sender, inbox, reached_at));
    Ok(())
}
