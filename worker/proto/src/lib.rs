//! What Rankwise's processes say to each other. It is data only: nothing here does I/O.
//!
//! This crate is an implementation detail of `rankwise`, and has no stable API.
#![allow(missing_docs, reason = "only what `rankwise` re-exports is for users")]

pub mod address;
pub mod element;
pub mod encoding;
pub mod env_names;
pub mod error;
pub mod exit_cause;
pub mod failure;
pub mod fold;
pub mod ids;
pub mod mesh;
pub mod messages;
pub mod program;
pub mod resources;
pub mod rounds;
pub mod schema;
pub mod signature;
pub mod state;
pub mod token;
pub mod version;
