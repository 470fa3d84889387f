//! The calls of one device group, from their place in the queue to their outcome.
//!
//! One [`Table`] owns every pending call. Reply, timeout, drop and lost worker all settle there.

mod entry;
mod loss;
mod objects;
mod queue;
pub(crate) mod relay;
mod routes;
mod table;
mod verdict;

pub(crate) use self::entry::{Limit, Part, Purpose, Settled, Submission};
pub(crate) use self::loss::Aftermath;
pub(crate) use self::objects::Blueprint;
pub(crate) use self::queue::{Queue, Ticket};
pub(crate) use self::routes::Routes;
pub(crate) use self::table::Table;
