//! The head: the resource manager. It knows nodes and reservations, and nothing of calls or processes.

mod actor;
mod published;

pub(crate) use self::actor::HeadHandle;
pub use self::actor::HeadMode;
