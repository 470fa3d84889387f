//! Changes how many ranks a group has. Those that stay keep their places.

use std::cmp::Reverse;

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::resources::{Demand, Device, Placed, PlacementRequest, RankPlacement, Ranks, Strategy};

use super::bounds::malformation;
use super::place::{colocate, place};
use super::refusal::Refusal;
use super::supply::Supply;

/// `held_groups` are all of the job's, and `nodes` what is free beside them.
pub(crate) fn resize(
    group: &Placed,
    (ranks, nproc_per_node): (usize, Option<usize>),
    nodes: Vec<Supply<'_>>,
    held_groups: &[Placed],
) -> Result<Placed, Box<Report>> {
    let refuse =
        |problem: String| Box::new(Report::new(ErrorKind::Placement, problem).in_group(&group.demand.name));
    let mut resized =
        Placed { demand: Demand { ranks: Ranks::Count(ranks), ..group.demand.clone() }, ..group.clone() };
    let whole = PlacementRequest { nproc_per_node, groups: vec![resized.demand.clone()] };
    if let Some(fault) = malformation(&whole) {
        return Err(refuse(format!("it cannot have {ranks} ranks: {fault}")));
    }
    if ranks > group.placements.len() {
        let added = match &group.demand.colocate_with {
            Some(host) => beside_host(group, &whole, host, nodes, held_groups),
            None => on_free_devices(group, whole, nodes, held_groups),
        };
        resized.placements.extend(added.map_err(|report| {
            let note = format!("the group keeps the {} ranks that it has", group.placements.len());
            Box::new(report.note(note))
        })?);
        return Ok(resized);
    }
    resized.placements.truncate(ranks);
    resized.slots.truncate(resized.demand.device_count());
    Ok(resized)
}

fn on_free_devices(
    group: &Placed,
    mut request: PlacementRequest,
    mut nodes: Vec<Supply<'_>>,
    held_groups: &[Placed],
) -> Result<Vec<RankPlacement>, Box<Report>> {
    let ranks_on =
        |node: &Supply<'_>| group.placements.iter().filter(|placement| placement.node == node.id).count();
    let added = &mut request.groups[0];
    added.ranks = Ranks::Count(added.world_size() - group.placements.len());
    let default = if added.device == Device::Cpu { Strategy::Spread } else { Strategy::Pack };
    match added.strategy.get_or_insert(default) {
        Strategy::StrictPack => nodes.retain(|node| ranks_on(node) > 0),
        Strategy::StrictSpread => nodes.retain(|node| ranks_on(node) == 0),
        Strategy::Spread => nodes.sort_by_cached_key(ranks_on),
        _ => nodes.sort_by_cached_key(|node| Reverse(ranks_on(node))),
    }
    let placed = place(&request, nodes, held_groups).map_err(|refusal| Box::new(refusal.into()))?;
    Ok(placed.into_iter().flat_map(|placed| placed.placements).collect())
}

/// A guest's further ranks share those of the host's devices that it does not use yet.
fn beside_host(
    guest: &Placed,
    request: &PlacementRequest,
    host: &str,
    mut nodes: Vec<Supply<'_>>,
    held_groups: &[Placed],
) -> Result<Vec<RankPlacement>, Box<Report>> {
    let demand = &request.groups[0];
    let mut free =
        held_groups.iter().find(|group| group.demand.name == host).cloned().unwrap_or_else(|| guest.clone());
    if demand.device != Device::Cpu {
        for placement in &mut free.placements {
            let is_used = |device: &usize| {
                guest.placements.iter().any(|own| own.node == placement.node && own.devices.contains(device))
            };
            placement.devices = placement.devices.iter().copied().filter(|device| !is_used(device)).collect();
        }
    }
    let added =
        Demand { ranks: Ranks::Count(demand.world_size() - guest.placements.len()), ..demand.clone() };
    let offered = nodes.clone();
    colocate(&added, &free, &mut nodes)
        .map_err(|reason| Box::new(Refusal::new(request, 0, reason, &offered).into()))
}
