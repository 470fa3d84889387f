//! Supervises a group whose ranks are any program, for `rankwise run`: to their end, or to the first cause of failure.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use rankwise_core::group::{RestartPolicy, overdue_warning};
use rankwise_node::os::signals::TerminationSignals;
use rankwise_proto::error::{Error, Report, list_of};
use rankwise_proto::exit_cause::{ExitCause, signal_name};
use rankwise_proto::mesh::Axis;
use rankwise_proto::messages::agent::RankSetup;
use rankwise_proto::messages::worker::StopMode;
use rankwise_proto::resources::{GroupSpec, Restart};
use tokio::sync::mpsc;

use super::actor::CurrentLaunch;
use super::group_launch::GroupLaunch;
use super::node_launch::{LaunchResult, OnLoss, RankLoss};
use crate::driver::services::JobServices;

/// What PyTorch's backends print on a rank whose peer has gone.
const PEER_GONE: [&str; 7] = [
    "Connection closed by peer",
    "Connection reset by peer",
    "Broken pipe",
    "remote process exited",
    "ncclRemoteError",
    "DistNetworkError",
    "Connection was likely closed",
];
/// That peer may still be on its way out. It gets this long.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(5);

fn lost_a_peer(report: &Report) -> bool {
    report.output.iter().any(|line| PEER_GONE.iter().any(|text| line.contains(text)))
}

/// How a script's job ended, if not by a failure.
pub(crate) enum ScriptEnd {
    Finished,
    /// By the signal with this number.
    Interrupted(i32),
}

/// Whether a script has ended as one does that takes no notice of SIGTERM or SIGINT, or passes it on as its status.
fn was_asked_for(exit_cause: ExitCause) -> bool {
    let is_by =
        |signal| exit_cause == ExitCause::Signalled(signal) || exit_cause == ExitCause::Exited(128 + signal);
    is_by(libc::SIGTERM) || is_by(libc::SIGINT)
}

/// Waits until all of `running` ranks have succeeded, or for the first failure that does not follow from another.
async fn first_cause(
    losses: &mut mpsc::UnboundedReceiver<RankLoss>,
    running: usize,
) -> LaunchResult<ScriptEnd> {
    let mut follower: Option<(Report, Instant)> = None;
    for _ in 0..running {
        let loss = match &follower {
            Some((_, end)) => tokio::time::timeout_at((*end).into(), losses.recv()).await.ok().flatten(),
            None => losses.recv().await,
        };
        let Some(RankLoss { cause, exit_cause, signal, .. }) = loss else { break };
        if let Some(number) = signal {
            return Ok(ScriptEnd::Interrupted(number));
        }
        if exit_cause == Some(ExitCause::Exited(0)) {
            continue;
        }
        if !lost_a_peer(&cause) {
            return Err(Box::new(cause));
        }
        follower.get_or_insert((cause, Instant::now() + WAIT_FOR_CAUSE));
    }
    follower.map_or(Ok(ScriptEnd::Finished), |(cause, _)| Err(Box::new(cause)))
}

pub(crate) struct ScriptRunner {
    spec: Arc<GroupSpec>,
    services: Arc<JobServices>,
    current: CurrentLaunch,
}

impl ScriptRunner {
    pub(in crate::driver) fn new(
        spec: &GroupSpec,
        services: Arc<JobServices>,
        current: CurrentLaunch,
    ) -> Self {
        // Ranks never move, since each node has a command line of its own.
        let spec = Arc::new(GroupSpec { restart: Restart::Group, max_restarts: 0, ..spec.clone() });
        Self { spec, services, current }
    }

