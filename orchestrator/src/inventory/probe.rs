//! Finds a node's accelerators.

use std::str::FromStr;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use rankwise_worker::error::error;

use super::Accelerators;
use super::mask::{self, Installed};
use crate::placement::environment::{ASCEND_MASK, CUDA_MASK};
use crate::{Error, ErrorKind};

/// Made-up devices, as in `gpu:8`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StandIn {
    pub gpus: usize,
    pub npus: usize,
}

impl FromStr for StandIn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut stand_in = Self::default();
        for part in text.split(',') {
            let lower = part.to_lowercase();
            match lower.split_once(':').map(|(kind, count)| (kind.trim(), count.trim().parse())) {
                Some(("gpu", Ok(count @ 0..=4096))) => stand_in.gpus = count,
                Some(("npu", Ok(count @ 0..=4096))) => stand_in.npus = count,
                _ => {
                    return Err(format!(
                        "`{part}` names no devices; write `gpu:8` or `npu:8`, with at most 4096"
                    ));
                }
            }
        }
        Ok(stand_in)
    }
}

impl StandIn {
    pub fn from_environment() -> Result<Option<Self>, Error> {
        let parsed = super::variable("RANKWISE_DEVICES").map(|text| text.parse()).transpose();
        parsed.map_err(|fault| error(ErrorKind::Config, format!("RANKWISE_DEVICES: {fault}")))
    }

    /// The GPUs and the NPUs.
    pub fn unmasked(self) -> (Accelerators, Accelerators) {
        (numbered(self.gpus, String::new()), numbered(self.npus, String::new()))
    }

    /// The GPUs and the NPUs that this process's masks leave.
    pub fn under_inherited_masks(self) -> (Accelerators, Accelerators) {
        let origin = |count| format!("{count} stand in for real ones");
        (
            masked_gpus(&Installed::Counted(self.gpus), self.gpus, origin(self.gpus)),
            masked_npus(self.npus, origin(self.npus)),
        )
    }
}

fn numbered(count: usize, origin: String) -> Accelerators {
    Accelerators { ids: (0..count).map(|index| index.to_string()).collect(), origin, in_pci_order: true }
}

fn masked(variable: &str, count: usize, origin: String, read: impl Fn(&str) -> Vec<&str>) -> Accelerators {
    let Some(mask) = std::env::var_os(variable) else { return numbered(count, origin) };
    let mask = mask.to_string_lossy();
    let ids = read(&mask).into_iter().map(str::to_owned).collect();
    Accelerators { ids, origin: format!("{origin}, and {variable}=\"{mask}\""), in_pci_order: false }
}

fn masked_gpus(installed: &Installed<'_>, count: usize, origin: String) -> Accelerators {
    masked(CUDA_MASK, count, origin, |text| mask::cuda(text, installed))
}

fn masked_npus(count: usize, origin: String) -> Accelerators {
    masked(ASCEND_MASK, count, origin, |text| mask::ascend(text, count))
}

fn gpu_uuids() -> Result<Vec<String>, NvmlError> {
    // The name without a version comes only with the development package.
    let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()?;
    let uuid = |index| nvml.device_by_index(index).and_then(|device| device.uuid()).unwrap_or_default();
    Ok((0..nvml.device_count()?).map(uuid).collect())
}

pub(super) fn gpus() -> Accelerators {
    let (uuids, origin) = match gpu_uuids() {
        Ok(uuids) => (uuids.clone(), format!("NVML lists {}", uuids.len())),
        Err(NvmlError::LibloadingError(_)) => {
            (Vec::new(), "NVIDIA's driver (libnvidia-ml.so.1) is not installed".into())
        }
        Err(cause) => (Vec::new(), format!("NVML failed: {cause}")),
    };
    masked_gpus(&Installed::Known(&uuids), uuids.len(), origin)
}

fn is_npu_card(file_name: &str) -> bool {
    file_name.strip_prefix("davinci").is_some_and(|number| number.parse::<u32>().is_ok())
}

/// Logical ids count from 0, whichever cards are mounted.
pub(super) fn npus() -> Accelerators {
    let files = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    let count = files.filter(|file| is_npu_card(&file.file_name().to_string_lossy())).count();
    masked_npus(count, format!("/dev has {count} davinci cards"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbered_davinci_files_are_cards() {
        let files = ["davinci3", "davinci12", "davinci_manager", "davinci", "nvidia0"];
        assert_eq!(files.map(is_npu_card), [true, true, false, false, false]);
    }

    #[test]
    fn stand_ins_parse() {
        assert_eq!("GPU:8, npu:2".parse(), Ok(StandIn { gpus: 8, npus: 2 }));
        assert!(
            ["8", "gpu", "tpu:1", "gpu:-1", "gpu:99999999"]
                .iter()
                .all(|text| text.parse::<StandIn>().is_err())
        );
    }
}
