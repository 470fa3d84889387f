//! A worker's connections to its peers, and the mailboxes that their messages land in.
//!
//! A rank that waits asks its peer, now and then, whether there is still any point, and
//! the peer's data thread answers even while its user code is busy. So a call without collectives costs nothing.

mod agent_link;
mod connect;
mod deadlock;
mod fabric;
mod listings;
mod seek;
mod send;
mod state;
mod wait;

pub(crate) use self::fabric::Fabric;
pub(crate) use self::state::Member;
pub(crate) use self::wait::{Awaited, LATER_WARNING, QUERY_EVERY, roughly};
