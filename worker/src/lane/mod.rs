//! The lane: how calls reach a worker and replies leave it.
//!
//! A lane is a ring of shared memory in each direction, and a socket that serves as the doorbell and ends
//! when either process does. The other end is the driver if that is on the same machine, and else the agent.

mod frame;
mod memory;
mod ring;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use self::frame::{Frame, Prefix, STREAM_BUFFER, write_frames};
pub use self::memory::LaneMemory;
use self::memory::{CAPACITY, Direction};
use crate::codec::{Payload, decode_message};

/// One end of a lane, as descriptors that can go to another process.
#[derive(Debug)]
pub struct LaneEnd {
    socket: OwnedFd,
    memory: OwnedFd,
}

impl LaneEnd {
    /// The caller's end and the worker's end of a new lane.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (near, far) = UnixStream::pair()?;
        let memory = LaneMemory::create()?;
        Ok((Self { socket: near.into(), memory: memory.try_clone()? }, Self { socket: far.into(), memory }))
    }

    /// The descriptors to send.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.socket.as_fd(), self.memory.as_fd()]
    }

    /// Takes the next two received descriptors.
    ///
    /// # Errors
    /// When there are fewer.
    pub fn from_descriptors(descriptors: &mut impl Iterator<Item = OwnedFd>) -> io::Result<Self> {
        let mut next =
            || descriptors.next().ok_or_else(|| io::Error::other("a lane's descriptors are missing"));
        Ok(Self { socket: next()?, memory: next()? })
    }

    /// Opens the first end of the pair.
    ///
    /// # Errors
    /// When the memory cannot be mapped.
    pub fn open_as_caller(self, max_payload: u64) -> io::Result<Lane> {
        self.open(Direction::Outward, Direction::Homeward, max_payload)
    }

    /// Opens the second end of the pair.
    ///
    /// # Errors
    /// When the memory cannot be mapped.
    pub fn open_as_worker(self, max_payload: u64) -> io::Result<Lane> {
        self.open(Direction::Homeward, Direction::Outward, max_payload)
    }

    fn open(self, sends: Direction, receives: Direction, max_payload: u64) -> io::Result<Lane> {
        Ok(Lane {
            memory: Arc::new(LaneMemory::map(&self.memory)?),
            socket: Arc::new(self.socket.into()),
            outgoing: Outgoing {
                direction: sends,
                written: 0,
                seen_read: 0,
                backlog: VecDeque::new(),
                head: vec![],
            },
            incoming: Incoming { direction: receives, read: 0, head: vec![], prefix: None, payload: vec![] },
            max_payload,
        })
    }
}

struct Outgoing {
    direction: Direction,
    written: u64,
    seen_read: u64,
    /// What did not fit in the ring yet.
    backlog: VecDeque<Bytes>,
    head: Vec<u8>,
}

impl Outgoing {
    /// Copies as much of `bytes` as fits, unpublished, and returns how much that was.
    #[inline]
    fn push(&mut self, memory: &LaneMemory, bytes: &[u8]) -> usize {
        let room =
            |seen_read: u64| (CAPACITY as u64).saturating_sub(self.written.wrapping_sub(seen_read)) as usize;
        if room(self.seen_read) < bytes.len() {
            self.seen_read = memory.ring(self.direction).read.observe();
        }
        let len = room(self.seen_read).min(bytes.len());
        memory.write(self.direction, self.written, &bytes[..len]);
        self.written += len as u64;
        len
    }
}

struct Incoming {
    direction: Direction,
    read: u64,
    /// The prefix and header of the frame that is arriving.
    head: Vec<u8>,
    prefix: Option<Prefix>,
    payload: Vec<u8>,
}

/// An open end of a lane. No method blocks but [`Lane::sleep`].
pub struct Lane {
    memory: Arc<LaneMemory>,
    socket: Arc<UnixStream>,
    outgoing: Outgoing,
    incoming: Incoming,
    max_payload: u64,
}

impl Lane {
    /// The shared memory, for cancellation marks.
    pub fn memory(&self) -> &Arc<LaneMemory> {
        &self.memory
    }

    /// Queues a frame, and writes as much of it as fits.
    ///
    /// # Errors
    /// When the header cannot be encoded.
    pub fn send<H: Serialize>(&mut self, header: &H, payload: &Payload) -> io::Result<()> {
        self.enqueue(header, payload.bytes(), |sent| payload.bytes().slice(sent..))
    }

    /// As [`Self::send_and_await_room`], for borrowed bytes. Only what does not fit is copied aside.
    ///
    /// # Errors
    /// When the header cannot be encoded.
    pub fn send_slice<H: Serialize>(&mut self, header: &H, bytes: &[u8]) -> io::Result<()> {
        self.enqueue(header, bytes, |sent| Bytes::copy_from_slice(&bytes[sent..]))
            .map(|()| self.flush_until_full())
    }

    fn flush_until_full(&mut self) {
        while !self.await_room() {
            self.flush();
        }
    }

    fn enqueue<H: Serialize>(
        &mut self,
        header: &H,
        bytes: &[u8],
        keep_from: impl FnOnce(usize) -> Bytes,
    ) -> io::Result<()> {
        let out = &mut self.outgoing;
        let mut head = std::mem::take(&mut out.head);
        head.clear();
        Prefix::write(header, bytes.len(), &mut head)?;
        let before = out.written;
        let sent = if out.backlog.is_empty() { out.push(&self.memory, &head) } else { 0 };
        if sent < head.len() {
            out.backlog.push_back(Bytes::copy_from_slice(&head[sent..]));
        }
        let sent = if out.backlog.is_empty() { out.push(&self.memory, bytes) } else { 0 };
        if sent < bytes.len() {
            out.backlog.push_back(keep_from(sent));
        }
        out.head = head;
        self.publish(before);
        Ok(())
    }

