//! Users' values on the wire: MessagePack with named fields, one value after another.

pub mod attachments;
mod decoder;
mod encoded;
mod encoder;
mod error;
mod fidelity;
pub mod file;
mod from_python;
mod indirect;
mod inline;
mod lead;
mod msgpack;
mod numbers;
mod packing;
pub mod shards;
pub mod stubs;

pub use self::decoder::{Decoder, Untyped};
pub use self::encoded::Payload;
pub use self::encoder::Encoder;
pub use self::error::CodecError;
pub use self::fidelity::MAX_DEPTH;
pub use self::indirect::Indirect;
pub(crate) use self::inline::{FEW, Inline};
pub use self::msgpack::{decode_value, encode_value};
pub use self::numbers::Numbers;

#[cfg(test)]
mod tests;
