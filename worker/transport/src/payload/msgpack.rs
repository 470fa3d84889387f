//! One user's value as MessagePack.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::CodecError;
use super::inner_vecs::{Stubbed, WithStubs};
use super::reader::Reader;
use super::writer::{MAX_DEPTH, Writer};

pub(super) fn write_value<T: Serialize>(
    value: &T,
    stubbed: Option<&Stubbed>,
    into: &mut Vec<u8>,
) -> Result<(), CodecError> {
    // Named, because by position a skipped field would shift all the fields after it.
    rmp_serde::encode::write_named(into, &Writer::new(value, stubbed)).map_err(CodecError::new)
}

/// Encodes one user's value with nothing beside it.
pub fn encode_value<T: Serialize>(value: &T) -> Result<Vec<u8>, CodecError> {
    let mut bytes = Vec::new();
    write_value(value, None, &mut bytes).map(|()| bytes)
}

pub(super) fn read_value<T: DeserializeOwned>(value: &WithStubs<'_>) -> Result<T, CodecError> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(value.message_pack);
    deserializer.set_max_depth(2 * MAX_DEPTH + 2);
    T::deserialize(Reader { inner: &mut deserializer, value }).map_err(CodecError::new)
}

pub fn decode_value<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    read_value(&WithStubs::none(bytes))
}

pub(super) fn parse(mut bytes: &[u8]) -> Result<rmpv::Value, CodecError> {
    // It counts each level twice, and a text thrice.
    rmpv::decode::read_value_with_max_depth(&mut bytes, 4 * MAX_DEPTH + 8).map_err(CodecError::new)
}
