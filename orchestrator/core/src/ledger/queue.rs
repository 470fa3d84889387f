//! Requests are granted whole or not at all, first come, first served.

use std::collections::BTreeSet;
use std::time::Instant;

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{JobId, NodeId, RequestId};
use rankwise_proto::messages::head::Want;
use rankwise_proto::resources::{Placed, RankPlacement};

use super::accounts::{Account, Ledger};
use super::relocation::{relocate, replace_gpu};
use super::waiter::{Waiter, reserves_nothing};
use crate::placement::{Supply, malformation, place, place_on_nodes, resize};

pub enum Decision {
    Answer(JobId, RequestId, Result<Vec<Placed>, Box<Report>>),
    StillWaiting(JobId, String),
}

enum Ruling {
    Grant(Vec<Placed>),
    Deny(Box<Report>),
    /// With the reason, and the shortfall if there is one.
    Wait(String, Option<Box<Report>>),
}

impl Ledger {
    /// Settles what can be settled at `now`.
    pub fn decide(&mut self, now: Instant) -> Vec<Decision> {
        let mut decisions = Vec::new();
        // This runs at every join, and nothing but the last one changes a ruling.
        let is_ruled_on = |waiter: &Waiter| !waiter.why.is_empty();
        if self.awaited_nodes.is_some()
            && self.queue.iter().all(is_ruled_on)
            && self.next_deadline() > Some(now)
        {
            return decisions;
        }
        let asking: BTreeSet<JobId> = self.queue.iter().map(|waiter| waiter.job).collect();
        for mut waiter in std::mem::take(&mut self.queue) {
            let waited = now.saturating_duration_since(waiter.since);
            let answer = match self.judge(&waiter, &asking) {
                Ruling::Grant(groups) => Ok(self.book(&waiter, groups)),
                Ruling::Deny(report) => Err(report),
                Ruling::Wait(why, shortfall) if waited >= waiter.timeout => {
                    let limit = humantime::format_duration(waiter.timeout);
                    let mut report = Report::new(
                        ErrorKind::Placement,
                        format!("gave up at `placement_timeout` ({limit}), waiting for {why}"),
                    );
                    report.notes.extend(shortfall.map(|shortfall| shortfall.to_string()));
                    Err(Box::new(report))
                }
                Ruling::Wait(why, _) => {
                    if waited >= waiter.next_notice {
                        waiter.next_notice = waited * 3;
                        // That is the head's own agent, which is slow only on a busy machine.
                        if self.awaited_nodes != Some(1) {
                            decisions.push(Decision::StillWaiting(waiter.job, why.clone()));
                        }
                    }
                    waiter.why = why;
                    self.queue.push(waiter);
                    continue;
                }
            };
            decisions.push(Decision::Answer(waiter.job, waiter.request_id, answer));
        }
        decisions
    }

