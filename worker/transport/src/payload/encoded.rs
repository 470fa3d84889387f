//! Encoded arguments and results: values one after another, each behind its lead.

use std::any::{Any, type_name};
use std::collections::HashMap;
use std::sync::Arc;

use rankwise_proto::ids::RemoteId;
use rankwise_proto::messages::relay::BundlePart;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::attachments::{self, AnyHandle, Attachments, MaybeAttachments};
use super::error::CodecError;
use super::fidelity;
use super::from_python;
use super::inline::Inline;
use super::lead::{Encoding, Lead};
use super::msgpack::{decode_value, parse, write_value};
use super::numbers::{self, Numbers};
use crate::shm::{Block, SHARED_FROM};

/// What a block's entry in a frame takes.
const BLOCK_OVERHEAD: u64 = 8;

/// Encoded arguments, or an encoded result. Clones share everything.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    pub inline: Inline,
    attachments: Option<Arc<Attachments>>,
}

impl Payload {
    #[inline]
    pub fn new(inline: impl Into<Inline>, blocks: Vec<Block>) -> Self {
        Self {
            inline: inline.into(),
            attachments: (!blocks.is_empty())
                .then(|| Arc::new(Attachments { blocks, ..Attachments::default() })),
        }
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
    #[inline]
    pub fn size(&self) -> u64 {
        self.inline.len() as u64
            + self.blocks().iter().map(|block| block.len() as u64 + BLOCK_OVERHEAD).sum::<u64>()
    }

    /// Whether both are clones of one payload.
    pub fn is_same(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|payload| payload.attachments.as_ref().map(Arc::as_ptr));
        own == others
            && if let Inline::Few(..) = self.inline {
                self.bytes() == other.bytes()
            } else {
                std::ptr::eq(self.bytes(), other.bytes())
            }
    }

    /// The bytes that are in no block.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.inline
    }

    /// Bytes that are no encoded values. Many go into a block, if there is memory for one.
    pub fn raw(bytes: &[u8]) -> Self {
        let block = (bytes.len() >= SHARED_FROM).then(|| Block::copy_of(bytes).ok()).flatten();
        block.map_or_else(|| bytes.to_vec().into(), |block| Self::new(Vec::new(), vec![block]))
    }

    /// What [`Self::raw`] was given.
    pub fn raw_bytes(&self) -> &[u8] {
        self.blocks().first().map_or(&self.inline, |block| block)
    }

    #[inline]
    pub fn blocks(&self) -> &[Block] {
        self.attachments.as_ref().map_or(&[], |attachments| &attachments.blocks)
    }

    /// What keeps the values that it refers to alive. Handles do not travel; headers carry references in their place.
    #[inline]
    pub fn handles(&self) -> impl Iterator<Item = &AnyHandle> {
        self.attachments.iter().flat_map(|attachments| attachments.handles.values())
    }

    /// Adds a handle that this end made of a reference in the header.
    pub fn attach_handle(&mut self, id: RemoteId, handle: AnyHandle) {
        Arc::make_mut(self.attachments.get_or_insert_default()).handles.insert(id, handle);
    }

    /// The bundle, and the place of each.
    pub fn bundle<'a>(payloads: impl Iterator<Item = &'a Self>) -> (Self, Vec<BundlePart>) {
        let mut bytes = Vec::new();
        let mut blocks = Vec::new();
        let mut starts = HashMap::new();
        let mut indices = HashMap::new();
        let part = |payload: &Self| {
            let own = payload.bytes();
            let start = *starts.entry(std::ptr::from_ref(own)).or_insert_with(|| {
                bytes.extend_from_slice(own);
                bytes.len() - own.len()
            });
            let index = |block: &Block| {
                *indices.entry(&raw const block[..]).or_insert_with(|| {
                    blocks.push(block.clone());
                    blocks.len() - 1
                })
            };
            BundlePart {
                bytes: start..start + own.len(),
                blocks: payload.blocks().iter().map(index).collect(),
            }
        };
        let parts = payloads.map(part).collect();
        (Self::new(bytes, blocks), parts)
    }

    /// One payload of this bundle. `None` if the place is not within it.
    pub fn unbundle(&self, part: &BundlePart) -> Option<Self> {
        self.bytes().get(part.bytes.clone())?;
        let blocks =
            part.blocks.iter().map(|&index| self.blocks().get(index).cloned()).collect::<Option<_>>()?;
        Some(Self::new(Inline::Many(self.inline.part(part.bytes.clone())), blocks))
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Self { inline: bytes.into(), attachments: None }
    }
}

