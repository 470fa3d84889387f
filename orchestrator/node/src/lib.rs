//! The daemons of a node: the head, the agent and its keeper. They know nothing of a user's code.
//!
//! This crate is an implementation detail of `rankwise`, and has no stable API.
#![allow(missing_docs, reason = "only what `rankwise` re-exports is for users")]

pub mod agent;
pub mod console;
pub mod head;
pub mod keeper;
pub mod local;
pub mod os;
pub mod probe;
pub mod programs;
pub mod run_logs;
mod stacks;
pub mod streams;
