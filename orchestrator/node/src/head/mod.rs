//! The head: the resource manager. It knows nodes and reservations, and nothing of calls or processes.

mod accept;
mod actor;
mod admission;
mod handle;
mod job_events;
mod published;
mod splices;

pub use self::admission::HeadMode;
pub(crate) use self::handle::HeadHandle;
pub use self::job_events::{KEPT_FAILED_JOBS, announce_failure};
