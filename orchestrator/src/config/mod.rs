//! Device groups and settings, from a file or from code.

mod builder;
mod checked;
mod load;
pub(crate) mod mistake;
mod read;
mod settings;
mod source;
mod tree;

pub use self::builder::{ConfigBuilder, GroupConfig};
pub use self::checked::Config;
pub(crate) use self::settings::{SETTING_KEYS, Settings};
#[cfg(feature = "cli")]
pub(crate) use self::settings::{parse_duration, parse_period_or_off};

#[cfg(test)]
mod placement_tests;
#[cfg(test)]
mod tests;
