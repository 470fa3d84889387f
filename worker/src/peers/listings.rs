//! Where other ranks listen. A rank of a large group asks the driver only for those that it talks to.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_proto::ids::LaunchId;
use rankwise_proto::messages::directory::{Directory, Listing};
use rankwise_proto::messages::peer::Peer;

struct Known {
    directory: Directory,
    /// What to ask for it by. `None` is the rank's own group.
    role: Option<String>,
    /// The ranks that have been asked for since one of them may have been replaced.
    fresh: BTreeSet<usize>,
}

pub(super) struct Listings {
    own: LaunchId,
    by_launch: BTreeMap<LaunchId, Known>,
}

impl Listings {
    pub fn new(own: LaunchId) -> Self {
        Self { own, by_launch: BTreeMap::new() }
    }

    pub fn get(&self, peer: Peer) -> Option<&Listing> {
        self.by_launch.get(&peer.launch)?.directory.ranks.get(&peer.rank)
    }

    /// `None` if the launch is not known, or its group has been started again since.
    pub fn group_of(&self, launch: LaunchId) -> Option<&str> {
        Some(&self.by_launch.get(&launch)?.directory.group)
    }

    pub fn role_of(&self, launch: LaunchId) -> Option<String> {
        self.by_launch.get(&launch).filter(|_| launch != self.own)?.role.clone()
    }

    /// Whether the driver has to be asked, before this peer is dialled or waited for.
    pub fn is_stale(&self, peer: Peer) -> bool {
        self.by_launch
            .get(&peer.launch)
            .map_or(peer.launch == self.own, |known| !known.fresh.contains(&peer.rank))
    }

    /// What is known of these stays in use until the driver has answered.
    pub fn mark_stale(&mut self, is_meant: impl Fn(LaunchId) -> bool) {
        for (_, known) in self.by_launch.iter_mut().filter(|(launch, _)| is_meant(**launch)) {
            known.fresh.clear();
        }
    }

    /// For ranks of which the driver has nothing newer.
    pub fn mark_fresh(&mut self, launch: LaunchId, ranks: &[usize]) {
        if let Some(known) = self.by_launch.get_mut(&launch) {
            known.fresh.extend(ranks);
        }
    }

    /// Gives the earlier launches of its group, which are forgotten.
    pub fn add(&mut self, role: Option<String>, excerpt: &Directory) -> Vec<LaunchId> {
        let is_earlier = |_: &LaunchId, old: &mut Known| old.directory.group == excerpt.group;
        let outdated =
            self.by_launch.extract_if(..excerpt.launch, is_earlier).map(|(launch, _)| launch).collect();
        let new = || Known { directory: excerpt.clone(), role, fresh: BTreeSet::new() };
        let Known { directory, fresh, .. } = self.by_launch.entry(excerpt.launch).or_insert_with(new);
        directory.world_size = excerpt.world_size;
        directory.ranks.retain(|rank, _| *rank < excerpt.world_size);
        directory.ranks.extend(excerpt.ranks.clone());
        fresh.extend(excerpt.ranks.keys());
        outdated
    }
}

#[cfg(test)]
mod tests {
    use rankwise_proto::address::{LocalName, PeerAddress};
    use rankwise_proto::ids::{JobId, JobNode, NodeId};

    use super::*;

    fn directory(launch: u64) -> Directory {
        let listing = Listing {
            address: PeerAddress { local: LocalName(String::new()), port: None },
            ip: [127, 0, 0, 1].into(),
            node: String::new(),
            node_id: JobNode(JobId(1), NodeId(1)),
            devices: Vec::new(),
        };
        let ranks = (0..100).map(|rank| (rank, listing.clone())).collect();
        Directory { group: "g".to_owned(), launch: LaunchId(launch), world_size: 100, ranks }
    }

    #[test]
    fn only_what_was_asked_for_since_the_last_change_is_fresh() {
        let mut listings = Listings::new(LaunchId(1));
        let stale =
            |listings: &Listings| [3, 4].map(|rank| listings.is_stale(Peer { launch: LaunchId(1), rank }));
        assert_eq!(stale(&listings), [true; 2]);
        listings.add(None, &directory(1).excerpt(&[3]));
        assert_eq!(stale(&listings), [false, true]);
        listings.mark_stale(|_| true);
        assert_eq!(stale(&listings), [true; 2]);
        listings.add(None, &directory(1).excerpt(&[4]));
        assert_eq!(stale(&listings), [true, false]);
        assert!(listings.get(Peer { launch: LaunchId(1), rank: 3 }).is_some());
    }

    #[test]
    fn a_later_launch_of_a_group_replaces_the_earlier() {
        let mut listings = Listings::new(LaunchId(9));
        listings.add(Some("r".to_owned()), &directory(1).excerpt(&[0]));
        assert_eq!(listings.add(Some("r".to_owned()), &directory(2).excerpt(&[0])), [LaunchId(1)]);
        assert!(
            listings.group_of(LaunchId(1)).is_none()
                && !listings.is_stale(Peer { launch: LaunchId(1), rank: 5 })
        );
    }
}
