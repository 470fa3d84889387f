//! One life of a device group's processes, in which single replicas may be replaced.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use rankwise_core::group::overdue_warning;
use rankwise_proto::error::{ErrorKind, RankLocation, Report};
use rankwise_proto::ids::LaunchId;
use rankwise_proto::mesh::Axis;
use rankwise_proto::messages::agent::{Answer, Ask, LaunchSpec};
use rankwise_proto::messages::worker::{FromWorker, StopMode, ToWorker};
use rankwise_proto::resources::GroupSpec;
use rankwise_transport::signals::ENDING;
use tokio::time::timeout;

use super::launch_specs::launch_specs;
use super::node_launch::{LaunchResult, NodeLaunch, OnLoss, RankLoss};
use super::nodes::NodeSearch;
use super::relays::Relays;
use super::worker_messages::WorkerMessages;
use crate::driver::agent_link::NodeEvent;
use crate::driver::services::JobServices;

/// How long an error waits for the last lines of its rank.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);
/// After the grace, processes that are still there this much later are beyond SIGKILL.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// A launch is entered here before its agent is asked anything, so that a stop misses none.
#[derive(Default)]
struct NodeLaunches {
    current: Vec<Arc<NodeLaunch>>,
    /// Of replicas that are being replaced, until their processes are gone.
    replaced: Vec<Arc<NodeLaunch>>,
    /// It has no processes, and holds `MASTER_PORT`.
    port_holder: Option<Arc<NodeLaunch>>,
}

pub(crate) struct GroupLaunch {
    /// What the ranks know their group by.
    pub(super) id: LaunchId,
    spec: Arc<GroupSpec>,
    services: Arc<JobServices>,
    /// See [`LaunchSpec::python`].
    python: Option<String>,
    launches: Mutex<NodeLaunches>,
    master: tokio::sync::Mutex<Option<SocketAddr>>,
    /// Replicas that lose one node together ask the head one at a time.
    searching: tokio::sync::Mutex<()>,
    pub(super) worker_messages: Arc<WorkerMessages>,
    pub(super) relays: Relays,
}

