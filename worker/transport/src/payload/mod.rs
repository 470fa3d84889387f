//! Users' values on the wire: MessagePack with named fields, one value after another.

pub mod attachments;
mod encoded;
mod error;
mod fidelity;
pub mod file;
mod from_python;
mod inline;
mod lead;
mod msgpack;
mod numbers;
pub mod shards;
pub mod stubs;

pub use self::encoded::{Decoder, Encoder, Payload, Untyped};
pub use self::error::CodecError;
pub use self::fidelity::MAX_DEPTH;
pub(crate) use self::inline::{FEW, Inline};
pub use self::msgpack::{decode_value, encode_value};
pub use self::numbers::Numbers;

#[cfg(test)]
mod tests;
