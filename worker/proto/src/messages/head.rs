//! What nodes and drivers say to the head, and what it answers.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::status::{Inspection, JobDetail, Overview};
use crate::address::LocalName;
use crate::error::Report;
use crate::ids::{JobId, NodeId, RequestId};
use crate::program::Program;
use crate::resources::{Health, Inventory, Placed, PlacementRequest};

/// The kind of socket by which the heads of a machine are found.
pub const HEAD_SOCKET: &str = "head";

/// Opens a connection to a head.
#[derive(Debug, Serialize, Deserialize)]
pub enum Opening {
    /// It becomes a link.
    Link,
    /// Asks which job has published this name. The head answers with an `Option<JobId>`.
    Find(String),
    /// The head joins this connection to one from the driver that has published this name, or closes it.
    Attach(String),
    /// Asks for the names of the nodes. The head answers with a `Vec<String>`.
    Nodes,
    /// The head joins this connection to one from the node of this name, or closes it. A
    /// [`LogRequest`](super::logs::LogRequest) follows.
    Logs(String),
    /// The second connection, for [`FromHead::Attaching`] or [`FromHead::LogsWanted`].
    Accept(RequestId),
    /// It becomes a link on which the head sends each [`JobEvent`](super::status::JobEvent).
    Follow,
    /// It becomes a link on which a driver sends its [`FailedJob`](super::status::FailedJob).
    Failed,
}

/// A node's place in one job on many machines.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeRank {
    pub node_rank: usize,
    /// The most, if the job is elastic.
    pub nnodes: usize,
    pub program: Program,
    /// Whether the head is to give it any free node rank in place of `node_rank`.
    pub is_flexible: bool,
    /// The `--rdzv-id` of `rankwise run`.
    pub run_id: Option<String>,
}

/// What one node's `rankwise run` adds to the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// Absent if a config decides.
    pub processes: Option<usize>,
    pub role: String,
    /// Its `--local-addr`.
    pub address: Option<String>,
}

/// A node that has joined a job of `rankwise run`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    /// Its `--node-rank`, or else the lowest that was free when it joined. The head's own node has 0.
    pub node_rank: usize,
    pub share: Share,
}

/// How a node introduces itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeInfo {
    pub name: String,
    pub in_job: Option<NodeRank>,
    pub share: Option<Share>,
    pub inventory: Inventory,
    pub local: LocalName,
    pub port: Option<u16>,
    /// The address that the user chose.
    pub chosen: Option<IpAddr>,
    /// Its end of the connection to the head.
    pub own_ip: Option<IpAddr>,
}

/// How a driver reaches a node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeContact {
    pub id: NodeId,
    pub name: String,
    pub inventory: Inventory,
    pub local: LocalName,
    pub ip: IpAddr,
    pub port: Option<u16>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Want {
    Groups(PlacementRequest),
    /// So many ranks on each of these nodes, in this order, in place of those that the group had. It reserves nothing.
    Nodes {
        group: String,
        nodes: Vec<(NodeId, usize)>,
    },
    /// New placements for a group's ranks on nodes that are gone, or that the driver cannot reach.
    Move {
        group: String,
        unreachable: Vec<NodeId>,
    },
    /// Other GPUs in place of those of a group that are faulty.
    ReplaceGpus {
        group: String,
        /// The driver may know of one before the head does. Each with its node, its position and its error.
        faults: Vec<(NodeId, usize, String)>,
        may_change_node: bool,
        unreachable: Vec<NodeId>,
    },
    /// Places for further ranks of a group, or the release of its last ones. The others keep theirs.
    Resize {
        group: String,
        ranks: usize,
        nproc_per_node: Option<usize>,
        unreachable: Vec<NodeId>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHead {
    Join(Box<NodeInfo>),
    /// The node knows its id, and can be given out.
    Ready(Health),
    Health(Health),
    /// None of the job's processes is left on this node.
    Vacated(JobId),
    Open {
        job: JobId,
        name: String,
        liveness: Duration,
    },
    Reserve(RequestId, Want, Duration),
    Release(String),
    /// A driver claims a name on this head.
    Publish(RequestId, String),
    Describe(Inspection),
    /// The driver is ending its job in order.
    ShuttingDown,
    Inspected(RequestId, JobDetail),
    /// A driver asks whether the head is still there.
    Confirm(RequestId),
    /// Answers [`FromHead::Signalled`], once the node has no ranks.
    WoundDown,
    /// A standing node is ending its ranks for a signal, and must not be given out.
    Leaving,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Grant {
    pub groups: Vec<Placed>,
    pub nodes: Vec<NodeContact>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromHead {
    /// With the node's name, made unique.
    Joined(NodeId, String),
    Liveness(Duration),
    Evict(JobId),
    /// The job's driver exited with this status.
    Finished(i32),
    Refused(Box<Report>),
    Waiting(String),
    Decided(RequestId, Result<Grant, Box<Report>>),
    /// To a driver, also for each that joined before it.
    MemberJoined(Member),
    NodeLost(NodeId, String),
    Confirmed(RequestId),
    /// Answers [`ToHead::Publish`], with false if another job has the name.
    Published(RequestId, bool),
    /// A program waits to be attached to this name.
    Attaching(RequestId, String),
    /// The head got this signal, and exits once its nodes have ended their ranks.
    Signalled(i32),
    Overview(Overview),
    /// Asks a driver about its job.
    Inspect(RequestId, Inspection),
    /// A command waits to read this node's logs.
    LogsWanted(RequestId),
}
