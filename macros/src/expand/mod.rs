//! Emits the glue: a handle for the caller's side, and a dispatch table for the worker's.

mod calling;
mod items;
mod python;
mod schema;
mod serving;
mod tokens;

pub(crate) use self::items::{free_function, type_roles, worker};
