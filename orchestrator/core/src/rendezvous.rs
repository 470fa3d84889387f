//! Which nodes a job of `rankwise run` starts on, in which order, and whether it goes on after a failure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rankwise_proto::error::list_of;
use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::head::Member;

use crate::group::RestartPolicy;

#[derive(Clone, Copy, Debug)]
pub struct RendezvousSettings {
    pub min_nodes: usize,
    pub max_nodes: usize,
    /// Whether each node has its `--node-rank`. If not, they are numbered in the order of their names.
    pub is_static: bool,
    /// How long it waits to have `min_nodes`.
    pub join_timeout: Duration,
    /// How long it then waits for more.
    pub last_call: Duration,
    pub max_restarts: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Gathering {
    /// In the order of their group ranks.
    Start(Vec<Member>),
    /// For what these words say, until the members change or until then.
    Wait(String, Instant),
    /// With the reason.
    GiveUp(String),
}

/// Every method takes the nodes that are there and can be reached, in the order in which they joined.
pub struct Rendezvous {
    settings: RendezvousSettings,
    policy: RestartPolicy,
    /// The nodes of the latest start.
    chosen: BTreeSet<NodeId>,
    /// Since when it has had too few.
    short_since: Option<Instant>,
    /// Since when it has had enough, and has waited for more.
    enough_since: Option<Instant>,
}

fn has_head(members: &[Member]) -> bool {
    members.iter().any(|member| member.node_rank == 0)
}

impl Rendezvous {
    pub fn new(settings: RendezvousSettings) -> Self {
        let policy = RestartPolicy::new(settings.max_restarts);
        Self { settings, policy, chosen: BTreeSet::new(), short_since: None, enough_since: None }
    }

    /// How many of `max_restarts` are used.
    pub fn restarts(&self) -> usize {
        self.policy.used()
    }

    pub fn gather(&mut self, now: Instant, members: &[Member]) -> Gathering {
        let RendezvousSettings { min_nodes, max_nodes, join_timeout, last_call, .. } = self.settings;
        let has_run = !self.chosen.is_empty();
        if members.len() < min_nodes || !has_head(members) {
            self.enough_since = None;
            let end = *self.short_since.get_or_insert(now) + join_timeout;
            let missing = self.missing(members);
            return if has_run && !has_head(members) {
                Gathering::GiveUp("it cannot go on without the node that has the head".to_owned())
            } else if now >= end {
                Gathering::GiveUp(format!(
                    "gave up after {}, waiting for {missing}",
                    humantime::format_duration(join_timeout)
                ))
            } else {
                Gathering::Wait(missing, end)
            };
        }
        // Nodes that start together come over some time. Those that survive a loss are all there already.
        if members.len() < max_nodes && (!has_run || self.short_since.is_some()) {
            let end = *self.enough_since.get_or_insert(now) + last_call;
            if now < end {
                let time = humantime::format_duration(last_call);
                let count = members.len();
                let words =
                    format!("more than {count} of up to {max_nodes} nodes, for `last_call_timeout` ({time})");
                return Gathering::Wait(words, end);
            }
        }
        let mut nodes = members.to_vec();
        nodes.sort_by_key(|member| (member.node_rank != 0, !self.chosen.contains(&member.id)));
        nodes.truncate(max_nodes);
        if self.settings.is_static {
            nodes.sort_by_key(|member| member.node_rank);
        } else {
            nodes.sort_by_cached_key(|member| member.share.address.clone().unwrap_or(member.name.clone()));
        }
        self.chosen = nodes.iter().map(|member| member.id).collect();
        (self.short_since, self.enough_since) = (None, None);
        self.policy.serving(now);
        Gathering::Start(nodes)
    }

    fn missing(&self, members: &[Member]) -> String {
        let RendezvousSettings { min_nodes, is_static, .. } = self.settings;
        if is_static {
            let taken: BTreeSet<usize> = members.iter().map(|member| member.node_rank).collect();
            let absent = (0..min_nodes).filter(|node_rank| !taken.contains(node_rank));
            format!("{} of {min_nodes} to join", list_of("node", absent))
        } else {
            format!("{} more of {min_nodes} nodes to join", min_nodes.saturating_sub(members.len()).max(1))
        }
    }

    /// Whether one of the nodes of the latest start is gone.
    pub fn has_lost_node(&self, members: &[Member]) -> bool {
        members.iter().filter(|member| self.chosen.contains(&member.id)).count() < self.chosen.len()
    }

    /// A node for which the running job has room. A restart for it uses none of `max_restarts`.
    pub fn newcomer<'a>(&self, members: &'a [Member]) -> Option<&'a Member> {
        let has_room = self.chosen.len() < self.settings.max_nodes;
        members.iter().find(|member| has_room && !self.chosen.contains(&member.id))
    }

    /// How long it waits for more nodes than these.
    pub fn last_call(&self, members: &[Member]) -> Duration {
        if members.len() < self.settings.max_nodes { self.settings.last_call } else { Duration::ZERO }
    }

    /// Whether the loss of a node would leave the job a way to go on.
    pub fn can_outlive_node(&self, members: &[Member]) -> bool {
        let RendezvousSettings { min_nodes, max_nodes, max_restarts, .. } = self.settings;
        has_head(members) && (min_nodes < max_nodes || self.policy.used() < max_restarts)
    }

    /// For a start that has failed and has been stopped: the pause before the next, or `None` if the job has failed.
    pub fn on_failure(&mut self, now: Instant, members: &[Member]) -> Option<Duration> {
        if !self.has_lost_node(members) {
            return self.policy.lost(now);
        }
        self.can_outlive_node(members).then(|| {
            self.policy.lost(now);
            Duration::ZERO
        })
    }
}

/// For each of `ranks`, given by its role: its number among those of that role, and how many there are.
pub fn role_ranks(ranks: &[&str]) -> Vec<(usize, usize)> {
    let mut counts = BTreeMap::<&str, usize>::new();
    let mut numbers = Vec::new();
    for role in ranks {
        let count = counts.entry(role).or_default();
        numbers.push(*count);
        *count += 1;
    }
    numbers.into_iter().zip(ranks).map(|(number, role)| (number, counts[role])).collect()
}

#[cfg(test)]
mod tests;
