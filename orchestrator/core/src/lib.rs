//! Rankwise's decisions. They are told the time, and make no system call.
//!
//! This crate is an implementation detail of `rankwise`, and has no stable API.
#![allow(missing_docs, reason = "only what `rankwise` re-exports is for users")]

pub mod checkpoint;
pub mod deadlock;
pub mod diagnosis;
pub mod group;
pub mod ledger;
pub mod metrics;
pub mod node;
pub mod placement;
pub mod plan;
pub mod recent_spans;
pub mod relay;
pub mod rendezvous;
pub mod stacks;
