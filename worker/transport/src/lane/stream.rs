//! Frames both ways over TLS, as a lane has them within a machine.
//!
//! A thread that sends a small frame writes it itself, and one that waits for a frame may poll the socket. Either saves
//! waking another thread, which takes longer than the rest of a round trip. A task does whatever they leave.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::assembly::{Assembly, Source};
use super::frame::{ALLOCATING, Frame, SLOW_TO_ALLOCATE, STREAM_BUFFER};
use super::unsent::Unsent;
use crate::net::RemoteStream;
use crate::net::polled::{PolledTls, Readiness, Socket};
use crate::payload::Payload;
use crate::shm::{Block, Draft};

/// What is written in one turn. Between turns, other streams get theirs.
const PIECE: usize = 256 << 10;

/// The room for a block that is [`SLOW_TO_ALLOCATE`].
enum Room {
    Unneeded,
    Wanted(usize),
    Made(Draft),
}

struct Reader {
    tls: PolledTls,
    room: Room,
}

impl Source for Reader {
    fn take(&mut self, wanted: usize, sink: &mut dyn FnMut(&[u8])) -> io::Result<bool> {
        self.tls.take(wanted, sink)
    }

    fn take_block(&mut self, _: usize) -> io::Result<Block> {
        Err(io::Error::new(io::ErrorKind::InvalidData, "a block cannot cross machines by reference"))
    }

    fn draft(&mut self, len: usize) -> io::Result<Option<Draft>> {
        if len < SLOW_TO_ALLOCATE {
            return Draft::new(len).map(Some);
        }
        if let Room::Made(draft) = std::mem::replace(&mut self.room, Room::Unneeded) {
            return Ok(Some(draft));
        }
        self.room = Room::Wanted(len);
        Ok(None)
    }
}

struct Transfer {
    reader: Reader,
    assembly: Assembly,
    /// Whether the assembly may go on without another read.
    has_leftover: bool,
    read_failure: Option<io::Error>,
    write_failure: Option<io::Error>,
}

struct Shared<In> {
    socket: Socket,
    /// Held for a turn of reading or writing. Only the task waits for it.
    transfer: Mutex<Transfer>,
    unsent: Mutex<Unsent>,
    arrived: Mutex<VecDeque<Frame<In>>>,
    pollers: Mutex<usize>,
    needs_task: Notify,
}

impl<In: DeserializeOwned> Shared<In> {
    /// One turn. Returns whether anything has come.
    fn read(&self, transfer: &mut Transfer) -> bool {
        if transfer.read_failure.is_some() || matches!(transfer.reader.room, Room::Wanted(_)) {
            return false;
        }
        let mut read = || {
            if !(std::mem::take(&mut transfer.has_leftover) || transfer.reader.tls.fill()?) {
                return Ok(false);
            }
            while let Some(frame) = transfer.assembly.advance(&mut transfer.reader)? {
                self.arrived.lock().push_back(frame);
            }
            Ok(true)
        };
        read().unwrap_or_else(|cause| {
            transfer.read_failure = Some(cause);
            true
        })
    }

    /// One turn. Returns whether it has written something, and could go on.
    fn write(&self, transfer: &mut Transfer) -> bool {
        let tls = &mut transfer.reader.tls;
        let mut write = || {
            let Some(bytes) = tls.flush()?.then(|| self.unsent.lock().take(PIECE)).flatten() else {
                return Ok(false);
            };
            tls.encrypt(&bytes)?;
            tls.flush()
        };
        write().unwrap_or_else(|cause| {
            transfer.write_failure.get_or_insert(cause);
            false
        })
    }
}

/// One end, for any thread. No method blocks. The connection ends with the last clone and the [`StreamTask`].
pub struct FrameStream<In>(Arc<Shared<In>>);

