//! Gives stored values to the processes that fetch them, off the user's thread.

use std::io;
use std::ops::Range;
use std::time::Duration;

use rankwise_proto::messages::peer::WantedItems;
use rankwise_transport::lane::{Frame, offer_lane};
use rankwise_transport::net::Connection;
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::BlockingThread;
use tokio::io::AsyncWriteExt;

use super::handle::{EXPORTED, RemoteHandle};

/// Runs the user's `Serialize` and `Split`.
static ENCODING: BlockingThread = BlockingThread::new("rankwise-encode");

/// One piece, or why it cannot be had.
pub(super) type FetchReply = Frame<Result<(), String>>;

fn refusal(why: String) -> FetchReply {
    Frame { header: Err(why), payload: Payload::default() }
}

pub(super) fn answer(handle: Option<&RemoteHandle>, items: Option<Range<usize>>) -> FetchReply {
    let Some(RemoteHandle::Own(_, value)) = handle else { return refusal("it was freed".to_owned()) };
    match value.encode(items) {
        Ok(payload) if payload.handles().next().is_some() => refusal("it holds another `Remote`".to_owned()),
        Ok(payload) => Frame { header: Ok(()), payload },
        Err(why) => refusal(why),
    }
}

async fn encode((id, items): WantedItems) -> FetchReply {
    let encoded = ENCODING.run(move || {
        let handle = EXPORTED.lock().get(&id).map(|(handle, _)| handle.clone());
        answer(handle.as_deref(), items)
    });
    encoded.await.unwrap_or_else(|cause| refusal(format!("its owner cannot encode it: {cause}")))
}

/// A piece is encoded only when the one before it is on its way, so the owner never holds a second copy of all.
pub(crate) async fn serve_fetch(mut connection: Connection, liveness: Duration) -> io::Result<()> {
    connection.notice_silence(liveness)?;
    let wanted = Frame::<Vec<WantedItems>>::read(&mut connection, 0).await?.header;
    let Connection::Local(socket) = connection else {
        for items in wanted {
            encode(items).await.write(&mut connection).await?;
            connection.flush().await?;
        }
        return connection.shutdown().await;
    };
    // Over a lane, so that buffers pass by reference.
    let mut lane = offer_lane(&socket).await?.open_as_caller(0)?;
    let notifier = lane.notifier().listen()?;
    for items in wanted {
        let Frame { header, payload } = encode(items).await;
        lane.send(&header, &payload)?;
        while !lane.flush() {
            if lane.await_room() && !notifier.notified().await {
                return Ok(());
            }
        }
    }
    Ok(())
}
