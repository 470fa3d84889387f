//! What a worker is told, and what it answers.

use serde::{Deserialize, Serialize};

use crate::comm::directory::{Doorway, Found, LaunchId};
use crate::comm::mesh::Mesh;
use crate::failure::Failure;
use crate::ids::{CallId, FunctionId, ObjectId};
use crate::net::Token;
use crate::registry::WorkerKind;

/// Who a worker is. It gets this before anything else.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// What every rank of the group shares.
    pub group: GroupIdentity,
    /// What sets this rank apart.
    pub seat: Seat,
    /// Where to listen for peers on other machines, if the job can have any.
    pub listen: Option<std::net::IpAddr>,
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
    /// Which start of the group this is.
    pub launch: LaunchId,
    /// Its `mesh`.
    pub mesh: Mesh,
    /// The `straggler_warning` setting.
    pub straggler_warning: std::time::Duration,
    /// Made for this job, whose ranks prove it to each other. It opens no head or agent.
    pub token: Token,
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
    /// Whether every rank of the group gets this call, which a collective needs.
    pub is_everywhere: bool,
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
    /// Answers [`FromWorker::Seek`].
    Found(Option<String>, Found),
}

/// From a worker to its agent, on their link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// The lane is open and heartbeats are answered.
    Ready(Doorway),
    /// Asks the driver for the ranks that serve a role, or for those of its own group.
    Seek(Option<String>),
    /// What this rank waits for.
    Warning(String),
}