/// Builds a [`Payload`].
#[derive(Debug, Default)]
pub struct Encoder {
    bytes: Vec<u8>,
    attachments: MaybeAttachments,
}

impl Encoder {
    /// Appends a value.
    ///
    /// # Errors
    /// When the value would not arrive unchanged.
    pub fn put<T: Serialize + 'static>(&mut self, value: &T) -> Result<(), CodecError> {
        if Numbers::are::<T>() {
            return self.put_vec(value);
        }
        self.put_message_pack(&|| fidelity::check(value), &|bytes| write_value(value, bytes))
    }

    fn put_vec(&mut self, numbers: &dyn Any) -> Result<(), CodecError> {
        self.put_numbers(Numbers::of(numbers).expect("it should be a `Vec` of numbers"))
    }

    /// It is not generic, so that a user's crate compiles only the two steps that are.
    fn put_message_pack(
        &mut self,
        check: &dyn Fn() -> Result<(), CodecError>,
        write: &dyn Fn(&mut Vec<u8>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        attachments::with(None, check).0?;
        self.put_written(Encoding::MessagePack, write)
    }

    /// Appends a Python value. `write` appends its bytes, and may make [`attachments`].
    ///
    /// # Errors
    /// When `write` fails.
    pub fn put_pickle(
        &mut self,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        self.put_written(Encoding::Pickle, write)
    }

    /// Appends a Python value that Rust can read. `make` may make [`attachments`].
    ///
    /// # Errors
    /// When `make` fails.
    pub fn put_from_python(
        &mut self,
        make: impl FnOnce() -> Result<rmpv::Value, CodecError>,
    ) -> Result<(), CodecError> {
        let write = |into: &mut Vec<u8>| rmpv::encode::write_value(into, &make()?).map_err(CodecError::new);
        self.put_written(Encoding::FromPython, write)
    }

    fn put_written(
        &mut self,
        encoding: Encoding,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        let start = self.begin_value();
        let (written, attachments) = attachments::with(None, || write(&mut self.bytes));
        written?;
        self.end_value(encoding, start, attachments)
    }

    /// Appends to each encoder the next so many items of a `Vec` of numbers, which saves cutting it first.
    /// `None` if `value` is anything else.
    pub fn deal_numbers(
        value: &dyn Any,
        sizes: &[usize],
        encoders: &mut [Self],
    ) -> Option<Result<(), CodecError>> {
        let Numbers { kind, bytes: mut rest } = Numbers::of(value)?;
        let width = rest.len().checked_div(sizes.iter().sum())?;
        for (encoder, size) in encoders.iter_mut().zip(sizes) {
            if let Err(cause) = encoder.put_numbers(Numbers { kind, bytes: rest.split_off(..size * width)? })
            {
                return Some(Err(cause));
            }
        }
        Some(Ok(()))
    }

    /// Appends a large `Vec` of numbers by emptying it, which saves a copy on the way to a file. Returns false, and
    /// does nothing, if `value` is anything else.
    pub fn move_numbers(&mut self, value: &mut dyn Any) -> bool {
        let Some((kind, block)) = numbers::take_large(value) else { return false };
        let lead = Lead { encoding: Encoding::Numbers(kind), inline_len: None, blocks: 1 };
        self.bytes.extend_from_slice(&lead.to_bytes());
        self.attachments.get_or_insert_default().blocks.push(block);
        true
    }

    /// Leaves room for a lead, and gives where that starts.
    #[inline]
    fn begin_value(&mut self) -> usize {
        let start = self.bytes.len();
        self.bytes.reserve(64);
        self.bytes.extend_from_slice(&[0; Lead::LEN]);
        start
    }

    fn put_numbers(&mut self, Numbers { kind, bytes }: Numbers<'_>) -> Result<(), CodecError> {
        let start = self.begin_value();
        let mut lead = Lead { encoding: Encoding::Numbers(kind), inline_len: None, blocks: 0 };
        if bytes.len() >= SHARED_FROM {
            self.attachments
                .get_or_insert_default()
                .blocks
                .push(Block::copy_of(bytes).map_err(CodecError::new)?);
            lead.blocks = 1;
        } else {
            self.bytes.extend_from_slice(bytes);
            lead.inline_len = Some(bytes.len());
        }
        self.bytes[start..][..Lead::LEN].copy_from_slice(&lead.to_bytes());
        Ok(())
    }

    /// Ends the value that has been written behind the lead at `start`.
    fn end_value(
        &mut self,
        encoding: Encoding,
        start: usize,
        mut attachments: MaybeAttachments,
    ) -> Result<(), CodecError> {
        let encoded = &self.bytes[start + Lead::LEN..];
        let mut lead = Lead { encoding, inline_len: Some(encoded.len()), blocks: 0 };
        if encoded.len() >= SHARED_FROM {
            attachments
                .get_or_insert_default()
                .blocks
                .push(Block::copy_of(encoded).map_err(CodecError::new)?);
            self.bytes.truncate(start + Lead::LEN);
            self.bytes.shrink_to_fit();
            lead.inline_len = None;
        }
        if let Some(attachments) = attachments {
            lead.blocks = attachments.blocks.len() as u32;
            self.attach(&attachments);
        }
        self.bytes[start..][..Lead::LEN].copy_from_slice(&lead.to_bytes());
        Ok(())
    }

    /// Appends values that were encoded before.
    pub fn append(&mut self, encoded: &Payload) {
        self.bytes.extend_from_slice(&encoded.inline);
        if let Some(attachments) = &encoded.attachments {
            self.attach(attachments);
        }
    }

    fn attach(&mut self, more: &Attachments) {
        let attachments = self.attachments.get_or_insert_default();
        attachments.blocks.extend_from_slice(&more.blocks);
        attachments.handles.extend(more.handles.clone());
    }

    /// The values so far.
    #[inline]
    pub fn finish(self) -> Payload {
        Payload { inline: self.bytes.into(), attachments: self.attachments.map(Arc::from) }
    }
}

