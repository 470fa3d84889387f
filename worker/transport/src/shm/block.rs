//! Immutable bytes that travel beside a message: in shared memory if they are many, and else on the heap.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::{fmt, io};

use bytemuck::{BoxBytes, Pod};

use super::pool::{self, BlankSegment, SegmentLease};

/// Below this, copying is quicker than passing descriptors.
pub const SHARED_FROM: usize = 32 << 10;

enum Store {
    /// Of words, so that it is aligned for every element.
    Heap(Vec<u64>),
    /// What was a `Vec` of numbers.
    Adopted(BoxBytes),
    Shared(SegmentLease),
}

/// Clones and slices share the bytes.
#[derive(Clone)]
pub struct Block {
    store: Arc<Store>,
    range: Range<usize>,
}

enum DraftStore {
    Heap(Vec<u64>),
    Shared(BlankSegment),
}

/// A block that is still being written. Its first contents are arbitrary.
pub struct Draft {
    store: DraftStore,
    len: usize,
}

impl Draft {
    pub fn new(len: usize) -> io::Result<Self> {
        match (len >= SHARED_FROM).then(|| pool::take(len)).flatten() {
            Some(blank) => Ok(Self { store: DraftStore::Shared(blank), len }),
            None => Self::on_heap(len),
        }
    }

    pub fn on_heap(len: usize) -> io::Result<Self> {
        let words = bytemuck::try_zeroed_vec(len.div_ceil(8)).map_err(|()| io::ErrorKind::OutOfMemory)?;
        Ok(Self { store: DraftStore::Heap(words), len })
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let all = match &mut self.store {
            DraftStore::Heap(words) => bytemuck::cast_slice_mut(words),
            DraftStore::Shared(blank) => blank.bytes_mut(),
        };
        &mut all[..self.len]
    }

    pub fn filled_with(mut self, bytes: &[u8]) -> Block {
        self.bytes_mut().copy_from_slice(bytes);
        self.finish()
    }

    pub fn finish(self) -> Block {
        let store = match self.store {
            DraftStore::Heap(words) => Store::Heap(words),
            DraftStore::Shared(blank) => Store::Shared(blank.into_lease()),
        };
        Block { store: Arc::new(store), range: 0..self.len }
    }
}

impl Block {
    pub fn copy_of(bytes: &[u8]) -> io::Result<Self> {
        Ok(Draft::new(bytes.len())?.filled_with(bytes))
    }

    /// With no copy. It is on the heap, so sending it takes one.
    pub fn adopt<T: Pod>(values: Vec<T>) -> Self {
        let bytes = bytemuck::box_bytes_of(values.into_boxed_slice());
        Self { range: 0..bytes.len(), store: Arc::new(Store::Adopted(bytes)) }
    }

    /// `None` if the range is not within the segment.
    pub fn within(lease: SegmentLease, range: Range<usize>) -> Option<Self> {
        lease.bytes().get(range.clone())?;
        Some(Self { store: Arc::new(Store::Shared(lease)), range })
    }

    /// Its segment and its start there, if it is worth passing by reference.
    pub fn lease(&self) -> Option<(&SegmentLease, usize)> {
        match &*self.store {
            Store::Shared(lease) if self.range.len() >= SHARED_FROM => Some((lease, self.range.start)),
            _ => None,
        }
    }

    pub fn slice(&self, start: usize, len: usize) -> Self {
        let start = self.range.start + start;
        Self { store: self.store.clone(), range: start..start + len }
    }

    /// Both as one, if `next` starts where this ends.
    pub fn followed_by(self, next: &Self) -> Option<Self> {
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
            Store::Adopted(bytes) => &bytes[..],
            Store::Shared(lease) => lease.bytes(),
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
