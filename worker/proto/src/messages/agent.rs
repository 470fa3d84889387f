//! What a driver and an agent say to each other.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::stack::Stack;
use super::worker::{FromWorker, GroupIdentity, RankPosition, StopMode, ToWorker};
use crate::env_names::Variables;
use crate::error::RankLocation;
use crate::exit_cause::ExitCause;
use crate::ids::{JobId, LaunchId, NodeId, RequestId};
use crate::program::{EntryPoint, Program};

/// Opens a connection to an agent, which replies with a `Result<(), String>`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Hello {
    /// Becomes the job's link.
    Control(Box<JobSpec>),
    /// Takes a launch's lanes, as descriptors within the machine.
    Lanes(JobId, LaunchId),
    /// Becomes a [relay](super::relay) from another machine, which may be silent for so long.
    Relay(JobId, Duration),
    /// Offers the driver's executable.
    Program(Program),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub job: JobId,
    /// The membership under which the job's devices were reserved.
    pub node: NodeId,
    /// Absent where the agent runs the driver's executable itself.
    pub program: Option<Program>,
    pub entry: EntryPoint,
    /// Used where it exists.
    #[serde(with = "crate::encoding::any_path")]
    pub directory: Option<PathBuf>,
    /// The few variables of the driver's that travel.
    pub env: Variables,
    pub liveness_timeout: Duration,
    pub shutdown_grace: Duration,
    pub preemption_grace: Option<Duration>,
    /// How long a process may take to reach `init`.
    pub start_timeout: Duration,
    pub logs: LogSpec,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogSpec {
    #[serde(with = "crate::encoding::any_path")]
    pub folder: Option<PathBuf>,
    pub run: String,
    pub max_size: u64,
    pub keep_runs: u64,
}

/// One rank's part of a launch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankSetup {
    pub node: NodeId,
    pub position: RankPosition,
    pub devices: Vec<String>,
    /// The positions of its GPUs in its node's inventory.
    pub gpus: Vec<usize>,
    pub env: Variables,
    /// The variables that it must not inherit from its node.
    pub unset: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaunchSpec {
    pub group: GroupIdentity,
    pub ranks: Vec<RankSetup>,
    pub threads: u64,
    /// The interpreter that its ranks run, unless they run what the driver does.
    pub python: Option<String>,
    /// Under `rankwise run`, what names the folders of its ranks.
    pub script: Option<ScriptFolders>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ScriptFolders {
    /// The node's [`Member::node_rank`](super::head::Member::node_rank).
    pub node_rank: usize,
    /// How many of `--max-restarts` are used.
    pub attempt: usize,
}

/// What /proc says of a rank's process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Vitals {
    pub pid: u32,
    /// Resident, in bytes, with that of the processes that it has started.
    pub memory: u64,
    pub is_frozen: bool,
    pub is_script: bool,
    /// How long ago it last printed, or else started.
    pub silence: Duration,
}

/// What a test can do to a rank.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Fault {
    Kill,
    Freeze,
    Thaw,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Ask {
    /// A `MASTER_PORT`, which is held until the launch has stopped.
    Port,
    Start(Box<LaunchSpec>),
    LastOutput(usize),
    Vitals,
    /// Of these ranks.
    Stacks(Vec<usize>),
    /// What a script's rank has written to its `TORCHELASTIC_ERROR_FILE`.
    ErrorFile(usize),
    Inject(usize, Fault),
    /// The stop that follows is for this signal, which scripts may be passed.
    StopFor(i32),
    /// Answered when the processes and all their descendants are gone.
    Stop(StopMode, Duration),
    /// Answered when the node has shown its scripts' output, or has given up on its reader.
    FlushOutput,
    /// What the node reads in the lock file of a checkpoint folder.
    ReadLock(#[serde(with = "crate::encoding::os_bytes")] OsString),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Port(u16),
    Started(Vec<(usize, RankLocation)>),
    LastOutput {
        lines: Vec<String>,
        gpu_errors: Vec<String>,
    },
    /// Of the ranks that have a process.
    Vitals(BTreeMap<usize, Vitals>),
    /// Of the ranks that have a process.
    Stacks(BTreeMap<usize, Vec<Stack>>),
    Done,
    /// With the ranks that had to be signalled.
    Stopped(Vec<usize>),
    OutputFlushed,
    /// A file's text.
    File(String),
    Refused(String),
    /// The rank that could not be started, and why.
    NotStarted(usize, String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    Ask(RequestId, LaunchId, Ask),
    /// So many bytes of output have been shown. With none, the reader has taken part of some.
    Shown(usize),
    /// For the rank with this number.
    Forward(LaunchId, usize, ToWorker),
    /// For all the job's ranks.
    ForwardToAll(ToWorker),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OutputChannel {
    Stdout,
    Stderr,
}

/// Whole lines from one rank.
#[derive(Debug, Serialize, Deserialize)]
pub struct Output {
    pub group: String,
    pub rank: usize,
    pub channel: OutputChannel,
    #[serde(with = "serde_bytes")]
    pub lines: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RankEnded {
    pub rank: usize,
    pub exit_cause: ExitCause,
    pub place: RankLocation,
    pub output: Vec<String>,
    /// What its GPUs have reported, like `GPU 3 reported Xid 79`.
    pub gpu_errors: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromAgent {
    Answer(RequestId, Answer),
    Ended(LaunchId, RankEnded),
    Forwarded(LaunchId, usize, FromWorker),
    Output(Output),
    Warning(String),
    /// The GPUs that must not be used again, by position. It comes before the end of any rank that had one.
    GpuFaults(BTreeMap<usize, String>),
    /// The node is ending the job's ranks, with the whole grace, and starts no more.
    Leaving(LeaveCause),
    /// The node got this signal, which the job takes as a notice of preemption.
    Preempted(i32),
}

/// Why a node ends its ranks in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaveCause {
    pub signal: i32,
    /// Whether it was the head that got it, so that all nodes leave.
    pub is_of_head: bool,
}