    /// When [`Self::decide`] next has something to do by itself.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.queue.iter().map(|waiter| waiter.since + waiter.timeout.min(waiter.next_notice)).min()
    }

    /// While this runs, the queue holds just the waiters that came before.
    fn judge(&self, waiter: &Waiter, asking: &BTreeSet<JobId>) -> Ruling {
        if let Want::Groups(request) = &waiter.want
            && let Some(fault) = malformation(request)
        {
            return Ruling::Deny(Box::new(Report::new(
                ErrorKind::Placement,
                format!("the request is malformed: {fault}"),
            )));
        }
        if let Some(missing) = self.missing_nodes() {
            return Ruling::Wait(missing, None);
        }
        let name = |job: &JobId| {
            self.accounts.get(job).map_or(String::new(), |account| format!("`{}`", account.name))
        };
        let is_alone = self.accounts.len() == 1;
        let unhindered = match self.attempt(waiter, self.supplies(|job| job == waiter.job)) {
            Ok(groups) => groups,
            Err(report) if self.can_grow && matches!(waiter.want, Want::Move { .. }) => {
                return Ruling::Wait("a spare node".to_owned(), Some(report));
            }
            Err(report)
                if self.can_grow
                    && matches!(waiter.want, Want::ReplaceGpus { may_change_node: true, .. }) =>
            {
                return Ruling::Wait("a spare GPU".to_owned(), Some(report));
            }
            Err(report) => return Ruling::Deny(report),
        };
        // A waiter that cannot be served until running jobs end must not hold those up, or none would move.
        let held_groups = self.accounts.get(&waiter.job).map_or(&[][..], |account| &account.groups);
        let is_running = !held_groups.is_empty();
        let blocks = |earlier: &&Waiter| {
            !waiter.takes_nothing(held_groups)
                && self
                    .attempt(
                        earlier,
                        self.supplies(|job| job == earlier.job || (is_running && asking.contains(&job))),
                    )
                    .is_ok()
        };
        if let Some(earlier) = self.queue.iter().find(blocks) {
            return Ruling::Wait(format!("{}, which asked first", name(&earlier.job)), None);
        }
        match if is_alone { Ok(unhindered) } else { self.attempt(waiter, self.supplies(|_| true)) } {
            Ok(groups) => Ruling::Grant(groups),
            Err(report) => {
                let reserves_something =
                    |account: &Account| account.holdings().any(|placed| !reserves_nothing(&placed.demand));
                let holders = self
                    .accounts
                    .iter()
                    .filter(|(job, account)| **job != waiter.job && reserves_something(account));
                let holders: Vec<String> = holders.map(|(job, _)| name(job)).collect();
                Ruling::Wait(format!("resources held by {}", holders.join(", ")), Some(report))
            }
        }
    }

    fn attempt(&self, waiter: &Waiter, mut nodes: Vec<Supply<'_>>) -> Result<Vec<Placed>, Box<Report>> {
        let held_groups = self.accounts.get(&waiter.job).map_or(&[][..], |account| &account.groups);
        let (group, unreachable) = match &waiter.want {
            Want::Groups(request) => {
                return place(request, nodes, held_groups).map_err(|refusal| Box::new(refusal.into()));
            }
            Want::Nodes { group, nodes: counts } => return Ok(vec![place_on_nodes(group, counts, &nodes)?]),
            Want::Move { group, unreachable }
            | Want::ReplaceGpus { group, unreachable, .. }
            | Want::Resize { group, unreachable, .. } => (group, unreachable),
        };
        let refusal = |message: &str| Box::new(Report::new(ErrorKind::Placement, message).in_group(group));
        let moving = held_groups
            .iter()
            .find(|placed| placed.demand.name == *group)
            .ok_or_else(|| refusal("it is not placed"))?;
        nodes.retain(|node| !unreachable.contains(&node.id));
        if let Want::Resize { ranks, nproc_per_node, .. } = waiter.want {
            return Ok(vec![resize(moving, (ranks, nproc_per_node), nodes, held_groups)?]);
        }
        let host = moving.demand.colocate_with.as_ref().unwrap_or(group);
        let is_family =
            |placed: &&Placed| placed.demand.colocate_with.as_ref().unwrap_or(&placed.demand.name) == host;
        let mut family: Vec<Placed> = held_groups.iter().filter(is_family).cloned().collect();
        family.sort_by_key(|placed| placed.demand.colocate_with.is_some());
        if let Want::ReplaceGpus { faults, may_change_node, .. } = &waiter.want {
            for &(node, position, _) in faults {
                let has_it = |placement: &RankPlacement| {
                    placement.node == node && placement.devices.contains(&position)
                };
                // A colocated group may have asked first, and then this one has moved with it.
                if family.first().is_some_and(|host| host.placements.iter().any(has_it)) {
                    replace_gpu(&mut family, (node, position), *may_change_node, &mut nodes)
                        .ok_or_else(|| refusal("no other GPU is free for it"))?;
                }
            }
            return Ok(family);
        }
        let mut seen: BTreeSet<NodeId> = nodes.iter().map(|node| node.id).collect();
        let lost = moving.placements.iter().map(|placement| placement.node).filter(|node| seen.insert(*node));
        for node in lost {
            relocate(&mut family, node, &mut nodes)
                .ok_or_else(|| refusal("no other node has room for the ranks of the lost one"))?;
        }
        Ok(family)
    }

    fn book(&mut self, waiter: &Waiter, groups: Vec<Placed>) -> Vec<Placed> {
        let account = self.accounts.entry(waiter.job).or_default();
        for group in &groups {
            match account.groups.iter_mut().find(|held| held.demand.name == group.demand.name) {
                // Its last ranks are given up only when their processes are gone.
                Some(held) if matches!(waiter.want, Want::Resize { .. } | Want::Nodes { .. }) => {
                    *held = group.clone()
                }
                Some(held) => {
                    let mut left = std::mem::replace(held, group.clone());
                    let mut unused: BTreeSet<NodeId> = self.nodes.iter().map(|node| node.id).collect();
                    for new in &group.placements {
                        unused.remove(&new.node);
                    }
                    left.placements.retain(|old| unused.contains(&old.node));
                    account.abandoned.extend(Some(left).filter(|left| !left.placements.is_empty()));
                }
                None => account.groups.push(group.clone()),
            }
        }
        groups
    }
}
