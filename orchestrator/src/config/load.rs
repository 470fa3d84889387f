//! A config from a file or a text.

use std::path::Path;

use rankwise_proto::error::Error;
use rankwise_proto::resources::GroupSpec;

use super::checked::Config;
use super::source::Source;
use super::{read, tree};

impl Config {
    /// Reads a YAML or JSON file.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](rankwise_proto::error::ErrorKind::Config), with the file, the line and the fix.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::parse(&Source::read(path.as_ref())?, &[])
    }

    /// As [`Config::load`], from text.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](rankwise_proto::error::ErrorKind::Config), with the line and the fix.
    pub fn from_yaml(text: &str) -> Result<Self, Error> {
        Self::parse(&Source::inline(text)?, &[])
    }

    /// The groups of a config's text, checked against those of a running cluster.
    pub(crate) fn groups_added_to(text: &str, existing: &[GroupSpec]) -> Result<Vec<GroupSpec>, Error> {
        Self::parse(&Source::inline(text)?, existing).map(|config| config.groups)
    }

    fn parse(source: &Source, existing: &[GroupSpec]) -> Result<Self, Error> {
        let config = tree::parse(source.text()).and_then(|root| read::config(&root, existing));
        config.map_err(|mistake| mistake.explain(Some(source)))
    }
}
