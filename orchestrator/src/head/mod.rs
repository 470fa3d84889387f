//! The head: the resource manager. It knows nodes and reservations, and nothing of calls or processes.

mod actor;
mod client;
mod ledger;
pub(crate) mod protocol;
mod relocation;

pub(crate) use self::actor::{HeadHandle, Purpose};
pub(crate) use self::client::HeadClient;
