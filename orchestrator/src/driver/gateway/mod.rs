//! Makes the calls of clients: of workers, and of programs that have attached.
//!
//! A client cuts and encodes its own arguments. The gateway submits them as the driver's own are, so that one state
//! machine still orders all of a group's calls, and sends back the ranks' results unread.

mod accept;
mod caller;
mod connection;
mod prefetch;
mod served_call;
mod session;
mod submit_order;

pub(crate) use self::accept::{publish, start};
