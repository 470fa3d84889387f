//! Everything that can be scheduled, by who handles it.

use std::time::Duration;

use rankwise_proto::error::Report;
use rankwise_proto::ids::{self, CallId, ClientId, JobId, NodeId, ObjectId};
use rankwise_proto::messages::worker::{Activity, StopMode};
use rankwise_proto::resources::Placed;

use crate::wire::{Answer, CallNumber, ProcessNumber, ToGateway, ToRank};

/// Counts the starts that the group has asked for.
pub type StartNumber = usize;

#[derive(Debug)]
pub enum Event {
    Process(ProcessNumber, ProcessEvent),
    /// Some of what this process has sent is there for the driver to read.
    Replies(ProcessNumber),
    Supervisor(SupervisorEvent),
    User(UserEvent),
    Gateway(ClientId, ToGateway),
    Watch(WatchEvent),
    /// By its place among the outside programs.
    Outsider(usize, OutsiderEvent),
    Head(HeadEvent),
    Rival(JobId, RivalEvent),
    /// The head has answered a job.
    Answer(JobId, Result<Vec<Placed>, Box<Report>>),
    /// The head has answered the driver's request for another size.
    Resized(Result<Vec<Placed>, Box<Report>>),
    /// A node joins, in place of one that was lost.
    SpareNode,
    Fault,
}

/// What happens on a process's node.
#[derive(Debug)]
pub enum ProcessEvent {
    Arrive(ToRank),
    /// From the gateway.
    Answer(ids::CallNumber, Answer),
    /// The driver asks what it waits for, in this round.
    Inspect(u64),
    /// One call may be able to go on.
    Step(CallId),
    /// Any call may be able to go on, or to begin.
    StepAll,
    Stop(StopMode, Duration),
    GraceOver,
    Thaw,
    /// The liveness limit, for the freeze that began then.
    Unresponsive {
        since: Duration,
    },
    /// Its agent has lost the driver, and ends it.
    Orphaned,
    /// By now, a call that has begun to hang in it must have had it stopped.
    HangOverdue,
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It was told to, or its lane was closed.
    Exited,
    Died,
    Frozen,
    /// It was killed after the grace.
    Overdue,
}

#[derive(Debug)]
pub enum SupervisorEvent {
    Launched(StartNumber),
    Ended(ProcessNumber, Ending),
    NodeLost(NodeId),
    Explained {
        start: StartNumber,
        replica: usize,
        cause: Box<Report>,
    },
    /// The process is that of the cause's rank.
    HangTraced {
        call: CallId,
        process: ProcessNumber,
        cause: Box<Report>,
    },
    CuttingPaused,
    /// A stop may have nothing to wait for.
    CheckStops,
    Hurry,
}

/// These exclude each other.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Checkpoint,
    Resume,
    Restore,
    Resize,
}

/// What the user's program does.
#[derive(Clone, Copy, Debug)]
pub enum UserEvent {
    Spawn,
    Call,
    /// More calls at once than there are slots.
    Flood,
    BeginTraffic,
    /// The next of some steady concurrent calls, amid which an exclusive one was made.
    Traffic {
        object: ObjectId,
        exclusive: Option<CallNumber>,
        left: usize,
        /// How many there had been when it began.
        losses: usize,
    },
    Snapshot,
    Begin(Operation),
    /// A checkpoint's manifest is on disk.
    Committed,
    Restart,
    ContinueHook(ObjectId),
    StopAny,
    Stop(ObjectId),
    Close,
    Look(CallNumber),
    Abandon(CallNumber),
    /// This call's deadline has just passed.
    PastDeadline(CallNumber),
}

#[derive(Clone, Copy, Debug)]
pub enum HeadEvent {
    NodeLost(NodeId),
    Vacated(JobId, NodeId),
}

#[derive(Clone, Copy, Debug)]
pub enum RivalEvent {
    Ask,
    Move,
    Release,
    Close,
}

/// A step of the search for circles.
#[derive(Debug)]
pub enum WatchEvent {
    Ask,
    Activity { round: u64, process: ProcessNumber, activity: Box<Activity> },
    Search,
}

#[derive(Clone, Copy, Debug)]
pub enum OutsiderEvent {
    Call,
    Answer(ids::CallNumber, Answer),
    Read(ids::CallNumber),
    Drop(ids::CallNumber),
    /// It reads nothing for a while.
    Stall,
    End,
}
