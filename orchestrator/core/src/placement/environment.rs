//! From a placement to what each rank's process is told: its position and its variables.

use std::collections::BTreeMap;

use rankwise_proto::env_names::{
    ASCEND_MASK, ASCEND_MOUNTS, CUDA_MASK, HIP_MASK, MASKS_AFTER_ROCR, ROCR_MASK, Variables,
};
use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::agent::RankSetup;
use rankwise_proto::messages::worker::RankPosition;
use rankwise_proto::resources::{Device, GroupSpec, Hardware, Inventory, RankPlacement, Roles, Visibility};

/// A fair share of a node's cores, for one of `neighbours` ranks.
pub fn thread_count(group: &GroupSpec, node: &Inventory, neighbours: usize) -> u64 {
    let reserved = Some(group.demand.cpus_per_rank.0).filter(|&cores| cores > 0);
    (reserved.unwrap_or(node.cores.0 / neighbours.max(1) as u64) / 1000).max(1)
}

/// The group's ranks on one node.
struct RanksOnNode {
    node_rank: usize,
    size: usize,
    numbered: usize,
    devices: Vec<usize>,
}

/// The setup of each rank that is wanted, in order. The rendezvous and the thread counts are added at launch.
pub fn setups<'a>(
    experiment: Option<&str>,
    shared_env: &'a Variables,
    group: &'a GroupSpec,
    placements: &'a [RankPlacement],
    inventory: impl Fn(NodeId) -> &'a Inventory + 'a,
    is_wanted: impl Fn(usize) -> bool + 'a,
) -> impl Iterator<Item = RankSetup> + 'a {
    let kind = group.demand.device;
    // Ascend's runtime takes ascending ids only, and the inventory's ascend.
    let in_mask_order = move |mut devices: Vec<usize>| {
        if kind == Device::Npu {
            devices.sort_unstable();
        }
        devices
    };
    let mut nodes = BTreeMap::<NodeId, RanksOnNode>::new();
    for placement in placements {
        let node_rank = nodes.len();
        let node = nodes.entry(placement.node).or_insert(RanksOnNode {
            node_rank,
            size: 0,
            numbered: 0,
            devices: vec![],
        });
        node.size += 1;
        node.devices.extend(&placement.devices);
    }
    let node_count = nodes.len();
    let roles = match &group.roles {
        Roles::Listed(roles) => roles.join("-"),
        Roles::Every => group.name().to_owned(),
    };
    let cluster_name = experiment.map_or(roles.clone(), |name| format!("{name}-{roles}"));

    placements.iter().enumerate().filter_map(move |(rank, placement)| {
        let node = nodes.get_mut(&placement.node)?;
        let local_rank = node.numbered;
        node.numbered += 1;
        if !is_wanted(rank) {
            return None;
        }
        let inventory = inventory(placement.node);
        let ids = |devices: &[usize]| {
            devices.iter().filter_map(|&at| inventory.ids(kind).get(at).cloned()).collect::<Vec<_>>()
        };
        let own = in_mask_order(placement.devices.clone());
        let visible = if group.visibility == Visibility::Group {
            in_mask_order(node.devices.clone())
        } else {
            own.clone()
        };
        let device_index = visible.iter().position(|device| Some(device) == own.first());
        let mask = |of: Device| if kind == of { ids(&visible).join(",") } else { String::new() };
        let card = |&at: &usize| match inventory.npus.hardware.get(at) {
            Some(Hardware::Ascend(card)) => Some(card.to_string()),
            _ => inventory.npus.ids.get(at).cloned(),
        };
        let cards: Vec<String> = visible.iter().filter(|_| kind == Device::Npu).filter_map(card).collect();

        let mut env: Variables =
            shared_env.iter().chain(&group.env).map(|(name, value)| (name.clone(), value.clone())).collect();
        let ours = [
            ("RANK", rank.to_string()),
            ("WORLD_SIZE", placements.len().to_string()),
            ("LOCAL_RANK", device_index.unwrap_or(local_rank).to_string()),
            ("LOCAL_WORLD_SIZE", node.size.to_string()),
            ("NODE_RANK", node.node_rank.to_string()),
            ("GROUP_RANK", node.node_rank.to_string()),
            ("GROUP_WORLD_SIZE", node_count.to_string()),
            ("CLUSTER_NAME", cluster_name.clone()),
            ("WORKER_NAME", format!("{cluster_name}-{rank}")),
            (CUDA_MASK, mask(Device::Gpu)),
            (ASCEND_MASK, mask(Device::Npu)),
            (ASCEND_MOUNTS, cards.join(",")),
        ];
        let order = (kind == Device::Gpu && inventory.gpus.in_pci_order)
            .then(|| ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()));
        env.extend(ours.into_iter().chain(order).map(|(name, value)| (name.to_owned(), value)));
        let unset: &[&str] = match (inventory.gpus.are_amd(), kind) {
            (false, _) => &[],
            (true, Device::Gpu) => {
                // The other masks would choose again among what this one leaves.
                env.insert(ROCR_MASK.to_owned(), mask(Device::Gpu));
                env.retain(|name, _| !MASKS_AFTER_ROCR.contains(&name.as_str()));
                &MASKS_AFTER_ROCR
            }
            // It would count in place of the empty CUDA mask.
            (true, _) => &[HIP_MASK],
        };
        let unset = unset.iter().map(|&name| name.to_owned()).collect();
        let gpus = if kind == Device::Gpu { own.clone() } else { Vec::new() };
        let position = RankPosition { rank, local_rank, node_rank: node.node_rank, device_index };
        Some(RankSetup { node: placement.node, position, devices: ids(&own), gpus, env, unset })
    })
}
