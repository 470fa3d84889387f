//! Device groups and settings, from a file or from code.

mod builder;
mod group;
pub(crate) mod mistake;
pub(crate) mod ranks;
mod read;
mod settings;
mod source;
mod tree;

use std::collections::BTreeMap;
use std::path::Path;

pub use self::builder::{ConfigBuilder, GroupConfig};
pub(crate) use self::group::{Demand, GroupSpec, Labels, Millicores, Roles};
pub use self::group::{Device, Restart, Strategy, Visibility};
pub(crate) use self::ranks::{MAX_RANKS, Ranks};
#[cfg(feature = "cli")]
pub(crate) use self::settings::KEYS as SETTING_KEYS;
pub(crate) use self::settings::{Settings, parse_size};
use self::source::Source;
use crate::Error;

/// Variables for workers, by name.
pub(crate) type Variables = BTreeMap<String, String>;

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
    settings: settings::Written,
}

impl Config {
    /// Reads a YAML or JSON file.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the file, the line and the fix.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::parse(&Source::read(path.as_ref())?)
    }

    /// As [`Config::load`], from text.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](crate::ErrorKind::Config), with the line and the fix.
    pub fn from_yaml(text: &str) -> Result<Self, Error> {
        Self::parse(&Source::inline(text)?)
    }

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

    /// Says in code all that a file can.
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }

    fn parse(source: &Source) -> Result<Self, Error> {
        let config = tree::parse(source.text()).and_then(|root| read::config(&root, &[]));
        config.map_err(|mistake| mistake.explain(Some(source)))
    }

    /// The settings, with each `RANKWISE_<KEY>` of the environment laid over them.
    pub(crate) fn settings(&self) -> Result<Settings, Error> {
        // Every other way to make a config has checked this.
        if let Some(count) =
            self.groups.iter().map(|group| group.demand.world_size()).find(|n| !(1..=MAX_RANKS).contains(n))
        {
            let message = format!("`Config::cpu({count})`: a group has 1 to {MAX_RANKS} ranks");
            return Err(rankwise_worker::error::error(crate::ErrorKind::Config, message));
        }
        Settings::with_environment(&self.settings)
    }
}

#[cfg(test)]
mod tests;
