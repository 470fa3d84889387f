//! Starts a head, and ends it.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ractor::ActorRef;
use rankwise_proto::address::LocalName;
use rankwise_proto::messages::head::HEAD_SOCKET;
use rankwise_proto::token::Token;
use rankwise_transport::net::Listener;
use rankwise_transport::runtime::spawn_supervised;
use tokio::sync::{oneshot, watch};

use super::accept::accept;
use super::actor::{Head, Message};
use super::admission::HeadMode;
use super::published::Published;
use super::splices::Splices;

/// How long the end of a job waits for whoever follows its logs to get the last lines.
const LAST_LINES_TIMEOUT: Duration = Duration::from_secs(1);

/// A running head. It stops when this is dropped.
pub struct HeadHandle {
    actor: ActorRef<Message>,
    pub local: LocalName,
    pub bound: Option<SocketAddr>,
    has_failed: watch::Receiver<bool>,
    splices: Arc<Splices>,
    _listener: Listener,
}

impl HeadHandle {
    /// Call it on the control runtime.
    pub async fn start(
        head_mode: HeadMode,
        network: Option<(SocketAddr, &Token)>,
        liveness: Duration,
    ) -> io::Result<Self> {
        let listens_on = network.map(|(address, _)| address.ip());
        let (fail, has_failed) = watch::channel(false);
        // Its links close with its state, so nodes and drivers do not wait for it.
        let on_failure = move |why| {
            let _ = writeln!(io::stderr(), "rankwise: {why}");
            fail.send_replace(true);
        };
        let published = Arc::<Published>::default();
        let head = Head { head_mode, listens_on, published: published.clone() };
        let actor =
            spawn_supervised("the head", head, liveness, on_failure).await.map_err(io::Error::other)?;
        let splices = Arc::<Splices>::default();
        let (head, own_splices) = (actor.clone(), splices.clone());
        let mut listener = Listener::new(move |connection| {
            tokio::spawn(accept(connection, head.clone(), published.clone(), own_splices.clone()));
        });
        let local = listener.listen_locally(HEAD_SOCKET)?;
        let bound = network.map(|(address, token)| listener.listen(address, token)).transpose()?;
        Ok(Self { actor, local, bound, has_failed, splices, _listener: listener })
    }

    /// Resolves if the head dies. The reason has been printed by then.
    pub async fn failed(&self) {
        if self.has_failed.clone().wait_for(|has_failed| *has_failed).await.is_err() {
            std::future::pending().await
        }
    }

    /// Has every node end its ranks with the whole grace, for a signal to this process. Returns when all have.
    pub async fn wind_down(&self, signal: i32) {
        let (done, is_done) = oneshot::channel();
        let _ = self.actor.cast(Message::WindDown(signal, done));
        let _ = is_done.await;
    }

    /// Tells the nodes to exit with `status`, and waits a moment for them to hear it.
    pub async fn finish(&self, status: i32) {
        let _ = tokio::time::timeout(LAST_LINES_TIMEOUT, self.splices.all_ended()).await;
        let (told, are_told) = oneshot::channel();
        let _ = self.actor.cast(Message::Finish(status, told));
        let _ = tokio::time::timeout(Duration::from_secs(2), are_told).await;
    }
}

impl Drop for HeadHandle {
    fn drop(&mut self) {
        self.actor.stop(None);
    }
}

#[cfg(test)]
mod tests {
    use rankwise_proto::address::HeadAddress;
    use rankwise_proto::messages::head::{FromHead, Opening, ToHead};
    use rankwise_proto::messages::status::Inspection;
    use rankwise_transport::link::{self, Closed, Side};
    use rankwise_transport::net::Connection;
    use rankwise_transport::runtime::CONTROL;

    use super::*;

    #[test]
    fn a_dead_head_is_noticed_and_closes_its_links() {
        let end = CONTROL.wait(async {
            let head = HeadHandle::start(HeadMode::Standing, None, Duration::from_secs(3600)).await.unwrap();
            let address = HeadAddress::Local(head.local.clone());
            let connection = Connection::dial_head(&address, None, &Opening::Link).await.unwrap();
            let (sender, mut inbox) =
                link::establish::<ToHead, FromHead>(connection, Side::Client).await.unwrap();
            sender.send(&ToHead::Describe(Inspection::default()));
            assert!(matches!(inbox.recv().await, Ok(FromHead::Overview(_))));
            head.actor.kill();
            head.failed().await;
            inbox.recv().await.err()
        });
        assert_eq!(end.unwrap(), Some(Closed::Hangup));
    }
}
