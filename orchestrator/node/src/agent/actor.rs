//! The actor that owns a node's jobs and processes.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use ractor::{Actor, ActorProcessingErr, ActorRef};
use rankwise_core::node::STEP;
use rankwise_proto::ids::{JobId, NodeId, RequestId};
use rankwise_proto::messages::agent::{Answer, Ask, FromAgent, JobSpec, LeaveCause, ToAgent};
use rankwise_proto::resources::Accelerators;
use rankwise_transport::limits::explained;
use rankwise_transport::link::{Closed, Inbox, Sender};
use rankwise_transport::runtime::{BlockingThread, Task};
use rankwise_transport::signals::PREEMPTING;
use tokio::sync::{mpsc, oneshot};

use super::disk::Disk;
use super::job_context::{JobContext, LaunchKey, WorkerEvent};
use super::lanes::Lanes;
use super::launch::Launch;
use super::log_files::RunFolder;
use super::spec::Script;
use super::strays::Strays;
use super::window::Window;
use crate::console::Console;
use crate::os::tree;
use crate::probe::Monitor;

/// An evicted job's driver may still be dialling. This many are remembered, and turned away.
const REMEMBERED_EVICTIONS: usize = 4096;

#[derive(Clone)]
pub(super) struct Membership {
    pub id: NodeId,
    pub name: String,
    /// Where the agent listens on the network, and so where its workers do.
    pub listen: Option<std::net::IpAddr>,
    pub script: Option<Script>,
}

pub(super) struct NewJob {
    pub spec: JobSpec,
    pub executable: PathBuf,
    /// Keeps a cached executable from being pruned.
    pub pin: Option<std::fs::File>,
    pub logs: std::io::Result<RunFolder>,
    pub disk: Arc<Disk>,
    pub driver: Sender<FromAgent>,
    pub inbox: Inbox<ToAgent>,
}

pub(super) enum Message {
    Joined(Box<Membership>),
    Arrived(Box<NewJob>),
    FromDriver(JobId, Result<ToAgent, Closed>),
    TakeLanes(LaunchKey, oneshot::Sender<Lanes>),
    RelayFailed(JobId, String),
    Worker(LaunchKey, usize, WorkerEvent),
    /// Ends one job's processes, or every job's, and answers when they are gone.
    Evict(Option<JobId>, oneshot::Sender<()>),
    /// A child has ended, an escalation needs a step, or the GPUs' health has changed.
    Sweep,
    /// The keeper or the head is gone. The process exits with this status, after the short grace.
    Leave(i32),
    /// If it ends the node, the process exits once its ranks have had the whole grace. Jobs that take it as a notice
    /// of preemption put that off.
    Signalled {
        signal: i32,
        ends_node: bool,
    },
    /// The time that they had is over.
    PreemptionOver(i32),
    /// The ranks get the whole grace. It answers when they are gone.
    HeadSignalled(i32, oneshot::Sender<()>),
}

impl ractor::Message for Message {}

struct Job {
    context: Arc<JobContext>,
    /// How many faulty GPUs its driver has been told of.
    told_faults: usize,
    /// Whether its ranks are being ended for a signal, so that no more may start.
    is_wound_down: bool,
    _listening: Task,
    _pin: Option<std::fs::File>,
}

pub(super) struct Agent {
    pub gpus: Accelerators,
    pub monitor: Monitor,
    pub is_standing: bool,
}

pub(super) struct State {
    membership: Option<Membership>,
    jobs: HashMap<JobId, Job>,
    launches: HashMap<LaunchKey, Launch>,
    evicted: VecDeque<JobId>,
    evictions: Vec<(Option<JobId>, oneshot::Sender<()>)>,
    strays: Strays,
    next_sweep: Option<Task>,
    exit: mpsc::UnboundedSender<i32>,
    leaving: Option<i32>,
    /// The signal for which the node has put off leaving, and the timer for that.
    preemption: Option<(i32, Task)>,
}

impl Actor for Agent {
    type Msg = Message;
    type State = State;
    type Arguments = mpsc::UnboundedSender<i32>;

