//! What runs in a Rankwise worker, and how one is spoken to. It knows nothing of placement.
//!
//! This crate is an implementation detail of `rankwise`, which re-exports the few items that
//! users need. Nothing else in it is stable.

pub mod background;
pub mod buffer;
pub mod codec;
pub mod comm;
pub mod context;
pub mod error;
pub mod failure;
pub mod handover;
pub mod ids;
pub mod lane;
pub mod link;
pub mod net;
pub mod process;
pub mod protocol;
pub mod registry;
pub mod remote;
pub mod timeline;
