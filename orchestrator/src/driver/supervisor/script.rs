//! Supervises a group whose ranks are any program, for `rankwise run`: gathers its nodes, and starts it again and again.

use std::collections::HashSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use rankwise_core::group::overdue_warning;
use rankwise_core::rendezvous::{Gathering, Rendezvous};
use rankwise_node::local::{LocalNode, job_node};
use rankwise_node::os::signals::TerminationSignals;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::exit_cause::signal_name;
use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::agent::Ask;
use rankwise_proto::messages::head::Member;
use rankwise_proto::messages::worker::StopMode;
use rankwise_proto::resources::{GroupSpec, Restart};
use tokio::sync::watch;

use super::actor::CurrentLaunch;
use super::group_launch::GroupLaunch;
use super::node_launch::LaunchResult;
use super::script_attempt::{Attempt, ErrorFile, Outcome};
use super::script_setup::ScriptSettings;
use crate::driver::services::JobServices;

/// A wait for nodes, or for ranks to end, is first mentioned after this.
const FIRST_NOTICE: Duration = Duration::from_secs(1);

/// How a script's job ended.
pub(crate) enum ScriptEnd {
    Finished,
    /// By the signal with this number.
    Interrupted(i32),
    Failed(Error, Option<ErrorFile>),
}

/// The nodes that have joined, and can be used.
struct Members {
    services: Arc<JobServices>,
    joined: watch::Receiver<Vec<Member>>,
    /// The head may not know yet that they are leaving, or that this process cannot reach them.
    lost: HashSet<NodeId>,
}

impl Members {
    fn now(&mut self) -> Vec<Member> {
        self.lost.extend(self.services.agents.unreachable());
        self.joined
            .borrow_and_update()
            .iter()
            .filter(|member| !self.lost.contains(&member.id))
            .cloned()
            .collect()
    }

    async fn changed(&mut self) {
        if self.joined.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// The job runs on through the last call, so that nodes which come together cost one restart.
    async fn newcomer(&mut self, rendezvous: &Rendezvous) -> String {
        let mut first_seen = None;
        loop {
            let members = self.now();
            let Some(member) = rendezvous.newcomer(&members) else {
                first_seen = None;
                self.changed().await;
                continue;
            };
            let end = *first_seen.get_or_insert_with(Instant::now) + rendezvous.last_call(&members);
            if tokio::time::timeout_at(end.into(), self.changed()).await.is_err() {
                return member.name.clone();
            }
        }
    }
}

pub(crate) struct ScriptRunner {
    spec: Arc<GroupSpec>,
    services: Arc<JobServices>,
    current: CurrentLaunch,
    settings: ScriptSettings,
    rendezvous: Rendezvous,
    members: Members,
    /// Those that the group has its places on.
    nodes: Vec<Member>,
    starts: usize,
}

impl ScriptRunner {
    pub(in crate::driver) fn new(
        spec: &GroupSpec,
        services: Arc<JobServices>,
        current: CurrentLaunch,
        settings: ScriptSettings,
    ) -> Self {
        Self {
            // Ranks never move by themselves, since each node has a command line of its own.
            spec: Arc::new(GroupSpec { restart: Restart::Group, max_restarts: 0, ..spec.clone() }),
            members: Members {
                services: services.clone(),
                joined: services.head.members(),
                lost: HashSet::new(),
            },
            services,
            current,
            rendezvous: Rendezvous::new(settings.rendezvous),
            settings,
            nodes: Vec::new(),
            starts: 0,
        }
    }