    async fn pre_start(
        &self,
        _: ActorRef<Message>,
        exit: Self::Arguments,
    ) -> Result<State, ActorProcessingErr> {
        Ok(State {
            membership: None,
            jobs: HashMap::new(),
            launches: HashMap::new(),
            evicted: VecDeque::new(),
            evictions: Vec::new(),
            strays: Strays::default(),
            next_sweep: None,
            exit,
            leaving: None,
            preemption: None,
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Joined(membership) => state.membership = Some(*membership),
            Message::Arrived(arrival) => state.add_job(*arrival, self, &myself),
            Message::FromDriver(job, Ok(ToAgent::Shown(bytes))) => {
                if let Some(job) = state.jobs.get(&job) {
                    job.context.window.remove(bytes);
                }
                return Ok(());
            }
            Message::FromDriver(job, Ok(ToAgent::Ask(request_id, launch, ask))) => {
                state.answer((job, launch), request_id, ask).await
            }
            Message::FromDriver(job, Ok(ToAgent::Forward(launch, rank, message))) => {
                if let Some(launch) = state.launches.get(&(job, launch)) {
                    launch.forward(rank, &message);
                }
                return Ok(());
            }
            Message::FromDriver(job, Ok(ToAgent::ForwardToAll(message))) => {
                for (_, launch) in state.launches.iter().filter(|((of, _), _)| *of == job) {
                    launch.forward_to_all(&message);
                }
            }
            Message::FromDriver(job, Err(_)) => state.evict(Some(job)),
            Message::TakeLanes(key, reply) => {
                if let Some(lanes) = state.launches.get_mut(&key).and_then(Launch::take_lanes) {
                    let _ = reply.send(lanes);
                }
            }
            Message::RelayFailed(job, cause) => {
                if let Some(Job { context, .. }) = state.jobs.get(&job) {
                    context.driver.send(&FromAgent::Warning(format!(
                        "node {} cannot pass calls on: {cause}",
                        context.node
                    )));
                }
            }
            Message::Worker(key, rank, event) => {
                // A sweep takes a look at every child, and each rank has several of these.
                let changes_no_process = matches!(event, WorkerEvent::Linked(_) | WorkerEvent::Sent(_));
                if let Some(launch) = state.launches.get_mut(&key) {
                    launch.on_event(rank, event);
                }
                if changes_no_process {
                    return Ok(());
                }
            }
            Message::Evict(job, cleared) => {
                state.evict(job);
                state.evictions.push((job, cleared));
            }
            Message::Sweep => state.next_sweep = None,
            Message::Leave(status) => {
                state.evict(None);
                state.leaving.get_or_insert(status);
            }
            Message::Signalled { signal, ends_node } => state.on_signal(signal, ends_node, self, &myself),
            Message::PreemptionOver(signal) => state.leave_for(signal),
            Message::HeadSignalled(signal, cleared) => {
                state.wind_down(LeaveCause { signal, is_of_head: true });
                state.evictions.push((None, cleared));
            }
        }
        // A job's own node stays until its driver ends, so as to exit with the same status.
        if let Some((signal, _)) = state.preemption
            && self.is_standing
            && state.jobs.values().all(|job| job.is_wound_down)
        {
            state.leave_for(signal);
        }
        state.sweep(&self.monitor, &myself).await;
        Ok(())
    }
}

impl State {
    fn add_job(
        &mut self,
        NewJob { spec, executable, pin, logs, disk, driver, inbox }: NewJob,
        agent: &Agent,
        myself: &ActorRef<Message>,
    ) {
        let job = spec.job;
        // A reservation made under an earlier head or membership may since have gone to someone else.
        let Some(Membership { name: node, listen, script, .. }) =
            self.membership.clone().filter(|own| own.id == spec.node && !self.evicted.contains(&job))
        else {
            return;
        };
        if let Err(cause) = &logs {
            driver.send(&FromAgent::Warning(format!(
                "node {node} keeps no log files: {cause}; set `log_dir` to a folder that it can write"
            )));
        }
        let script = script.map(|script| (script, Console::start(&spec.entry)));
        let script = match script {
            Some((script, Ok(console))) => Some((script, console)),
            Some((_, Err(cause))) => {
                return driver.send(&FromAgent::Warning(format!(
                    "node {node} cannot show output: {}",
                    explained(&cause)
                )));
            }
            None => None,
        };
        let events = myself.clone();
        let context = JobContext {
            script,
            spec,
            node,
            listen,
            executable,
            driver,
            window: Window::default(),
            logs: logs.ok(),
            disk,
            script_disk: Arc::default(),
            on_event: Arc::new(move |key, rank, event| {
                let _ = events.cast(Message::Worker(key, rank, event));
            }),
            gpus: agent.gpus.clone(),
            monitor: agent.monitor.clone(),
        };
        let listening = inbox.forward(myself.clone(), move |message| Message::FromDriver(job, message));
        self.jobs.insert(
            job,
            Job {
                context: Arc::new(context),
                told_faults: 0,
                is_wound_down: false,
                _listening: listening,
                _pin: pin,
            },
        );
    }

