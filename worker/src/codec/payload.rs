//! Encoded arguments and results: values one after another, each behind its length and its number of blocks.

use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::luggage::{self, Luggage};
use super::{CodecError, decode_value, fidelity, numbers, write_value};
use crate::buffer::{Block, SHARED_FROM};
use crate::remote::Hold;

const LEAD: usize = 12;
/// In place of a length, for a value that is the last of its blocks. So a long value is copied once, however many
/// ranks and chunks it goes to.
const IN_BLOCK: u64 = u64::MAX;
/// What a block's entry in a frame takes.
const BLOCK_OVERHEAD: u64 = 8;

/// Encoded arguments, or an encoded result. Clones share everything.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    inline: Bytes,
    luggage: Option<Arc<Luggage>>,
}

impl Payload {
    pub(crate) fn new(inline: Vec<u8>, blocks: Vec<Block>) -> Self {
        Self::with(inline, Luggage { blocks, ..Luggage::default() })
    }

    fn with(inline: Vec<u8>, luggage: Luggage) -> Self {
        let is_light = luggage.blocks.is_empty() && luggage.holds.is_empty();
        Self { inline: inline.into(), luggage: (!is_light).then(|| Arc::new(luggage)) }
    }

    /// Encodes one value.
    ///
    /// # Errors
    /// When the value would not arrive unchanged.
    pub fn of<T: Serialize + 'static>(value: &T) -> Result<Self, CodecError> {
        let mut encoder = Encoder::default();
        encoder.put(value)?;
        Ok(encoder.finish())
    }

    /// Decodes the only value.
    ///
    /// # Errors
    /// When the bytes are not a `T`.
    pub fn value<T: DeserializeOwned + 'static>(&self) -> Result<T, CodecError> {
        Decoder::new(self.clone()).take()
    }

    /// The size that counts against `max_message`.
    pub fn size(&self) -> u64 {
        self.inline.len() as u64
            + self.blocks().iter().map(|block| block.len() as u64 + BLOCK_OVERHEAD).sum::<u64>()
    }

    /// Whether both are clones of one payload.
    pub fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(&raw const self.inline[..], &raw const other.inline[..])
    }

    /// The bytes that are in no block.
    pub fn bytes(&self) -> &Bytes {
        &self.inline
    }

    pub(crate) fn blocks(&self) -> &[Block] {
        self.luggage.as_ref().map_or(&[], |luggage| &luggage.blocks)
    }

    /// What keeps the values that it refers to alive. Holds do not travel; headers carry claims in their place.
    pub fn holds(&self) -> impl Iterator<Item = &Arc<Hold>> {
        self.luggage.iter().flat_map(|luggage| luggage.holds.values())
    }

    /// Adds the holds that this end made of the claims.
    pub fn hold(&mut self, holds: impl IntoIterator<Item = Arc<Hold>>) {
        for hold in holds {
            Arc::make_mut(self.luggage.get_or_insert_default()).holds.insert(hold.id(), hold);
        }
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Self { inline: bytes.into(), luggage: None }
    }
}

/// Builds a [`Payload`].
#[derive(Debug, Default)]
pub struct Encoder {
    bytes: Vec<u8>,
    luggage: Luggage,
}

impl Encoder {
    /// Appends a value.
    ///
    /// # Errors
    /// When the value would not arrive unchanged.
    pub fn put<T: Serialize + 'static>(&mut self, value: &T) -> Result<(), CodecError> {
        let (start, blocks) = (self.bytes.len(), self.luggage.blocks.len());
        self.bytes.reserve(64);
        self.bytes.extend_from_slice(&[0; LEAD]);
        let numbers = numbers::bytes_of(value);
        if numbers.is_none() {
            luggage::with(Luggage::default(), || fidelity::check(value)).0?;
            let (written, luggage) =
                luggage::with(Luggage::default(), || write_value(value, &mut self.bytes));
            written?;
            self.luggage.blocks.extend(luggage.blocks);
            self.luggage.holds.extend(luggage.holds);
        }
        let encoded = numbers.unwrap_or(&self.bytes[start + LEAD..]);
        let mut len = encoded.len() as u64;
        if encoded.len() >= SHARED_FROM {
            self.luggage.blocks.push(Block::copy_of(encoded).map_err(CodecError::new)?);
            self.bytes.truncate(start + LEAD);
            self.bytes.shrink_to_fit();
            len = IN_BLOCK;
        } else if let Some(numbers) = numbers {
            self.bytes.extend_from_slice(numbers);
        }
        let blocks = (self.luggage.blocks.len() - blocks) as u32;
        self.bytes[start..start + 8].copy_from_slice(&len.to_le_bytes());
        self.bytes[start + 8..start + LEAD].copy_from_slice(&blocks.to_le_bytes());
        Ok(())
    }

    /// Appends values that were encoded before.
    pub fn append(&mut self, encoded: &Payload) {
        self.bytes.extend_from_slice(&encoded.inline);
        self.luggage.blocks.extend_from_slice(encoded.blocks());
        self.luggage.holds.extend(encoded.holds().map(|hold| (hold.id(), hold.clone())));
    }

    /// The values so far.
    pub fn finish(self) -> Payload {
        Payload::with(self.bytes, self.luggage)
    }
}

/// Reads a [`Payload`]'s values in order.
#[derive(Debug, Default)]
pub struct Decoder {
    payload: Payload,
    bytes_read: usize,
    blocks_read: usize,
}

impl Decoder {
    /// Starts at the first value.
    pub fn new(payload: Payload) -> Self {
        Self { payload, bytes_read: 0, blocks_read: 0 }
    }

    /// The next value. With the last, the payload is let go, so that a long call pins only what it uses.
    ///
    /// # Errors
    /// When the bytes are not a `T`.
    pub fn take<T: DeserializeOwned + 'static>(&mut self) -> Result<T, CodecError> {
        let body = &self.payload.inline[..];
        let next = || {
            let (len, rest) = body.get(self.bytes_read..)?.split_first_chunk()?;
            let (count, rest) = rest.split_first_chunk()?;
            let blocks =
                self.payload.blocks().get(self.blocks_read..)?.get(..u32::from_le_bytes(*count) as usize)?;
            match u64::from_le_bytes(*len) {
                IN_BLOCK => Some((&blocks.last()?[..], 0, blocks)),
                len => rest.get(..usize::try_from(len).ok()?).map(|bytes| (bytes, bytes.len(), blocks)),
            }
        };
        let (bytes, inline, blocks) = next().ok_or_else(|| CodecError::new("the message ends too early"))?;
        let value = numbers::from_bytes(bytes).map(Ok).unwrap_or_else(|| {
            let holds =
                self.payload.luggage.as_ref().map(|luggage| luggage.holds.clone()).unwrap_or_default();
            luggage::with(Luggage { blocks: blocks.to_vec(), holds }, || decode_value(bytes)).0
        });
        (self.bytes_read, self.blocks_read) =
            (self.bytes_read + LEAD + inline, self.blocks_read + blocks.len());
        if self.bytes_read == body.len() {
            self.payload = Payload::default();
        }
        value
    }
}
