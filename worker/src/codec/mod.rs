//! Users' values on the wire: MessagePack with named fields, one value after another.

mod bundle;
mod fidelity;
pub(crate) mod inline;
pub mod luggage;
mod numbers;
mod payload;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::bundle::Place;
pub use self::payload::{Decoder, Encoder, Payload};

/// Why a value could not be written or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CodecError(String);

impl CodecError {
    fn new(cause: impl std::fmt::Display) -> Self {
        Self(cause.to_string())
    }
}

fn write_value<T: Serialize>(value: &T, into: &mut Vec<u8>) -> Result<(), CodecError> {
    // Named, because by position a skipped field would shift all the fields after it.
    rmp_serde::encode::write_named(into, value).map_err(CodecError::new)
}

/// Encodes one user's value with nothing beside it.
pub(crate) fn encode_value<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError> {
    let mut bytes = Vec::new();
    fidelity::check(value).and_then(|()| write_value(value, &mut bytes)).map(|()| bytes)
}

pub(crate) fn decode_value<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(2 * fidelity::MAX_DEPTH + 2);
    T::deserialize(&mut reader).map_err(CodecError::new)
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
