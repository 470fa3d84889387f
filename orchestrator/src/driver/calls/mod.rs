//! The shell around a group's state machine: its lock, its timer, the routes to its ranks, and its callers' wakers.
//!
//! It decides nothing. Calls go out and replies come in on the caller's own thread, with no actor in between.

mod dispatcher;
mod references;
mod relay;
mod routes;
mod shared_group;
mod ticket;

pub(super) use self::dispatcher::STATE_CODEC;
pub(super) use self::references::{OwnerHandle, References};
pub(super) use self::relay::{Relay, RelayEnd};
pub(super) use self::routes::Route;
pub(super) use self::shared_group::{SharedGroup, Taken};
pub(super) use self::ticket::{Holding, Ticket};
