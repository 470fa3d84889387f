//! The stream on which one group's calls cross to one other machine, whose agent feeds the lanes there.
//!
//! Each group has a stream of its own, so a large argument delays no heartbeat and no other group.

use rankwise_worker::ids::CallId;
use rankwise_worker::protocol::{Reply, Request};
use serde::{Deserialize, Serialize};

/// From the driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Down {
    Call {
        request: Request,
        /// Each with whether its result is wanted.
        ranks: Vec<(usize, bool)>,
    },
    Cancel(CallId),
    Close,
}

/// To the driver.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Up {
    pub rank: usize,
    pub reply: Reply,
}
