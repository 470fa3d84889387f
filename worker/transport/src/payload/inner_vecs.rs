//! A `Vec` of numbers inside another value travels as its bytes too, and a stub stands for it in the MessagePack.
//!
//! Such a value is its MessagePack, the bytes of its shorter `Vec`s, and two little-endian `u64`s: the length of the
//! MessagePack, and the number of stubs. A longer `Vec` is a block among its attachments.

use std::cell::{Cell, RefCell};

use rankwise_proto::element::ElementKind;

use super::attachments;
use super::error::CodecError;
use super::numbers::Numbers;
use crate::shm::{Block, SHARED_FROM};

/// Below this many bytes, a stub saves nothing.
const STUBBED_FROM: usize = 256;

/// Each block costs descriptors. Beyond so many, only a `Vec` of [`ALWAYS_A_BLOCK`] bytes gets one.
const MANY_BLOCKS: usize = 16;
const ALWAYS_A_BLOCK: usize = 1 << 20;

/// A stub is a byte string. After this come the kind of its elements, its block or [`NO_BLOCK`], its start and its length.
const OPENING: [u8; 8] = *b"\xffrw\xc1vec\0";
const STUB_LEN: usize = OPENING.len() + 1 + 3 * 8;
const NO_BLOCK: u64 = u64::MAX;

/// MessagePack's markers.
const SHORT_BYTE_STRING: u8 = 0xc4;
const LONG_ARRAY: u8 = 0xdd;

fn damaged() -> CodecError {
    CodecError::new("a `Vec` in it is damaged")
}

/// Those of the value that is being written.
#[derive(Default)]
pub(super) struct Stubbed {
    bytes: RefCell<Vec<u8>>,
    stubs: Cell<u64>,
    blocks: Cell<usize>,
}

impl Stubbed {
    /// Gives the stub, unless the numbers are few.
    pub fn add(&self, Numbers { kind, bytes }: Numbers<'_>) -> Result<Option<[u8; STUB_LEN]>, CodecError> {
        if bytes.len() < STUBBED_FROM {
            return Ok(None);
        }
        let block_from = if self.blocks.get() < MANY_BLOCKS { SHARED_FROM } else { ALWAYS_A_BLOCK };
        let block = (bytes.len() >= block_from)
            .then(|| Block::copy_of(bytes))
            .transpose()
            .map_err(CodecError::new)?;
        let (block, start) = if let Some(index) = block.as_ref().and_then(attachments::attach_block) {
            self.blocks.update(|count| count + 1);
            (index.into(), 0)
        } else {
            let mut all = self.bytes.borrow_mut();
            all.extend_from_slice(bytes);
            (NO_BLOCK, all.len() - bytes.len())
        };
        self.stubs.update(|count| count + 1);
        let mut stub = [kind as u8; STUB_LEN];
        stub[..OPENING.len()].copy_from_slice(&OPENING);
        let place = [block, start as u64, bytes.len() as u64].map(u64::to_le_bytes);
        stub[OPENING.len() + 1..].copy_from_slice(place.as_flattened());
        Ok(Some(stub))
    }

    /// Ends the value whose MessagePack begins at `start`. Returns false, and does nothing, if it has no stub.
    #[inline]
    pub fn finish(self, value: &mut Vec<u8>, start: usize) -> bool {
        if self.stubs.get() == 0 {
            return false;
        }
        let lengths = [(value.len() - start) as u64, self.stubs.get()].map(u64::to_le_bytes);
        value.extend_from_slice(&self.bytes.borrow());
        value.extend_from_slice(lengths.as_flattened());
        true
    }
}

/// A value that is being read, within its [`attachments`].
#[derive(Default)]
pub(super) struct WithStubs<'a> {
    pub message_pack: &'a [u8],
    bytes: &'a [u8],
    stubs: u64,
    /// How many of those a `Vec` has been made from.
    read: Cell<u64>,
}

impl<'a> WithStubs<'a> {
    #[inline]
    pub fn none(message_pack: &'a [u8]) -> Self {
        Self { message_pack, ..Self::default() }
    }

    pub fn open(value: &'a [u8]) -> Result<Self, CodecError> {
        let (rest, stubs) = value.split_last_chunk().ok_or_else(damaged)?;
        let (rest, len) = rest.split_last_chunk().ok_or_else(damaged)?;
        let (message_pack, bytes) =
            rest.split_at_checked(u64::from_le_bytes(*len) as usize).ok_or_else(damaged)?;
        Ok(Self { message_pack, bytes, stubs: u64::from_le_bytes(*stubs), read: Cell::new(0) })
    }

    #[inline]
    pub fn has_stubs(&self) -> bool {
        self.stubs > 0
    }

    #[inline]
    pub fn is_stub(&self, bytes: &[u8]) -> bool {
        self.has_stubs() && bytes.starts_with(&OPENING)
    }

    /// If not, the reader has passed over its failure at one, as an untagged enum may.
    pub fn are_all_read(&self) -> bool {
        self.read.get() == self.stubs
    }

    /// What `make` makes of the stub's numbers. `None` if it is no stub.
    pub fn read<T>(&self, stub: &[u8], make: impl FnOnce(Numbers<'_>) -> Option<T>) -> Option<T> {
        let (&kind, place) = stub.strip_prefix(&OPENING)?.split_first()?;
        let kind = *ElementKind::ALL.get(usize::from(kind))?;
        let [block, start, len] = <[[u8; 8]; 3]>::try_from(place.as_chunks().0).ok()?.map(u64::from_le_bytes);
        let block = if block == NO_BLOCK { None } else { Some(attachments::block(block.try_into().ok()?)?) };
        let bytes = block.as_deref().unwrap_or(self.bytes).get(start as usize..)?.get(..len as usize)?;
        let made = make(Some(Numbers { kind, bytes }).filter(|_| bytes.len().is_multiple_of(kind.size()))?)?;
        self.read.update(|count| count + 1);
        Some(made)
    }

    /// The MessagePack that the value would have had without stubs.
    pub fn expand(&self) -> Result<Vec<u8>, CodecError> {
        let opening = [&[SHORT_BYTE_STRING, STUB_LEN as u8][..], &OPENING].concat();
        let (mut plain, mut rest) = (Vec::new(), self.message_pack);
        self.read.set(0);
        while let Some(at) = rest.windows(opening.len()).position(|window| window == opening) {
            plain.extend_from_slice(&rest[..at]);
            let stub;
            (stub, rest) = rest[at + 2..].split_at_checked(STUB_LEN).ok_or_else(damaged)?;
            let append = |numbers: Numbers<'_>| {
                let mut values = numbers.values();
                plain.push(LONG_ARRAY);
                plain.extend_from_slice(&u32::try_from(values.len()).ok()?.to_be_bytes());
                values.try_for_each(|value| rmpv::encode::write_value(&mut plain, &value)).ok()
            };
            self.read(stub, append).ok_or_else(damaged)?;
        }
        plain.extend_from_slice(rest);
        if self.are_all_read() { Ok(plain) } else { Err(damaged()) }
    }
}
