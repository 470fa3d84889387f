//! One user's value as MessagePack.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::CodecError;
use super::fidelity;

pub(super) fn write_value<T: Serialize>(value: &T, into: &mut Vec<u8>) -> Result<(), CodecError> {
    // Named, because by position a skipped field would shift all the fields after it.
    rmp_serde::encode::write_named(into, value).map_err(CodecError::new)
}

/// Encodes one user's value with nothing beside it.
pub fn encode_value<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError> {
    let mut bytes = Vec::new();
    fidelity::check(value).and_then(|()| write_value(value, &mut bytes)).map(|()| bytes)
}

pub fn decode_value<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(2 * fidelity::MAX_DEPTH + 2);
    T::deserialize(&mut reader).map_err(CodecError::new)
}

pub(super) fn parse(mut bytes: &[u8]) -> Result<rmpv::Value, CodecError> {
    // It counts each level twice, and a text thrice.
    rmpv::decode::read_value_with_max_depth(&mut bytes, 4 * fidelity::MAX_DEPTH + 8).map_err(CodecError::new)
}