    /// Runs each node's script. Call it on the control runtime.
    pub async fn run(mut self, signals: &mut TerminationSignals) -> ScriptEnd {
        let (mut pause, mut last_failure) = (Duration::ZERO, None::<(Box<Report>, Option<ErrorFile>)>);
        loop {
            let gathered = tokio::select! {
                gathered = self.gather(pause) => gathered,
                number = signals.next() => return ScriptEnd::Interrupted(number),
            };
            let outcome = match (gathered, last_failure.take()) {
                (Ok(nodes), _) => self.run_on(nodes, signals).await,
                (Err(late), Some((cause, error_file))) => {
                    return ScriptEnd::Failed(cause.note(late.message).into(), error_file);
                }
                (Err(late), None) => Err(late),
            };
            let (cause, error_file) = match outcome {
                Err(fatal) => return ScriptEnd::Failed((*fatal).into(), None),
                Ok(Outcome::Finished) => return ScriptEnd::Finished,
                Ok(Outcome::Interrupted(number)) => return ScriptEnd::Interrupted(number),
                Ok(Outcome::NodeJoined(_)) => {
                    pause = Duration::ZERO;
                    continue;
                }
                Ok(Outcome::NodeLeft(_, cause)) => (cause, None),
                Ok(Outcome::Failed(cause, error_file)) => (cause, error_file),
            };
            self.services.note_failure(&cause);
            let used_before = self.rendezvous.restarts();
            let Some(next_pause) = self.rendezvous.on_failure(Instant::now(), &self.members.now()) else {
                return ScriptEnd::Failed((*cause).into(), error_file);
            };
            let (used, budget) = (self.rendezvous.restarts(), self.settings.rendezvous.max_restarts);
            let count =
                if used > used_before { format!(" ({used} of {budget} restarts)") } else { String::new() };
            self.services.console.warn(cause.clone().note(format!("the group is being restarted{count}")));
            (pause, last_failure) = (next_pause, Some((cause, error_file)));
        }
    }

    /// Waits for enough nodes.
    async fn gather(&mut self, pause: Duration) -> LaunchResult<Vec<Member>> {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        let (began, mut next_notice) = (Instant::now(), FIRST_NOTICE);
        loop {
            let (awaited, end) = match self.rendezvous.gather(Instant::now(), &self.members.now()) {
                Gathering::Start(nodes) => return Ok(nodes),
                Gathering::Wait(awaited, end) => (awaited, end),
                Gathering::GiveUp(why) => return Err(Box::new(Report::new(ErrorKind::Placement, why))),
            };
            if began.elapsed() >= next_notice {
                next_notice *= 3;
                self.services.console.say(format!("waiting for {awaited}"));
            }
            tokio::select! {
                _ = tokio::time::timeout_at(end.min(began + next_notice).into(), self.members.changed()) => {}
                Some(failure) = OptionFuture::from(job_node().map(LocalNode::failure)) => return Err(Box::new(failure.into())),
            }
        }
    }

    /// Gives the group its places on `nodes`, unless it has them.
    async fn place(&mut self, nodes: Vec<Member>) -> Result<(), Error> {
        if nodes == self.nodes {
            return Ok(());
        }
        let groups = self.settings.request.iter().flat_map(|request| &request.groups);
        groups.for_each(|group| self.services.release(&group.name));
        self.nodes.clear();
        if self.starts > 0 {
            let names: Vec<&str> = nodes.iter().take(8).map(|node| &*node.name).collect();
            let rest = if nodes.len() > names.len() { ", …" } else { "" };
            self.services.console.say(format!(
                "the job goes on with {} of its nodes: {}{rest}",
                nodes.len(),
                names.join(", ")
            ));
        }
        self.services.reserve(self.settings.want(self.spec.name(), &nodes)).await?;
        self.nodes = nodes;
        Ok(())
    }

