//! Places a whole request: by slots, by strategy, then beside other groups.

use std::collections::BTreeSet;

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::NodeId;
use rankwise_proto::resources::{
    Demand, Device, MAX_RANKS, Placed, PlacementRequest, RankPlacement, Ranks, Strategy,
};

use super::refusal::{Reason, Refusal};
use super::supply::Supply;
use super::{slots, strategy};

/// Places all of `request` on what is free in `nodes`, beside the groups that the job already `held_groups`.
pub fn place(
    request: &PlacementRequest,
    mut nodes: Vec<Supply<'_>>,
    held_groups: &[Placed],
) -> Result<Vec<Placed>, Refusal> {
    if let Some(per_node) = request.nproc_per_node {
        for node in &mut nodes {
            node.limit_devices(per_node, held_groups);
        }
    }
    let offered = nodes.clone();
    let refuse = |(index, reason): (usize, Reason)| Refusal::new(request, index, reason, &offered);

    let mut placed: Vec<Option<Placed>> = vec![None; request.groups.len()];
    for device in [Device::Gpu, Device::Npu] {
        for (index, group) in slots::place(request, device, &mut nodes).map_err(refuse)? {
            placed[index] = Some(group);
        }
    }
    // The groups with the least choice go first, and guests after their hosts.
    let mut rest: Vec<_> =
        request.groups.iter().enumerate().filter(|(_, demand)| !demand.takes_slots()).collect();
    rest.sort_by_key(|(_, demand)| {
        let strict = matches!(demand.strategy, Some(Strategy::StrictPack | Strategy::StrictSpread));
        (demand.colocate_with.is_some(), demand.labels.is_empty(), !strict, demand.device == Device::Cpu)
    });
    for (index, demand) in rest {
        let placements = match &demand.colocate_with {
            None => strategy::place(demand, &mut nodes),
            Some(host) => {
                let host =
                    placed.iter().flatten().chain(held_groups).find(|group| group.demand.name == *host);
                host.ok_or(Reason::NoHost).and_then(|host| colocate(demand, host, &mut nodes))
            }
        };
        let placements = placements.map_err(|reason| refuse((index, reason)))?;
        placed[index] = Some(Placed { demand: demand.clone(), placements, slots: Vec::new() });
    }
    Ok(placed.into_iter().flatten().collect())
}

/// A group of CPU ranks, with so many on each node of `counts`.
pub fn place_on_nodes(
    group: &str,
    counts: &[(NodeId, usize)],
    nodes: &[Supply<'_>],
) -> Result<Placed, Box<Report>> {
    let refusal = |message: String| Box::new(Report::new(ErrorKind::Placement, message).in_group(group));
    let world_size = counts.iter().fold(0_usize, |sum, (_, count)| sum.saturating_add(*count));
    if !(1..=MAX_RANKS).contains(&world_size) {
        return Err(refusal(format!(
            "its nodes have {world_size} ranks together, and a group has 1 to {MAX_RANKS}"
        )));
    }
    let known: BTreeSet<NodeId> = nodes.iter().map(|node| node.id).collect();
    if counts.iter().any(|(node, _)| !known.contains(node)) {
        return Err(refusal("one of its nodes has left".to_owned()));
    }
    let on_node = |&(node, count): &(NodeId, usize)| vec![RankPlacement { node, devices: Vec::new() }; count];
    Ok(Placed {
        demand: Demand::new(group, Device::Cpu, Ranks::Count(world_size)),
        placements: counts.iter().flat_map(on_node).collect(),
        slots: Vec::new(),
    })
}

pub(super) fn colocate(
    guest: &Demand,
    host: &Placed,
    nodes: &mut [Supply<'_>],
) -> Result<Vec<RankPlacement>, Reason> {
    let world_size = guest.world_size();
    let placements: Vec<RankPlacement> = if guest.device == Device::Cpu {
        let beside = |rank: usize| {
            host.placements.get(rank * host.placements.len() / world_size).ok_or(Reason::NoHost)
        };
        (0..world_size)
            .map(|rank| Ok(RankPlacement { node: beside(rank)?.node, devices: vec![] }))
            .collect::<Result<_, _>>()?
    } else {
        let all: Vec<_> = host
            .placements
            .iter()
            .flat_map(|placement| placement.devices.iter().map(|&at| (placement.node, at)))
            .collect();
        let shared: Option<Vec<(NodeId, usize)>> = match &guest.ranks {
            Ranks::Count(_) => all.get(..guest.device_count()).map(<[_]>::to_vec),
            Ranks::Slots(slots) => {
                let by_slot: std::collections::BTreeMap<_, _> = host.slots.iter().zip(&all).collect();
                slots.iter().map(|slot| by_slot.get(slot).map(|&&device| device)).collect()
            }
        };
        let shared = shared.ok_or(Reason::NotTheHosts)?;
        shared
            .chunks(guest.devices_per_rank)
            .map(RankPlacement::on_one_node)
            .collect::<Option<_>>()
            .ok_or(Reason::Straddles)?
    };
    let positions: std::collections::BTreeMap<_, _> =
        nodes.iter().enumerate().map(|(at, node)| (node.id, at)).collect();
    for placement in &placements {
        let node = &mut nodes[*positions.get(&placement.node).ok_or(Reason::NoHost)?];
        node.charge(guest).then_some(()).ok_or(Reason::Short)?;
    }
    Ok(placements)
}
