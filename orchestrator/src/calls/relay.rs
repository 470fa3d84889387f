//! The stream on which one group's calls cross to one other machine, whose agent feeds the lanes there.
//!
//! Each group has a stream of its own, so a large argument delays no heartbeat and no other group.

use rankwise_worker::ids::CallId;
use rankwise_worker::lane::Signal;
use rankwise_worker::protocol::{Reply, Request};
use serde::{Deserialize, Serialize};

/// From the driver. A bare number is a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Down {
    Call {
        request: Request,
        /// Each with whether its result is wanted.
        ranks: Vec<(usize, bool)>,
    },
    Signal(usize, CallId, Signal),
    Close(usize),
}

/// To the driver, from the rank with this number.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Up {
    Reply(usize, Reply),
    /// Answers [`Signal::Halt`], with the number of items that the stream has begun.
    Halted(usize, CallId, u64),
}
