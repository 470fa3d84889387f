//! Where each rank runs. Pure functions over any number of nodes: nothing here looks at a machine or a clock.

pub(crate) mod environment;
mod refusal;
pub(crate) mod slots;
mod strategy;
mod supply;

use serde::{Deserialize, Serialize};

use self::refusal::Reason;
pub(crate) use self::refusal::Refusal;
pub(crate) use self::supply::{Berth, NodeId, Supply};
use crate::config::{Demand, Device, Ranks, Strategy};

/// Groups that are placed together or not at all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub nproc_per_node: Option<usize>,
    pub groups: Vec<Demand>,
}

/// A group, and the berth of each of its ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placed {
    pub demand: Demand,
    pub berths: Vec<Berth>,
    /// The slot of each of its devices, if it was placed by slots.
    pub slots: Vec<usize>,
}

/// Places all of `request` on what is free in `nodes`, beside the groups that the job already `holds`.
pub(crate) fn place(
    request: &Request,
    mut nodes: Vec<Supply<'_>>,
    holds: &[Placed],
) -> Result<Vec<Placed>, Refusal> {
    if let Some(per_node) = request.nproc_per_node {
        nodes.iter_mut().for_each(|node| node.limit_devices(per_node, holds));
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
        let berths = match &demand.colocate_with {
            None => strategy::place(demand, &mut nodes),
            Some(host) => {
                let host = placed.iter().flatten().chain(holds).find(|group| group.demand.name == *host);
                host.ok_or(Reason::NoHost).and_then(|host| colocate(demand, host, &mut nodes))
            }
        };
        let berths = berths.map_err(|reason| refuse((index, reason)))?;
        placed[index] = Some(Placed { demand: demand.clone(), berths, slots: Vec::new() });
    }
    Ok(placed.into_iter().flatten().collect())
}

fn colocate(guest: &Demand, host: &Placed, nodes: &mut [Supply<'_>]) -> Result<Vec<Berth>, Reason> {
    let world_size = guest.world_size();
    let berths: Vec<Berth> = if guest.device == Device::Cpu {
        let beside =
            |rank: usize| host.berths.get(rank * host.berths.len() / world_size).ok_or(Reason::NoHost);
        (0..world_size)
            .map(|rank| Ok(Berth { node: beside(rank)?.node, devices: vec![] }))
            .collect::<Result<_, _>>()?
    } else {
        let all: Vec<_> =
            host.berths.iter().flat_map(|berth| berth.devices.iter().map(|&at| (berth.node, at))).collect();
        let shared: Option<Vec<(NodeId, usize)>> = match &guest.ranks {
            Ranks::Count(_) => all.get(..guest.device_count()).map(<[_]>::to_vec),
            Ranks::Slots(slots) => {
                let by_slot: std::collections::HashMap<_, _> = host.slots.iter().zip(&all).collect();
                slots.iter().map(|slot| by_slot.get(slot).map(|&&device| device)).collect()
            }
        };
        let shared = shared.ok_or(Reason::NotTheHosts)?;
        shared
            .chunks(guest.devices_per_rank)
            .map(Berth::on_one_node)
            .collect::<Option<_>>()
            .ok_or(Reason::Straddles)?
    };
    let positions: std::collections::HashMap<_, _> =
        nodes.iter().enumerate().map(|(at, node)| (node.id, at)).collect();
    for berth in &berths {
        let node = &mut nodes[*positions.get(&berth.node).ok_or(Reason::NoHost)?];
        node.charge(guest).then_some(()).ok_or(Reason::Short)?;
    }
    Ok(berths)
}

#[cfg(test)]
mod tests;
