//! What a worker is told, and what it answers.

use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::ids::{CallId, FunctionId, ObjectId};
use crate::registry::WorkerKind;

/// Who a worker is. It gets this before anything else.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// What every rank of the group shares.
    pub group: GroupIdentity,
    /// What sets this rank apart.
    pub seat: Seat,
}

/// What is the same for all ranks of one start of a device group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupIdentity {
    /// The device group's name.
    pub name: String,
    /// How many ranks it has.
    pub world_size: usize,
    /// How often it has been restarted.
    pub restart_count: usize,
    /// The `seed` setting.
    pub seed: u64,
    /// The `max_message` setting.
    pub max_message: u64,
    /// The driver's command line.
    pub driver_args: Vec<String>,
}

/// A rank's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// Within the group.
    pub rank: usize,
    /// Among the group's ranks on its node.
    pub local_rank: usize,
    /// Of its node among the group's nodes.
    pub node_rank: usize,
    /// The ordinal of its first device, among those that it sees.
    pub device_index: Option<usize>,
}

/// The header of a frame to a worker. The payload holds the arguments.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// Names the reply.
    pub call: CallId,
    /// The object to act on.
    pub object: ObjectId,
    /// What to do with it.
    pub action: Action,
    /// Whether the result is wanted. If not, the reply only says that the call is done.
    pub answer: bool,
}

/// What a request does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// Runs the constructor.
    Create {
        /// The type to build.
        kind: WorkerKind,
        /// The roles that the object plays in this device group.
        roles: Vec<String>,
    },
    /// Runs a function.
    Invoke(FunctionId),
    /// Drops the object, if it exists.
    Destroy,
}

/// The header of a frame from a worker. The payload holds the result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    /// The request's id.
    pub call: CallId,
    /// Why there is no result.
    pub failure: Option<Box<Failure>>,
}

/// How a worker ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StopMode {
    /// Run what is queued, and exit when the driver closes the lane.
    Drain,
    /// Finish the running call only.
    Abandon,
}

/// From the agent to a worker, on their link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// Cancels every call, and ends the process.
    Stop(StopMode),
}

/// From a worker to its agent, on their link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// The lane is open and heartbeats are answered.
    Ready,
}
