//! Shared memory for bulk data.

mod block;
pub mod pool;
mod private;

pub use self::block::{Block, Draft, SHARED_FROM};
pub use self::private::PrivateView;
