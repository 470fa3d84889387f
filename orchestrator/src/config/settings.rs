//! The keys under `rankwise`: defaults, then the file, then the environment.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use figment::Figment;
use figment::providers::{Env, Serialized};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::resources::parse_size;
use rankwise_worker::context::DEFAULT_SEED;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::mistake::quoted;

/// Settings as the user wrote them, by key.
pub(super) type Written = BTreeMap<String, String>;

pub(crate) const SETTING_KEYS: &[&str] = &[
    "seed",
    "liveness_timeout",
    "shutdown_grace",
    "placement_timeout",
    "straggler_warning",
    "nccl_timeout",
    "max_message",
    "log_dir",
    "max_log_size",
    "keep_runs",
    "timeline",
    "checkpoint_dir",
    "keep_checkpoints",
    "preemption_grace",
];

/// Keeps every deadline far from the end of the clock.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct Settings {
    #[serde(deserialize_with = "whole_number")]
    pub seed: u64,
    #[serde(deserialize_with = "period")]
    pub liveness_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub shutdown_grace: Duration,
    #[serde(deserialize_with = "period")]
    pub placement_timeout: Duration,
    #[serde(deserialize_with = "period")]
    pub straggler_warning: Duration,
    #[serde(deserialize_with = "period")]
    pub nccl_timeout: Duration,
    #[serde(deserialize_with = "size")]
    pub max_message: u64,
    pub log_dir: Option<PathBuf>,
    #[serde(deserialize_with = "size")]
    pub max_log_size: u64,
    #[serde(deserialize_with = "whole_number")]
    pub keep_runs: u64,
    #[serde(default, deserialize_with = "file")]
    pub timeline: Option<PathBuf>,
    #[serde(default, deserialize_with = "folder")]
    pub checkpoint_dir: Option<PathBuf>,
    #[serde(deserialize_with = "count")]
    pub keep_checkpoints: usize,
    #[serde(default, deserialize_with = "period_or_off")]
    pub preemption_grace: Option<Duration>,
}

/// The lowest layer.
fn defaults() -> Written {
    let defaults = [
        ("seed", &*DEFAULT_SEED.to_string()),
        ("liveness_timeout", "10s"),
        ("shutdown_grace", "5s"),
        ("placement_timeout", "60s"),
        ("straggler_warning", "10s"),
        ("nccl_timeout", "10min"),
        ("max_message", "4GiB"),
        ("max_log_size", "64MiB"),
        ("keep_runs", "20"),
        ("keep_checkpoints", "2"),
    ]
    .map(|(key, value)| (key.to_owned(), value.to_owned()));
    defaults.into()
}

/// A value that does not parse.
pub(super) struct Invalid {
    pub key: String,
    pub fix: String,
}

impl Settings {
    /// A later layer wins, and the defaults lie under all.
    pub(super) fn layered(layers: &[&Written]) -> Result<Self, Invalid> {
        let mut figment = Figment::from(Serialized::defaults(defaults()));
        for layer in layers {
            figment = figment.merge(Serialized::defaults(layer));
        }
        figment.extract().map_err(|error| Invalid { key: error.path.concat(), fix: error.kind.to_string() })
    }

    pub(super) fn with_environment(file: &Written) -> Result<Self, Error> {
        // As text: figment's own parsing would make a number of the folder `007`.
        let variables = Env::prefixed("RANKWISE_").only(SETTING_KEYS);
        let set = variables.iter().filter(|(_, value)| !value.is_empty());
        let environment: Written = set.map(|(key, value)| (key.as_str().to_lowercase(), value)).collect();
        Self::layered(&[file, &environment]).map_err(|Invalid { key, fix }| {
            let value = quoted(environment.get(&key).map_or("", String::as_str));
            error(ErrorKind::Config, format!("RANKWISE_{} cannot be {value}; {fix}", key.to_uppercase()))
        })
    }

    /// For processes that have no config file.
    pub fn from_environment() -> Result<Self, Error> {
        Self::with_environment(&Written::new())
    }
}

fn whole_number<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    String::deserialize(from)?.trim().parse().map_err(|_| D::Error::custom("write a whole number, 0 or more"))
}

fn count<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    let count = String::deserialize(from)?.trim().parse().ok().filter(|count| *count > 0);
    count.ok_or_else(|| D::Error::custom("write a whole number, 1 or more"))
}

pub(crate) fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text.trim()).ok());
    let fix = "write a time of at most a year, like `500ms`, `10s` or `2min`";
    duration.filter(|duration| *duration <= LONGEST).ok_or(fix)
}

fn parse_period(text: &str) -> Result<Duration, &'static str> {
    Some(parse_duration(text)?)
        .filter(|period| *period >= Duration::from_millis(10))
        .ok_or("write `10ms` or more")
}

/// The error is the fix.
pub(crate) fn parse_period_or_off(text: &str) -> Result<Option<Duration>, &'static str> {
    let is_off = is_off(text) || parse_duration(text) == Ok(Duration::ZERO);
    if is_off { Ok(None) } else { parse_period(text).map(Some) }
}

fn is_off(text: &str) -> bool {
    matches!(text.trim().to_lowercase().as_str(), "" | "0" | "false" | "no" | "off")
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parse_duration(&String::deserialize(from)?).map_err(D::Error::custom)
}

fn period<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    parse_period(&String::deserialize(from)?).map_err(D::Error::custom)
}

fn period_or_off<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    parse_period_or_off(&String::deserialize(from)?).map_err(D::Error::custom)
}

/// A switch is the likeliest slip here, and must not become a path.
fn path_or_off<'de, D: Deserializer<'de>>(from: D, fix: &str) -> Result<Option<PathBuf>, D::Error> {
    let text = String::deserialize(from)?;
    match text.trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Err(D::Error::custom(fix)),
        _ => Ok((!is_off(&text)).then(|| text.into())),
    }
}

fn file<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    path_or_off(from, "write the name of the file to make, like `trace.json`")
}

fn folder<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    path_or_off(from, "write the path of a folder that all nodes see, like `/shared/run-7`")
}

pub(super) const SIZE_FIX: &str = "write a size above 0, like `512KiB` or `4GiB`";

fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    parse_size(&String::deserialize(from)?).ok_or_else(|| D::Error::custom(SIZE_FIX))
}
