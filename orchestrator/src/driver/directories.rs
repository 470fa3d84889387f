//! Where each group's ranks listen, for the workers that ask.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rankwise_proto::error::Report;
use rankwise_proto::ids::LaunchId;
use rankwise_proto::messages::directory::{Directory, Found, Listing};
use rankwise_proto::messages::peer::Blame;
use rankwise_proto::resources::{GroupSpec, Roles};

enum Listings {
    Absent,
    Gathering(LaunchId, BTreeMap<usize, Listing>),
    Complete(Arc<Directory>),
}

struct GroupListing {
    roles: Roles,
    world_size: usize,
    ranks: Listings,
    /// Its latest, with its number among the job's.
    loss: Option<(u64, Report)>,
}

impl GroupListing {
    fn forget(&mut self, is_gone: impl Fn(usize) -> bool) {
        if let Listings::Complete(directory) = &self.ranks {
            self.ranks =
                Listings::Gathering(directory.launch, directory.ranks.iter().cloned().enumerate().collect());
        }
        if let Listings::Gathering(_, listings) = &mut self.ranks {
            listings.retain(|&rank, _| !is_gone(rank));
        }
    }

    fn complete_if_whole(&mut self, group: &str) {
        if let Listings::Gathering(launch, listings) = &mut self.ranks
            && listings.len() == self.world_size
        {
            let ranks = std::mem::take(listings).into_values().collect();
            self.ranks =
                Listings::Complete(Arc::new(Directory { group: group.to_owned(), launch: *launch, ranks }));
        }
    }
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
            ranks: Listings::Absent,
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
            entry.ranks =
                launch.map_or(Listings::Absent, |launch| Listings::Gathering(launch, BTreeMap::new()));
        }
    }

    /// Forgets the ranks from `world_size` on, or waits for those up to it.
    pub fn resize(&self, group: &str, world_size: usize) {
        if let Some(entry) = self.groups.lock().get_mut(group).filter(|entry| entry.world_size != world_size)
        {
            entry.world_size = world_size;
            entry.forget(|rank| rank >= world_size);
            entry.complete_if_whole(group);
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
        if let Some(entry) = self.groups.lock().get_mut(group) {
            entry.forget(|rank| replaced.contains(&rank));
            entry.complete_if_whole(group);
        }
    }

    pub fn list(&self, group: &str, rank: usize, listing: Listing) {
        if let Some(entry) = self.groups.lock().get_mut(group).filter(|entry| rank < entry.world_size)
            && let Listings::Gathering(_, listings) = &mut entry.ranks
        {
            listings.insert(rank, listing);
            entry.complete_if_whole(group);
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

    /// The group that serves `role`, or else the asker's `own`.
    pub fn find(&self, own: &str, role: Option<&str>) -> Found {
        let groups = self.groups.lock();
        let serving = |role: &str| {
            let named =
                groups.iter().find(|(_, entry)| entry.roles.listed().iter().any(|listed| listed == role));
            named.or_else(|| groups.iter().find(|(_, entry)| entry.roles == Roles::Every))
        };
        match role.map_or_else(|| groups.get_key_value(own), serving) {
            Some((_, GroupListing { ranks: Listings::Complete(directory), .. })) => {
                Found::Running(directory.clone())
            }
            Some((name, _)) => Found::Idle(name.clone()),
            None => Found::Unknown(format!(
                "no device group has the role `{}`; add it to a group's `workers`",
                role.unwrap_or(own)
            )),
        }
    }
}
