//! The nodes, and what each job holds on them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rankwise_proto::error::list_of;
use rankwise_proto::ids::{JobId, NodeId, RequestId};
use rankwise_proto::messages::head::Want;
use rankwise_proto::resources::{Health, Inventory, Placed};

use super::waiter::Waiter;
use crate::placement::Supply;

pub struct Node {
    pub id: NodeId,
    pub name: String,
    /// Its node rank in a job. On a standing cluster, 0 for the head's own.
    pub node_rank: Option<usize>,
    pub inventory: Inventory,
    pub health: Health,
}

#[derive(Default)]
pub(super) struct Account {
    pub(super) name: String,
    pub(super) groups: Vec<Placed>,
    /// Placements that the job has moved away from. Its processes may still be there.
    pub(super) abandoned: Vec<Placed>,
    /// Set once the driver is gone: the nodes that have not yet ended its processes.
    pub(super) vacating: Option<BTreeSet<NodeId>>,
}

pub struct Ledger {
    /// In an order that does not depend on who joined first.
    pub(super) nodes: Vec<Node>,
    /// Until so many of the job's nodes have joined, nothing is placed.
    pub(super) awaited_nodes: Option<usize>,
    /// Whether a node that is lost can be replaced.
    pub(super) can_grow: bool,
    pub(super) accounts: BTreeMap<JobId, Account>,
    pub(super) queue: Vec<Waiter>,
}

impl Ledger {
    pub fn new(node_count: usize, can_grow: bool) -> Self {
        Self {
            nodes: Vec::new(),
            awaited_nodes: Some(node_count),
            can_grow,
            accounts: BTreeMap::new(),
            queue: Vec::new(),
        }
    }

    pub fn add_node(&mut self, node: Node) {
        // By length first, so that `n10` follows `n9`.
        fn order(node: &Node) -> (usize, usize, &str) {
            (node.node_rank.unwrap_or(usize::MAX), node.name.len(), &node.name)
        }
        self.nodes.insert(self.nodes.partition_point(|other| order(other) <= order(&node)), node);
        let numbered = self.nodes.partition_point(|node| node.node_rank.is_some());
        self.awaited_nodes.take_if(|node_count| numbered >= *node_count);
    }

    /// Whom every request waits for, until the job's nodes have joined.
    pub(super) fn missing_nodes(&self) -> Option<String> {
        let node_count = self.awaited_nodes?;
        let taken: BTreeSet<_> = self.nodes.iter().filter_map(|node| node.node_rank).collect();
        let missing = (0..node_count).filter(|node_rank| !taken.contains(node_rank));
        Some(format!("{} of {node_count} to join", list_of("node", missing)))
    }

    pub fn remove_node(&mut self, id: NodeId) {
        self.nodes.retain(|node| node.id != id);
        let jobs: Vec<JobId> = self.accounts.keys().copied().collect();
        for job in jobs {
            self.vacated(job, id);
        }
    }

    pub fn note_health(&mut self, id: NodeId, health: Health) {
        for (position, error) in health.faults {
            self.note_fault(id, position, error);
        }
        if let Some(node) = self.nodes.iter_mut().find(|node| node.id == id) {
            node.health.usage = health.usage;
            node.health.unwatched = health.unwatched;
        }
    }

    /// The GPU is given out no more, for as long as its node stays.
    fn note_fault(&mut self, id: NodeId, position: usize, error: String) {
        if let Some(node) = self.nodes.iter_mut().find(|node| node.id == id)
            && !node.health.faults.contains_key(&position)
        {
            node.inventory.gpus.left_out.push(format!("{error}, and is left out"));
            node.health.faults.insert(position, error);
        }
    }

    pub fn open(&mut self, job: JobId, name: String) {
        self.accounts.entry(job).or_insert(Account { name, ..Account::default() });
    }

    pub fn ask(&mut self, job: JobId, request_id: RequestId, want: Want, timeout: Duration, now: Instant) {
        if let Want::ReplaceGpus { faults, .. } = &want {
            for (node, position, error) in faults {
                self.note_fault(*node, *position, error.clone());
            }
        }
        self.queue.push(Waiter::new(job, request_id, want, timeout, now));
    }

    pub fn release(&mut self, job: JobId, group: &str) {
        if let Some(account) = self.accounts.get_mut(&job) {
            account.groups.retain(|placed| placed.demand.name != group);
        }
    }

    /// The driver is gone. Returns the nodes to evict it from; its share is free once they have all answered.
    pub fn close(&mut self, job: JobId) -> BTreeSet<NodeId> {
        self.queue.retain(|waiter| waiter.job != job);
        let Some(account) = self.accounts.get_mut(&job) else { return BTreeSet::new() };
        let used: BTreeSet<NodeId> = account
            .holdings()
            .flat_map(|placed| &placed.placements)
            .map(|placement| placement.node)
            .collect();
        let nodes: BTreeSet<NodeId> =
            self.nodes.iter().map(|node| node.id).filter(|node| used.contains(node)).collect();
        account.vacating = Some(nodes.clone());
        if nodes.is_empty() {
            self.accounts.remove(&job);
        }
        nodes
    }

    pub fn vacated(&mut self, job: JobId, node: NodeId) {
        if let Some(nodes) = self.accounts.get_mut(&job).and_then(|account| account.vacating.as_mut()) {
            nodes.remove(&node);
            if nodes.is_empty() {
                self.accounts.remove(&job);
            }
        }
    }

    /// What would be free if only the jobs for which `counts` holds were there.
    pub(super) fn supplies(&self, counts: impl Fn(JobId) -> bool) -> Vec<Supply<'_>> {
        let mut supplies: Vec<_> =
            self.nodes.iter().map(|node| Supply::idle(node.id, &node.name, &node.inventory)).collect();
        for (supply, node) in supplies.iter_mut().zip(&self.nodes) {
            for &position in node.health.faults.keys() {
                supply.withhold_gpu(position);
            }
        }
        let positions: BTreeMap<NodeId, usize> =
            self.nodes.iter().enumerate().map(|(at, node)| (node.id, at)).collect();
        for placed in
            self.accounts.iter().filter(|(job, _)| counts(**job)).flat_map(|(_, account)| account.holdings())
        {
            for (placement, &at) in placed
                .placements
                .iter()
                .filter_map(|placement| Some((placement, positions.get(&placement.node)?)))
            {
                supplies[at].occupy(&placed.demand, placement);
            }
        }
        supplies
    }
}

impl Account {
    pub(super) fn holdings(&self) -> impl Iterator<Item = &Placed> {
        self.groups.iter().chain(&self.abandoned)
    }
}
