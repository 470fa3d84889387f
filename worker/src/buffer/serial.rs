//! A buffer under serde. In a call it is a stub that points beside the message. In any other format it is its
//! numbers if that is text, and its bytes if not.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Block, Buffer};
use crate::codec::luggage;
use crate::comm::Element;

/// Opens a stub, so that an untagged enum cannot take other bytes for one. The type and the index follow.
const STUB: [u8; 8] = *b"\xffrw\xc1buf\0";

impl<T: Element> Serialize for Buffer<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.collect_seq(self);
        }
        match luggage::check_in(&self.block) {
            Some(index) => {
                serializer.serialize_bytes(&[&STUB[..], &[T::KIND as u8], &index.to_le_bytes()].concat())
            }
            None => serializer.serialize_bytes(&self.block),
        }
    }
}

struct Reader<T>(PhantomData<T>);

impl<'de, T: Element> Visitor<'de> for Reader<T> {
    type Value = Buffer<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a buffer of {}", std::any::type_name::<T>())
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Buffer<T>, E> {
        let block = match bytes.strip_prefix(&STUB).filter(|_| luggage::is_open()) {
            Some(&[kind, a, b, c, d]) if kind == T::KIND as u8 => {
                luggage::block(u32::from_le_bytes([a, b, c, d]))
            }
            Some(_) => None,
            None => Some(Block::copy_of(bytes).map_err(E::custom)?),
        };
        let block = block.filter(|block| bytemuck::try_cast_slice::<u8, T>(block).is_ok());
        block.map(Buffer::of).ok_or_else(|| E::invalid_length(bytes.len(), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<Buffer<T>, A::Error> {
        std::iter::from_fn(|| values.next_element().transpose())
            .collect::<Result<Vec<T>, _>>()
            .map(Buffer::from)
    }
}

impl<'de, T: Element> Deserialize<'de> for Buffer<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // What serde buffers for `flatten` and `untagged` claims to be text, and may hold a stub all the same.
        match deserializer.is_human_readable() {
            true => deserializer.deserialize_any(Reader(PhantomData)),
            false => deserializer.deserialize_bytes(Reader(PhantomData)),
        }
    }
}
