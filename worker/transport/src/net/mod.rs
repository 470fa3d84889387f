//! Authenticated connections: Unix sockets of the same user within a machine, and TLS with the token between.

mod connection;
mod error;
pub mod handover;
mod keys;
mod listener;
mod local;
pub(crate) mod polled;
mod stream;
mod tcp;
mod tls;

pub use self::connection::{Connection, HANDSHAKE_TIMEOUT, RemoteStream, keep_trying};
pub use self::error::NetError;
pub use self::listener::Listener;
pub use self::local::{listening_process, local_names};
pub(crate) use self::stream::Stream;
pub use self::stream::{read_message, write_message};

#[cfg(test)]
mod tests;
