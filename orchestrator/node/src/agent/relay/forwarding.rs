//! The stream to a node whose calls go through this one. To that node it is a relay like any other.

use std::io;
use std::net::SocketAddr;

use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::agent::Hello;
use rankwise_proto::messages::relay::Down;
use rankwise_transport::lane::{self, Frame};
use rankwise_transport::net::{Connection, NetError, keep_trying, read_message, write_message};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::Task;
use tokio::io::BufReader;
use tokio::sync::mpsc;

use super::event::{Event, RelaySetup};

pub(super) struct Forwarding {
    frames: mpsc::UnboundedSender<Frame<Down>>,
    _task: Task,
}

impl Forwarding {
    pub fn start(
        setup: &RelaySetup,
        (node, address): (NodeId, SocketAddr),
        events: mpsc::Sender<Event>,
    ) -> Self {
        let (frames, unsent) = mpsc::unbounded_channel();
        let (job, token, liveness) = (setup.job, setup.token.clone(), setup.liveness);
        let task = Task::spawn(async move {
            let served = async {
                let mut connection =
                    keep_trying(liveness, || Connection::dial(address, &token), NetError::may_pass).await?;
                connection.notice_silence(liveness)?;
                write_message(&mut connection, &Hello::Relay(job, liveness)).await?;
                read_message::<Result<(), String>>(&mut connection).await?.map_err(io::Error::other)?;
                Ok::<_, NetError>(exchange(connection, node, unsent, &events).await?)
            };
            if let Err(cause) = served.await {
                let _ = events.send(Event::ForwardingEnded(node, cause.to_string())).await;
            }
        });
        Self { frames, _task: task }
    }

    pub fn send(&self, header: Down, payload: Payload) {
        let _ = self.frames.send(Frame { header, payload });
    }
}

async fn exchange(
    connection: Connection,
    node: NodeId,
    mut unsent: mpsc::UnboundedReceiver<Frame<Down>>,
    events: &mpsc::Sender<Event>,
) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(connection);
    let read = async {
        let mut reader = BufReader::with_capacity(lane::STREAM_BUFFER, reader);
        // That node's lanes hold each reply to the limit.
        while events.send(Event::Forwarded(node, Frame::read(&mut reader, u64::MAX).await?)).await.is_ok() {}
        Ok(())
    };
    tokio::select! {
        ended = read => ended,
        ended = lane::write_frames(writer, futures::stream::poll_fn(|cx| unsent.poll_recv(cx))) => ended,
    }
}