/// A value, for a reader that knows no types.
pub enum Untyped<'a> {
    /// What [`Encoder::put_pickle`] wrote.
    Pickle(&'a [u8]),
    MessagePack(rmpv::Value),
    /// A `Vec` of them.
    Numbers(Numbers<'a>),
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
    #[inline]
    pub fn new(payload: Payload) -> Self {
        Self { payload, bytes_read: 0, blocks_read: 0 }
    }

    /// The next value. With the last, the payload is let go, so that a long call pins only what it uses.
    ///
    /// # Errors
    /// When the bytes are not a `T`.
    pub fn take<T: DeserializeOwned + 'static>(&mut self) -> Result<T, CodecError> {
        let mut value: Option<T> = None;
        self.take_into(&mut value, type_name::<T>(), |slot, bytes| {
            let slot = slot.downcast_mut::<Option<T>>().expect("it should be the same slot");
            decode_value(bytes).map(|value| *slot = Some(value))
        })?;
        Ok(value.expect("it should have been filled"))
    }

    /// `slot` is an `Option` of the type `name`. It is not generic, so that a user's crate compiles only `decode`.
    fn take_into(
        &mut self,
        slot: &mut dyn Any,
        name: &str,
        decode: fn(&mut dyn Any, &[u8]) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        let (lead, bytes, blocks) = self.peek()?;
        let value = match lead.encoding {
            Encoding::Numbers(kind) => Numbers { kind, bytes }.fill(slot, name),
            Encoding::MessagePack => attachments::with(self.attachments(blocks), || decode(slot, bytes)).0,
            Encoding::Pickle => Err(CodecError::new("it is a pickle, which only Python can read")),
            Encoding::FromPython => Err(CodecError::new("it is a Python value, and a Rust one was expected")),
        };
        self.pass(lead);
        value
    }

    /// As [`Self::take`], for a value that may be Python's. It is apart so that other programs need not compile it.
    ///
    /// # Errors
    /// When the value is no `T`.
    pub fn take_from_any_language<T: DeserializeOwned + 'static>(&mut self) -> Result<T, CodecError> {
        let (lead, bytes, blocks) = self.peek()?;
        if lead.encoding != Encoding::FromPython {
            return self.take();
        }
        let value = attachments::with(self.attachments(blocks), || from_python::read(&parse(bytes)?)).0;
        self.pass(lead);
        value
    }

    /// Whether there is a next value, and Python wrote it for Rust.
    pub fn is_at_value_from_python(&self) -> bool {
        self.peek().is_ok_and(|(lead, ..)| lead.encoding == Encoding::FromPython)
    }

    /// Whether there is a next value, and it is a pickle.
    pub fn is_at_pickle(&self) -> bool {
        !self.is_at_end() && self.peek().is_ok_and(|(lead, ..)| lead.encoding == Encoding::Pickle)
    }

    /// How many values are unread. A damaged one counts as the last.
    pub fn values_left(&self) -> usize {
        let mut unread = self.payload.inline.get(self.bytes_read..).unwrap_or_default();
        let mut count = 0;
        while !unread.is_empty() {
            count += 1;
            let Some((lead, rest)) = unread.split_first_chunk() else { break };
            let Ok(lead) = Lead::from_bytes(*lead) else { break };
            unread = rest.get(lead.inline_len.unwrap_or(0)..).unwrap_or_default();
        }
        count
    }

    pub fn is_at_end(&self) -> bool {
        self.bytes_read >= self.payload.inline.len()
    }

    /// The values that have not been read.
    pub fn into_unread(self) -> Payload {
        let Self { payload, bytes_read, blocks_read } = self;
        let bytes = payload.inline.get(bytes_read..).unwrap_or_default();
        let blocks = payload.blocks().get(blocks_read..).unwrap_or_default().to_vec();
        let handles = payload.attachments.as_ref().map(|all| all.handles.clone()).unwrap_or_default();
        Payload {
            inline: Inline::copy_of(bytes),
            attachments: Some(Arc::new(Attachments { blocks, handles })),
        }
    }

    /// What `read` makes of the next value. It can look up the value's [`attachments`].
    ///
    /// # Errors
    /// When the value is damaged, or `read` fails.
    pub fn take_untyped<T>(
        &mut self,
        read: impl FnOnce(Untyped<'_>) -> Result<T, CodecError>,
    ) -> Result<T, CodecError> {
        let (lead, bytes, blocks) = self.peek()?;
        let untyped = match lead.encoding {
            Encoding::Pickle => Ok(Untyped::Pickle(bytes)),
            Encoding::MessagePack | Encoding::FromPython => parse(bytes).map(Untyped::MessagePack),
            Encoding::Numbers(kind) => Ok(Untyped::Numbers(Numbers { kind, bytes })),
        };
        let value = attachments::with(self.attachments(blocks), || read(untyped?)).0;
        self.pass(lead);
        value
    }

    /// Of the value that has these blocks.
    #[inline]
    fn attachments(&self, blocks: &[Block]) -> MaybeAttachments {
        let all = self.payload.attachments.as_ref()?;
        Some(Box::new(Attachments { blocks: blocks.to_vec(), handles: all.handles.clone() }))
    }

    /// Moves on from the value with this lead.
    #[inline]
    fn pass(&mut self, lead: Lead) {
        self.bytes_read += Lead::LEN + lead.inline_len.unwrap_or(0);
        self.blocks_read += lead.blocks as usize;
        if self.is_at_end() {
            self.payload = Payload::default();
        }
    }

    /// The next value's lead, bytes and blocks.
    #[inline]
    fn peek(&self) -> Result<(Lead, &[u8], &[Block]), CodecError> {
        let too_short = || CodecError::new("the message ends too early");
        let unread = self.payload.inline.get(self.bytes_read..).unwrap_or_default();
        let (lead, rest) = unread.split_first_chunk().ok_or_else(too_short)?;
        let lead = Lead::from_bytes(*lead)?;
        let unread_blocks = self.payload.blocks().get(self.blocks_read..).unwrap_or_default();
        let blocks = unread_blocks.get(..lead.blocks as usize).ok_or_else(too_short)?;
        let bytes = match lead.inline_len {
            Some(len) => rest.get(..len),
            None => blocks.last().map(|block| &block[..]),
        };
        Ok((lead, bytes.ok_or_else(too_short)?, blocks))
    }
}
