//! Who a worker is, and what it and its agent say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::directory::Found;
use super::metric::Summary;
use super::peer::{Blame, Sequence};
use super::span::Span;
use crate::address::PeerAddress;
use crate::ids::{CallId, ClientCall, JobId, JobNode, LaunchId, RemoteId};
use crate::mesh::Mesh;
use crate::token::Token;

/// Who a worker is. It gets this before anything else.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    /// What every rank of the group shares.
    pub group: GroupIdentity,
    /// What sets this rank apart.
    pub position: RankPosition,
    /// Where to listen for peers on other machines, if the job can have any.
    pub listen: Option<std::net::IpAddr>,
}

/// What is the same for all ranks of one start of a device group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupIdentity {
    pub job: JobId,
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
    pub straggler_warning: Duration,
    /// The `liveness_timeout` setting.
    pub liveness_timeout: Duration,
    /// The `nccl_timeout` setting.
    pub nccl_timeout: Duration,
    /// Whether the `timeline` setting is on.
    pub has_timeline: bool,
    /// Made for this job, whose ranks prove it to each other. It opens no head or agent.
    pub token: Token,
}

/// A rank's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankPosition {
    /// Within the group.
    pub rank: usize,
    /// Among the group's ranks on its node.
    pub local_rank: usize,
    /// Of its node among the group's nodes.
    pub node_rank: usize,
    /// The ordinal of its first device, among those that it sees.
    pub device_index: Option<usize>,
}

/// What a worker is doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    /// The running functions, oldest first, and for how long each has run.
    pub functions: Vec<(String, Duration)>,
    /// The collective that it waits in.
    pub wait: Option<Wait>,
    /// The calls to other ranks that its functions wait for.
    pub call_waits: Vec<CallWait>,
    /// Its latest calls and collectives, if it is being watched.
    pub recent: Vec<Span>,
}

/// A function's wait for a call that its rank has made.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CallWait {
    pub waiter: CallId,
    pub awaited: ClientCall,
    /// Whether it blocks the thread that the rank's concurrent functions share.
    pub blocks_rank: bool,
    /// Since the function first looked for the outcome. It may have gone on meanwhile.
    pub length: Duration,
    /// For how long it is known to have waited. Asking for it makes the function look again, for the next time.
    pub confirmed_length: Duration,
}

/// A wait in a collective.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    /// Absent for a collective of an object's own context.
    pub waiter: Option<CallId>,
    /// In words.
    pub collective: String,
    /// The group and the rank that it waits for.
    pub peer: (String, usize),
    /// So far.
    pub length: Duration,
    /// Whether all ranks have entered it, and it is NCCL that has not finished. `peer` is then the rank itself.
    pub is_inside_nccl: bool,
    /// Whether it waits for that whole group to come to `across`.
    pub is_meeting: bool,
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
    /// Comes before a stop that the loss of another rank of the group has caused.
    Lost {
        /// The one that was lost.
        rank: usize,
        /// What became of it, as in "exited with status 3".
        cause: String,
    },
    /// Answers [`FromWorker::Seek`].
    Found(Option<String>, Found),
    /// Some node of the job is lost, with what its agent did. Its processes may only be frozen, so no socket tells.
    NodeLost(JobNode, String),
    /// Answers [`FromWorker::Meeting`] if the other group will not come.
    Abort(Sequence, Blame),
    /// Answers [`FromWorker::WantsGateway`] if the driver could not connect.
    NoGateway(String),
    /// The driver is through with one [`Export::Own`](crate::messages::call::Export::Own) of each.
    Free(Vec<RemoteId>),
    /// Asks for its [`Activity`].
    Inspect {
        /// Whether to keep its recent spans for a while, for the next time.
        watch: bool,
    },
}

/// From a worker to its agent, on their link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// The lane is open and heartbeats are answered.
    Ready(PeerAddress),
    /// Asks the driver for these ranks of the group that serves a role, or of its own. With none, whether all listen.
    Seek(Option<String>, Vec<usize>),
    /// This sequence waits in `across` for the group of this name.
    Meeting {
        sequence: Sequence,
        group: String,
        is_new: bool,
    },
    /// Asks the driver to connect to this address, and to take the rank's calls.
    WantsGateway(PeerAddress),
    Warning(String),
    /// What this rank has long been waiting for. The driver adds who is behind that.
    LongWait(String),
    /// The process got this signal, which it leaves to the driver to act on.
    Signalled(i32),
    /// Answers [`ToWorker::Inspect`].
    Activity(Activity),
    /// What it has recorded under each name since it last said.
    Metrics(Vec<(String, Summary)>),
}
