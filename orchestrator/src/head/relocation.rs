//! Moves the ranks of a lost node, all together, to one other node.

use std::collections::HashMap;

use crate::config::Strategy;
use crate::placement::{NodeId, Placed, Supply};

/// `family` is a group and those colocated with it, the host first. They move as one, so they go on sharing.
pub(super) fn relocate(family: &mut [Placed], lost: NodeId, nodes: &mut [Supply<'_>]) -> Option<()> {
    let host = family.first()?;
    let is_used = |node: &Supply<'_>| host.berths.iter().any(|berth| berth.node == node.id);
    // A node that the group does not use yet keeps each node's ranks contiguous.
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.retain(|&at| host.demand.strategy != Some(Strategy::StrictSpread) || !is_used(&nodes[at]));
    order.sort_by_key(|&at| is_used(&nodes[at]));
    let (at, node, moved) = order.into_iter().find_map(|at| {
        let (mut node, mut moved) = (nodes[at].clone(), family.to_vec());
        move_onto(&mut moved, lost, &mut node).map(|()| (at, node, moved))
    })?;
    nodes[at] = node;
    family.clone_from_slice(&moved);
    Some(())
}

fn move_onto(family: &mut [Placed], lost: NodeId, node: &mut Supply<'_>) -> Option<()> {
    let mut substitutes = HashMap::new();
    for Placed { demand, berths, .. } in family {
        for berth in berths.iter_mut().filter(|berth| berth.node == lost) {
            if demand.colocate_with.is_none() {
                let fresh = (node.room_for(demand) > 0).then(|| node.take(demand))?;
                substitutes.extend(berth.devices.iter().copied().zip(fresh.devices));
            } else {
                node.charge(demand).then_some(())?;
            }
            berth.devices =
                berth.devices.iter().map(|device| substitutes.get(device).copied()).collect::<Option<_>>()?;
            berth.node = node.id;
        }
    }
    Some(())
}
