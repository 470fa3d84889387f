//! What a node has to offer.

mod capacity;
pub(crate) mod mask;
mod probe;

use rankwise_worker::comm::nccl::SHARED_DEVICES;
use rankwise_worker::error::error;
use serde::{Deserialize, Serialize};

pub(crate) use self::probe::StandIn;
use crate::config::{Device, Labels, Millicores};
use crate::{Error, ErrorKind};

/// A node's usable devices of one kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Accelerators {
    /// As a mask must spell them: indices, UUIDs or MIG names.
    pub ids: Vec<String>,
    /// Why there are not more, for a refusal.
    pub origin: String,
    /// Whether the ids are NVML's indices, which CUDA shares only in PCI order.
    pub in_pci_order: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Inventory {
    pub gpus: Accelerators,
    pub npus: Accelerators,
    pub cores: Millicores,
    pub memory: u64,
    /// Absent on an imagined node, which has whatever labels are asked of it.
    pub labels: Option<Labels>,
}

impl Inventory {
    /// Looks at this machine. It starts no CUDA context.
    pub fn probe() -> Result<Self, Error> {
        let (mut gpus, npus) = match StandIn::from_environment()? {
            Some(stand_in) => stand_in.under_inherited_masks(),
            None => (probe::gpus(), probe::npus()),
        };
        if let Some(text) = variable(SHARED_DEVICES) {
            let unreadable = || {
                error(ErrorKind::Config, format!("{SHARED_DEVICES} is `{text}`; write a number from 1 to 64"))
            };
            let shares =
                text.parse().ok().filter(|shares| (1..=64).contains(shares)).ok_or_else(unreadable)?;
            gpus.ids = gpus.ids.into_iter().flat_map(|id| std::iter::repeat_n(id, shares)).collect();
        }
        let labels = variable("RANKWISE_LABELS").map_or(Ok(Labels::new()), |text| parse_labels(&text));
        let labels = labels.map_err(|fault| error(ErrorKind::Config, format!("RANKWISE_LABELS: {fault}")))?;
        Ok(Self { gpus, npus, cores: capacity::cores(), memory: capacity::memory(), labels: Some(labels) })
    }

    /// A node with these devices, on which nothing else runs short.
    pub fn imagined((gpus, npus): (Accelerators, Accelerators)) -> Self {
        Self { gpus, npus, cores: Millicores(u64::MAX), memory: u64::MAX, labels: None }
    }

    pub fn accelerators(&self, device: Device) -> Option<&Accelerators> {
        match device {
            Device::Gpu => Some(&self.gpus),
            Device::Npu => Some(&self.npus),
            Device::Cpu => None,
        }
    }

    pub fn ids(&self, device: Device) -> &[String] {
        self.accelerators(device).map_or(&[], |accelerators| &accelerators.ids)
    }

    pub fn has_labels(&self, wanted: &Labels) -> bool {
        self.labels.as_ref().is_none_or(|own| wanted.iter().all(|(key, value)| own.get(key) == Some(value)))
    }
}

pub(crate) use self::capacity::oom_kills;

/// A variable of this process that is set and not blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().trim().to_owned())
        .filter(|value| !value.is_empty())
}

/// Reads `zone=b,disk=ssd`.
pub(crate) fn parse_labels(text: &str) -> Result<Labels, String> {
    let label = |pair: &str| match pair.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
        Some((key, value)) if !key.is_empty() && !value.is_empty() => Ok((key.to_owned(), value.to_owned())),
        _ => Err(format!("`{pair}` is not a label; write `key=value`, with commas between labels")),
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(label).collect()
}