    /// Runs each node's script on the group's ranks. `prepare` has the last word on a rank's environment, and gets the
    /// restart count. Call it on the control runtime.
    pub async fn run(
        &self,
        max_restarts: usize,
        signals: &mut TerminationSignals,
        prepare: impl Fn(&mut RankSetup, usize),
    ) -> Result<ScriptEnd, Error> {
        let mut policy = RestartPolicy::new(max_restarts);
        let mut pause = Duration::ZERO;
        loop {
            let launch = GroupLaunch::new(self.spec.clone(), self.services.clone(), None);
            *self.current.lock() = Some(launch.clone());
            let (report, mut losses) = mpsc::unbounded_channel();
            let on_loss: OnLoss = Arc::new(move |loss| _ = report.send(loss));
            let mut end = tokio::select! {
                ended = self.attempt(&launch, (on_loss, &mut losses), pause, &mut policy, &prepare) => ended,
                number = signals.next() => Ok(ScriptEnd::Interrupted(number)),
            };
            self.stop(&launch, signals, &mut end).await.map_err(|survivor| *survivor)?;
            let cause = match end {
                Ok(end) => {
                    self.warn_of_crashes(losses);
                    return Ok(end);
                }
                Err(cause) => *cause,
            };
            self.services.note_failure(&cause);
            let has_all_nodes = self.services.agents.unreachable().is_empty();
            let Some(next_pause) = policy.lost(Instant::now()).filter(|_| has_all_nodes) else {
                return Err(cause.into());
            };
            let note = format!("the group is being restarted ({} of {max_restarts} restarts)", policy.used());
            self.services.console.warn(cause.note(note));
            pause = next_pause;
        }
    }

    async fn attempt(
        &self,
        launch: &GroupLaunch,
        (on_loss, losses): (OnLoss, &mut mpsc::UnboundedReceiver<RankLoss>),
        pause: Duration,
        policy: &mut RestartPolicy,
        prepare: &impl Fn(&mut RankSetup, usize),
    ) -> LaunchResult<ScriptEnd> {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        let ranks: Vec<usize> = (0..self.spec.demand.world_size()).collect();
        let nodes =
            launch.find_nodes(&ranks, Axis { index: 0, size: 1, stride: ranks.len() }, policy.used()).await?;
        let mut specs = launch.specs_for(&nodes, ranks.len()).await?;
        for setup in specs.iter_mut().flat_map(|spec| &mut spec.ranks) {
            prepare(setup, policy.used());
        }
        let starts =
            nodes.iter().zip(specs).map(|(node, spec)| launch.start_processes(node, spec, on_loss.clone()));
        try_join_all(starts.collect::<Vec<_>>()).await?;
        policy.serving(Instant::now());
        first_cause(losses, ranks.len()).await
    }

    /// Names the ranks that did not get through the stop in order. They may have been saving.
    fn warn_of_crashes(&self, mut losses: mpsc::UnboundedReceiver<RankLoss>) {
        let crashes = std::iter::from_fn(|| losses.try_recv().ok());
        let mut crashes = crashes.filter(|loss| loss.is_crash && !loss.exit_cause.is_some_and(was_asked_for));
        let Some(RankLoss { mut cause, .. }) = crashes.next() else { return };
        cause.notes.push("the job was being stopped, and this rank may not have finished saving".to_owned());
        let others: BTreeSet<usize> = crashes.filter_map(|loss| loss.cause.rank).collect();
        if !others.is_empty() {
            cause.notes.push(format!("{} failed then too", list_of("rank", others)));
        }
        self.services.console.warn(cause);
    }

    /// A signal meanwhile becomes the job's end, and a second Ctrl-C skips the grace.
    async fn stop(
        &self,
        launch: &Arc<GroupLaunch>,
        signals: &mut TerminationSignals,
        end: &mut LaunchResult<ScriptEnd>,
    ) -> LaunchResult<()> {
        let mut grace = self.services.settings.shutdown_grace;
        let mut stopped = pin!(launch.clone().stop(StopMode::Abandon, grace));
        let mut signal = None;
        let overdue = loop {
            tokio::select! {
                overdue = &mut stopped => break overdue?,
                number = signals.next() => signal = signal.or(Some(number)),
            }
            if signals.has_had_second_ctrl_c() {
                grace = Duration::ZERO;
                launch.hasten(grace);
            }
        };
        // A scheduler's signal may end a rank just before it reaches that rank's node.
        let of_node = || self.services.agents.all().iter().find_map(|agent| agent.signal());
        match (&*end, signal) {
            (Ok(ScriptEnd::Finished), Some(number)) => *end = Ok(ScriptEnd::Interrupted(number)),
            (Err(cause), _) if let Some(number) = signal.or_else(of_node) => {
                // A script that simply ends at SIGTERM has not failed.
                if number != libc::SIGTERM || !cause.message.contains(&signal_name(number)) {
                    self.services.console.warn(cause);
                }
                *end = Ok(ScriptEnd::Interrupted(number));
            }
            _ => {}
        }
        if let Some(warning) = overdue_warning(self.spec.name(), &overdue, grace) {
            self.services.console.warn(warning);
        }
        Ok(())
    }
}
