//! What the macros' output and the Python extension are written against.

pub(crate) mod checks;
pub mod embedded;
pub mod private;
pub(crate) mod probe;
pub(crate) mod send;
mod shards;
pub(crate) mod untyped_call;
