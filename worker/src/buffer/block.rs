//! Immutable bytes that travel beside a message: in shared memory if they are many, and else on the heap.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::{fmt, io};

use super::pool::{self, Blank, Share};

/// Below this, copying is quicker than passing descriptors.
pub(crate) const SHARED_FROM: usize = 32 << 10;

enum Store {
    /// Of words, so that it is aligned for every element.
    Heap(Vec<u64>),
    Shared(Share),
}

/// Clones and slices share the bytes.
#[derive(Clone)]
pub struct Block {
    store: Arc<Store>,
    range: Range<usize>,
}

enum Room {
    Heap(Vec<u64>),
    Shared(Blank),
}

/// A block that is still being written. Its first contents are arbitrary.
pub(crate) struct Draft {
    room: Room,
    len: usize,
}

impl Draft {
    pub fn new(len: usize) -> io::Result<Self> {
        match (len >= SHARED_FROM).then(|| pool::take(len)).flatten() {
            Some(blank) => Ok(Self { room: Room::Shared(blank), len }),
            None => Self::on_heap(len),
        }
    }

    pub fn on_heap(len: usize) -> io::Result<Self> {
        let words = bytemuck::try_zeroed_vec(len.div_ceil(8)).map_err(|()| io::ErrorKind::OutOfMemory)?;
        Ok(Self { room: Room::Heap(words), len })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let all = match &mut self.room {
            Room::Heap(words) => bytemuck::cast_slice_mut(words),
            Room::Shared(blank) => blank.bytes_mut(),
        };
        &mut all[..self.len]
    }

    pub fn filled_with(mut self, bytes: &[u8]) -> Block {
        self.bytes_mut().copy_from_slice(bytes);
        self.finish()
    }

    pub fn finish(self) -> Block {
        let store = match self.room {
            Room::Heap(words) => Store::Heap(words),
            Room::Shared(blank) => Store::Shared(blank.share()),
        };
        Block { store: Arc::new(store), range: 0..self.len }
    }
}

impl Block {
    pub(crate) fn copy_of(bytes: &[u8]) -> io::Result<Self> {
        Ok(Draft::new(bytes.len())?.filled_with(bytes))
    }

    /// `None` if the range is not within the segment.
    pub(crate) fn within(share: Share, range: Range<usize>) -> Option<Self> {
        share.bytes().get(range.clone())?;
        Some(Self { store: Arc::new(Store::Shared(share)), range })
    }

    /// Its segment and its start there, if it is worth passing by reference.
    pub(crate) fn share(&self) -> Option<(&Share, usize)> {
        match &*self.store {
            Store::Shared(share) if self.range.len() >= SHARED_FROM => Some((share, self.range.start)),
            _ => None,
        }
    }

    pub(super) fn slice(&self, start: usize, len: usize) -> Self {
        let start = self.range.start + start;
        Self { store: self.store.clone(), range: start..start + len }
    }

    /// Both as one, if `next` starts where this ends.
    pub(super) fn followed_by(self, next: &Self) -> Option<Self> {
        let is_adjacent = Arc::ptr_eq(&self.store, &next.store) && self.range.end == next.range.start;
        is_adjacent.then(|| Self { range: self.range.start..next.range.end, store: self.store })
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let all = match &*self.store {
            Store::Heap(words) => bytemuck::cast_slice(words),
            Store::Shared(share) => share.bytes(),
        };
        &all[self.range.clone()]
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}
