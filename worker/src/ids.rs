//! Identities that cross process boundaries.

use serde::{Deserialize, Serialize};

/// How many calls one device group may have in flight. Later callers wait.
pub const MAX_IN_FLIGHT: usize = 1024;

/// Names one call within a device group. Later calls have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(u64);

impl CallId {
    /// `sequence` starts at 1. `ticket` is an index that no other call in flight holds.
    pub fn new(sequence: u64, ticket: usize) -> Self {
        debug_assert!(sequence > 0 && ticket < MAX_IN_FLIGHT);
        Self(sequence * MAX_IN_FLIGHT as u64 + ticket as u64)
    }

    /// Its place in the order in which calls were sent.
    pub fn sequence(self) -> u64 {
        self.0 / MAX_IN_FLIGHT as u64
    }

    /// The call's index in every table of calls in flight.
    pub fn ticket(self) -> usize {
        (self.0 % MAX_IN_FLIGHT as u64) as usize
    }

    /// The id as a number, which is never 0.
    pub fn to_bits(self) -> u64 {
        self.0
    }
}

/// Names the objects that one spawn made in a device group, one on each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

/// A function's position among those of its worker type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionId(pub u16);

/// A number that no other process will pick.
///
/// # Errors
/// When the kernel has no source of randomness.
pub fn random_u64() -> std::io::Result<u64> {
    getrandom::u64().map_err(|error| std::io::Error::other(error.to_string()))
}
