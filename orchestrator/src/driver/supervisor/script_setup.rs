//! What `rankwise run` wants of its job, and the variables that torchrun gives each rank.

use std::collections::HashMap;
use std::time::Duration;

use rankwise_core::rendezvous::{RendezvousSettings, role_ranks};
use rankwise_proto::env_names::{DEVICE_MASKS, MASTER_ADDR, MASTER_PORT};
use rankwise_proto::messages::agent::{LaunchSpec, ScriptFolders};
use rankwise_proto::messages::head::{Member, Want};
use rankwise_proto::resources::PlacementRequest;

/// Workers get these, and torchrun sets none of them.
const OF_WORKERS_ONLY: [&str; 3] = ["CLUSTER_NAME", "NODE_RANK", "WORKER_NAME"];

pub(crate) struct ScriptSettings {
    pub rendezvous: RendezvousSettings,
    /// With `--config`, all of its groups. Without, each node has as many ranks as its own command line says.
    pub request: Option<PlacementRequest>,
    /// The `MASTER_ADDR` and `MASTER_PORT` that the user has fixed.
    pub master: (Option<String>, Option<u16>),
    pub hang_timeout: Option<Duration>,
}

impl ScriptSettings {
    pub(super) fn want(&self, group: &str, nodes: &[Member]) -> Want {
        let counts = nodes.iter().map(|node| (node.id, node.share.processes.unwrap_or(1)));
        self.request
            .clone()
            .map_or_else(|| Want::Nodes { group: group.to_owned(), nodes: counts.collect() }, Want::Groups)
    }

    /// Turns what workers would be started with into what scripts are. `restarts` have been used.
    pub(super) fn adapt(&self, specs: &mut [LaunchSpec], nodes: &[Member], restarts: usize) {
        let nodes: HashMap<_, _> = nodes.iter().map(|node| (node.id, node)).collect();
        let mut setups = Vec::new();
        for LaunchSpec { ranks, script, .. } in specs {
            let node = ranks.first().and_then(|setup| nodes.get(&setup.node));
            *script = node.map(|node| ScriptFolders { node_rank: node.node_rank, attempt: restarts });
            setups.extend(ranks.iter_mut().filter_map(|setup| Some((&node?.share, setup))));
        }
        setups.sort_by_key(|(_, setup)| setup.position.rank);
        let roles: Vec<&str> = setups.iter().map(|&(share, _)| share.role.as_str()).collect();
        let (address, port) = &self.master;
        let address = address.clone().or_else(|| setups.first()?.0.address.clone());
        for ((_, setup), (role_rank, role_size)) in setups.into_iter().zip(role_ranks(&roles)) {
            if self.request.is_none() {
                setup.unset.clear();
                setup
                    .env
                    .retain(|name, _| !DEVICE_MASKS.iter().chain(&OF_WORKERS_ONLY).any(|ours| ours == name));
            }
            let variables = [
                ("ROLE_RANK", Some(role_rank.to_string())),
                ("ROLE_WORLD_SIZE", Some(role_size.to_string())),
                ("TORCHELASTIC_RESTART_COUNT", Some(restarts.to_string())),
                ("TORCHELASTIC_MAX_RESTARTS", Some(self.rendezvous.max_restarts.to_string())),
                // No store is hosted here, so rank 0 must make it.
                ("TORCHELASTIC_USE_AGENT_STORE", Some("False".to_owned())),
                (MASTER_ADDR, address.clone()),
                (MASTER_PORT, port.map(|port| port.to_string())),
            ];
            setup
                .env
                .extend(variables.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
        }
    }
}
