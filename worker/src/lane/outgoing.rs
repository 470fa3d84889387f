//! The writing half of a lane. It never blocks: what does not fit waits in a backlog.

use std::collections::VecDeque;
use std::io;

use bytes::{Buf, Bytes};
use serde::Serialize;

use super::Lane;
use super::frame::{Entry, Prefix};
use super::memory::{CAPACITY, Direction, LaneMemory};
use crate::buffer::Block;
use crate::codec::Payload;

pub(super) struct Outgoing {
    direction: Direction,
    written: u64,
    seen_read: u64,
    backlog: VecDeque<Bytes>,
    head: Vec<u8>,
}

impl Outgoing {
    pub fn new(direction: Direction) -> Self {
        Self { direction, written: 0, seen_read: 0, backlog: VecDeque::new(), head: Vec::new() }
    }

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

    #[inline]
    fn append(&mut self, memory: &LaneMemory, bytes: &[u8], keep_from: impl FnOnce(usize) -> Bytes) {
        let sent = if self.backlog.is_empty() { self.push(memory, bytes) } else { 0 };
        if sent < bytes.len() {
            self.backlog.push_back(keep_from(sent));
        }
    }
}

impl Lane {
    /// Queues a frame, and writes as much of it as fits. If some is left, the doorbell rings when there is room.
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
        let (mut head, before, was_clear) =
            (std::mem::take(&mut out.head), out.written, out.backlog.is_empty());
        head.clear();
        Prefix::write(header, bytes.len(), blocks.len(), &mut head)?;
        let is_copied = |block: &&Block| {
            let is_by_reference = self.hatch.pass(block);
            Entry { len: block.len(), is_by_reference }.write(&mut head);
            !is_by_reference
        };
        let copied: Vec<&Block> = blocks.iter().filter(is_copied).collect();
        out.append(&self.memory, &head, |sent| Bytes::copy_from_slice(&head[sent..]));
        out.append(&self.memory, bytes, keep_from);
        for block in copied {
            out.append(&self.memory, block, |sent| Bytes::from_owner(block.clone()).slice(sent..));
        }
        out.head = head;
        if out.written == before && was_clear {
            self.bell.ring();
        }
        self.publish(before);
        while !self.await_room() {
            self.flush();
        }
        Ok(())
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

    /// A full ring always rings, so that a reader which expects nothing need not listen.
    fn publish(&self, before: u64) {
        let out = &self.outgoing;
        if out.written != before
            && (self.memory.ring(out.direction).written.publish(out.written) || !out.backlog.is_empty())
        {
            self.bell.ring();
        }
    }

    /// Asks for the doorbell when the backlog can move. Returns false if it already can.
    pub fn await_room(&self) -> bool {
        let out = &self.outgoing;
        out.backlog.is_empty() || self.memory.ring(out.direction).read.await_move(out.seen_read)
    }
}
