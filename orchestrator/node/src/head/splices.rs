//! Joins two connections to the head, for peers that can both reach it and perhaps not each other.

use std::io;
use std::time::Duration;

use rankwise_proto::ids::RequestId;
use rankwise_transport::link::PendingRequests;
use rankwise_transport::net::{Connection, HANDSHAKE_TIMEOUT};
use rankwise_transport::runtime::DATA;
use tokio::sync::watch;

#[derive(Default)]
pub(super) struct Splices {
    accepted: PendingRequests<Connection, ()>,
    /// Each splice holds a receiver.
    running: watch::Sender<()>,
}

impl Splices {
    /// Has `invite` ask the other peer to connect, and passes bytes until both close or one is silent for `liveness`.
    pub async fn run(
        &self,
        mut first: Connection,
        liveness: Duration,
        invite: impl FnOnce(RequestId),
    ) -> io::Result<()> {
        let _running = self.running.subscribe();
        let accepted = tokio::time::timeout(HANDSHAKE_TIMEOUT, self.accepted.ask(invite));
        let Ok(mut second) = accepted.await? else { return Ok(()) };
        DATA.run(async move {
            first.notice_silence(liveness)?;
            second.notice_silence(liveness)?;
            tokio::io::copy_bidirectional(&mut first, &mut second).await.map(drop)
        })
        .await?
    }

    /// Takes the connection of a peer that was invited under this id.
    pub fn accept(&self, request_id: RequestId, second: Connection) {
        self.accepted.answer(request_id, second);
    }

    pub async fn all_ended(&self) {
        self.running.closed().await;
    }
}
