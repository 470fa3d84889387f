//! Gives stored values to the processes that fetch them, off the user's thread.

use std::io;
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

/// How many bytes of numbers a reader that takes fewer gets. So the same few segments carry all, and stay in the cache.
const NUMBERS_AT_ONCE: usize = 2 << 20;

/// One piece, or why it cannot be had.
pub(super) type FetchReply = Frame<Result<(), String>>;

fn refusal(why: String) -> FetchReply {
    Frame { header: Err(why), payload: Payload::default() }
}

pub(super) fn answer(handle: Option<&RemoteHandle>, wanted: WantedItems) -> FetchReply {
    let Some(RemoteHandle::Own(_, value)) = handle else { return refusal("it was freed".to_owned()) };
    let most =
        value.number_size().filter(|_| wanted.takes_fewer).map_or(usize::MAX, |size| NUMBERS_AT_ONCE / size);
    match value.encode(wanted.items.map(|items| items.start..items.end.min(items.start.saturating_add(most))))
    {
        Ok(payload) if payload.handles().next().is_some() => refusal("it holds another `Remote`".to_owned()),
        Ok(payload) => Frame { header: Ok(()), payload },
        Err(why) => refusal(why),
    }
}

async fn encode(wanted: WantedItems) -> FetchReply {
    let encoded = ENCODING.run(move || {
        let handle = EXPORTED.lock().get(&wanted.id).map(|(handle, _)| handle.clone());
        answer(handle.as_deref(), wanted)
    });
    encoded.await.unwrap_or_else(|cause| refusal(format!("its owner cannot encode it: {cause}")))
}

/// A piece is encoded only when the one before it is on its way, so the owner never holds a second copy of all.
pub(crate) async fn serve_fetch(mut connection: Connection, liveness: Duration) -> io::Result<()> {
    connection.notice_silence(liveness)?;
    // Within a machine over a lane, so that buffers pass by reference.
    let mut lane = None;
    if let Connection::Local(socket) = &connection {
        let made = offer_lane(socket).await?.open_as_caller(0)?;
        lane = Some((made.notifier().listen()?, made));
    }
    loop {
        for wanted in Frame::<Vec<WantedItems>>::read(&mut connection, 0).await?.header {
            let reply = encode(wanted).await;
            let Some((notifier, lane)) = &mut lane else {
                reply.write(&mut connection).await?;
                connection.flush().await?;
                continue;
            };
            lane.send(&reply.header, &reply.payload)?;
            while !lane.flush() {
                if lane.await_room() && !notifier.notified().await {
                    return Ok(());
                }
            }
        }
    }
}
