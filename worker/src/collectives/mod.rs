//! Collectives: ranks talk to each other directly, and get an error that names the rank at fault in place of a hang.

mod agreement;
mod algorithms;
mod bridge;
mod by_nodes;
mod comm;
mod exchange;
mod parts;
mod team;
#[cfg(feature = "candle")]
pub(crate) mod tensors;
mod values;

pub use self::comm::Comm;
pub(crate) use self::team::Team;
