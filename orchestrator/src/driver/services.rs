//! What a job's supervisors share.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use rankwise_core::metrics::Metrics;
use rankwise_core::recent_spans::RecentSpans;
use rankwise_node::console::Console;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::ids::{JobId, NodeId};
use rankwise_proto::messages::head::Want;
use rankwise_proto::messages::metric::{MetricView, Summary};
use rankwise_proto::messages::status::FailureView;
use rankwise_proto::resources::RankPlacement;
use rankwise_proto::token::Token;
use rankwise_worker::timeline;

use super::agent_link::AgentLink;
use super::agents::Agents;
use super::checkpoint_dir::CheckpointDir;
use super::clients::Clients;
use super::diagnosis::Diagnosis;
use super::directories::Directories;
use super::head_client::HeadClient;
use super::preemption::Preemption;
use super::published::Published;
use super::state_changes::StateChanges;
use super::timeline::Timeline;
use crate::config::{Config, Settings};

const KEPT_FAILURES: usize = 20;

pub(crate) struct JobServices {
    pub id: JobId,
    pub name: String,
    pub config: Config,
    pub settings: Settings,
    pub head: HeadClient,
    pub agents: Arc<Agents>,
    pub console: Console,
    pub is_one_machine: bool,
    pub directories: Directories,
    pub diagnosis: Diagnosis,
    /// What the job's ranks prove to each other.
    pub peer_token: Token,
    pub timeline: Option<Timeline>,
    pub preemption: Preemption,
    pub(super) clients: Clients,
    pub(super) published: Published,
    /// Held while a name is claimed.
    pub(super) publishing: tokio::sync::Mutex<()>,
    pub(super) checkpoint_dir: CheckpointDir,
    /// Checkpoints, resumes, restores and resizes take turns.
    pub(super) state_changes: StateChanges,
    /// Held for all of a resize, and while a colocated group is placed.
    pub(super) resizing: tokio::sync::Mutex<()>,
    pub(super) has_resumed: AtomicBool,
    /// Whether any handle has been sent or published, so that others than the driver may call.
    pub(super) has_shared_handles: AtomicBool,
    pub(super) failures: Mutex<VecDeque<FailureView>>,
    pub(super) metrics: Mutex<Metrics>,
    pub(super) recent_spans: Mutex<RecentSpans>,
    pub(super) placements: Mutex<HashMap<String, Arc<[RankPlacement]>>>,
    pub(super) next_id: AtomicU64,
}

impl JobServices {
    /// A number that this job has not used.
    pub fn fresh_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub fn placements(&self, group: &str) -> Arc<[RankPlacement]> {
        self.placements.lock().get(group).cloned().unwrap_or_default()
    }

    /// How many of the job's ranks each node has.
    pub fn ranks_by_node(&self) -> HashMap<NodeId, usize> {
        let mut counts = HashMap::new();
        self.placements
            .lock()
            .values()
            .flat_map(|placements| placements.iter())
            .for_each(|placement| *counts.entry(placement.node).or_default() += 1);
        counts
    }

    pub(super) fn nodes_with_ranks(&self) -> Vec<Arc<AgentLink>> {
        self.ranks_by_node().into_keys().filter_map(|node| self.agents.get(node)).collect()
    }

    /// Asks the head, and links to the nodes that it names.
    pub async fn reserve(&self, want: Want) -> Result<(), Error> {
        let grant = self.head.reserve(want, self.settings.placement_timeout).await?;
        self.placements
            .lock()
            .extend(grant.groups.into_iter().map(|group| (group.demand.name, group.placements.into())));
        self.agents.connect(grant.nodes).await
    }

    /// Runs `work`, with a warning after `straggler_warning`, and again each time that the wait has doubled.
    pub async fn warn_while<T>(&self, work: impl Future<Output = T>, words: impl Fn(String) -> String) -> T {
        let (mut work, began) = (std::pin::pin!(work), tokio::time::Instant::now());
        let mut wait = self.settings.straggler_warning;
        loop {
            match tokio::time::timeout_at(began + wait, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => self.console.warn(words(humantime::format_duration(wait).to_string())),
            }
            wait *= 2;
        }
    }

    /// Keeps it for the status.
    pub fn note_failure(&self, report: &Report) {
        let lost = report.group.clone().zip(report.rank).filter(|_| report.kind == ErrorKind::WorkerLost);
        let mut failures = self.failures.lock();
        failures.push_back(FailureView { time: timeline::now(), report: report.to_string(), lost });
        if failures.len() > KEPT_FAILURES {
            failures.pop_front();
        }
    }

    pub(super) fn failure_views(&self) -> Vec<FailureView> {
        self.failures.lock().iter().cloned().collect()
    }

    pub fn note_metrics(&self, group: &str, rank: usize, new: Vec<(String, Summary)>) {
        // Its last word may come after a resize has removed it.
        if rank >= self.placements(group).len() {
            return;
        }
        let warning = self.metrics.lock().add(timeline::now(), group, rank, new);
        if let Some(warning) = warning {
            self.console.warn(warning);
        }
    }

    pub(super) fn metric_views(&self, with_history: bool) -> Vec<MetricView> {
        self.metrics.lock().views(with_history)
    }

    pub(super) fn release(&self, group: &str) {
        self.metrics.lock().remove_group(group);
        self.placements.lock().remove(group);
        self.directories.remove(group);
        self.head.release(group);
    }
}
