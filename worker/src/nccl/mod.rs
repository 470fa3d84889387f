//! Collectives on device memory, through NCCL.
//!
//! An operation goes from `handle` through `group`, which checks it, to its context's `queue`. That opens a `batch` if
//! it has none for those ranks, and launches it on the batch's `communicator`. Ranks agree over a `tree`.

mod assignment;
mod batch;
mod buffers;
mod communicator;
#[cfg(feature = "candle-cuda")]
mod cuda_tensors;
mod gpu_stream;
mod group;
mod handle;
mod host;
mod library;
mod pending;
mod pool;
mod queue;
mod search;
mod step;
#[cfg(feature = "candle")]
mod tensors;
mod tree;
mod watchdog;

pub(crate) use self::assignment::{complete, release, shut_down, synchronize};
pub use self::buffers::{DeviceBuffer, DeviceBufferMut, DeviceStream};
pub use self::group::NcclGroup;
pub use self::handle::Nccl;
pub use self::search::versions;