    async fn answer(&mut self, key: LaunchKey, request_id: RequestId, ask: Ask) {
        let Some(job) = self.jobs.get(&key.0) else { return };
        let context = job.context.clone();
        let refusal = match ask {
            Ask::FlushOutput => return drop(tokio::spawn(flush_output(context, request_id))),
            Ask::ReadLock(path) => return drop(tokio::spawn(read_lock(context, request_id, path))),
            Ask::Start(_) | Ask::Port if job.is_wound_down => {
                "could not be started, because its node is leaving"
            }
            Ask::LastOutput(_)
            | Ask::Inject(..)
            | Ask::Vitals
            | Ask::Stacks(_)
            | Ask::ErrorFile(_)
            | Ask::StopFor(_)
                if !self.launches.contains_key(&key) =>
            {
                "the rank is not running"
            }
            _ => {
                return self
                    .launches
                    .entry(key)
                    .or_insert_with(|| Launch::new(key, context))
                    .answer(request_id, ask)
                    .await;
            }
        };
        context.driver.send(&FromAgent::Answer(request_id, Answer::Refused(refusal.to_owned())));
    }

    fn evict(&mut self, only: Option<JobId>) {
        match only {
            Some(job) if !self.evicted.contains(&job) => self.evicted.push_back(job),
            Some(_) => {}
            None => self.membership = None,
        }
        if self.evicted.len() > REMEMBERED_EVICTIONS {
            self.evicted.pop_front();
        }
        let is_meant = |job: &JobId| only.is_none_or(|only| only == *job);
        for (_, job) in self.jobs.extract_if(|job, _| is_meant(job)) {
            job.context.driver.close();
            job.context.window.close();
        }
        for (_, launch) in self.launches.iter_mut().filter(|((job, _), _)| is_meant(job)) {
            launch.orphan();
        }
    }

    fn on_signal(&mut self, signal: i32, ends_node: bool, agent: &Agent, myself: &ActorRef<Message>) {
        // A job whose ranks have left a standing node loses nothing with it.
        let with_ranks: Vec<JobId> = self.launches.keys().map(|&(job, _)| job).collect();
        let grace_of = |job: &Job| {
            let is_hit = !agent.is_standing || with_ranks.contains(&job.context.spec.job);
            job.context.spec.preemption_grace.filter(|_| is_hit && PREEMPTING.contains(&signal))
        };
        for job in self.jobs.values().filter(|job| grace_of(job).is_some()) {
            job.context.driver.send(&FromAgent::Preempted(signal));
        }
        let is_repeat = self.preemption.is_some() && PREEMPTING.contains(&signal);
        if !ends_node || is_repeat {
            return;
        }
        let Some(grace) = self.jobs.values().filter_map(grace_of).max() else {
            return self.leave_for(signal);
        };
        self.wind_down_jobs(LeaveCause { signal, is_of_head: false }, |job| grace_of(job).is_none());
        let myself = myself.clone();
        let timer = Task::spawn(async move {
            tokio::time::sleep(grace).await;
            let _ = myself.cast(Message::PreemptionOver(signal));
        });
        self.preemption = Some((signal, timer));
    }

