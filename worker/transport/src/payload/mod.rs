//! Users' values on the wire: MessagePack with named fields, one value after another.

pub mod attachments;
mod decoder;
mod encoded;
mod encoder;
mod error;
pub mod file;
mod from_python;
mod indirect;
mod inline;
mod inner_vecs;
mod lead;
mod msgpack;
mod numbers;
mod packing;
mod reader;
pub mod shards;
pub mod stubs;
mod writer;

pub use self::decoder::{Decoder, Untyped};
pub use self::encoded::Payload;
pub use self::encoder::Encoder;
pub use self::error::CodecError;
pub use self::indirect::Indirect;
pub(crate) use self::inline::{FEW, Inline};
pub use self::msgpack::{decode_value, encode_value};
pub use self::numbers::Numbers;
pub use self::writer::MAX_DEPTH;

#[cfg(test)]
mod tests;
