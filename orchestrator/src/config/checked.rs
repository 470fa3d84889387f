//! A config that has passed every check.

use std::path::Path;

use rankwise_proto::env_names::Variables;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::resources::{GroupSpec, MAX_RANKS};

use super::settings::{self, Settings};

/// Which device groups a program needs, and the settings that it runs with.
///
/// ```
/// let config = rankwise::Config::from_yaml(
///     "device_groups:
///        sample_group: {device: GPU, ranks: 2, workers: [sampler]}",
/// )?;
/// # Ok::<(), rankwise::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub(crate) groups: Vec<GroupSpec>,
    pub(crate) nproc_per_node: Option<usize>,
    pub(crate) env: Variables,
    pub(crate) experiment: Option<String>,
    /// What stands under `rankwise`. The environment is laid over it when a cluster starts.
    pub(super) settings: settings::Written,
}

impl Config {
    /// One group of `ranks` CPU ranks, named `default`, that serves every role.
    pub fn cpu(ranks: usize) -> Self {
        Self {
            groups: vec![GroupSpec::serving_every_role(ranks)],
            nproc_per_node: None,
            env: Variables::new(),
            experiment: None,
            settings: settings::Written::new(),
        }
    }

    /// The `checkpoint_dir` that it names. `RANKWISE_CHECKPOINT_DIR` overrides it when a cluster starts.
    pub fn checkpoint_dir(&self) -> Option<&Path> {
        self.settings.get("checkpoint_dir").map(Path::new)
    }

    /// The same with another `checkpoint_dir`, for a program that chooses the folder for each run.
    #[must_use]
    pub fn with_checkpoint_dir(mut self, folder: impl AsRef<Path>) -> Self {
        // So that no folder is taken for a switch.
        let folder = Path::new(".").join(folder);
        self.settings.insert("checkpoint_dir".to_owned(), folder.display().to_string());
        self
    }

    /// The settings, with each `RANKWISE_<KEY>` of the environment laid over them.
    pub(crate) fn settings(&self) -> Result<Settings, Error> {
        // Every other way to make a config has checked this.
        if let Some(count) =
            self.groups.iter().map(|group| group.demand.world_size()).find(|n| !(1..=MAX_RANKS).contains(n))
        {
            let message = format!("`Config::cpu({count})`: a group has 1 to {MAX_RANKS} ranks");
            return Err(error(ErrorKind::Config, message));
        }
        Settings::with_environment(&self.settings)
    }
}
