//! How ranks find each other. The driver keeps the directories, and sees none of the data.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::address::PeerAddress;
use crate::ids::{JobNode, LaunchId};

/// One rank's entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    /// Where it listens.
    pub address: PeerAddress,
    /// Its node's address.
    pub ip: IpAddr,
    /// Its node's name, which no other node has.
    pub node: String,
    pub node_id: JobNode,
    /// Its devices, like `GPU 3`.
    pub devices: Vec<String>,
}

/// Up to so many ranks, a rank that asks for any gets all.
const SENT_WHOLE: usize = 64;

/// The ranks of one launch, or some of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Directory {
    /// The device group's name.
    pub group: String,
    /// Which start of it this is.
    pub launch: LaunchId,
    pub world_size: usize,
    pub ranks: BTreeMap<usize, Listing>,
}

impl Directory {
    pub fn is_whole(&self) -> bool {
        self.ranks.len() == self.world_size
    }

    /// Whether the ranks that are `wanted` listen, or with none wanted, all.
    pub fn lists(&self, wanted: &[usize]) -> bool {
        let is_settled = |rank: &usize| *rank >= self.world_size || self.ranks.contains_key(rank);
        if wanted.is_empty() { self.is_whole() } else { wanted.iter().all(is_settled) }
    }

    /// What a rank gets that asks for `wanted`. All of a large one for each rank would grow with the square of the ranks.
    #[must_use]
    pub fn excerpt(&self, wanted: &[usize]) -> Self {
        if self.world_size <= SENT_WHOLE {
            return self.clone();
        }
        let ranks = wanted.iter().filter_map(|rank| Some((*rank, self.ranks.get(rank)?.clone())));
        Self { group: self.group.clone(), ranks: ranks.collect(), ..*self }
    }
}

/// What the driver knows of the group that a worker asked about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Found {
    /// See [`Directory::lists`].
    Running(Directory),
    /// The group of this name has no processes now, or not those that are wanted.
    Idle(String),
    /// There is none, for this reason.
    Unknown(String),
}
