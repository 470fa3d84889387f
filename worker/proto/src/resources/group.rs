//! One device group, checked.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ranks::Ranks;
use crate::env_names::Variables;
use crate::mesh::Mesh;

/// What a group's ranks compute on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Device {
    /// NVIDIA GPUs.
    Gpu,
    /// Ascend NPUs.
    Npu,
    /// No accelerator.
    Cpu,
}

/// How a group's ranks are laid out over nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Strategy {
    /// On as few nodes as possible.
    Pack,
    /// Evenly, on as many nodes as possible.
    Spread,
    /// All on one node.
    StrictPack,
    /// Each on a node of its own.
    StrictSpread,
}

/// Which devices a rank's process sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Visibility {
    /// Its own, numbered from 0.
    #[default]
    Own,
    /// All of its group's on its node.
    Group,
}

/// Which ranks are restarted when one is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Restart {
    /// All of its group.
    #[default]
    Group,
    /// Those that share its coordinate on the mesh axis `dp`, or with no mesh, that rank alone.
    Replica,
}

/// A choice that the config spells as a word.
#[doc(hidden)]
pub trait Word: Copy + PartialEq + 'static {
    const WORDS: &[(&str, Self)];

    fn word(self) -> &'static str {
        Self::WORDS.iter().find(|(_, value)| *value == self).map_or("", |(word, _)| word)
    }
}

impl Word for Device {
    const WORDS: &[(&str, Self)] = &[("GPU", Self::Gpu), ("NPU", Self::Npu), ("CPU", Self::Cpu)];
}

impl Word for Strategy {
    const WORDS: &[(&str, Self)] = &[
        ("pack", Self::Pack),
        ("spread", Self::Spread),
        ("strict_pack", Self::StrictPack),
        ("strict_spread", Self::StrictSpread),
    ];
}

impl Word for Restart {
    const WORDS: &[(&str, Self)] = &[("group", Self::Group), ("replica", Self::Replica)];
}

impl Word for Visibility {
    const WORDS: &[(&str, Self)] = &[("own", Self::Own), ("group", Self::Group)];
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.word())
    }
}

/// Thousandths of a core, so that fractions add up exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Millicores(pub u64);

impl fmt::Display for Millicores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.0 as f64 / 1000.0, if self.0 == 1000 { "core" } else { "cores" })
    }
}

/// A node's labels, or those that a group asks of its nodes.
pub type Labels = BTreeMap<String, String>;

/// What a group needs from the nodes. This is all that placement sees of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Demand {
    pub name: String,
    pub device: Device,
    pub ranks: Ranks,
    /// 0 for CPU ranks.
    pub devices_per_rank: usize,
    pub cpus_per_rank: Millicores,
    pub memory_per_rank: u64,
    pub strategy: Option<Strategy>,
    pub labels: Labels,
    pub colocate_with: Option<String>,
}

impl Demand {
    pub fn new(name: &str, device: Device, ranks: Ranks) -> Self {
        Self {
            name: name.to_owned(),
            device,
            ranks,
            devices_per_rank: usize::from(device != Device::Cpu),
            cpus_per_rank: Millicores(0),
            memory_per_rank: 0,
            strategy: None,
            labels: Labels::new(),
            colocate_with: None,
        }
    }

    pub fn world_size(&self) -> usize {
        match &self.ranks {
            Ranks::Count(count) => *count,
            Ranks::Slots(slots) => slots.len() / self.devices_per_rank.max(1),
        }
    }

    pub fn device_count(&self) -> usize {
        self.world_size().saturating_mul(self.devices_per_rank)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Roles {
    Listed(Vec<String>),
    Every,
}

impl Roles {
    pub fn listed(&self) -> &[String] {
        match self {
            Self::Listed(roles) => roles,
            Self::Every => &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupSpec {
    pub demand: Demand,
    pub roles: Roles,
    pub visibility: Visibility,
    pub mesh: Mesh,
    pub max_restarts: usize,
    pub restart: Restart,
    pub hang_timeout: Option<Duration>,
    pub env: Variables,
    /// The interpreter of its Python workers, if the config names one.
    pub python: Option<String>,
}

impl GroupSpec {
    pub fn new(demand: Demand, roles: Roles) -> Self {
        Self {
            demand,
            roles,
            visibility: Visibility::Own,
            mesh: Mesh::default(),
            max_restarts: 0,
            restart: Restart::Group,
            hang_timeout: None,
            env: Variables::new(),
            python: None,
        }
    }

    pub fn serving_every_role(ranks: usize) -> Self {
        Self::new(Demand::new("default", Device::Cpu, Ranks::Count(ranks)), Roles::Every)
    }

    pub fn name(&self) -> &str {
        &self.demand.name
    }
}

impl Demand {
    pub fn takes_slots(&self) -> bool {
        let counted_freely = matches!(self.ranks, Ranks::Count(_)) && !self.labels.is_empty();
        self.device != Device::Cpu
            && self.strategy.is_none()
            && self.colocate_with.is_none()
            && !counted_freely
    }
}
