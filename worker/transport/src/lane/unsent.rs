//! The frames that wait to be written to a stream. Small ones are joined, and large parts are not copied.

use std::collections::VecDeque;
use std::io;

use bytes::Bytes;
use serde::Serialize;

use super::frame::{BlockHeader, Prefix, STREAM_BUFFER};
use crate::payload::Payload;

#[derive(Default)]
pub(super) struct Unsent {
    parts: VecDeque<Bytes>,
    /// What follows the parts.
    tail: Vec<u8>,
    size_of_parts: usize,
}

impl Unsent {
    pub fn size(&self) -> usize {
        self.size_of_parts + self.tail.len()
    }

    pub fn push<H: Serialize>(&mut self, header: &H, payload: &Payload) -> io::Result<()> {
        let (bytes, blocks, start) = (payload.bytes(), payload.blocks(), self.tail.len());
        Prefix::write(header, bytes.len(), blocks.len(), &mut self.tail)
            .inspect_err(|_| self.tail.truncate(start))?;
        for block in blocks {
            BlockHeader { len: block.len(), is_by_reference: false }.write(&mut self.tail);
        }
        self.append(bytes, || payload.inline.part(0..bytes.len()));
        for block in blocks {
            self.append(block, || Bytes::from_owner(block.clone()));
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8], shared: impl FnOnce() -> Bytes) {
        if bytes.len() < STREAM_BUFFER {
            return self.tail.extend_from_slice(bytes);
        }
        self.end_tail();
        self.size_of_parts += bytes.len();
        self.parts.push_back(shared());
    }

    fn end_tail(&mut self) {
        if !self.tail.is_empty() {
            self.size_of_parts += self.tail.len();
            self.parts.push_back(std::mem::take(&mut self.tail).into());
        }
    }

    /// Up to `limit` of the first bytes.
    pub fn take(&mut self, limit: usize) -> Option<Bytes> {
        if self.parts.is_empty() {
            self.end_tail();
        }
        let first = self.parts.front_mut()?;
        let taken = if first.len() > limit { first.split_to(limit) } else { self.parts.pop_front()? };
        self.size_of_parts -= taken.len();
        Some(taken)
    }
}
