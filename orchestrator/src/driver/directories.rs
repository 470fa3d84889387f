//! Where each group's ranks listen, for the workers that ask.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rankwise_proto::error::Report;
use rankwise_proto::ids::LaunchId;
use rankwise_proto::messages::directory::{Directory, Found, Listing};
use rankwise_proto::messages::peer::Blame;
use rankwise_proto::resources::{GroupSpec, Roles};

struct GroupListing {
    roles: Roles,
    world_size: usize,
    /// Absent while the group has no processes.
    directory: Option<Directory>,
    /// Its latest, with its number among the job's.
    loss: Option<(u64, Report)>,
}

#[derive(Default)]
pub(crate) struct Directories {
    groups: Mutex<BTreeMap<String, GroupListing>>,
    losses: AtomicU64,
}

impl Directories {
    pub fn add(&self, group: &GroupSpec) {
        let entry = GroupListing {
            roles: group.roles.clone(),
            world_size: group.demand.world_size(),
            directory: None,
            loss: None,
        };
        self.groups.lock().insert(group.name().to_owned(), entry);
    }

    pub fn remove(&self, group: &str) {
        self.groups.lock().remove(group);
    }

    /// Forgets the group's ranks. With a launch, it starts to gather that one's.
    pub fn reset(&self, group: &str, launch: Option<LaunchId>) {
        if let Some(entry) = self.groups.lock().get_mut(group) {
            let world_size = entry.world_size;
            entry.directory = launch.map(|launch| Directory {
                group: group.to_owned(),
                launch,
                world_size,
                ranks: BTreeMap::new(),
            });
        }
    }

    /// Forgets the ranks from `world_size` on, or waits for those up to it.
    pub fn resize(&self, group: &str, world_size: usize) {
        if let Some(entry) = self.groups.lock().get_mut(group).filter(|entry| entry.world_size != world_size)
        {
            entry.world_size = world_size;
            if let Some(directory) = &mut entry.directory {
                directory.world_size = world_size;
                directory.ranks.retain(|rank, _| *rank < world_size);
            }
        }
    }

    /// As [`Self::resize`], but forgets no rank.
    pub fn grow(&self, group: &str, world_size: usize) {
        if self.groups.lock().get(group).is_some_and(|entry| entry.world_size < world_size) {
            self.resize(group, world_size);
        }
    }

    /// Waits for these ranks to be listed again.
    pub fn reopen(&self, group: &str, replaced: &[usize]) {
        if let Some(GroupListing { directory: Some(directory), .. }) = self.groups.lock().get_mut(group) {
            for rank in replaced {
                directory.ranks.remove(rank);
            }
        }
    }

    pub fn list(&self, group: &str, rank: usize, listing: Listing) {
        if let Some(GroupListing { directory: Some(directory), .. }) = self.groups.lock().get_mut(group)
            && rank < directory.world_size
            && !directory.is_whole()
        {
            directory.ranks.insert(rank, listing);
        }
    }

    /// How often [`Self::note_loss`] has been called.
    pub fn losses(&self) -> u64 {
        self.losses.load(Ordering::Relaxed)
    }

    /// The group has lost a rank. It may not come to `across` for the other groups' calls that were made before now.
    pub fn note_loss(&self, group: &str, cause: &Report) {
        if let Some(entry) = self.groups.lock().get_mut(group).filter(|_| cause.rank.is_some()) {
            entry.loss = Some((self.losses.fetch_add(1, Ordering::Relaxed) + 1, cause.clone()));
        }
    }

    pub fn latest_loss(&self, group: &str) -> Option<Report> {
        Some(self.groups.lock().get(group)?.loss.as_ref()?.1.clone())
    }

    /// A caller has only now learnt of the group's latest loss. What it asked of the other groups meanwhile is hit too.
    pub fn renew_loss(&self, group: &str) {
        if let Some(GroupListing { loss: Some((number, _)), .. }) = self.groups.lock().get_mut(group) {
            *number = self.losses.fetch_add(1, Ordering::Relaxed) + 1;
        }
    }

    /// The group's latest loss, if it came after so many.
    pub fn loss_after(&self, group: &str, losses: u64) -> Option<Blame> {
        let groups = self.groups.lock();
        let (_, cause) = groups.get(group)?.loss.as_ref().filter(|(number, _)| *number > losses)?;
        Some(Blame {
            group: group.to_owned(),
            rank: cause.rank?,
            reason: cause.message.clone(),
            is_loss: true,
        })
    }

    /// These ranks of the group that serves `role`, or else of the asker's `own`.
    pub fn find(&self, own: &str, role: Option<&str>, ranks: &[usize]) -> Found {
        let groups = self.groups.lock();
        let serving = |role: &str| {
            let named =
                groups.iter().find(|(_, entry)| entry.roles.listed().iter().any(|listed| listed == role));
            named.or_else(|| groups.iter().find(|(_, entry)| entry.roles == Roles::Every))
        };
        match role.map_or_else(|| groups.get_key_value(own), serving) {
            Some((_, GroupListing { directory: Some(directory), .. })) if directory.lists(ranks) => {
                Found::Running(directory.excerpt(ranks))
            }
            Some((name, _)) => Found::Idle(name.clone()),
            None => Found::Unknown(format!(
                "no device group has the role `{}`; add it to a group's `workers`",
                role.unwrap_or(own)
            )),
        }
    }
}
