//! Writes values into a payload.

use std::any::Any;
use std::sync::Arc;

use serde::Serialize;

use super::attachments::{self, Attachments, MaybeAttachments};
use super::encoded::Payload;
use super::error::CodecError;
use super::inner_vecs::Stubbed;
use super::lead::{Encoding, Lead};
use super::msgpack::write_value;
use super::numbers::{self, Numbers};
use crate::shm::{Block, SHARED_FROM};

impl Payload {
    /// Encodes one value.
    ///
    /// # Errors
    /// When the value would not arrive unchanged.
    pub fn of<T: Serialize + 'static>(value: &T) -> Result<Self, CodecError> {
        let mut encoder = Encoder::default();
        encoder.put(value)?;
        Ok(encoder.finish())
    }
}

type WriteValue<'a> = dyn Fn(&Stubbed, &mut Vec<u8>) -> Result<(), CodecError> + 'a;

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
        self.put_message_pack(&|stubbed, bytes| write_value(value, Some(stubbed), bytes))
    }

    fn put_vec(&mut self, numbers: &dyn Any) -> Result<(), CodecError> {
        self.put_numbers(Numbers::of(numbers).expect("it should be a `Vec` of numbers"))
    }

    /// It is not generic, so that a user's crate compiles only the step that is.
    fn put_message_pack(&mut self, write: &WriteValue<'_>) -> Result<(), CodecError> {
        let (start, stubbed) = (self.begin_value(), Stubbed::default());
        let (written, attachments) = attachments::with(None, || write(&stubbed, &mut self.bytes));
        written.inspect_err(|_| self.bytes.truncate(start))?;
        let has_stubs = stubbed.finish(&mut self.bytes, start + Lead::LEN);
        self.end_value(
            if has_stubs { Encoding::WithStubs } else { Encoding::MessagePack },
            start,
            attachments,
        )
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

    /// Appends them as a `Vec`.
    ///
    /// # Errors
    /// When there is no memory for them.
    pub fn put_numbers(&mut self, Numbers { kind, bytes }: Numbers<'_>) -> Result<(), CodecError> {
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
