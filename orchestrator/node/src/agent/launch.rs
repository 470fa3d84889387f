//! The processes of one start of one device group, on this node.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_core::node::{Escalation, ORPHAN_GRACE, StopSignal};
use rankwise_proto::error::list_of;
use rankwise_proto::exit_cause::ExitCause;
use rankwise_proto::ids::RequestId;
use rankwise_proto::messages::agent::{Answer, Ask, Fault, FromAgent, LaunchSpec, RankEnded};
use rankwise_proto::messages::worker::{StopMode, ToWorker};
use rankwise_transport::limits::{check_spare_descriptors, explained};
use rustix::process::{Pid, Signal, WaitStatus};

use super::gpus::mask_by_uuid;
use super::inspection;
use super::job_context::{JobContext, LaunchKey, WorkerEvent};
use super::lanes::Lanes;
use super::port::PortLease;
use super::worker::Worker;
use crate::os::tree::{self, ProcessTree};
use crate::probe::oom_kills;

const SPARE_DESCRIPTORS: usize = 8;

struct Stopping {
    mode: StopMode,
    escalation: Escalation,
    overdue: Vec<usize>,
    requests: Vec<RequestId>,
    /// Whether the processes are gone, and their last output is being read.
    is_finishing: bool,
    /// Whether the driver is gone, so that only this node can say what it had to end.
    is_orphaned: bool,
}

pub(super) struct Launch {
    key: LaunchKey,
    context: Arc<JobContext>,
    /// Its name, once it has ranks.
    group: String,
    workers: BTreeMap<usize, Worker>,
    /// What its ranks have left behind, each with its rank.
    strays: HashMap<Pid, usize>,
    /// What each rank had started when the stop began. Ranks then end together, and what they leave shows no owner.
    descendants: HashMap<Pid, usize>,
    /// The signal with which the grace begins.
    ending_signal: i32,
    /// Those that have had it, or SIGTERM in its place.
    asked_to_end: HashSet<(Pid, i32)>,
    lanes: Option<Lanes>,
    port: Option<PortLease>,
    oom_kills: Option<u64>,
    start: Instant,
    stopping: Option<Stopping>,
}

