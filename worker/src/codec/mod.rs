//! Users' values on the wire: MessagePack with named fields, one value after another.

mod fidelity;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Why a value could not be written or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CodecError(String);

impl CodecError {
    fn new(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

/// Encoded arguments, or an encoded result. Clones share the bytes.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    bytes: Bytes,
}

impl Payload {
    /// Encodes one value.
    ///
    /// # Errors
    /// When the value would not arrive unchanged.
    pub fn of<T: Serialize>(value: &T) -> Result<Self, CodecError> {
        let mut encoder = Encoder::default();
        encoder.put(value)?;
        Ok(encoder.finish())
    }

    /// Decodes the only value.
    ///
    /// # Errors
    /// When the bytes are not a `T`.
    pub fn value<T: DeserializeOwned>(&self) -> Result<T, CodecError> {
        Decoder::new(self).take()
    }

    /// The size that counts against `max_message`.
    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    /// Whether both are clones of one payload.
    pub fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(&raw const self.bytes[..], &raw const other.bytes[..])
    }

    /// The encoded values.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes: bytes.into() }
    }
}

/// Builds a [`Payload`].
#[derive(Debug, Default)]
pub struct Encoder {
    bytes: Vec<u8>,
}

impl Encoder {
    /// Appends a value.
    ///
    /// # Errors
    /// When the value would not arrive unchanged.
    pub fn put<T: Serialize>(&mut self, value: &T) -> Result<(), CodecError> {
        fidelity::check(value)?;
        // Named, because by position a skipped field would shift all the fields after it.
        rmp_serde::encode::write_named(&mut self.bytes, value).map_err(CodecError::new)
    }

    /// Appends values that were encoded before.
    pub fn append(&mut self, encoded: &Payload) {
        self.bytes.extend_from_slice(&encoded.bytes);
    }

    /// The values so far.
    pub fn finish(self) -> Payload {
        self.bytes.into()
    }
}

/// Reads a [`Payload`]'s values in order.
pub struct Decoder<'a> {
    reader: rmp_serde::Deserializer<rmp_serde::decode::ReadRefReader<'a, [u8]>>,
}

impl<'a> Decoder<'a> {
    /// Starts at the first value.
    pub fn new(payload: &'a Payload) -> Self {
        let mut reader = rmp_serde::Deserializer::from_read_ref(&payload.bytes[..]);
        reader.set_max_depth(2 * fidelity::MAX_DEPTH + 2);
        Self { reader }
    }

    /// The next value.
    ///
    /// # Errors
    /// When the bytes are not a `T`.
    pub fn take<T: DeserializeOwned>(&mut self) -> Result<T, CodecError> {
        T::deserialize(&mut self.reader).map_err(CodecError::new)
    }
}

/// Encodes one of the framework's own messages. Both ends run one protocol version, so fields go by position.
///
/// # Errors
/// When the message holds a path that is not UTF-8.
pub fn encode_message<T: Serialize>(message: &T) -> std::io::Result<Vec<u8>> {
    rmp_serde::to_vec(message).map_err(std::io::Error::other)
}

/// Decodes one of the framework's own messages.
///
/// # Errors
/// When the bytes are not a `T`.
pub fn decode_message<T: DeserializeOwned>(bytes: &[u8]) -> std::io::Result<T> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(32);
    T::deserialize(&mut reader).map_err(|error| std::io::Error::new(std::io::ErrorKind::InvalidData, error))
}

#[cfg(test)]
mod tests;
