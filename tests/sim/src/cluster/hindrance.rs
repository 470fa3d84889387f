//! What really keeps a rank from going on with each of its calls, and what it tells the driver of that.

use std::time::Duration;

use rankwise_proto::ids::{CallId, ClientCall};
use rankwise_proto::messages::worker::Wait;

use crate::scenario::GROUP;
use crate::wire::{ProcessNumber, Work};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hindrance {
    /// It works, or waits for what no rank has to do.
    None,
    /// Another call of its rank runs alone, or blocks the thread.
    Behind(CallId),
    /// The first peer that has not entered.
    Collective(ProcessNumber),
    Call(ClientCall),
    /// Its stream has no credit.
    Reader,
}

/// A call that a rank has, whether or not it has begun.
#[derive(Debug)]
pub struct Held {
    pub id: CallId,
    pub work: Work,
    pub is_concurrent: bool,
    pub hindrance: Hindrance,
}

pub(super) fn collective_wait(waiter: CallId, peer: usize, length: Duration) -> Wait {
    Wait {
        waiter: Some(waiter),
        collective: String::new(),
        peer: (GROUP.to_owned(), peer),
        length,
        is_inside_nccl: false,
        is_meeting: false,
    }
}
