//! What a job's supervisors share.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rankwise_worker::error::Report;
use rankwise_worker::net::Token;

use super::directories::Directories;
use super::{Agents, Console, Timeline};
use crate::config::Settings;
use crate::head::HeadClient;
use crate::head::protocol::{JobId, Want};
use crate::placement::{Berth, NodeId};
use crate::status::FailureView;
use crate::{Config, Error};

const KEPT_FAILURES: usize = 20;

pub(crate) struct Commons {
    pub id: JobId,
    pub config: Config,
    pub settings: Settings,
    pub head: HeadClient,
    pub agents: Arc<Agents>,
    pub console: Console,
    pub is_one_machine: bool,
    pub directories: Directories,
    /// What the job's ranks prove to each other.
    pub peer_token: Token,
    pub timeline: Option<Timeline>,
    pub(super) failures: Mutex<VecDeque<FailureView>>,
    pub(super) berths: Mutex<HashMap<String, Arc<[Berth]>>>,
    pub(super) next_id: AtomicU64,
}

impl Commons {
    /// A number that this job has not used.
    pub fn fresh_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    pub fn berths(&self, group: &str) -> Arc<[Berth]> {
        self.berths.lock().get(group).cloned().unwrap_or_default()
    }

    /// How many of the job's ranks each node has.
    pub fn ranks_by_node(&self) -> HashMap<NodeId, usize> {
        let mut counts = HashMap::new();
        self.berths
            .lock()
            .values()
            .flat_map(|berths| berths.iter())
            .for_each(|berth| *counts.entry(berth.node).or_default() += 1);
        counts
    }

    /// Asks the head, and links to the nodes that it names.
    pub async fn reserve(&self, want: Want) -> Result<(), Error> {
        let grant = self.head.reserve(want, self.settings.placement_timeout).await?;
        self.berths
            .lock()
            .extend(grant.groups.into_iter().map(|group| (group.demand.name, group.berths.into())));
        self.agents.connect(grant.nodes).await
    }

    /// Keeps it for the status.
    pub fn note_failure(&self, report: &Report) {
        let mut failures = self.failures.lock();
        failures
            .push_back(FailureView { time: rankwise_worker::timeline::now(), report: report.to_string() });
        if failures.len() > KEPT_FAILURES {
            failures.pop_front();
        }
    }

    pub(super) fn release(&self, group: &str) {
        self.berths.lock().remove(group);
        self.directories.remove(group);
        self.head.release(group);
    }
}
