//! One very large job, with its messages and its work counted.
//!
//! Real are the ledger, the ranks' environments, the group's state machine, the choice of relays, the holding of replies,
//! the excerpts of the directory and the tree of a collective. The driver and the agents around them are written here, to
//! send the messages that the real ones do. Every message takes the same time, and none has bytes. Heartbeats, output,
//! handshakes and the processes themselves are left out.

mod driver;
mod network;
mod nodes;
mod run;

pub use self::network::Counts;
pub use self::run::run_at_scale;
