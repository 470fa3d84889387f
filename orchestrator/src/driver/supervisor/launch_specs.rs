//! What each node is told to start: who its ranks are, and their environment.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use rankwise_core::placement::environment;
use rankwise_node::os::env::variable;
use rankwise_node::os::role::own_interpreter;
use rankwise_proto::env_names::{MASTER_ADDR, MASTER_PORT};
use rankwise_proto::ids::LaunchId;
use rankwise_proto::messages::agent::LaunchSpec;
use rankwise_proto::messages::worker::GroupIdentity;
use rankwise_proto::resources::GroupSpec;
use rankwise_proto::schema::Language;
use rankwise_worker::context::own_args;

use super::node_launch::NodeLaunch;
use crate::driver::services::JobServices;

/// See [`LaunchSpec::python`].
pub(super) fn interpreter_for(group: &GroupSpec, language: Language) -> Option<String> {
    match language {
        Language::Rust => None,
        Language::Python if own_interpreter().is_some() => group.python.clone(),
        Language::Python => {
            group.python.clone().or_else(|| variable("PYTHON_EXEC")).or_else(|| Some("python3".to_owned()))
        }
    }
}

/// One for each of `launches`. The ranks know their group by `id`, and meet at `master`.
pub(super) fn launch_specs(
    services: &JobServices,
    (group, world_size): (&GroupSpec, usize),
    id: LaunchId,
    master: SocketAddr,
    python: Option<&str>,
    launches: &[Arc<NodeLaunch>],
) -> Vec<LaunchSpec> {
    // During a resize, there are places for the larger of the two sizes.
    let reserved = services.placements(group.name());
    let placements = &reserved[..world_size.min(reserved.len())];
    let settings = &services.settings;
    let identity = GroupIdentity {
        job: services.id,
        name: group.name().to_owned(),
        world_size: placements.len(),
        restart_count: launches[0].restart_count,
        seed: settings.seed,
        max_message: settings.max_message,
        driver_args: own_interpreter().map_or_else(own_args, |interpreter| interpreter.args.clone()),
        launch: id,
        mesh: group.mesh.resized(placements.len()).unwrap_or_default(),
        straggler_warning: settings.straggler_warning,
        liveness_timeout: settings.liveness_timeout,
        nccl_timeout: settings.nccl_timeout,
        has_timeline: services.timeline.is_some(),
        token: services.peer_token.clone(),
    };
    let inventories: HashMap<_, _> =
        launches.iter().map(|launch| (launch.agent.contact.id, &launch.agent.contact.inventory)).collect();
    // A rank may have been moved since its node was chosen. That start is then about to fail.
    let any_inventory = &launches[0].agent.contact.inventory;
    let wanted: BTreeSet<usize> = launches.iter().flat_map(|launch| launch.ranks.iter().copied()).collect();
    let (config, inventory, is_wanted) = (
        &services.config,
        |node| inventories.get(&node).copied().unwrap_or(any_inventory),
        |rank| wanted.contains(&rank),
    );
    let mut setups: HashMap<_, _> = environment::setups(
        config.experiment.as_deref(),
        &config.env,
        group,
        placements,
        inventory,
        is_wanted,
    )
    .map(|setup| (setup.position.rank, setup))
    .collect();
    let ranks_by_node = services.ranks_by_node();
    let mut specs = Vec::new();
    for launch in launches {
        let mut ranks: Vec<_> = launch.ranks.iter().filter_map(|rank| setups.remove(rank)).collect();
        for setup in &mut ranks {
            setup.env.insert(MASTER_ADDR.to_owned(), master.ip().to_string());
            setup.env.insert(MASTER_PORT.to_owned(), master.port().to_string());
        }
        let node = &launch.agent.contact;
        let neighbours = ranks_by_node.get(&node.id).copied().unwrap_or(1);
        let threads = environment::thread_count(group, &node.inventory, neighbours);
        specs.push(LaunchSpec {
            group: identity.clone(),
            ranks,
            threads,
            python: python.map(str::to_owned),
            script: None,
        });
    }
    specs
}
