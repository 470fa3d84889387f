//! One start of a script's ranks, watched to their end or to the first cause of failure.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, select_all, try_join_all};
use rankwise_core::group::RankBacklog;
use rankwise_node::agent::last_traceback;
use rankwise_proto::error::{ErrorKind, Report, list_of};
use rankwise_proto::exit_cause::ExitCause;
use rankwise_proto::mesh::Axis;
use rankwise_proto::messages::agent::{Answer, Ask, LaunchSpec};
use rankwise_proto::resources::GroupSpec;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use super::group_launch::GroupLaunch;
use super::hangs::Hang;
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

/// A scheduler that takes a node signals its processes one after another, and a rank may come first.
const WAIT_FOR_NODE: Duration = Duration::from_secs(1);

const ERROR_FILE_TIMEOUT: Duration = Duration::from_secs(2);

/// What a rank printed before its last traceback is not why it failed.
fn lost_a_peer(Report { output, .. }: &Report) -> bool {
    let traceback = last_traceback(output);
    output[traceback.unwrap_or(0)..].iter().any(|line| PEER_GONE.iter().any(|text| line.contains(text)))
}

/// What PyTorch's `@record` has written for the rank that failed first.
pub(crate) struct ErrorFile {
    pub text: String,
    /// As Python gives a process's: negative for a signal.
    pub exit_code: i32,
}

pub(super) enum Outcome {
    Finished,
    /// The launcher has got this signal.
    Interrupted(i32),
    /// Another node has got this signal, and is leaving.
    NodeLeft(i32, Box<Report>),
    /// The node of this name has joined, and there is room for it.
    NodeJoined(String),
    Failed(Box<Report>, Option<ErrorFile>),
}

pub(super) struct Attempt<'a> {
    services: &'a JobServices,
    group: &'a GroupSpec,
    pub launch: Arc<GroupLaunch>,
    world_size: usize,
    /// The ranks that have not yet succeeded.
    unfinished: BTreeSet<usize>,
    on_loss: OnLoss,
    losses: mpsc::UnboundedReceiver<RankLoss>,
}

impl<'a> Attempt<'a> {
    /// For a group that has its places.
    pub fn new(services: &'a Arc<JobServices>, group: &'a Arc<GroupSpec>) -> Self {
        let (report, losses) = mpsc::unbounded_channel();
        let world_size = services.placements(group.name()).len();
        Self {
            services,
            group,
            launch: GroupLaunch::new(group.clone(), services.clone(), None),
            world_size,
            unfinished: (0..world_size).collect(),
            on_loss: Arc::new(move |loss| _ = report.send(loss)),
            losses,
        }
    }

    /// `earlier` starts have gone before it. `adapt` has the last word on what each node is told.
    pub async fn start(&self, earlier: usize, adapt: impl FnOnce(&mut [LaunchSpec])) -> LaunchResult<()> {
        let Self { launch, world_size, on_loss, .. } = self;
        let ranks: Vec<usize> = (0..*world_size).collect();
        let nodes =
            launch.find_nodes(&ranks, Axis { index: 0, size: 1, stride: *world_size }, earlier).await?;
        let mut specs = launch.specs_for(&nodes, *world_size).await?;
        adapt(&mut specs);
        let starts =
            nodes.iter().zip(specs).map(|(node, spec)| launch.start_processes(node, spec, on_loss.clone()));
        try_join_all(starts.collect::<Vec<_>>()).await.map(drop)
    }

    /// `newcomer` gives the name of a node to restart for, which is too late once a rank has finished.
    pub async fn watch(
        &mut self,
        hang_timeout: Option<Duration>,
        newcomer: impl Future<Output = String>,
    ) -> Outcome {
        let mut newcomer = std::pin::pin!(newcomer);
        let mut echo: Option<(RankLoss, Instant)> = None;
        // Neither finished, nor failed with an echo.
        let mut running = self.world_size;
        while running > 0 {
            let loss = tokio::select! {
                biased;
                Some(loss) = self.losses.recv() => loss,
                () = sleep_until(echo.as_ref().map_or_else(Instant::now, |(_, end)| *end)), if echo.is_some() => break,
                name = &mut newcomer, if running == self.world_size => return Outcome::NodeJoined(name),
                limit = silence(&self.launch, hang_timeout), if echo.is_none() => return self.hung(limit).await,
            };
            match loss {
                RankLoss { exit_cause: None, cause, .. } if self.has_node_finished(cause.rank) => continue,
                RankLoss { signal: Some(number), cause, .. } => {
                    return Outcome::NodeLeft(number, Box::new(cause));
                }
                RankLoss { exit_cause: Some(ExitCause::Exited(0)), cause, .. } => {
                    cause.rank.inspect(|rank| _ = self.unfinished.remove(rank));
                }
                // A lost node whose ranks had all ended, some with an echo.
                RankLoss { exit_cause: None, is_crash: false, .. } => continue,
                _ if lost_a_peer(&loss.cause) => {
                    _ = echo.get_or_insert((loss, Instant::now() + WAIT_FOR_CAUSE))
                }
                _ => return self.failed(loss).await,
            }
            running -= 1;
        }
        match echo {
            Some((mut loss, _)) => {
                if !self.unfinished.contains(&0) {
                    loss.cause.notes.push(
                        "rank 0, which hosts the store, had finished; end the script with a barrier"
                            .to_owned(),
                    );
                }
                self.failed(loss).await
            }
            None => Outcome::Finished,
        }
    }

