//! What the whole-system tests share. It uses only Rankwise's public API.

pub mod agent;
pub mod browser;
pub mod call_drills;
pub mod checkpoints;
pub mod dashboard;
pub mod drills;
pub mod elastic;
pub mod gpu;
pub mod hosts;
pub mod probe;
pub mod processes;
pub mod puppet;
pub mod reference;
pub mod saves;
pub mod server;
pub mod slurm;
pub mod states;

use std::time::{Duration, Instant};

use rankwise::{Cluster, Config, ConfigBuilder, Device, GroupConfig};

/// How long a test waits for something that should be quick. It bounds a hang, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `condition` holds.
///
/// # Panics
/// After [`PATIENCE`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A config with one CPU group for the role `default`.
pub fn cpu(ranks: usize, max_restarts: usize) -> ConfigBuilder {
    Config::builder().group(GroupConfig::new("default", Device::Cpu).ranks(ranks).max_restarts(max_restarts))
}

/// A cluster with a [`probe::Probe`] on it.
///
/// # Panics
/// When it does not start.
pub async fn start(config: ConfigBuilder) -> (Cluster, probe::ProbeGroup) {
    let cluster = Cluster::start(config.build().unwrap()).await.unwrap();
    let probe = probe::ProbeGroup::spawn(&cluster, None).await.unwrap();
    (cluster, probe)
}

/// Asserts that a value's text has each of some pieces.
#[macro_export]
macro_rules! assert_says {
    ($value:expr, $($piece:expr),+ $(,)?) => {{
        let text = $value.to_string();
        $(assert!(text.contains(&*$piece), "expected {:?} in:\n{text}", $piece);)+
    }};
}

/// The manual's Rust snippets, which must compile.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../README.md")]
    mod readme {}
    #[doc = include_str!("../../docs/workers.md")]
    mod workers {}
    #[doc = include_str!("../../docs/failures.md")]
    mod failures {}
    #[doc = include_str!("../../docs/checkpoints.md")]
    mod checkpoints {}
    #[doc = include_str!("../../docs/collectives.md")]
    mod collectives {}
    #[doc = include_str!("../../docs/gpus.md")]
    mod gpus {}
    #[doc = include_str!("../../docs/serving.md")]
    mod serving {}
    #[doc = include_str!("../../docs/pipelines.md")]
    mod pipelines {}
    #[doc = include_str!("../../docs/handles.md")]
    mod handles {}
    #[doc = include_str!("../../docs/mixing.md")]
    mod mixing {}
}