    fn leave_for(&mut self, signal: i32) {
        self.preemption = None;
        self.wind_down(LeaveCause { signal, is_of_head: false });
        self.leaving.get_or_insert(128 + signal);
    }

    fn wind_down(&mut self, cause: LeaveCause) {
        self.membership = None;
        self.wind_down_jobs(cause, |_| true);
    }

    /// Gives their ranks the whole grace, and tells their drivers, who end their other ranks in step.
    fn wind_down_jobs(&mut self, cause: LeaveCause, is_meant: impl Fn(&Job) -> bool) {
        for job in self.jobs.values_mut().filter(|job| !job.is_wound_down && is_meant(job)) {
            job.is_wound_down = true;
            job.context.driver.send(&FromAgent::Leaving(cause));
        }
        for ((job, _), launch) in &mut self.launches {
            if self.jobs.get(job).is_none_or(&is_meant) {
                launch.wind_down(cause.signal);
            }
        }
    }

    /// Reaps, sends the signals that are due, and answers whoever waits for processes to be gone.
    async fn sweep(&mut self, monitor: &Monitor, myself: &ActorRef<Message>) {
        let (ended, any_left) = tree::reap();
        if ended.iter().any(|&(pid, _)| self.launches.values().any(|launch| launch.has_gpus_in(pid))) {
            monitor.refresh().await;
        }
        let faults = monitor.health.borrow().faults.clone();
        for job in self.jobs.values_mut().filter(|job| job.told_faults < faults.len()) {
            job.told_faults = faults.len();
            job.context.driver.send(&FromAgent::GpuFaults(faults.clone()));
        }
        self.strays.note_ended(&ended, any_left, &mut self.launches);
        if !faults.is_empty() {
            for launch in self.launches.values_mut() {
                launch.end_ranks_on(&faults);
            }
        }
        let now = Instant::now();
        self.launches.retain(|_, launch| !launch.step(now));
        let is_clear =
            |job: Option<JobId>| self.launches.keys().all(|(of, _)| job.is_some_and(|job| job != *of));
        for (_, cleared) in self.evictions.extract_if(.., |(job, _)| is_clear(*job)) {
            let _ = cleared.send(());
        }
        if let Some(status) = self.leaving.take_if(|_| self.launches.is_empty()) {
            let jobs = self.jobs.values().map(|job| job.context.clone()).collect();
            tokio::spawn(exit_after_output(jobs, self.exit.clone(), status));
        }
        if self.next_sweep.is_none() && self.launches.values().any(Launch::is_stopping) {
            let myself = myself.clone();
            self.next_sweep = Some(Task::spawn(async move {
                tokio::time::sleep(STEP).await;
                let _ = myself.cast(Message::Sweep);
            }));
        }
    }
}

async fn flush_output(job: Arc<JobContext>, request_id: RequestId) {
    job.flush_output().await;
    job.driver.send(&FromAgent::Answer(request_id, Answer::OutputFlushed));
}

async fn read_lock(job: Arc<JobContext>, request_id: RequestId, path: OsString) {
    let read = BlockingThread::new("rankwise-disk").run(|| std::fs::read_to_string(path)).await.flatten();
    let answer = read.map_or_else(|cause| Answer::Refused(explained(&cause)), Answer::File);
    job.driver.send(&FromAgent::Answer(request_id, answer));
}

/// The drivers that are still there must hear how their ranks ended before they hear that the node has.
async fn exit_after_output(jobs: Vec<Arc<JobContext>>, exit: mpsc::UnboundedSender<i32>, status: i32) {
    for job in jobs {
        job.flush_output().await;
        let _ = tokio::time::timeout(job.spec.liveness_timeout, job.driver.flush()).await;
    }
    let _ = exit.send(status);
}
