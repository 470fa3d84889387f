//! Answers what a worker says to the driver outside of calls, all of which serves its collectives.

use rankwise_worker::comm::directory::{LaunchId, Listing};
use rankwise_worker::protocol::{FromWorker, ToWorker};

use crate::config::GroupSpec;
use crate::job::{AgentLink, Commons};
use crate::placement::Berth;

pub(super) fn answer(
    commons: &Commons,
    group: &GroupSpec,
    agent: &AgentLink,
    (launch, rank, berth): (LaunchId, usize, &Berth),
    message: FromWorker,
) {
    let (name, node, kind) = (group.name(), &agent.contact, group.demand.device);
    match message {
        FromWorker::Ready(doorway) => {
            let devices = berth
                .devices
                .iter()
                .filter_map(|&at| node.inventory.ids(kind).get(at))
                .map(|id| format!("{kind} {id}"))
                .collect();
            commons.directories.list(
                name,
                rank,
                Listing { doorway, ip: node.ip, node: node.name.clone(), devices },
            );
        }
        FromWorker::Seek(role) => {
            let found = commons.directories.find(name, role.as_deref());
            agent.tell(launch, rank, ToWorker::Found(role, found));
        }
        FromWorker::Warning(text) => commons.console.warn(format_args!("group `{name}`, rank {rank} {text}")),
    }
}