impl<In> Clone for FrameStream<In> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<In: DeserializeOwned> FrameStream<In> {
    /// A task of the current runtime must serve it.
    ///
    /// # Errors
    /// When the socket cannot be registered.
    pub fn new(stream: RemoteStream, max_payload: u64) -> io::Result<(Self, StreamTask<In>)> {
        let (socket, tls, readiness) = stream.into_polled()?;
        let shared = Arc::new(Shared {
            socket,
            transfer: Mutex::new(Transfer {
                reader: Reader { tls, room: Room::Unneeded },
                assembly: Assembly::new(max_payload),
                has_leftover: true,
                read_failure: None,
                write_failure: None,
            }),
            unsent: Mutex::default(),
            arrived: Mutex::default(),
            pollers: Mutex::new(0),
            needs_task: Notify::new(),
        });
        Ok((Self(shared.clone()), StreamTask { shared, readiness, allocation: None }))
    }

    /// Leaves a frame to the task, which writes those that have piled up together.
    pub fn send<H: Serialize>(&self, header: &H, payload: &Payload) {
        // Every header can be encoded.
        let _ = self.0.unsent.lock().push(header, payload);
        self.0.needs_task.notify_one();
    }

    /// As [`Self::send`], but writes a small frame on this thread if the stream is free.
    pub fn send_now<H: Serialize>(&self, header: &H, payload: &Payload) {
        let shared = &*self.0;
        let is_small = {
            let mut unsent = shared.unsent.lock();
            let _ = unsent.push(header, payload);
            unsent.size() < STREAM_BUFFER
        };
        let is_written = is_small
            && shared.transfer.try_lock().is_some_and(|mut transfer| shared.write(&mut transfer))
            && self.unsent_size() == 0;
        if !is_written {
            shared.needs_task.notify_one();
        }
    }

    /// In bytes.
    pub fn unsent_size(&self) -> usize {
        self.0.unsent.lock().size()
    }

    /// The next frame that the task or a poller has read.
    pub fn receive(&self) -> Option<Frame<In>> {
        self.0.arrived.lock().pop_front()
    }

    /// The task is not woken for small frames, until this is dropped.
    pub fn begin_polling(&self) -> Polling<In> {
        let mut pollers = self.0.pollers.lock();
        if *pollers == 0 {
            self.0.socket.set_polled(true);
        }
        *pollers += 1;
        Polling(self.0.clone())
    }
}

/// A thread's turn at watching a stream.
pub struct Polling<In>(Arc<Shared<In>>);

impl<In: DeserializeOwned> Polling<In> {
    /// Reads what has come. The task does not hear of it, so [`FrameStream::receive`] must follow, until it gives `None`.
    pub fn read(&self) {
        if let Some(mut transfer) = self.0.transfer.try_lock()
            && self.0.read(&mut transfer)
            && (transfer.read_failure.is_some() || matches!(transfer.reader.room, Room::Wanted(_)))
        {
            self.0.needs_task.notify_one();
        }
    }
}

impl<In> Drop for Polling<In> {
    fn drop(&mut self) {
        let mut pollers = self.0.pollers.lock();
        *pollers -= 1;
        if *pollers == 0 {
            self.0.socket.set_polled(false);
        }
    }
}

/// The part of the task that serves a [`FrameStream`].
pub struct StreamTask<In> {
    shared: Arc<Shared<In>>,
    readiness: Readiness,
    allocation: Option<BoxFuture<'static, io::Result<io::Result<Draft>>>>,
}

impl<In: DeserializeOwned> StreamTask<In> {
    /// One turn of reading and writing. Returns whether another should follow without a wait.
    ///
    /// # Errors
    /// When the stream has ended, or holds something else. What the peer sent before it went has been read by then.
    pub fn exchange(&mut self) -> io::Result<bool> {
        let mut transfer = self.shared.transfer.lock();
        if let Some(cause) = transfer.read_failure.take() {
            return Err(cause);
        }
        if let Some(made) = self.allocation.as_mut().and_then(FutureExt::now_or_never) {
            (self.allocation, transfer.reader.room, transfer.has_leftover) = (None, Room::Made(made??), true);
        }
        let has_written = transfer.write_failure.is_none() && self.shared.write(&mut transfer);
        let has_read = self.shared.read(&mut transfer);
        if let Room::Wanted(len) = transfer.reader.room {
            self.allocation.get_or_insert_with(|| ALLOCATING.run(move || Draft::new(len)).boxed());
        } else if let Some(cause) = transfer.write_failure.take_if(|_| !has_read) {
            return Err(cause);
        }
        Ok(has_written || has_read)
    }

