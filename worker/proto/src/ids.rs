//! Identities that cross process boundaries.

use serde::{Deserialize, Serialize};

/// How many calls one rank may have in flight. Later callers wait.
pub const MAX_IN_FLIGHT: usize = 1024;

/// Names one call within a device group. Later calls have greater ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(u64);

impl CallId {
    /// `sequence` starts at 1. `slot` is an index that no other call in flight holds on any of its ranks.
    pub fn new(sequence: u64, slot: usize) -> Self {
        debug_assert!(sequence > 0 && slot < MAX_IN_FLIGHT);
        Self(sequence * MAX_IN_FLIGHT as u64 + slot as u64)
    }

    /// Its place in the order in which calls were sent.
    pub fn sequence(self) -> u64 {
        self.0 / MAX_IN_FLIGHT as u64
    }

    /// The call's index in each of its ranks' tables of calls in flight.
    pub fn slot(self) -> usize {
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

/// One start of one device group, within a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaunchId(pub u64);

/// One membership of one node. A node that rejoins gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// One `Cluster` of one driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobId(pub u64);

/// Names one stored value: its process, and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RemoteId(pub u64, pub u64);

/// Pairs an answer with its request, on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// A node, as one job has it. Another job may still reach a node that this one has lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobNode(pub JobId, pub NodeId);

/// One connection to a job's gateway, of a worker or of an attached program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientId(pub u64);

/// Names one call among a client's. Later calls have greater numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallNumber(pub u64);

/// One call of one client, within a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientCall(pub ClientId, pub CallNumber);