    /// If so, the node of `rank` is not missed.
    fn has_node_finished(&self, rank: Option<usize>) -> bool {
        let node = self
            .launch
            .node_launches()
            .into_iter()
            .find(|node| rank.is_some_and(|rank| node.ranks.contains(&rank)));
        node.is_some_and(|node| node.ranks.iter().all(|rank| !self.unfinished.contains(rank)))
    }

    async fn failed(&self, RankLoss { cause, exit_cause, .. }: RankLoss) -> Outcome {
        let nodes = self.launch.node_launches();
        if let Some(ExitCause::Signalled(libc::SIGTERM | libc::SIGHUP | libc::SIGINT | libc::SIGKILL)) =
            exit_cause
            && nodes.len() > 1
        {
            let lost = select_all(nodes.iter().map(|node| Box::pin(node.agent.lost())));
            let _ = timeout(WAIT_FOR_NODE, lost).await;
        }
        let read = async {
            let exit_code = match exit_cause? {
                ExitCause::Exited(status) => status,
                ExitCause::Signalled(number) => -number,
                _ => -libc::SIGKILL,
            };
            let answer = self.launch.ask(cause.rank?, Ask::ErrorFile(cause.rank?)).await?;
            if let Answer::File(text) = answer { Some(ErrorFile { text, exit_code }) } else { None }
        };
        let error_file = timeout(ERROR_FILE_TIMEOUT, read).await.ok().flatten();
        Outcome::Failed(Box::new(cause), error_file)
    }

    async fn hung(&self, limit: Duration) -> Outcome {
        let Self { services, group, launch, unfinished, .. } = self;
        let time = humantime::format_duration(limit);
        let mut cause = Report::new(
            ErrorKind::WorkerLost,
            format!("hangs: no rank has printed for `--hang-timeout` ({time})"),
        );
        if unfinished.len() < self.world_size {
            let finished = (0..self.world_size).filter(|rank| !unfinished.contains(rank));
            cause.notes.push(format!("{} had finished", list_of("rank", finished)));
        }
        cause.rank = unfinished.first().copied().filter(|_| unfinished.len() == 1);
        let backlogs = vec![RankBacklog::default(); self.world_size];
        let hang = Hang { services, group, launch, backlogs, ranks: unfinished.iter().copied().collect() };
        Outcome::Failed(Box::new(hang.explain(cause.in_group(group.name())).await), None)
    }

    /// Names the ranks that did not get through a stop for `signal` in order. They may have been saving.
    pub fn warn_of_crashes(mut self, signal: i32) {
        // As a script ends that takes no notice of the signal, or passes it on as its status.
        let was_asked_for = |exit_cause| {
            let is_by = |signal| {
                exit_cause == ExitCause::Signalled(signal) || exit_cause == ExitCause::Exited(128 + signal)
            };
            [libc::SIGTERM, libc::SIGINT, signal].into_iter().any(is_by)
        };
        let crashes = std::iter::from_fn(|| self.losses.try_recv().ok());
        let mut crashes = crashes.filter(|loss| loss.is_crash && !loss.exit_cause.is_some_and(was_asked_for));
        let Some(RankLoss { mut cause, .. }) = crashes.next() else { return };
        cause.notes.push("the job was being stopped, and this rank may not have finished saving".to_owned());
        let others: BTreeSet<usize> = crashes.filter_map(|loss| loss.cause.rank).collect();
        if !others.is_empty() {
            cause.notes.push(format!("{} failed then too", list_of("rank", others)));
        }
        self.services.console.warn(cause);
    }
}

/// Gives `limit` once no rank has printed for that long, counted from now at the earliest.
async fn silence(launch: &GroupLaunch, limit: Option<Duration>) -> Duration {
    let Some(limit) = limit else { return std::future::pending().await };
    let mut shortest = Duration::ZERO;
    while shortest < limit {
        tokio::time::sleep(limit - shortest).await;
        let asked = launch.node_launches().iter().map(|node| node.ask(Ask::Vitals)).collect::<Vec<_>>();
        let shortest_of = |answer| match answer {
            Ok(Answer::Vitals(all)) => all.into_values().map(|vitals| vitals.silence).min(),
            _ => None,
        };
        shortest = join_all(asked).await.into_iter().filter_map(shortest_of).min().unwrap_or_default();
    }
    limit
}
