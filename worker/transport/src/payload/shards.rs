//! How a sharded state lies in a payload.
//!
//! A shard is its number of items, and then its value. What a sharded `#[restore]` is sent is a range of items, counted
//! from the first shard's start, and then the shards.

use std::ops::Range;

use super::decoder::Decoder;
use super::encoded::Payload;
use super::encoder::Encoder;
use super::error::CodecError;

/// No less than a range takes.
pub const RANGE_SIZE: u64 = 64;

fn with_head(head: &(impl serde::Serialize + 'static), rest: &[Payload]) -> Payload {
    let mut encoder = Encoder::default();
    encoder.put(head).expect("a number or a range can always be encoded");
    rest.iter().for_each(|payload| encoder.append(payload));
    encoder.finish()
}

pub fn shard(item_count: usize, value: Payload) -> Payload {
    with_head(&item_count, &[value])
}

/// A shard's number of items, and its value.
///
/// # Errors
/// When the payload is no shard.
pub fn open(shard: Payload) -> Result<(usize, Payload), CodecError> {
    let mut decoder = Decoder::new(shard);
    Ok((decoder.take()?, decoder.into_unread()))
}

pub fn share(items: Range<usize>, shards: &[Payload]) -> Payload {
    with_head(&items, shards)
}