    /// As [`Self::send`], for an end whose backlog is moved on by a task at the doorbell.
    ///
    /// # Errors
    /// When the header cannot be encoded.
    pub fn send_and_await_room<H: Serialize>(&mut self, header: &H, payload: &Payload) -> io::Result<()> {
        self.send(header, payload).map(|()| self.flush_until_full())
    }

    /// Moves the backlog on, and asks for the doorbell. Returns false if there is more to do already.
    pub fn settle(&mut self) -> bool {
        self.flush();
        self.await_room() & self.await_bytes()
    }

    /// Writes as much of the backlog as fits. Returns whether none is left.
    pub fn flush(&mut self) -> bool {
        let before = self.outgoing.written;
        while let Some(mut bytes) = self.outgoing.backlog.pop_front() {
            bytes.advance(self.outgoing.push(&self.memory, &bytes));
            if !bytes.is_empty() {
                self.outgoing.backlog.push_front(bytes);
                break;
            }
        }
        self.publish(before);
        self.outgoing.backlog.is_empty()
    }

    fn publish(&self, before: u64) {
        let out = &self.outgoing;
        if out.written != before && self.memory.ring(out.direction).written.publish(out.written) {
            self.ring_doorbell();
        }
    }

    fn ring_doorbell(&self) {
        // A full socket has rung already, and a closed one is noticed by the reading side.
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = rustix::io::retry_on_intr(|| rustix::net::send(&*self.socket, &[0], flags));
    }

    /// The next frame, once all of it has arrived.
    ///
    /// # Errors
    /// When the ring holds something else.
    pub fn receive<H: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<H>>> {
        let ring = self.memory.ring(self.incoming.direction);
        let available = ring.written.observe().wrapping_sub(self.incoming.read);
        if available == 0 {
            return Ok(None);
        }
        if available > CAPACITY as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "a lane's memory was overwritten"));
        }
        let Incoming { direction, read, head, prefix, payload } = &mut self.incoming;
        let end = *read + available;
        let mut fill = |part: &mut Vec<u8>, len: usize| {
            let more = len.saturating_sub(part.len()).min((end - *read) as usize);
            self.memory.read(*direction, *read, more, part);
            *read += more as u64;
            part.len() >= len
        };
        if prefix.is_none()
            && fill(head, Prefix::LEN)
            && let Some(bytes) = head.first_chunk()
        {
            *payload = prefix.insert(Prefix::read(bytes, self.max_payload)?).allocate()?;
        }
        let whole = prefix
            .is_some_and(|prefix| fill(head, Prefix::LEN + prefix.header) && fill(payload, prefix.payload));
        let frame = whole.then(|| {
            let header = decode_message(&head[Prefix::LEN..]);
            head.clear();
            *prefix = None;
            header.map(|header| Frame { header, payload: std::mem::take(payload).into() })
        });
        if ring.read.publish(self.incoming.read) {
            self.ring_doorbell();
        }
        frame.transpose()
    }

    /// Asks for the doorbell when the backlog can move. Returns false if it already can.
    pub fn await_room(&self) -> bool {
        let out = &self.outgoing;
        out.backlog.is_empty() || self.memory.ring(out.direction).read.await_move(out.seen_read)
    }

    /// Asks for the doorbell when bytes arrive. Returns false if some already have.
    pub fn await_bytes(&self) -> bool {
        self.memory.ring(self.incoming.direction).written.await_move(self.incoming.read)
    }

    /// Withdraws [`Self::await_bytes`], for a reader that is about to poll.
    pub fn stop_awaiting_bytes(&self) {
        self.memory.ring(self.incoming.direction).written.stop_awaiting();
    }

    /// Blocks until the doorbell rings. Returns false once the lane is closed.
    pub fn sleep(&self) -> bool {
        let heard =
            rustix::io::retry_on_intr(|| rustix::net::recv(&*self.socket, &mut [0; 64], RecvFlags::empty()));
        heard.is_ok_and(|(len, _)| len > 0)
    }

    /// The doorbell, for a task on the current runtime.
    ///
    /// # Errors
    /// When the socket cannot be registered.
    #[allow(unsafe_code)]
    pub fn doorbell(&self) -> io::Result<Doorbell> {
        // SAFETY: the `Arc` keeps the socket open, under one descriptor, for as long as it is registered.
        Ok(Doorbell(unsafe { AsyncFd::register_with_interest(self.socket.clone(), Interest::READABLE) }?))
    }

    /// A way to close the lane from another thread.
    pub fn closer(&self) -> Closer {
        Closer(self.socket.clone())
    }
}

/// Closes a lane, which wakes both ends. What is in the rings can still be read.
pub struct Closer(Arc<UnixStream>);

impl Closer {
    /// Closes the lane.
    pub fn close(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

/// The asynchronous counterpart of [`Lane::sleep`].
pub struct Doorbell(AsyncFd<Arc<UnixStream>>);

impl Doorbell {
    /// Waits for a ring. Returns false once the lane is closed. Safe to cancel.
    pub async fn rang(&self) -> bool {
        loop {
            let Ok(mut ready) = self.0.readable().await else { return false };
            let mut rings = [0; 64];
            match rustix::net::recv(self.0.get_ref(), &mut rings, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return false,
                Ok((len, _)) => {
                    if len < rings.len() {
                        ready.clear_ready();
                    }
                    return true;
                }
                Err(Errno::AGAIN) => ready.clear_ready(),
                Err(Errno::INTR) => {}
                Err(_) => return false,
            }
        }
    }
}

#[cfg(test)]
mod tests;