impl GroupLaunch {
    pub(super) fn new(spec: Arc<GroupSpec>, services: Arc<JobServices>, python: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            id: LaunchId(services.fresh_id()),
            worker_messages: WorkerMessages::new(services.clone(), spec.clone()),
            relays: Relays::default(),
            spec,
            services,
            python,
            launches: Mutex::default(),
            master: tokio::sync::Mutex::new(None),
            searching: tokio::sync::Mutex::new(()),
        })
    }

    pub(super) fn node_launches(&self) -> Vec<Arc<NodeLaunch>> {
        self.launches.lock().current.clone()
    }

    /// Asks the agent of `rank`. `None` if the rank has no process, or its node is lost.
    pub async fn ask(&self, rank: usize, ask: Ask) -> Option<Answer> {
        let launch =
            self.launches.lock().current.iter().find(|one| one.ranks.binary_search(&rank).is_ok())?.clone();
        launch.ask(ask).await.ok()
    }

    pub async fn with_last_output(&self, mut report: Report) -> Report {
        if let Some(rank) = report.rank
            && let Ok(Some(Answer::LastOutput { lines, gpu_errors })) =
                timeout(OUTPUT_TIMEOUT, self.ask(rank, Ask::LastOutput(rank))).await
        {
            report.output = lines;
            report.notes.extend(gpu_errors);
        }
        report
    }

    /// Finds nodes for `ranks`, and enters their launches.
    pub(super) async fn find_nodes(
        &self,
        ranks: &[usize],
        replicas: Axis,
        restart_count: usize,
    ) -> LaunchResult<Vec<Arc<NodeLaunch>>> {
        let _one_at_a_time = self.searching.lock().await;
        let launches =
            NodeSearch { services: &self.services, group: &self.spec, ranks, replicas, restart_count }
                .run()
                .await?;
        self.launches.lock().current.extend(launches.iter().cloned());
        Ok(launches)
    }

    /// What each launch's node is to start. Rank 0's node is asked for the port, and again if that node is lost.
    pub(super) async fn specs_for(
        &self,
        launches: &[Arc<NodeLaunch>],
        world_size: usize,
    ) -> LaunchResult<Vec<LaunchSpec>> {
        let mut kept = self.master.lock().await;
        let is_held =
            self.launches.lock().port_holder.as_ref().is_some_and(|holder| holder.agent.loss().is_none());
        let master = match kept.take().filter(|_| is_held) {
            Some(master) => master,
            None => self.lease_port(&launches[0]).await?,
        };
        *kept = Some(master);
        Ok(launch_specs(
            &self.services,
            (&self.spec, world_size),
            self.id,
            master,
            self.python.as_deref(),
            launches,
        ))
    }

    async fn lease_port(&self, first: &NodeLaunch) -> LaunchResult<SocketAddr> {
        let of_rank_0 = self
            .services
            .placements(self.spec.name())
            .first()
            .and_then(|rank| self.services.agents.get(rank.node));
        let agent = of_rank_0.filter(|agent| agent.loss().is_none()).unwrap_or_else(|| first.agent.clone());
        let holder = Arc::new(NodeLaunch { id: self.id, ranks: vec![0], agent, ..first.clone() });
        self.launches.lock().port_holder = Some(holder.clone());
        let port = holder
            .request(Ask::Port, |answer| if let Answer::Port(port) = answer { Some(port) } else { None });
        Ok(SocketAddr::new(self.services.agents.latest_ip(&holder.agent.contact), port.await?))
    }

    /// Starts one node's processes, and from now on passes on what that node says of them.
    pub(super) async fn start_processes(
        &self,
        launch: &Arc<NodeLaunch>,
        spec: LaunchSpec,
        on_loss: OnLoss,
    ) -> LaunchResult<Vec<(usize, RankLocation)>> {
        let watched = Arc::downgrade(launch);
        let (worker_messages, preemption) = (self.worker_messages.clone(), self.services.preemption.clone());
        let ended_ranks = AtomicUsize::new(0);
        launch.agent.watch(launch.id, move |event| {
            let Some(launch) = watched.upgrade() else { return };
            match event {
                NodeEvent::Said(rank, FromWorker::Signalled(signal)) => {
                    let is_notice = preemption
                        .note_signal(signal, format_args!("rank {rank} of group `{}`", launch.group));
                    if !is_notice && ENDING.contains(&signal) {
                        on_loss(launch.rank_signalled(rank, signal));
                    }
                }
                NodeEvent::Leaving(cause) => on_loss(launch.node_leaving(cause)),
                NodeEvent::Said(rank, message) => worker_messages.on_message(&launch, rank, message),
                NodeEvent::Lost(why) => {
                    let is_crash = ended_ranks.load(Ordering::Relaxed) < launch.ranks.len();
                    on_loss(RankLoss { is_crash, ..launch.node_loss(launch.node_lost(&why)) })
                }
                NodeEvent::Ended(ended) => {
                    ended_ranks.fetch_add(1, Ordering::Relaxed);
                    on_loss(launch.rank_ended(ended))
                }
            }
        });
        let started = |answer| if let Answer::Started(locations) = answer { Some(locations) } else { None };
        launch.request(Ask::Start(Box::new(spec)), started).await
    }

    /// Tells the ranks of one replica, or of all, whose loss they are about to be stopped for.
    pub(super) fn announce_loss(&self, replica: Option<usize>, lost: usize, cause: &str) {
        for launch in self.node_launches() {
            if replica.is_none_or(|replica| replica == launch.replica) {
                for &rank in &launch.ranks {
                    launch.agent.tell(
                        launch.id,
                        rank,
                        ToWorker::Lost { rank: lost, cause: cause.to_owned() },
                    );
                }
            }
        }
    }

    /// Ends a replica's processes. The future tells when they are gone.
    pub(super) fn stop_replica(
        self: Arc<Self>,
        replica: usize,
        mode: StopMode,
        grace: Duration,
    ) -> impl Future<Output = ()> + Send {
        let mut launches = self.launches.lock();
        let old: Vec<_> = launches.current.extract_if(.., |launch| launch.replica == replica).collect();
        launches.replaced.extend(old.iter().cloned());
        drop(launches);
        let stopped = stop_all(old, mode, grace, self.stop_timeout(grace));
        async move {
            let overdue = stopped.await.ok().filter(|_| mode == StopMode::Drain).unwrap_or_default();
            if let Some(warning) = overdue_warning(self.spec.name(), &overdue, grace) {
                self.services.console.warn(warning);
            }
            self.launches.lock().replaced.retain(|launch| launch.replica != replica);
        }
    }

    /// A node that has fallen silent must be found lost first, or a process there would be blamed.
    fn stop_timeout(&self, grace: Duration) -> Duration {
        let liveness =
            Some(self.services.settings.liveness_timeout).filter(|_| !self.services.is_one_machine);
        grace.max(liveness.unwrap_or_default()) + KILL_TIMEOUT
    }

    /// Shortens a stop that is under way, and has the ranks take no further call.
    pub(super) fn hasten(&self, grace: Duration) {
        for launch in self.node_launches() {
            // The stop's own answer tells when they are gone.
            drop(launch.ask(Ask::Stop(StopMode::Abandon, grace)));
        }
    }

    /// Ends the processes on all nodes at once. The future gives the ranks that had to be signalled.
    pub(super) fn stop(
        self: Arc<Self>,
        mode: StopMode,
        grace: Duration,
    ) -> impl Future<Output = LaunchResult<Vec<usize>>> + Send {
        let launches = self.launches.lock();
        let all =
            launches.current.iter().chain(&launches.replaced).chain(&launches.port_holder).cloned().collect();
        drop(launches);
        let stopped = stop_all(all, mode, grace, self.stop_timeout(grace));
        async move {
            let overdue = stopped.await;
            self.services.directories.reset(self.spec.name(), None);
            overdue
        }
    }
}

/// Asks now, whenever the result is awaited.
fn stop_all(
    launches: Vec<Arc<NodeLaunch>>,
    mode: StopMode,
    grace: Duration,
    limit: Duration,
) -> impl Future<Output = LaunchResult<Vec<usize>>> + Send {
    let asked: Vec<_> = launches.iter().map(|launch| launch.ask(Ask::Stop(mode, grace))).collect();
    async move {
        let answers = join_all(asked.into_iter().map(|asked| timeout(limit, asked))).await;
        let mut overdue = BTreeSet::new();
        let mut survivor = None;
        for (launch, answer) in launches.iter().zip(answers) {
            launch.agent.unwatch(launch.id);
            match answer {
                Ok(Ok(Answer::Stopped(ranks))) => overdue.extend(ranks),
                // A lost node ends its own workers.
                Ok(_) => {}
                Err(_) => survivor = Some(launch),
            }
        }
        let Some(launch) = survivor else { return Ok(overdue.into_iter().collect()) };
        let problem = "a process on this node survives SIGKILL; it is probably stuck in a device driver";
        Err(Box::new(Report { kind: ErrorKind::Timeout, ..launch.blame(problem.to_owned()) }))
    }
}
