//! One end of a lane, before and after it is opened.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use rankwise_proto::ids::CallId;
use rankwise_proto::messages::call::Signal;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fd_channel::FdChannel;
use super::frame::{BlockHeader, Frame, Prefix};
use super::incoming::Incoming;
use super::memory::{CAPACITY, Direction, LaneMemory};
use super::notifier::Notifier;
use super::outgoing::Outgoing;
use crate::payload::Payload;
use crate::shm::Block;

/// One end of a lane, as descriptors that can go to another process.
#[derive(Debug)]
pub struct LaneEnd {
    notifier: OwnedFd,
    fd_channel: OwnedFd,
    memory: OwnedFd,
}

impl LaneEnd {
    /// The caller's end and the worker's end of a new lane.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn pair() -> io::Result<(Self, Self)> {
        let notifiers = UnixStream::pair()?;
        let memory = LaneMemory::create()?;
        let fd_channels =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let near =
            Self { notifier: notifiers.0.into(), fd_channel: fd_channels.0, memory: memory.try_clone()? };
        Ok((near, Self { notifier: notifiers.1.into(), fd_channel: fd_channels.1, memory }))
    }

    /// The descriptors to send.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.notifier.as_fd(), self.fd_channel.as_fd(), self.memory.as_fd()]
    }

    /// Takes the next three received descriptors.
    ///
    /// # Errors
    /// When there are fewer.
    pub fn from_descriptors(descriptors: &mut impl Iterator<Item = OwnedFd>) -> io::Result<Self> {
        let mut next =
            || descriptors.next().ok_or_else(|| io::Error::other("a lane's descriptors are missing"));
        Ok(Self { notifier: next()?, fd_channel: next()?, memory: next()? })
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
            notifier: Notifier(Arc::new(self.notifier.into())),
            fd_channel: FdChannel::new(self.fd_channel),
            outgoing: Outgoing::new(sends),
            incoming: Incoming::new(receives, max_payload),
        })
    }
}

/// An open end of a lane. No method blocks.
pub struct Lane {
    memory: Arc<LaneMemory>,
    notifier: Notifier,
    fd_channel: FdChannel,
    outgoing: Outgoing,
    incoming: Incoming,
}

impl Lane {
    /// The shared memory, for the flags.
    pub fn memory(&self) -> &Arc<LaneMemory> {
        &self.memory
    }

    /// This end's notifier.
    pub fn notifier(&self) -> &Notifier {
        &self.notifier
    }

    /// Moves the backlog on, and asks to be notified. Returns false if there is more to do already.
    pub fn settle(&mut self) -> bool {
        self.flush();
        self.await_room() & self.await_bytes()
    }

    /// Tells the worker something about a call, past whatever is in the ring. For [`Signal::Halt`], returns how many
    /// items the stream has begun.
    pub fn signal(&self, call: CallId, signal: Signal) -> u64 {
        let begun = self.memory.flags(call).set(call.to_bits(), signal);
        if !matches!(signal, Signal::Open | Signal::Cancel) {
            self.notifier.notify();
        }
        begun
    }
}

impl Lane {
    /// Queues a frame, and writes as much of it as fits. If some is left, the notifier fires when there is room.
    ///
    /// # Errors
    /// When the header cannot be encoded.
    pub fn send<H: Serialize>(&mut self, header: &H, payload: &Payload) -> io::Result<()> {
        self.enqueue(header, payload.bytes(), payload.blocks(), |sent| {
            payload.inline.part(sent..payload.bytes().len())
        })
    }

    /// As [`Self::send`], for borrowed bytes. Only what does not fit is copied aside.
    ///
    /// # Errors
    /// When the header cannot be encoded.
    pub fn send_slice<H: Serialize>(&mut self, header: &H, bytes: &[u8]) -> io::Result<()> {
        self.enqueue(header, bytes, &[], |sent| Bytes::copy_from_slice(&bytes[sent..]))
    }

