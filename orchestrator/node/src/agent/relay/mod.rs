//! Passes one group's calls from another machine to the lanes here, and to the nodes that this one forwards to.

mod event;
mod forwarding;
mod serve;
mod ways;

pub(super) use self::event::RelaySetup;
pub(super) use self::serve::serve;
