//! The lane: how calls reach a worker and replies leave it.
//!
//! A lane is a ring of shared memory in each direction, a doorbell, and a hatch for buffers. The other end is the
//! driver if that is on the same machine, and else the agent.

mod bell;
mod frame;
mod hatch;
mod incoming;
mod marks;
mod memory;
mod outgoing;
mod patience;
mod ring;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, atomic};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

pub use self::bell::{Bell, Doorbell};
pub use self::frame::{Frame, STREAM_BUFFER, write_frames};
use self::hatch::Hatch;
use self::incoming::Incoming;
pub use self::marks::{Marks, Signal};
use self::memory::Direction;
pub use self::memory::LaneMemory;
use self::outgoing::Outgoing;
pub use self::patience::{Patience, Spell};
use crate::ids::CallId;

/// One end of a lane, as descriptors that can go to another process.
#[derive(Debug)]
pub struct LaneEnd {
    bell: OwnedFd,
    hatch: OwnedFd,
    memory: OwnedFd,
}

impl LaneEnd {
    /// The caller's end and the worker's end of a new lane.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (bells, memory) = (UnixStream::pair()?, LaneMemory::create()?);
        let hatches =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let near = Self { bell: bells.0.into(), hatch: hatches.0, memory: memory.try_clone()? };
        Ok((near, Self { bell: bells.1.into(), hatch: hatches.1, memory }))
    }

    /// The descriptors to send.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.bell.as_fd(), self.hatch.as_fd(), self.memory.as_fd()]
    }

    /// Takes the next three received descriptors.
    ///
    /// # Errors
    /// When there are fewer.
    pub fn from_descriptors(descriptors: &mut impl Iterator<Item = OwnedFd>) -> io::Result<Self> {
        let mut next =
            || descriptors.next().ok_or_else(|| io::Error::other("a lane's descriptors are missing"));
        Ok(Self { bell: next()?, hatch: next()?, memory: next()? })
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
            bell: Bell(Arc::new(self.bell.into())),
            hatch: Hatch::new(self.hatch),
            outgoing: Outgoing::new(sends),
            incoming: Incoming::new(receives, max_payload),
        })
    }
}

/// An open end of a lane. No method blocks.
pub struct Lane {
    memory: Arc<LaneMemory>,
    bell: Bell,
    hatch: Hatch,
    outgoing: Outgoing,
    incoming: Incoming,
}

impl Lane {
    /// The shared memory, for the marks.
    pub fn memory(&self) -> &Arc<LaneMemory> {
        &self.memory
    }

    /// This end's doorbell.
    pub fn bell(&self) -> &Bell {
        &self.bell
    }

    /// Moves the backlog on, and asks for the doorbell. Returns false if there is more to do already.
    pub fn settle(&mut self) -> bool {
        self.flush();
        self.await_room() & self.await_bytes()
    }

    /// Tells the worker something about a call, past whatever is in the ring. For [`Signal::Halt`], returns how many
    /// items the stream has begun.
    pub fn signal(&self, call: CallId, signal: Signal) -> u64 {
        let begun = self.memory.marks(call).set(call.to_bits(), signal);
        if !matches!(signal, Signal::Open | Signal::Cancel) {
            self.bell.ring();
        }
        begun
    }
}

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;
