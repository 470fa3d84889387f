//! Reads a payload's values.

use std::any::{Any, type_name};
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::attachments::{self, Attachments, MaybeAttachments};
use super::encoded::Payload;
use super::error::CodecError;
use super::from_python;
use super::inline::Inline;
use super::inner_vecs::WithStubs;
use super::lead::{Encoding, Lead};
use super::msgpack::{parse, read_value};
use super::numbers::Numbers;
use crate::shm::Block;

impl Payload {
    /// Decodes the only value.
    ///
    /// # Errors
    /// When the bytes are not a `T`.
    pub fn value<T: DeserializeOwned + 'static>(&self) -> Result<T, CodecError> {
        Decoder::new(self.clone()).take()
    }
}

/// A value, for a reader that knows no types.
pub enum Untyped<'a> {
    /// What [`Encoder::put_pickle`](super::Encoder::put_pickle) wrote.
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
        self.take_into(&mut value, type_name::<T>(), |slot, encoded| {
            let slot = slot.downcast_mut::<Option<T>>().expect("it should be the same slot");
            read_value(encoded).map(|value| *slot = Some(value))
        })?;
        Ok(value.expect("it should have been filled"))
    }

    /// `slot` is an `Option` of the type `name`. It is not generic, so that a user's crate compiles only `decode`.
    fn take_into(
        &mut self,
        slot: &mut dyn Any,
        name: &str,
        decode: fn(&mut dyn Any, &WithStubs<'_>) -> Result<(), CodecError>,
    ) -> Result<(), CodecError> {
        let (lead, bytes, blocks) = self.peek()?;
        let value = match lead.encoding {
            Encoding::Numbers(kind) => Numbers { kind, bytes }.fill(slot, name),
            Encoding::MessagePack => {
                attachments::with(self.attachments(blocks), || decode(slot, &WithStubs::none(bytes))).0
            }
            Encoding::WithStubs => {
                let read = || {
                    let value = WithStubs::open(bytes)?;
                    if decode(slot, &value).is_ok() && value.are_all_read() {
                        return Ok(());
                    }
                    // The type has another sequence there, or has serde keep the value for `flatten` or `untagged`.
                    decode(slot, &WithStubs::none(&value.expand()?))
                };
                attachments::with(self.attachments(blocks), read).0
            }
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

    /// The next value, if it is a `Vec` of numbers. It stays unread.
    pub fn peek_numbers(&self) -> Option<Numbers<'_>> {
        let (Lead { encoding: Encoding::Numbers(kind), .. }, bytes, _) = self.peek().ok()? else {
            return None;
        };
        Some(Numbers { kind, bytes })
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
        let untyped = || match lead.encoding {
            Encoding::Pickle => Ok(Untyped::Pickle(bytes)),
            Encoding::MessagePack | Encoding::FromPython => parse(bytes).map(Untyped::MessagePack),
            Encoding::WithStubs => parse(&WithStubs::open(bytes)?.expand()?).map(Untyped::MessagePack),
            Encoding::Numbers(kind) => Ok(Untyped::Numbers(Numbers { kind, bytes })),
        };
        let value = attachments::with(self.attachments(blocks), || read(untyped()?)).0;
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