    /// One start, until its processes are gone. An error is one that no restart mends.
    async fn run_on(
        &mut self,
        nodes: Vec<Member>,
        signals: &mut TerminationSignals,
    ) -> LaunchResult<Outcome> {
        let placed = tokio::select! {
            placed = self.place(nodes) => placed,
            number = signals.next() => return Ok(Outcome::Interrupted(number)),
        };
        if let Err(failure) = placed {
            let cause = Box::new(Report::from(failure));
            return if self.rendezvous.has_lost_node(&self.members.now()) {
                Ok(Outcome::Failed(cause, None))
            } else {
                Err(cause)
            };
        }
        let (services, spec) = (self.services.clone(), self.spec.clone());
        let mut attempt = Attempt::new(&services, &spec);
        *self.current.lock() = Some(attempt.launch.clone());
        let running = async {
            let adapt = |specs: &mut _| self.settings.adapt(specs, &self.nodes, self.rendezvous.restarts());
            match attempt.start(self.starts, adapt).await {
                Ok(()) => {
                    attempt.watch(self.settings.hang_timeout, self.members.newcomer(&self.rendezvous)).await
                }
                Err(cause) => Outcome::Failed(cause, None),
            }
        };
        let mut outcome = tokio::select! {
            outcome = running => outcome,
            number = signals.next() => Outcome::Interrupted(number),
        };
        self.starts += 1;
        match &outcome {
            Outcome::NodeLeft(number, cause) if !self.rendezvous.can_outlive_node(&self.members.now()) => {
                services.console.say(format!("the job ends: {cause}"));
                outcome = Outcome::Interrupted(*number);
            }
            Outcome::NodeJoined(name) => {
                services.console.say(format!("node {name} has joined, so the group is being restarted"))
            }
            _ => {}
        }
        let outcome = self.stop(&attempt.launch, signals, outcome).await?;
        match outcome {
            Outcome::Interrupted(number) => attempt.warn_of_crashes(number),
            Outcome::Finished => attempt.warn_of_crashes(libc::SIGTERM),
            _ => {}
        }
        Ok(outcome)
    }

    /// A signal meanwhile becomes the job's end, and a second Ctrl-C skips the grace.
    async fn stop(
        &mut self,
        launch: &Arc<GroupLaunch>,
        signals: &mut TerminationSignals,
        outcome: Outcome,
    ) -> LaunchResult<Outcome> {
        let forwarded = match outcome {
            // To a script, Ctrl-C means that the user has ended the training.
            Outcome::NodeLeft(libc::SIGINT, _) => None,
            Outcome::Interrupted(number) | Outcome::NodeLeft(number, _) => Some(number),
            _ => None,
        };
        if let Some(number) = forwarded {
            launch.node_launches().iter().for_each(|node| drop(node.ask(Ask::StopFor(number))));
        }
        let (mut slow, mut has_explained) = (pin!(tokio::time::sleep(FIRST_NOTICE)), false);
        let mut grace = self.services.settings.shutdown_grace;
        let mut stopped = pin!(launch.clone().stop(StopMode::Abandon, grace));
        let mut signal = None;
        let overdue = loop {
            tokio::select! {
                overdue = &mut stopped => break overdue?,
                number = signals.next() => signal = signal.or(Some(number)),
                () = &mut slow, if !has_explained => {
                    has_explained = true;
                    if let Outcome::Failed(cause, _) | Outcome::NodeLeft(_, cause) = &outcome {
                        let headline = Report { notes: Vec::new(), output: Vec::new(), place: None, ..Report::clone(cause) };
                        self.services.console.say(format!("waiting for the ranks to end, after {headline}"));
                    }
                }
            }
            if signals.has_had_second_ctrl_c() {
                grace = Duration::ZERO;
                launch.hasten(grace);
            }
        };
        // A scheduler's signal may end a rank just before it reaches that rank's node.
        let of_node = launch.node_launches().iter().find_map(|node| node.agent.signal());
        let of_node = of_node.filter(|_| !self.rendezvous.can_outlive_node(&self.members.now()));
        let outcome = match (outcome, signal) {
            (Outcome::Failed(cause, _), _) if let Some(number) = signal.or(of_node) => {
                // A script that simply ends at SIGTERM has not failed.
                if number != libc::SIGTERM || !cause.message.contains(&signal_name(number)) {
                    self.services.console.warn(cause);
                }
                Outcome::Interrupted(number)
            }
            (Outcome::Finished | Outcome::NodeLeft(..) | Outcome::NodeJoined(_), Some(number)) => {
                Outcome::Interrupted(number)
            }
            (outcome, _) => outcome,
        };
        if let Some(warning) = overdue_warning(self.spec.name(), &overdue, grace) {
            self.services.console.warn(warning);
        }
        Ok(outcome)
    }
}
