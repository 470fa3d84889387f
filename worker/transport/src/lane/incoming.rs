//! The reading half of a lane.

use std::io;

use serde::de::DeserializeOwned;

use super::assembly::{Assembly, Source};
use super::fd_channel::FdChannel;
use super::frame::Frame;
use super::memory::{Direction, LaneMemory};
use crate::shm::{Block, Draft};

pub(super) struct Incoming {
    pub(super) direction: Direction,
    pub(super) read: u64,
    /// How far the writer is known to be. Looking again costs a cache miss.
    pub(super) end: u64,
    assembly: Assembly,
}

/// What is known to be in the ring.
struct Unread<'a> {
    memory: &'a LaneMemory,
    fd_channel: &'a FdChannel,
    direction: Direction,
    read: &'a mut u64,
    end: u64,
}

impl Source for Unread<'_> {
    #[inline]
    fn take(&mut self, wanted: usize, sink: &mut dyn FnMut(&[u8])) -> io::Result<bool> {
        let len = wanted.min((self.end - *self.read) as usize);
        self.memory.read(self.direction, *self.read, len, sink);
        *self.read += len as u64;
        Ok(len == wanted)
    }

    fn take_block(&mut self, len: usize) -> io::Result<Block> {
        self.fd_channel.take(len)
    }

    fn draft(&mut self, len: usize) -> io::Result<Option<Draft>> {
        Draft::on_heap(len).map(Some)
    }
}

impl Incoming {
    pub fn new(direction: Direction, max_payload: u64) -> Self {
        Self { direction, read: 0, end: 0, assembly: Assembly::new(max_payload) }
    }

    pub(super) fn advance<H: DeserializeOwned>(
        &mut self,
        memory: &LaneMemory,
        fd_channel: &FdChannel,
    ) -> io::Result<Option<Frame<H>>> {
        let Self { direction, read, end, assembly } = self;
        assembly.advance(&mut Unread { memory, fd_channel, direction: *direction, read, end: *end })
    }
}
