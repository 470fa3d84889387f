//! The life of a worker process: user code on the main thread, the endpoint actor on another.

mod endpoint;
mod main_loop;
mod objects;
mod panics;
mod peer_listener;
mod state_files;

pub use self::main_loop::serve;
