//! What a group is told, and what it asks for.

use std::time::Duration;

use rankwise_proto::error::{RankLocation, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::{CallId, NodeId, ObjectId};
use rankwise_proto::mesh::{Axis, Mesh, REPLICA_AXIS};
use rankwise_proto::messages::call::{CollectiveScope, Request, Signal};
use rankwise_proto::messages::worker::StopMode;
use rankwise_proto::schema::Language;

use super::submission::{CallKey, Part, PerRank};

#[derive(Clone, Debug)]
pub struct GroupSettings {
    pub name: String,
    /// How many ranks have processes, or are getting them.
    pub world_size: usize,
    /// As the config has it, whatever the size is now.
    pub mesh: Mesh,
    /// With `restart: replica`. Without, the whole group is replica 0.
    pub restarts_replicas: bool,
    pub max_restarts: usize,
    pub max_message: u64,
    pub shutdown_grace: Duration,
    pub straggler_warning: Duration,
    pub hang_timeout: Option<Duration>,
}

impl GroupSettings {
    /// The axis along which each coordinate is one replica.
    pub fn replicas(&self) -> Axis {
        if !self.restarts_replicas {
            return Axis { index: 0, size: 1, stride: self.world_size };
        }
        let each_rank = Axis { index: 0, size: self.world_size, stride: 1 };
        self.mesh.axis_among(REPLICA_AXIS, self.world_size).unwrap_or(each_rank)
    }

    /// The ranks of one replica, or of all. They ascend.
    pub fn ranks_of(&self, replica: Option<usize>) -> Vec<usize> {
        let Some(replica) = replica else { return (0..self.world_size).collect() };
        let Axis { size, stride, .. } = self.replicas();
        let firsts = (replica * stride..self.world_size).step_by(size * stride).filter(|_| replica < size);
        firsts.flat_map(|first| first..first + stride).collect()
    }

    /// Of a call to whole replicas, which have so many ranks together.
    pub(super) fn scope_of(&self, rank_count: usize) -> CollectiveScope {
        if rank_count == self.world_size {
            CollectiveScope::All
        } else if self.mesh.0.is_empty() {
            CollectiveScope::Few
        } else {
            CollectiveScope::Replicas(self.replicas().index)
        }
    }
}

/// One start of processes: of the whole group, or of one replica. Events of a start that is over are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StartId(pub(super) u64);

/// Why the processes may no longer be needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// Its ranks get the whole grace.
    ObjectStopped,
    /// Ranks that are still building are not waited for.
    SpawnFailed,
}

/// How much one fault has hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Rank,
    /// It counts once against the restarts, however many replicas were there.
    Node(NodeId),
    /// The head is gone, so nothing can be restarted.
    Cluster,
}

/// What a rank says of a call.
#[derive(Debug)]
pub enum RankEvent<P> {
    Done(P),
    Failed(Failure),
    /// The function has returned its stream.
    Opened,
    Item {
        payload: P,
        size: u64,
    },
    /// Answers [`Signal::Halt`], with the number of items that the stream has begun.
    Halted {
        begun: u64,
    },
}

