//! Puts a frame together from bytes that arrive in pieces. It is given out only when all of it is there.

use std::collections::VecDeque;
use std::io;

use serde::de::DeserializeOwned;

use super::frame::{BlockHeader, Frame, Prefix};
use crate::payload::{FEW, Inline, Payload};
use crate::shm::{Block, Draft};

pub(super) trait Source {
    /// Passes on up to `wanted` bytes, and tells whether that was all.
    fn take(&mut self, wanted: usize, sink: &mut dyn FnMut(&[u8])) -> io::Result<bool>;

    /// The next block that has come by reference.
    fn take_block(&mut self, len: usize) -> io::Result<Block>;

    /// Room for a block that comes as bytes. `None` if that is not ready yet.
    fn draft(&mut self, len: usize) -> io::Result<Option<Draft>>;
}

/// The parts of the frame that is arriving, in their order.
pub(super) struct Assembly {
    max_payload: u64,
    prefix: Option<Prefix>,
    head: Vec<u8>,
    table: Option<VecDeque<BlockHeader>>,
    bytes: Vec<u8>,
    blocks: Vec<Block>,
    draft: Option<(Draft, usize)>,
}

#[inline]
fn fill(source: &mut impl Source, part: &mut Vec<u8>, len: usize) -> io::Result<bool> {
    source.take(len - part.len(), &mut |piece| part.extend_from_slice(piece))
}

impl Assembly {
    pub fn new(max_payload: u64) -> Self {
        Self {
            max_payload,
            prefix: None,
            head: vec![],
            table: None,
            bytes: vec![],
            blocks: vec![],
            draft: None,
        }
    }

    pub fn advance<H: DeserializeOwned>(&mut self, source: &mut impl Source) -> io::Result<Option<Frame<H>>> {
        let Some((lengths, payload)) = self.take_payload(source)? else { return Ok(None) };
        let header = lengths.parse(&self.head);
        self.head.clear();
        Ok(Some(Frame { header: header?, payload }))
    }

    /// It leaves the header in `head`.
    fn take_payload(&mut self, source: &mut impl Source) -> io::Result<Option<(Prefix, Payload)>> {
        if self.prefix.is_none()
            && fill(source, &mut self.head, Prefix::LEN)?
            && let Some(lengths) = self.head.first_chunk()
        {
            let len = self.prefix.insert(Prefix::read(lengths, self.max_payload)?).bytes;
            self.bytes.try_reserve_exact(len).map_err(|_| io::ErrorKind::OutOfMemory)?;
            self.head.clear();
        }
        let Some(lengths) = self.prefix else { return Ok(None) };
        let is_whole = fill(source, &mut self.head, lengths.head())?
            && fill(source, &mut self.bytes, lengths.bytes)?
            && (lengths.blocks == 0 || self.take_blocks(lengths, source)?);
        if !is_whole {
            return Ok(None);
        }
        self.prefix = None;
        let bytes = &mut self.bytes;
        let inline = if bytes.len() <= FEW { Inline::copy_of(bytes) } else { std::mem::take(bytes).into() };
        bytes.clear();
        Ok(Some((lengths, Payload::new(inline, std::mem::take(&mut self.blocks)))))
    }

    /// Returns whether all are there.
    fn take_blocks(&mut self, lengths: Prefix, source: &mut impl Source) -> io::Result<bool> {
        let entries = match &mut self.table {
            Some(rest) => rest,
            table @ None => table.insert(lengths.table(&self.head, self.max_payload)?.into()),
        };
        while let Some(&BlockHeader { len, is_by_reference }) = entries.front() {
            if is_by_reference {
                self.blocks.push(source.take_block(len)?);
            } else {
                if self.draft.is_none() {
                    self.draft = source.draft(len)?.map(|draft| (draft, 0));
                }
                let Some((draft, done)) = &mut self.draft else { return Ok(false) };
                let is_whole = source.take(len - *done, &mut |piece| {
                    draft.bytes_mut()[*done..][..piece.len()].copy_from_slice(piece);
                    *done += piece.len();
                })?;
                let Some((draft, _)) = self.draft.take_if(|_| is_whole) else { return Ok(false) };
                self.blocks.push(draft.finish());
            }
            entries.pop_front();
        }
        self.table = None;
        Ok(true)
    }
}
