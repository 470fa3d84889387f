//! Frames both ways over one connection: by a lane within a machine, and by the stream itself between machines.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{BufReader, Interest};
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc};
use tokio_util::io::InspectReader;

use super::end::{Lane, LaneEnd};
use super::frame::{Frame, STREAM_BUFFER, write_frames};
use super::notifier::AsyncNotifier;
use crate::net::{Connection, handover};
use crate::payload::Payload;
use crate::runtime::Task;

/// A frame may hold the payloads of many ranks, and the limit is on each. Whoever takes them checks that.
const MAX_PAYLOAD: u64 = u64::MAX;

enum Way<In, Out> {
    Lane(Box<Lane>),
    Stream {
        outgoing: mpsc::UnboundedSender<Frame<Out>>,
        incoming: mpsc::UnboundedReceiver<io::Result<Frame<In>>>,
        _task: Task,
    },
}

/// One end. No method blocks, and dropping it ends the connection.
pub struct Channel<In, Out> {
    way: Way<In, Out>,
    has_heard: Arc<AtomicBool>,
}

/// Tells a task when its channel is worth another look.
pub enum Wakeups {
    Lane(AsyncNotifier),
    Stream(Arc<Notify>),
}

impl Wakeups {
    /// Returns false once the other end of a lane is gone. What it has sent can still be read. Safe to cancel.
    pub async fn next(&self) -> bool {
        match self {
            Self::Lane(notifier) => notifier.notified().await,
            Self::Stream(arrived) => {
                arrived.notified().await;
                true
            }
        }
    }
}

impl<In: DeserializeOwned + Send + 'static, Out: Serialize + Send + Sync + 'static> Channel<In, Out> {
    /// For the end that makes the lane. The current runtime serves it.
    ///
    /// # Errors
    /// When the connection has ended, or the process is out of descriptors.
    pub async fn offer(connection: Connection) -> io::Result<(Self, Wakeups)> {
        match connection {
            Connection::Local(socket) => {
                Self::of_lane(offer_lane(&socket).await?.open_as_caller(MAX_PAYLOAD)?)
            }
            stream @ Connection::Remote(_) => Ok(Self::of_stream(stream)),
        }
    }

    /// For the other end.
    ///
    /// # Errors
    /// As [`Self::offer`].
    pub async fn accept(connection: Connection) -> io::Result<(Self, Wakeups)> {
        match connection {
            Connection::Local(socket) => {
                Self::of_lane(accept_lane(&socket).await?.open_as_worker(MAX_PAYLOAD)?)
            }
            stream @ Connection::Remote(_) => Ok(Self::of_stream(stream)),
        }
    }

    fn of_lane(lane: Lane) -> io::Result<(Self, Wakeups)> {
        let wakeups = Wakeups::Lane(lane.notifier().listen()?);
        Ok((Self { way: Way::Lane(Box::new(lane)), has_heard: Arc::default() }, wakeups))
    }

    /// Also for a local connection that only leads to another machine.
    pub fn of_stream(stream: Connection) -> (Self, Wakeups) {
        let (outgoing, mut unsent) = mpsc::unbounded_channel();
        let (received, incoming) = mpsc::unbounded_channel();
        let (has_heard, arrived) = (Arc::<AtomicBool>::default(), Arc::<Notify>::default());
        let (hearing, wakeups) = (has_heard.clone(), Wakeups::Stream(arrived.clone()));
        let task = Task::spawn(async move {
            let (reader, writer) = tokio::io::split(stream);
            let reader = InspectReader::new(reader, |_: &[u8]| hearing.store(true, Ordering::Relaxed));
            let mut reader = BufReader::with_capacity(STREAM_BUFFER, reader);
            let pass_on = |frame| {
                let _ = received.send(frame);
                arrived.notify_one();
            };
            let read = async {
                loop {
                    match Frame::read(&mut reader, MAX_PAYLOAD).await {
                        Ok(frame) => pass_on(Ok(frame)),
                        Err(cause) => return cause,
                    }
                }
            };
            let write = write_frames(writer, futures::stream::poll_fn(|cx| unsent.poll_recv(cx)));
            let cause = tokio::select! {
                cause = read => cause,
                Err(cause) = write => cause,
            };
            pass_on(Err(cause));
        });
        (Self { way: Way::Stream { outgoing, incoming, _task: task }, has_heard }, wakeups)
    }

    /// Whether frames come without any thread's help, so that polling for one pays.
    pub fn is_lane(&self) -> bool {
        matches!(self.way, Way::Lane(_))
    }

    pub fn send(&mut self, header: Out, payload: Payload) {
        match &mut self.way {
            // Every header can be encoded.
            Way::Lane(lane) => _ = lane.send(&header, &payload),
            Way::Stream { outgoing, .. } => _ = outgoing.send(Frame { header, payload }),
        }
    }

    /// Sends a frame that the other end does not expect, and so may not be listening for.
    pub fn announce(&mut self, header: Out) {
        self.send(header, Payload::default());
        if let Way::Lane(lane) = &self.way {
            lane.notifier().notify();
        }
    }

    /// The next frame, if it is there. It also moves on what waits to be written.
    ///
    /// # Errors
    /// When a stream has ended, or what has come is no frame.
    pub fn receive(&mut self) -> io::Result<Option<Frame<In>>> {
        match &mut self.way {
            Way::Lane(lane) => {
                lane.flush();
                let frame = lane.receive()?;
                if frame.is_some() {
                    self.has_heard.store(true, Ordering::Relaxed);
                }
                Ok(frame)
            }
            Way::Stream { incoming, .. } => incoming.try_recv().ok().transpose(),
        }
    }

    /// Asks for a wake-up when there is room for what waits to be written, and with `for_frames` when one comes.
    /// Returns false if that has happened already.
    pub fn listen(&self, for_frames: bool) -> bool {
        let Way::Lane(lane) = &self.way else { return true };
        lane.await_room() && (!for_frames || lane.await_bytes())
    }

    /// Withdraws the wake-up for frames, for a reader that is about to poll.
    pub fn stop_listening(&self) {
        if let Way::Lane(lane) = &self.way {
            lane.stop_awaiting_bytes();
        }
    }

    /// Whether anything has come since the last time that this was asked.
    pub fn take_heard(&self) -> bool {
        self.has_heard.swap(false, Ordering::Relaxed)
    }
}

impl<In, Out> Drop for Channel<In, Out> {
    fn drop(&mut self) {
        // A forked child, or this process's own `Wakeups`, may still have the socket.
        if let Way::Lane(lane) = &self.way {
            lane.notifier().close();
        }
    }
}

/// Makes a lane, sends its second end over `socket`, and gives the first.
///
/// # Errors
/// When the socket is closed, or the process is out of descriptors.
pub async fn offer_lane(socket: &UnixStream) -> io::Result<LaneEnd> {
    let (near, far) = LaneEnd::pair()?;
    socket.async_io(Interest::WRITABLE, || handover::send_descriptors(socket, &far.descriptors())).await?;
    Ok(near)
}

/// Takes what [`offer_lane`] has sent.
///
/// # Errors
/// As there.
pub async fn accept_lane(socket: &UnixStream) -> io::Result<LaneEnd> {
    let descriptors = socket.async_io(Interest::READABLE, || handover::receive_descriptors(socket)).await?;
    LaneEnd::from_descriptors(&mut descriptors.into_iter())
}
