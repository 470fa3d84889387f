//! The lane: how calls reach a worker and replies leave it.
//!
//! A lane is a ring of shared memory in each direction, a notifier, and a channel for buffers' descriptors. The other end is the
//! driver if that is on the same machine, and else the agent.

mod assembly;
mod channel;
mod end;
mod fd_channel;
mod flags;
mod frame;
mod incoming;
mod memory;
mod notifier;
mod outgoing;
mod ring;
mod spin;
mod stream;
mod unsent;

pub use self::channel::{Channel, Wakeups, accept_lane, offer_lane};
pub use self::end::{Lane, LaneEnd};
pub use self::flags::CallFlags;
pub use self::frame::{Frame, STREAM_BUFFER, write_frames};
pub use self::memory::LaneMemory;
pub use self::notifier::{AsyncNotifier, Notifier};
pub use self::spin::{Spin, SpinPolicy};
pub use self::stream::{FrameStream, Polling, StreamTask};

use std::sync::atomic;

#[cfg(test)]
mod model;
#[cfg(test)]
mod tests;