    fn enqueue<H: Serialize>(
        &mut self,
        header: &H,
        bytes: &[u8],
        blocks: &[Block],
        keep_from: impl FnOnce(usize) -> Bytes,
    ) -> io::Result<()> {
        let out = &mut self.outgoing;
        let mut head = std::mem::take(&mut out.head);
        let before = out.written;
        let was_clear = out.backlog.is_empty();
        head.clear();
        Prefix::write(header, bytes.len(), blocks.len(), &mut head)?;
        let mut copied = Vec::new();
        for block in blocks {
            let is_by_reference = self.fd_channel.pass(block);
            BlockHeader { len: block.len(), is_by_reference }.write(&mut head);
            if !is_by_reference {
                copied.push(block);
            }
        }
        out.append(&self.memory, &head, |sent| Bytes::copy_from_slice(&head[sent..]));
        out.append(&self.memory, bytes, keep_from);
        for block in copied {
            out.append(&self.memory, block, |sent| Bytes::from_owner(block.clone()).slice(sent..));
        }
        out.head = head;
        if out.written == before && was_clear {
            self.notifier.notify();
        }
        self.publish(before);
        while !self.await_room() {
            self.flush();
        }
        Ok(())
    }

    /// Writes as much of the backlog as fits. Returns whether none is left.
    #[inline]
    pub fn flush(&mut self) -> bool {
        !self.has_backlog() || self.flush_backlog()
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.outgoing.backlog.is_empty()
    }

    fn flush_backlog(&mut self) -> bool {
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

    /// A full ring always notifies, so that a reader which expects nothing need not listen.
    #[inline]
    fn publish(&self, before: u64) {
        let out = &self.outgoing;
        if out.written != before
            && (self.memory.ring(out.direction).written.publish(out.written) || !out.backlog.is_empty())
        {
            self.notifier.notify();
        }
    }

    /// Asks to be notified when the backlog can move. Returns false if it already can.
    #[inline]
    pub fn await_room(&self) -> bool {
        let out = &self.outgoing;
        out.backlog.is_empty() || self.memory.ring(out.direction).read.await_move(out.seen_read)
    }
}

impl Lane {
    /// The next frame, once all of it has arrived.
    ///
    /// # Errors
    /// When the ring holds something else.
    #[inline]
    pub fn receive<H: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<H>>> {
        if self.has_unread() { self.read_frame() } else { Ok(None) }
    }

    /// Most looks at a lane find nothing, and cost only this.
    #[inline]
    pub fn has_unread(&self) -> bool {
        let Incoming { read, end, direction, .. } = self.incoming;
        read != end || self.memory.ring(direction).written.observe() != read
    }

    fn read_frame<H: DeserializeOwned>(&mut self) -> io::Result<Option<Frame<H>>> {
        let ring = self.memory.ring(self.incoming.direction);
        let incoming = &mut self.incoming;
        // Twice, because what was known to be there may be only the start of a frame.
        for _ in 0..2 {
            if incoming.read == incoming.end {
                incoming.end = match ring.written.observe() {
                    end if end == incoming.read => break,
                    end if end.wrapping_sub(incoming.read) <= CAPACITY as u64 => end,
                    _ => {
                        return Err(io::Error::new(
                            io::ErrorKind::InvalidData,
                            "a lane's memory was overwritten",
                        ));
                    }
                };
            }
            let frame = incoming.advance(&self.memory, &self.fd_channel);
            if ring.read.publish(incoming.read) {
                self.notifier.notify();
            }
            if !matches!(frame, Ok(None)) {
                return frame;
            }
        }
        Ok(None)
    }

    /// Asks to be notified when bytes arrive. Returns false if some already have.
    pub fn await_bytes(&self) -> bool {
        self.memory.ring(self.incoming.direction).written.await_move(self.incoming.read)
    }

    /// Withdraws [`Self::await_bytes`], for a reader that is about to poll.
    pub fn stop_awaiting_bytes(&self) {
        self.memory.ring(self.incoming.direction).written.stop_awaiting();
    }
}