    /// Waits until [`Self::exchange`] is worth another try. Safe to cancel.
    ///
    /// # Errors
    /// When the peer is cut off, or there is no memory for a block.
    pub async fn changed(&mut self) -> io::Result<()> {
        let mut is_needed = pin!(self.shared.needs_task.notified());
        std::future::poll_fn(|cx| {
            if let Some(Poll::Ready(made)) = self.allocation.as_mut().map(|making| making.poll_unpin(cx)) {
                self.allocation = Some(std::future::ready(made).boxed());
                return Poll::Ready(Ok(()));
            }
            if is_needed.poll_unpin(cx).is_pending() {
                ready!(self.readiness.poll(cx, self.allocation.is_none()))?;
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Serves the stream until it ends, and gives the cause. `on_arrival` is to take all frames that have come.
    pub async fn serve(mut self, mut on_arrival: impl FnMut()) -> io::Error {
        loop {
            let exchanged = self.exchange();
            if !self.shared.arrived.lock().is_empty() {
                on_arrival();
            }
            let paused = match exchanged {
                Ok(true) => tokio::task::yield_now().map(Ok).await,
                Ok(false) => self.changed().await,
                Err(cause) => Err(cause),
            };
            if let Err(cause) = paused {
                return cause;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rankwise_proto::token::Token;
    use tokio::sync::mpsc;

    use super::*;
    use crate::net::{Connection, Listener};

    async fn pair(max_payload: u64) -> [(FrameStream<usize>, StreamTask<usize>); 2] {
        let (token, (accepted, mut has_accepted)) = (Token([1; 32]), mpsc::unbounded_channel());
        let mut listener = Listener::new(move |connection| _ = accepted.send(connection));
        let address = listener.listen(([127, 0, 0, 1], 0).into(), &token).unwrap();
        [Connection::dial(address, &token).await.unwrap(), has_accepted.recv().await.unwrap()].map(|end| {
            let Connection::Remote(stream) = end else { panic!("it should be TLS") };
            FrameStream::new(stream, max_payload).unwrap()
        })
    }

    fn payload(number: usize) -> Payload {
        let len = [0, 1, 39, STREAM_BUFFER, 40_000, PIECE + 1, 3, SLOW_TO_ALLOCATE][number % 8];
        Payload::raw(&vec![number as u8; len])
    }

    #[tokio::test]
    async fn frames_of_all_sizes_arrive_in_order_and_before_the_end() {
        let [(near, near_task), (far, far_task)] = pair(u64::MAX).await;
        let serving = tokio::spawn(near_task.serve(|| ()));
        for number in 0..40 {
            let send = if number % 3 == 0 { FrameStream::send } else { FrameStream::send_now };
            send(&near, &number, &payload(number));
        }
        let (mut near, mut count) = (Some(near), 0);
        let end = far_task.serve(|| {
            while let Some(frame) = far.receive() {
                assert!(frame.header == count && frame.payload.raw_bytes() == payload(count).raw_bytes());
                count += 1;
            }
            if near.take_if(|_| count == 40).is_some() {
                serving.abort();
            }
        });
        assert_eq!((end.await.kind(), count), (io::ErrorKind::UnexpectedEof, 40));
    }

    #[tokio::test]
    async fn a_poller_needs_no_task_and_the_task_gets_what_it_leaves() {
        let [(near, _near_task), (far, mut far_task)] = pair(100).await;
        while far_task.exchange().unwrap() {}
        let polling = far.begin_polling();
        near.send_now(&1, &Payload::default());
        let first = std::iter::repeat_with(|| polling.read()).take(10_000_000).find_map(|()| far.receive());
        assert_eq!(first.unwrap().header, 1);

        let (arrived, mut arrivals) = mpsc::unbounded_channel();
        let serving =
            tokio::spawn(far_task.serve(move || arrived.send(far.receive().unwrap().header).unwrap()));
        tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        near.send_now(&2, &Payload::default());
        drop(polling);
        assert_eq!(arrivals.recv().await, Some(2));

        near.send_now(&3, &Payload::raw(&[0; 101]));
        assert_eq!(serving.await.unwrap().to_string(), "a frame is longer than the limit");
    }
}
