//! The stream on which one group's calls cross to one other machine, whose agent feeds the lanes there.
//!
//! Each group has a stream of its own, so a large argument delays no heartbeat and no other group.

use rankwise_worker::codec::Place;
use rankwise_worker::ids::CallId;
use rankwise_worker::lane::Signal;
use rankwise_worker::protocol::{Reply, Request};
use rankwise_worker::remote::Claim;
use serde::{Deserialize, Serialize};

/// One rank's part of a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub rank: usize,
    pub answer: bool,
    pub claims: Vec<Claim>,
    pub place: Place,
}

/// From the driver. A bare number is a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Down {
    /// With a bundle of the ranks' payloads. The request's `answer` and `claims` are in each delivery.
    Call(Request, Vec<Delivery>),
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