/// What happens to a group's processes. Pass on the replies that have arrived before any of these, since they tell
/// how far each rank got.
#[derive(Debug)]
pub enum GroupEvent {
    /// Answers [`ProcessAction::Start`]. Calls can now reach these ranks.
    Started {
        start: StartId,
        locations: Vec<(usize, RankLocation)>,
        /// Whether some are on another machine, so that replies can be lost with them.
        is_remote: bool,
    },
    /// A rank of this replica died, froze, was cut off or could not be started.
    Lost { start: StartId, replica: usize, cause: Report, reach: Reach },
    /// A rank of this replica, its node or the head got a signal to end. That becomes a loss, with the whole grace.
    Signalled { start: StartId, replica: usize, cause: Report, reach: Reach },
    /// Comes before a [`Self::Lost`] for a process that is known not to have ended in order.
    Crashed { start: StartId, replica: usize, cause: Report },
    /// Answers [`ProcessAction::Start`] where the ranks have no node or device left to run on.
    Unplaceable { start: StartId, cause: Report },
    /// Answers [`ProcessAction::StopReplica`].
    ReplicaStopped { start: StartId, replica: usize },
    /// Answers [`ProcessAction::Stop`], with the ranks that had to be signalled, or with the process that survives.
    Stopped(Result<Vec<usize>, Box<Report>>),
    /// Answers [`ProcessAction::RunHooks`], with what the first that failed has said.
    HooksRan { start: StartId, result: Result<(), String> },
    /// Answers [`ProcessAction::TraceHang`]. The cause names one of this group's ranks.
    Hung { call: CallId, cause: Report },
    /// Answers [`ProcessAction::PauseCutting`].
    CuttingPaused,
    /// The user will not wait for the grace.
    Hurry,
    /// Nothing carries out this group's [`ProcessAction`]s any more.
    SupervisorFailed(Report),
    /// [`GroupState::next_timeout`](super::GroupState::next_timeout) has come.
    Timeout,
}

/// What to do for a group's calls, in this order, and before the group is told anything else.
#[derive(Debug)]
pub enum CallAction<P> {
    /// Each part's rank gets `request`, with that part's `answer` and payload.
    Send { request: Request, parts: PerRank<Part<P>> },
    /// A rank that is not connected answers [`Signal::Halt`] with 0.
    Signal { rank: usize, call: CallId, signal: Signal },
    /// The caller that sleeps on this call may have something to take.
    Wake(CallKey),
    /// No further call comes, and the ranks are to exit.
    CloseLanes,
    /// Nothing more goes to these ranks' processes, or is taken from them.
    Disconnect(Vec<usize>),
}

/// What to do for a group's processes, in this order.
#[derive(Debug)]
pub enum ProcessAction {
    /// Finds nodes for one replica or for all, starts their processes and connects to them.
    Start {
        start: StartId,
        replica: Option<usize>,
        /// The group's size, as these processes are to know it.
        world_size: usize,
        restart_count: usize,
        language: Language,
    },
    /// Runs the `on_restart` hooks of these objects, one after another.
    RunHooks {
        start: StartId,
        objects: Vec<ObjectId>,
    },
    /// Finds the rank that `cause`'s rank waits for, if it does, and adds its last output and the stacks.
    TraceHang {
        call: CallId,
        cause: Report,
        /// Those that have been in the call for long.
        ranks: Vec<usize>,
    },
    /// Asks for a moment in which no call has been cut and not yet submitted, since the size for calls is to change.
    PauseCutting,
    /// The resize is over. After a failure, the group has its old size.
    ResizeEnded(Result<(), Box<Report>>),
    /// Adds the blamed rank's last output to `cause`, and gives it back as [`GroupEvent::Lost`].
    Explain {
        start: StartId,
        replica: usize,
        cause: Report,
    },
    /// Tells the ranks of one replica, or of all, whose loss they are about to be stopped for.
    AnnounceLoss {
        replica: Option<usize>,
        rank: usize,
        cause: String,
    },
    /// Gives up that start of the replica if it is under way, and ends its processes.
    StopReplica {
        start: StartId,
        replica: usize,
        mode: StopMode,
        grace: Duration,
    },
    /// Gives up all starts that are under way, and ends all processes.
    Stop {
        mode: StopMode,
        grace: Duration,
    },
    /// Shortens the stop that is under way, and has the ranks take no further call.
    Hasten {
        grace: Duration,
    },
    /// Whoever waits for the stop may go on.
    StopEnded(Result<(), Box<Report>>),
    Warn(String),
    /// Warns of a call that waits long, once it is known whom the named rank waits for in turn.
    WarnOfWait(Report),
    /// Keeps it for the status.
    RecordFailure(Report),
}
