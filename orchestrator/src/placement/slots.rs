//! Groups that are placed by slot: lists, and counts that follow the previous group.

use std::collections::{BTreeMap, HashMap};

use super::refusal::Reason;
use super::{Berth, Placed, Request, Supply};
use crate::config::{Demand, Device, Ranks};

impl Demand {
    pub fn takes_slots(&self) -> bool {
        let counted_freely = matches!(self.ranks, Ranks::Count(_)) && !self.labels.is_empty();
        self.device != Device::Cpu
            && self.strategy.is_none()
            && self.colocate_with.is_none()
            && !counted_freely
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Clash {
    #[error("slot {slot} is already taken by group `{owner}`")]
    Taken { slot: usize, owner: String },
    #[error("slots {0} and {1} belong to one rank, and are on different nodes")]
    Straddles(usize, usize),
}

impl Clash {
    pub fn fix(&self) -> String {
        match self {
            Self::Taken { owner, .. } => {
                format!("use other slots, or share them with `colocate_with: {owner}`")
            }
            Self::Straddles(..) => "list each rank's slots from one node".to_owned(),
        }
    }
}

/// Gives the groups of one kind of device their slots, in file order.
#[derive(Default)]
pub(crate) struct Numbering<'a> {
    next: usize,
    owners: HashMap<usize, &'a str>,
}

impl<'a> Numbering<'a> {
    pub fn take(
        &mut self,
        demand: &'a Demand,
        node_of: impl Fn(usize) -> usize,
    ) -> Result<Vec<usize>, Clash> {
        let width = demand.devices_per_rank.max(1);
        let slots = match &demand.ranks {
            Ranks::Slots(slots) => slots.clone(),
            Ranks::Count(count) => {
                let mut slots = Vec::new();
                for _ in 0..*count {
                    // A rank that would straddle two nodes starts on the next.
                    while node_of(self.next) != node_of(self.next + width - 1) {
                        self.next += 1;
                    }
                    slots.extend(self.next..self.next + width);
                    self.next += width;
                }
                slots
            }
        };
        for rank in slots.chunks(width) {
            if let Some(&stray) = rank.iter().find(|&&slot| node_of(slot) != node_of(rank[0])) {
                return Err(Clash::Straddles(rank[0], stray));
            }
        }
        for &slot in &slots {
            if let Some(owner) = self.owners.insert(slot, &demand.name) {
                return Err(Clash::Taken { slot, owner: owner.to_owned() });
            }
        }
        self.next = slots.iter().max().map_or(self.next, |last| last + 1);
        Ok(slots)
    }
}

/// A group's index in the request, and why it failed.
type Fault = (usize, Reason);

/// One slot group: its index in the request, its demand and its slots.
type Numbered<'a> = (usize, &'a Demand, Vec<usize>);

pub(super) fn place(
    request: &Request,
    kind: Device,
    nodes: &mut [Supply<'_>],
) -> Result<Vec<(usize, Placed)>, Fault> {
    // Without `nproc_per_node`, the slots are all free devices, node after node.
    let line: Vec<(usize, usize)> = nodes
        .iter()
        .enumerate()
        .flat_map(|(at, node)| node.free(kind).iter().map(move |&device| (at, device)))
        .collect();
    let node_of = |slot: usize| match request.nproc_per_node {
        Some(per_node) => slot / per_node,
        None => line.get(slot).map_or(usize::MAX, |&(at, _)| at),
    };
    let mut numbering = Numbering::default();
    let mut groups = Vec::<Numbered<'_>>::new();
    for (index, demand) in
        request.groups.iter().enumerate().filter(|(_, demand)| demand.device == kind && demand.takes_slots())
    {
        if request.nproc_per_node.is_some_and(|per_node| demand.devices_per_rank > per_node) {
            return Err((index, Reason::Straddles));
        }
        let slots = numbering.take(demand, node_of).map_err(|clash| (index, Reason::Clash(clash)))?;
        groups.push((index, demand, slots));
    }

    let rows = request.nproc_per_node.map(|per_node| choose_nodes(&groups, per_node, kind, nodes));
    let offered: Vec<Vec<usize>> = nodes.iter().map(|node| node.free(kind).to_vec()).collect();
    let locate = |slot: usize| match rows.as_ref().zip(request.nproc_per_node) {
        Some((rows, per_node)) => {
            rows.get(slot / per_node).and_then(|&at| Some((at, *offered[at].get(slot % per_node)?)))
        }
        None => line.get(slot).copied(),
    };
    let settle = |(index, demand, slots): Numbered<'_>| {
        let mut berths = Vec::with_capacity(demand.world_size());
        for rank in slots.chunks(demand.devices_per_rank) {
            let found = rank.iter().map(|&slot| locate(slot).ok_or((index, Reason::NoSlot(slot))));
            let found = found.collect::<Result<Vec<_>, _>>()?;
            let node = &mut nodes[found[0].0];
            let berth = Berth { node: node.id, devices: found.iter().map(|&(_, device)| device).collect() };
            if !node.inventory.has_labels(&demand.labels) || !node.occupy(demand, &berth) {
                return Err((index, Reason::Short));
            }
            berths.push(berth);
        }
        Ok((index, Placed { demand: demand.clone(), berths, slots }))
    };
    groups.into_iter().map(settle).collect()
}

/// Finds a node for each row of `per_node` slots, in order, passing over nodes that cannot serve it.
///
/// If a row finds none, it gets the next node anyway, so that the refusal names the first slot that is missing.
fn choose_nodes(groups: &[Numbered<'_>], per_node: usize, kind: Device, nodes: &[Supply<'_>]) -> Vec<usize> {
    let mut rows = BTreeMap::<usize, (usize, Vec<&Demand>)>::new();
    for (_, demand, slots) in groups {
        for rank in slots.chunks(demand.devices_per_rank) {
            let (width, ranks) = rows.entry(rank[0] / per_node).or_default();
            *width = rank.iter().fold(*width, |width, slot| width.max(slot % per_node + 1));
            ranks.push(demand);
        }
    }
    let serves = |node: &Supply<'_>, (width, ranks): &(usize, Vec<&Demand>)| {
        let mut trial = node.clone();
        node.free(kind).len() >= *width
            && ranks.iter().all(|rank| node.inventory.has_labels(&rank.labels) && trial.charge(rank))
    };
    let mut chosen: Vec<usize> = Vec::new();
    for row in 0..rows.last_key_value().map_or(0, |(last, _)| last + 1) {
        let mut rest = (chosen.last().map_or(0, |at| at + 1)..nodes.len())
            .filter(|&at| !nodes[at].inventory.ids(kind).is_empty());
        match rest.clone().find(|&at| rows.get(&row).is_none_or(|needs| serves(&nodes[at], needs))) {
            Some(at) => chosen.push(at),
            None => {
                chosen.extend(rest.next());
                break;
            }
        }
    }
    chosen
}
