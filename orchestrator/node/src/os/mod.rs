//! This machine's processes, signals, variables and files.

pub mod address;
pub mod env;
pub mod folders;
pub(crate) mod lifeline;
pub mod limits;
pub mod role;
pub mod signals;
pub mod token;
pub mod tree;
