//! The reading half of a lane. A frame is given out only when all of it has arrived.

use std::collections::VecDeque;
use std::io;

use serde::de::DeserializeOwned;

use super::fd_channel::FdChannel;
use super::frame::{BlockHeader, Frame, Prefix};
use super::memory::{Direction, LaneMemory};
use crate::payload::{FEW, Inline, Payload};
use crate::shm::{Block, Draft};

pub(super) struct Incoming {
    pub(super) direction: Direction,
    pub(super) read: u64,
    /// How far the writer is known to be. Looking again costs a cache miss.
    pub(super) end: u64,
    max_payload: u64,
    /// The parts of the frame that is arriving, in their order.
    prefix: Option<Prefix>,
    head: Vec<u8>,
    table: Option<VecDeque<BlockHeader>>,
    bytes: Vec<u8>,
    blocks: Vec<Block>,
    draft: Option<(Draft, usize)>,
}

impl Incoming {
    pub fn new(direction: Direction, max_payload: u64) -> Self {
        Self {
            direction,
            read: 0,
            end: 0,
            max_payload,
            prefix: None,
            head: vec![],
            table: None,
            bytes: vec![],
            blocks: vec![],
            draft: None,
        }
    }

    pub(super) fn advance<H: DeserializeOwned>(
        &mut self,
        memory: &LaneMemory,
        fd_channel: &FdChannel,
    ) -> io::Result<Option<Frame<H>>> {
        let Self { direction, read, end, max_payload, prefix, head, table, bytes, blocks, draft } = self;
        // Passes on up to `wanted` bytes, and tells whether that was all.
        let mut take = |wanted: usize, sink: &mut dyn FnMut(&[u8])| {
            let len = wanted.min((*end - *read) as usize);
            memory.read(*direction, *read, len, sink);
            *read += len as u64;
            len == wanted
        };
        let mut fill = |part: &mut Vec<u8>, len: usize| {
            take(len - part.len(), &mut |piece| part.extend_from_slice(piece))
        };

        if prefix.is_none()
            && fill(head, Prefix::LEN)
            && let Some(lengths) = head.first_chunk()
        {
            let len = prefix.insert(Prefix::read(lengths, *max_payload)?).bytes;
            bytes.try_reserve_exact(len).map_err(|_| io::ErrorKind::OutOfMemory)?;
            head.clear();
        }
        let Some(lengths) = prefix.filter(|prefix| fill(head, prefix.head()) && fill(bytes, prefix.bytes))
        else {
            return Ok(None);
        };
        let mut entries = match table.take() {
            Some(rest) => rest,
            None if lengths.blocks == 0 => VecDeque::new(),
            None => lengths.table(head, *max_payload)?.into(),
        };
        while let Some(&BlockHeader { len, is_by_reference }) = entries.front() {
            if is_by_reference {
                blocks.push(fd_channel.take(len)?);
            } else {
                let (mut block, mut done) =
                    draft.take().map_or_else(|| Draft::on_heap(len).map(|block| (block, 0)), Ok)?;
                let is_whole = take(len - done, &mut |piece| {
                    block.bytes_mut()[done..][..piece.len()].copy_from_slice(piece);
                    done += piece.len();
                });
                if !is_whole {
                    *draft = Some((block, done));
                    *table = Some(entries);
                    return Ok(None);
                }
                blocks.push(block.finish());
            }
            entries.pop_front();
        }
        let header = lengths.parse(head);
        head.clear();
        *prefix = None;
        let inline = if bytes.len() <= FEW { Inline::copy_of(bytes) } else { std::mem::take(bytes).into() };
        bytes.clear();
        Ok(Some(Frame { header: header?, payload: Payload::new(inline, std::mem::take(blocks)) }))
    }
}
