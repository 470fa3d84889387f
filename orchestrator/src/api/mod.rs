//! The types that users hold.

pub(crate) mod attach;
pub(crate) mod call;
pub(crate) mod cluster;
pub(crate) mod group;
pub(crate) mod handle;
pub(crate) mod reading;
pub(crate) mod remote;
pub(crate) mod streaming;
pub mod testing;
