//! Answers what a worker says to the driver outside of calls.

use std::sync::Arc;

use rankwise_worker::comm::directory::Listing;
use rankwise_worker::protocol::{FromWorker, ToWorker};

use super::inspect::{Sightings, devices};
use super::share::Share;
use crate::config::GroupSpec;
use crate::job::Commons;

pub(super) struct Introductions {
    pub commons: Arc<Commons>,
    pub group: Arc<GroupSpec>,
    pub sightings: Arc<Sightings>,
}

impl Introductions {
    pub fn answer(&self, share: &Share, rank: usize, message: FromWorker) {
        let (commons, name, node) = (&self.commons, self.group.name(), &share.agent.contact);
        match message {
            FromWorker::Ready(doorway) => {
                let devices = commons
                    .berths(name)
                    .get(rank)
                    .map(|berth| devices(&self.group, berth, node))
                    .unwrap_or_default();
                commons.directories.list(
                    name,
                    rank,
                    Listing { doorway, ip: node.ip, node: node.name.clone(), devices },
                );
            }
            FromWorker::Seek(role) => {
                let found = commons.directories.find(name, role.as_deref());
                share.agent.tell(share.id, rank, ToWorker::Found(role, found));
            }
            FromWorker::Warning(text) => {
                commons.console.warn(format_args!("group `{name}`, rank {rank} {text}"))
            }
            FromWorker::Activity(activity) => self.sightings.note(rank, &activity),
        }
    }
}
