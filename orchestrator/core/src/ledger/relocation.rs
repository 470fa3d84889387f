//! Moves ranks off what has failed: those of a lost node all together to one other node, and those of a faulty GPU.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_proto::ids::NodeId;
use rankwise_proto::resources::{Device, Placed, RankPlacement, Strategy};

use crate::placement::Supply;

/// `family` is a group and those colocated with it, the host first. They move as one, so they go on sharing.
pub(super) fn relocate(family: &mut [Placed], lost: NodeId, nodes: &mut [Supply<'_>]) -> Option<()> {
    let host = family.first()?;
    let used: BTreeSet<NodeId> = host.placements.iter().map(|placement| placement.node).collect();
    let is_used = |node: &Supply<'_>| used.contains(&node.id);
    // A node that the group does not use yet keeps each node's ranks contiguous.
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.retain(|&at| host.demand.strategy != Some(Strategy::StrictSpread) || !is_used(&nodes[at]));
    order.sort_by_key(|&at| is_used(&nodes[at]));
    let on_lost_node = |placed: &Placed| Placed {
        demand: placed.demand.clone(),
        placements: placed.placements.iter().filter(|placement| placement.node == lost).cloned().collect(),
        slots: Vec::new(),
    };
    let moving: Vec<Placed> = family.iter().map(on_lost_node).collect();
    let at = order
        .into_iter()
        .find(|&at| move_onto(&mut moving.clone(), lost, &mut nodes[at].clone()).is_some())?;
    move_onto(family, lost, &mut nodes[at])
}

fn move_onto(family: &mut [Placed], lost: NodeId, node: &mut Supply<'_>) -> Option<()> {
    let mut substitutes = BTreeMap::new();
    for Placed { demand, placements, .. } in family {
        for placement in placements.iter_mut().filter(|placement| placement.node == lost) {
            if demand.colocate_with.is_none() {
                let fresh = (node.room_for(demand) > 0).then(|| node.take(demand))?;
                substitutes.extend(placement.devices.iter().copied().zip(fresh.devices));
            } else {
                node.charge(demand).then_some(())?;
            }
            placement.devices = placement
                .devices
                .iter()
                .map(|device| substitutes.get(device).copied())
                .collect::<Option<_>>()?;
            placement.node = node.id;
        }
    }
    Some(())
}

/// Gives every rank of `family` that has a faulty GPU another one: on the same node, or with `may_change_node` on any.
pub(super) fn replace_gpu(
    family: &mut [Placed],
    (node, faulty): (NodeId, usize),
    may_change_node: bool,
    nodes: &mut [Supply<'_>],
) -> Option<()> {
    if let Some(spare) = nodes.iter_mut().find(|supply| supply.id == node).and_then(Supply::take_gpu) {
        substitute(family, node, node, &BTreeMap::from([(faulty, spare)]));
        return Some(());
    }
    if may_change_node { move_off_gpu(family, (node, faulty), nodes) } else { None }
}

/// Moves the host's rank that has the GPU to another node, with the guests on it.
fn move_off_gpu(
    family: &mut [Placed],
    (node, faulty): (NodeId, usize),
    nodes: &mut [Supply<'_>],
) -> Option<()> {
    let (host, guests) = family.split_first()?;
    let old = host
        .placements
        .iter()
        .find(|placement| placement.node == node && placement.devices.contains(&faulty))?
        .devices
        .clone();
    let mut moving_guests = Vec::new();
    for guest in guests.iter().filter(|guest| guest.demand.device == Device::Gpu) {
        let shares_a_gpu = |placement: &&RankPlacement| {
            placement.node == node && placement.devices.iter().any(|at| old.contains(at))
        };
        for placement in guest.placements.iter().filter(shares_a_gpu) {
            // Only the ranks on the faulty GPU have been ended, and a rank's GPUs must stay on one node.
            if !placement.devices.contains(&faulty) || placement.devices.iter().any(|at| !old.contains(at)) {
                return None;
            }
            moving_guests.push(&guest.demand);
        }
    }
    for supply in nodes {
        let is_allowed = match host.demand.strategy {
            Some(Strategy::StrictPack) => host.placements.len() == 1,
            Some(Strategy::StrictSpread) => {
                host.placements.iter().all(|placement| placement.node != supply.id)
            }
            _ => true,
        };
        if !is_allowed || supply.room_for(&host.demand) == 0 {
            continue;
        }
        let mut trial = supply.clone();
        let new = trial.take(&host.demand);
        if moving_guests.iter().all(|guest| trial.charge(guest)) {
            *supply = trial;
            substitute(family, node, new.node, &old.into_iter().zip(new.devices).collect());
            return Some(());
        }
    }
    None
}

/// Wherever a rank on `from` has one of these GPUs, it gets its substitute on `to`.
fn substitute(family: &mut [Placed], from: NodeId, to: NodeId, substitutes: &BTreeMap<usize, usize>) {
    let on_gpus = family.iter_mut().filter(|placed| placed.demand.device == Device::Gpu);
    for placement in
        on_gpus.flat_map(|placed| &mut placed.placements).filter(|placement| placement.node == from)
    {
        for device in &mut placement.devices {
            if let Some(&new) = substitutes.get(device) {
                *device = new;
                placement.node = to;
            }
        }
    }
}
