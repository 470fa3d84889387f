//! What a head and its drivers tell of their nodes, jobs and ranks.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::metric::MetricView;
use super::span::Span;
use super::stack::{GroupStacks, StackFilter};
use crate::ids::JobId;
use crate::resources::{Device, Labels, Usage};

/// What is wanted of a job, beyond what `rankwise status` shows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inspection {
    /// Whether ranks are to keep their recent spans.
    pub watch: bool,
    /// Whether metrics come with their history, and with the latest value of no rank but the chosen one.
    pub with_history: bool,
    pub chosen: Option<ChosenRank>,
    pub stacks: Option<StackFilter>,
}

/// How long a driver waits for a node to read stacks. It may first have to load a large program's symbols.
pub const STACKS_TIMEOUT: Duration = Duration::from_secs(20);

impl Inspection {
    /// How long a head waits for each driver, which in turn waits for its nodes and ranks.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(3) + self.stacks.as_ref().map_or(Duration::ZERO, |_| STACKS_TIMEOUT)
    }
}

/// The rank whose details are open. It comes with its latest output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChosenRank {
    pub job: JobId,
    pub group: String,
    pub rank: usize,
}

/// Tells a run from all others.
pub fn job_name(title: &str, pid: u32, place: &str) -> String {
    format!("{title} (pid {pid} on {place})")
}

/// The part of a job's name that is the same in every run.
pub fn title_of(job_name: &str) -> &str {
    job_name.rsplit_once(" (pid ").map_or(job_name, |(title, _)| title)
}

/// What a driver tells of its job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobDetail {
    pub ranks: Vec<RankView>,
    /// The latest, oldest first.
    pub failures: Vec<FailureView>,
    /// The names that other programs can attach to.
    pub published: Vec<String>,
    pub metrics: Vec<MetricView>,
    /// Those that were asked for.
    pub stacks: Vec<GroupStacks>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RankState {
    /// It has no process.
    Stopped,
    Starting,
    Idle,
    Running,
    /// In a collective, for another rank or for NCCL; or for a call that it has made.
    Waiting,
    /// Others wait for it, and it waits for nobody.
    Straggling,
    Unresponsive,
}

impl RankState {
    pub const ALL: [Self; 7] = [
        Self::Stopped,
        Self::Starting,
        Self::Idle,
        Self::Running,
        Self::Waiting,
        Self::Straggling,
        Self::Unresponsive,
    ];
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionView {
    pub name: String,
    pub seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaitView {
    pub name: String,
    pub seconds: f64,
    /// Whom it waits for. Inside NCCL, that is the rank itself.
    pub group: String,
    pub rank: usize,
    /// Whether all ranks have entered it, and it is NCCL that has not finished.
    pub inside_nccl: bool,
    /// Whether it waits for the other group to come to `across`. `rank` is then whichever holds that group up.
    pub is_meeting: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankView {
    pub group: String,
    pub rank: usize,
    pub node: String,
    pub devices: Vec<String>,
    pub pid: Option<u32>,
    pub state: RankState,
    pub restarts: usize,
    /// Resident, in bytes, with that of the processes that it has started.
    pub memory: Option<u64>,
    /// The calls that it has, or that are queued for it.
    pub queue: usize,
    /// The oldest that is running.
    pub function: Option<FunctionView>,
    pub collective: Option<WaitView>,
    /// The call that it has waited for longest, with the rank that holds that up.
    pub call: Option<WaitView>,
    /// How long others have waited for it, in seconds.
    pub awaited: Option<f64>,
    /// Only for a watcher.
    pub recent: Vec<Span>,
    /// Its last lines, if they were asked for and its node has answered.
    pub output: Option<Vec<String>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailureView {
    /// In microseconds since 1970.
    pub time: u64,
    pub report: String,
    /// The group and the rank, if it is the loss of a process.
    pub lost: Option<(String, usize)>,
}

/// A job that has ended by a failure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedJob {
    pub id: JobId,
    pub name: String,
    /// In microseconds since 1970.
    pub time: u64,
    /// Like "its driver exited with status 1".
    pub cause: String,
    /// The latest, oldest first.
    pub failures: Vec<FailureView>,
    pub metrics: Vec<MetricView>,
}

/// What a dashboard hears at once, since a job that has ended cannot be asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobEvent {
    /// With its name.
    Opened(JobId, String),
    /// Its driver is shutting it down. [`Self::Failed`] may follow.
    Closed(JobId),
    Failed(FailedJob),
}

/// What `rankwise status` shows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    pub nodes: Vec<NodeView>,
    pub jobs: Vec<JobView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeView {
    pub name: String,
    pub address: Option<IpAddr>,
    pub labels: Labels,
    pub devices: Vec<DeviceView>,
    /// The devices that it has and cannot use, each with the reason.
    pub left_out: Vec<String>,
    pub cores: f64,
    pub free_cores: f64,
    pub memory: u64,
    pub free_memory: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceView {
    pub kind: Device,
    pub id: String,
    /// The name of the job that has reserved it.
    pub job: Option<String>,
    pub usage: Usage,
    /// The error for which it is no longer given out.
    pub fault: Option<String>,
    /// Why its errors go unnoticed, if they do.
    pub unwatched: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobView {
    pub id: JobId,
    pub name: String,
    /// Whether its driver is gone, and its processes are being ended.
    pub ending: bool,
    pub groups: Vec<GroupView>,
    /// What it waits for, oldest request first.
    pub waiting: Vec<String>,
    /// Absent if its driver is gone, or did not answer.
    pub detail: Option<JobDetail>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupView {
    pub name: String,
    pub ranks: usize,
    pub nodes: Vec<String>,
}

impl JobView {
    /// Whether its driver is there, and did not answer.
    pub fn is_unresponsive(&self) -> bool {
        self.detail.is_none() && !self.ending
    }
}
