//! What runs in a rank. It knows nothing of placement, or of where the driver is.
//!
//! This crate is an implementation detail of `rankwise`, and has no stable API.
#![allow(missing_docs, reason = "only what `rankwise` re-exports is for users")]

pub mod buffer;
pub mod client;
pub mod collectives;
pub mod context;
pub mod invocation;
pub mod lost_nodes;
mod metrics;
pub mod nccl;
mod peers;
pub mod raised;
pub mod registry;
pub mod remote;
mod running_call;
mod scope;
pub mod serve;
pub mod timeline;
pub mod value;
