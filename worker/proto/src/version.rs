//! Which protocol a process speaks.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Raise it with any change to a message, a frame or a payload. The golden files of the tests hold it to that.
pub const PROTOCOL: u32 = 7;

/// The first thing that authenticated peers exchange. Its encoding never changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub protocol: u32,
    pub release: String,
}

impl Version {
    pub fn ours() -> Self {
        Self { protocol: PROTOCOL, release: env!("CARGO_PKG_VERSION").to_owned() }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rankwise {} (protocol {})", self.release, self.protocol)
    }
}
