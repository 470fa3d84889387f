//! The client's end of a job's gateway: how a worker, or a program that has attached, has the driver make its calls.
//!
//! It knows payloads and references. Cutting the arguments and joining the results is the caller's part.

mod delivery;
mod inbox;
pub(crate) mod of_rank;
mod open_call;
mod session;
pub mod waiter;

pub use self::delivery::{Delivery, Values};
pub use self::of_rank::{connected_session, own_job, own_session};
pub use self::open_call::OpenCall;
pub use self::session::{Cutting, Session};
