//! What the examples on real models share.

pub mod chat;
pub mod hub;
pub mod llama;