impl Launch {
    pub fn new(key: LaunchKey, context: Arc<JobContext>) -> Self {
        Self {
            key,
            context,
            group: String::new(),
            workers: BTreeMap::new(),
            strays: HashMap::new(),
            descendants: HashMap::new(),
            ending_signal: libc::SIGTERM,
            asked_to_end: HashSet::new(),
            lanes: None,
            port: None,
            oom_kills: None,
            start: Instant::now(),
            stopping: None,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    pub fn worker_pids(&self) -> impl Iterator<Item = Pid> {
        self.workers.values().filter_map(|worker| worker.pid)
    }

    pub fn forward(&self, rank: usize, message: &ToWorker) {
        if let Some(link) = self.workers.get(&rank).and_then(|worker| worker.link.as_ref()) {
            link.send(message);
        }
    }

    pub fn forward_to_all(&self, message: &ToWorker) {
        for link in self.workers.values().filter_map(|worker| worker.link.as_ref()) {
            link.send(message);
        }
    }

    pub fn rank_with_strays(&self) -> Option<usize> {
        self.strays.values().copied().min()
    }

    pub fn adopt(&mut self, stray: Pid, rank: usize) {
        // Each rank leads a process group, which tells more surely whose it is, unless it has left that.
        let leader = rustix::process::getpgid(Some(stray)).ok().map(|pid| pid.as_raw_pid().cast_unsigned());
        let by_group = self.workers.iter().find(|(_, worker)| leader.is_some() && worker.place.pid == leader);
        let known = self.descendants.get(&stray).or(by_group.map(|(rank, _)| rank));
        self.strays.insert(stray, known.copied().unwrap_or(rank));
        // A script's descendants were all signalled with it, and any later one is part of its save.
        if self.is_stopping() && self.context.script.is_none() {
            self.ask_to_end(vec![stray]);
        }
        if self.is_stopping() {
            self.terminate_if_ignoring(stray);
        }
    }

    /// A shell starts its background jobs with SIGINT and SIGQUIT ignored, and they would sit out the whole grace.
    fn terminate_if_ignoring(&mut self, stray: Pid) {
        if tree::ignores(stray, self.ending_signal) && self.asked_to_end.insert((stray, libc::SIGTERM)) {
            tree::signal(stray, libc::SIGTERM);
        }
    }

    /// A script is passed the signals that its launcher names. It must come before the stop.
    pub fn stop_for(&mut self, signal: i32) {
        let is_forwarded =
            self.context.script.as_ref().is_some_and(|(script, _)| script.signals.contains(&signal));
        if is_forwarded && !self.is_stopping() {
            self.ending_signal = signal;
        }
    }

    /// Each process is asked once, since a second signal could interrupt a save.
    fn ask_to_end(&mut self, roots: Vec<Pid>) {
        for pid in ProcessTree::look().with_descendants(roots) {
            if self.asked_to_end.insert((pid, self.ending_signal)) {
                tree::signal(pid, self.ending_signal);
            }
        }
    }

    pub fn take_lanes(&mut self) -> Option<Lanes> {
        self.lanes.take()
    }

    pub async fn answer(&mut self, request_id: RequestId, ask: Ask) {
        let not_running = || "the rank is not running".to_owned();
        let answer = match ask {
            Ask::Port => PortLease::take().map(|lease| Answer::Port(self.port.insert(lease).port())),
            Ask::Start(spec) => self.start(*spec).await,
            Ask::Inject(rank, fault) => {
                let signal = match fault {
                    Fault::Kill => Signal::KILL,
                    Fault::Freeze => Signal::STOP,
                    Fault::Thaw => Signal::CONT,
                };
                let pid = self.workers.get(&rank).and_then(|worker| worker.pid);
                pid.and_then(|pid| rustix::process::kill_process(pid, signal).ok())
                    .map(|()| Answer::Done)
                    .ok_or_else(not_running)
            }
            Ask::Vitals => {
                return self.answer_later(request_id, inspection::vitals(&self.workers, &self.strays));
            }
            Ask::Stacks(ranks) => {
                return self.answer_later(request_id, inspection::stacks(&self.workers, &ranks));
            }
            Ask::ErrorFile(rank) => {
                match self.workers.get(&rank).and_then(|worker| worker.error_file.clone()) {
                    Some(path) => {
                        return self.answer_later(
                            request_id,
                            inspection::error_file(self.context.script_disk.clone(), path),
                        );
                    }
                    None => Err("it has no error file".to_owned()),
                }
            }
            Ask::StopFor(signal) => {
                self.stop_for(signal);
                Ok(Answer::Done)
            }
            Ask::LastOutput(rank) => match self.workers.get(&rank) {
                Some(worker) => {
                    if !worker.gpus.is_empty() {
                        self.context.monitor.refresh().await;
                    }
                    let gpu_errors = self.gpu_errors(rank);
                    return worker.output.with_last_lines(move |lines| {
                        FromAgent::Answer(request_id, Answer::LastOutput { lines, gpu_errors })
                    });
                }
                None => Err(not_running()),
            },
            Ask::FlushOutput | Ask::ReadLock(_) => Ok(Answer::Refused("that is not for a launch".to_owned())),
            Ask::Stop(mode, grace) => return self.stop(mode, grace).requests.push(request_id),
        };
        self.context.driver.send(&FromAgent::Answer(request_id, answer.unwrap_or_else(Answer::Refused)));
    }

    fn answer_later(&self, request_id: RequestId, answer: impl Future<Output = Answer> + Send + 'static) {
        let driver = self.context.driver.clone();
        tokio::spawn(async move { driver.send(&FromAgent::Answer(request_id, answer.await)) });
    }

    async fn start(&mut self, mut spec: LaunchSpec) -> Result<Answer, String> {
        // A GPU that has just been lost shifts CUDA's indices.
        if spec.ranks.iter().any(|setup| !setup.gpus.is_empty()) {
            self.context.monitor.refresh().await;
        }
        if !self.context.monitor.health.borrow().faults.is_empty() {
            for setup in &mut spec.ranks {
                mask_by_uuid(setup, &self.context.gpus);
            }
        }
        self.oom_kills = oom_kills();
        self.group.clone_from(&spec.group.name);
        let mut lanes = Lanes { ends: Vec::new(), max_payload: spec.group.max_message };
        for setup in &spec.ranks {
            let rank = setup.position.rank;
            let started = Worker::start(&self.context, self.key, &spec, setup).await;
            let (worker, lane) = match started {
                Ok(started) => started,
                Err(cause) => return Ok(Answer::NotStarted(rank, cause.to_string())),
            };
            self.workers.insert(rank, worker);
            lanes.ends.extend(lane.map(|lane| (rank, lane)));
            // Starting hundreds takes a while, and heartbeats are answered on this thread.
            tokio::task::yield_now().await;
        }
        // Or the driver's connection, by which it takes the lanes, would fail with no word of why.
        check_spare_descriptors(SPARE_DESCRIPTORS)
            .map_err(|cause| format!("could not be started: its agent is {}", explained(&cause)))?;
        self.lanes = Some(lanes);
        Ok(Answer::Started(self.workers.iter().map(|(&rank, worker)| (rank, worker.place.clone())).collect()))
    }

    /// The driver is gone, so the ranks get the short grace.
    pub fn orphan(&mut self) {
        self.stop(StopMode::Abandon, self.context.spec.shutdown_grace.min(ORPHAN_GRACE)).is_orphaned = true;
    }

    /// The node is leaving, and the ranks get the whole grace.
    pub fn wind_down(&mut self, signal: i32) {
        if !self.is_stopping() {
            self.stop_for(signal);
            self.stop(StopMode::Drain, self.context.spec.shutdown_grace);
        }
    }

    fn note_descendants(&mut self) {
        let tree = ProcessTree::look();
        for (&rank, worker) in &self.workers {
            let family = tree.with_descendants(worker.pid.into_iter().collect());
            self.descendants.extend(family.into_iter().map(|pid| (pid, rank)));
        }
    }

    /// Asks the workers to end, and starts or shortens their escalation.
    fn stop(&mut self, mode: StopMode, grace: Duration) -> &mut Stopping {
        if self.stopping.is_none() {
            self.note_descendants();
        }
        self.forward_to_all(&ToWorker::Stop(mode));
        // These have no link, and learn of the stop as they would from torchrun.
        if self.stopping.is_none() {
            self.workers.values().for_each(|worker| worker.output.begin_grace(grace));
            let scripts = self.worker_pids().filter(|_| self.context.script.is_some());
            let strays: Vec<Pid> = self.strays.keys().copied().collect();
            self.ask_to_end(scripts.chain(strays.clone()).collect());
            strays.into_iter().for_each(|stray| self.terminate_if_ignoring(stray));
        }
        self.lanes = None;
        let now = Instant::now();
        let fresh = Stopping {
            mode,
            escalation: Escalation::new(now, grace),
            overdue: vec![],
            requests: vec![],
            is_finishing: false,
            is_orphaned: false,
        };
        let stopping = self.stopping.get_or_insert(fresh);
        stopping.escalation.hasten(now, grace);
        if mode == StopMode::Abandon {
            stopping.mode = mode;
        }
        stopping
    }

    pub fn on_event(&mut self, rank: usize, event: WorkerEvent) {
        let Some(worker) = self.workers.get_mut(&rank) else { return };
        match event {
            WorkerEvent::Linked(link) => {
                if let Some(stopping) = &self.stopping {
                    link.send(&ToWorker::Stop(stopping.mode));
                }
                worker.link = Some(link);
            }
            WorkerEvent::Unresponsive(exit_cause) => {
                ProcessTree::look().signal(worker.pid.into_iter().collect(), StopSignal::Kill);
                self.report(rank, exit_cause);
            }
            WorkerEvent::Sent(message) => {
                self.context.driver.send(&FromAgent::Forwarded(self.key.1, rank, message))
            }
            WorkerEvent::OutputEnded => worker.has_output = false,
        }
    }

    /// Gives the rank whose process or stray `pid` was, if it was one of this launch's.
    pub fn reaped(&mut self, pid: Pid, status: WaitStatus) -> Option<usize> {
        if let Some(rank) = self.strays.remove(&pid) {
            return Some(rank);
        }
        let (&rank, worker) = self.workers.iter_mut().find(|(_, worker)| worker.pid == Some(pid))?;
        worker.forget_process();
        let exit_cause = match status.terminating_signal() {
            _ if self.stopping.as_ref().is_some_and(|stopping| stopping.escalation.is_forcing()) => {
                ExitCause::Overdue
            }
            Some(libc::SIGKILL) if oom_kills() > self.oom_kills => ExitCause::OutOfMemory,
            Some(signal) => ExitCause::Signalled(signal),
            None => ExitCause::Exited(status.exit_status().unwrap_or(-1)),
        };
        self.report(rank, exit_cause);
        Some(rank)
    }

    /// Whether the end of this process would be reported with its GPUs' errors.
    pub fn has_gpus_in(&self, pid: Pid) -> bool {
        !self.is_stopping()
            && self.workers.values().any(|worker| worker.pid == Some(pid) && !worker.gpus.is_empty())
    }

    fn gpu_errors(&self, rank: usize) -> Vec<String> {
        let gpus = self.workers.get(&rank).map_or(&[][..], |worker| &worker.gpus);
        self.context.monitor.health.borrow().errors_of(gpus, self.start, Instant::now())
    }

    /// Kills the ranks that have one of these GPUs. What they compute can no longer be trusted.
    pub fn end_ranks_on(&mut self, faults: &BTreeMap<usize, String>) {
        let is_hit =
            |worker: &Worker| !worker.is_reported && worker.gpus.iter().any(|at| faults.contains_key(at));
        let hit = self.workers.iter().filter(|(_, worker)| is_hit(worker));
        for (rank, pid) in hit.filter_map(|(&rank, worker)| Some((rank, worker.pid?))).collect::<Vec<_>>() {
            ProcessTree::look().signal(vec![pid], StopSignal::Kill);
            self.report(rank, ExitCause::GpuFault);
        }
    }

    /// Only a rank's first ending is its cause.
    fn report(&mut self, rank: usize, exit_cause: ExitCause) {
        let launch = self.key.1;
        let gpu_errors = self.gpu_errors(rank);
        if let Some(worker) = self.workers.get_mut(&rank).filter(|worker| !worker.is_reported) {
            worker.is_reported = true;
            let place = worker.place.clone();
            worker.output.with_last_lines(move |output| {
                FromAgent::Ended(launch, RankEnded { rank, exit_cause, place, output, gpu_errors })
            });
        }
    }

    /// Moves a stop along. Returns true when nothing of the launch is left.
    pub fn step(&mut self, now: Instant) -> bool {
        let Some(stopping) = &mut self.stopping else { return false };
        // One process that cannot be killed must not hold up every job on the node for good.
        if stopping.escalation.has_failed(now) {
            for (pid, _) in self.strays.drain() {
                let node = &self.context.node;
                let warning = format!(
                    "process {pid} on node {node}, which a worker left, survives SIGKILL and may hold a device"
                );
                self.context.driver.send(&FromAgent::Warning(warning));
            }
        }
        let workers = self.workers.iter().filter_map(|(&rank, worker)| Some((worker.pid?, rank)));
        let (pids, ranks): (Vec<Pid>, BTreeSet<usize>) =
            workers.chain(self.strays.iter().map(|(&pid, &rank)| (pid, rank))).unzip();
        if !pids.is_empty() {
            let Some(signal) = stopping.escalation.step(now) else { return false };
            if signal == StopSignal::Term {
                stopping.overdue = ranks.into_iter().collect();
                if stopping.is_orphaned {
                    let (node, ranks) =
                        (&self.context.node, list_of("rank", stopping.overdue.iter().copied()));
                    let _ = writeln!(
                        io::stderr(),
                        "rankwise: warning: group `{}`: {ranks} on node {node} had to be ended, soon after the driver or the node's keeper was gone",
                        self.group
                    );
                }
            }
            ProcessTree::look().signal(pids, signal);
            return false;
        }
        if !std::mem::replace(&mut stopping.is_finishing, true) {
            for worker in self.workers.values() {
                worker.output.finish();
            }
        }
        let is_over = stopping.is_finishing && self.workers.values().all(|worker| !worker.has_output);
        for request_id in stopping.requests.extract_if(.., |_| is_over) {
            self.context
                .driver
                .send(&FromAgent::Answer(request_id, Answer::Stopped(stopping.overdue.clone())));
        }
        is_over
    }
}
