//! Values that stay on the worker that made them, and what keeps them there.
//!
//! References pass only through the driver, so it does the counting. It frees a value when it has no handle to it left,
//! and it keeps a handle for every reference that it has given to a worker, until that is released or the worker is gone.

pub mod bulk;
mod connection;
mod fetch;
mod handle;
mod numbers;
mod serve;

pub use self::fetch::{Piece, fetch};
pub(crate) use self::handle::free;
pub use self::handle::{ReleaseGuard, RemoteHandle, Stored, attach_handles, handles_of};
pub use self::numbers::{AnyVec, fetch_numbers, unreadable};
pub(crate) use self::serve::serve_fetch;
