//! Runs Rust structs as groups of worker processes on CPUs, GPUs and NPUs, on one Linux machine or many.
//!
//! The driver calls a method once. Rankwise splits the arguments, runs it on every rank and joins the results.
//!
//! ```standalone_crate
//! use rankwise::{Cluster, Config, Context, worker};
//!
//! struct Scaler {
//!     factor: i64,
//! }
//!
//! #[worker]
//! impl Scaler {
//!     fn new(_ctx: &Context, factor: i64) -> Self {
//!         Self { factor }
//!     }
//!
//!     #[function(dispatch = "slice", collect = "flatten")]
//!     fn scale(&self, numbers: Vec<i64>) -> Vec<i64> {
//!         numbers.iter().map(|number| number * self.factor).collect()
//!     }
//! }
//!
//! #[rankwise::main]
//! async fn main() -> Result<(), rankwise::Error> {
//!     let cluster = Cluster::start(Config::cpu(2)).await?;
//!     let scaler = ScalerGroup::spawn(&cluster, 10).await?;
//!     assert_eq!(scaler.scale(vec![1, 2, 3]).await?, [10, 20, 30]);
//!     cluster.shutdown().await
//! }
//! ```

// Without the command, the parts of the head and the agent that only it starts are unused.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

// For the macros, in unit tests.
#[cfg(test)]
extern crate self as rankwise;

mod api;
mod batch;
mod boot;
mod call_options;
mod checkpoints;
#[cfg(feature = "cli")]
mod cli;
mod client;
mod config;
mod driver;
#[cfg(any(test, feature = "__fuzzing"))]
#[doc(hidden)]
pub mod fuzzing;
mod glue;
mod site;

use rankwise_proto::program::EntryPoint;

pub use futures::Stream;
/// Implements [`Split`](trait@Split) for a struct of columns.
///
/// Each field is a `Split` column with one value for each item, unless it is marked `#[split(rows)]`, for a flat
/// column with several values for each item, or `#[whole]`, to be copied to each part and joined from the first.
///
/// ```
/// #[derive(rankwise::Split)]
/// struct Batch {
///     labels: Vec<u8>,
///     #[split(rows)]
///     pixels: Vec<f32>,
///     #[whole]
///     epoch: u32,
/// }
/// ```
pub use rankwise_macros::Split;
/// Marks a worker's method as callable through its handle, or gives a free function a `launch`.
///
/// | Option | Values |
/// |---|---|
/// | `dispatch` | `"all"` (default), `"slice"`, `"balance"`, or a `fn(world_size, rank, &Args) -> Args` |
/// | `chunk` | The number of items that a rank takes at a time under `"balance"` |
/// | `execute` | `"all"` (default), `"first"`, or `"any"` for the least busy rank |
/// | `collect` | `"none"` (default), `"flatten"`, `"first"`, `"sum"`, `"mean"`, or a `fn(Vec<R>) -> R` |
/// | `output` | The type that a `collect` function gives, if it is not `R` |
/// | `over` | The mesh axis to slice along. Ranks that differ only on other axes get the same part |
/// | `group` | The role whose ranks run it |
/// | `skip_empty` | Ranks whose slice is empty do not run, apart from rank 0 |
/// | `retry` | It is safe to run again after a restart, or on another rank |
/// | `concurrent` | An `async` `&self` function that may interleave with others. `concurrent = 8` sets the limit |
///
/// ```
/// #[rankwise::function(group = "indexer", dispatch = "slice", collect = "sum")]
/// fn count_words(lines: Vec<String>) -> usize {
///     lines.iter().map(|line| line.split_whitespace().count()).sum()
/// }
///
/// async fn total(cluster: &rankwise::Cluster, lines: Vec<String>) -> Result<usize, rankwise::Error> {
///     count_words::launch(cluster, lines).await
/// }
/// # fn main() {}
/// ```
pub use rankwise_macros::function;
/// Calls [`init`] before `main`, and runs an `async` one on a multi-threaded tokio runtime.
/// See the [crate's example](crate).
pub use rankwise_macros::main;
/// Marks a test that starts clusters. It works under plain `cargo test`, with any number of tests at once.
///
/// ```
/// #[rankwise::test]
/// async fn starts() -> Result<(), rankwise::Error> {
///     rankwise::Cluster::start(rankwise::Config::cpu(2)).await?.shutdown().await
/// }
/// # fn main() {}
/// ```
pub use rankwise_macros::test;
/// Makes a struct a worker, and writes its handle, which is the struct's name followed by `Group`.
///
/// `group = "role"` or `group = ["a", "b"]` names its roles, and the default is `"default"`. That may stand on
/// the struct instead, with a bare `#[worker]` on the impl block. See the [crate's example](crate).
///
/// On a trait, `python = "module.Class"` names an ordinary Python class, whose methods the trait declares.
///
/// ```
/// #[rankwise::worker(group = "reward", python = "rewards.Scorer")]
/// trait Scorer {
///     fn new(model: String);
///
///     #[function(dispatch = "slice", collect = "flatten")]
///     fn score(&self, texts: Vec<String>) -> Vec<f32>;
/// }
///
/// async fn score(cluster: &rankwise::Cluster, texts: Vec<String>) -> Result<Vec<f32>, rankwise::Error> {
///     ScorerGroup::spawn(cluster, "a model".to_owned()).await?.score(texts).await
/// }
/// # fn main() {}
/// ```
pub use rankwise_macros::worker;
pub use rankwise_proto::element::{Element, ReduceOp};
pub use rankwise_proto::error::{Error, ErrorKind};
pub use rankwise_proto::resources::{Device, Restart, Strategy, Visibility};
pub use rankwise_worker::buffer::Buffer;
pub use rankwise_worker::collectives::Comm;
pub use rankwise_worker::context::Context;
pub use rankwise_worker::nccl::{DeviceBuffer, DeviceBufferMut, DeviceStream, Nccl, NcclGroup};
pub use rankwise_worker::timeline::timeline_layer;

pub use crate::api::attach::attach;
pub use crate::api::call::{Call, Pending};
pub use crate::api::cluster::Cluster;
pub use crate::api::group::Group;
pub use crate::api::remote::{Fetch, Remote};
pub use crate::api::streaming::Streaming;
pub use crate::api::testing;
pub use crate::batch::split::{Split, SplitError};
pub use crate::config::{Config, ConfigBuilder, GroupConfig};
pub use crate::driver::exit::{CtrlC, take_over_ctrl_c};
#[doc(hidden)]
pub use crate::glue::private as __private;

/// Turns this process into a worker or an agent if it was started as one, and then never returns.
///
/// Call it first in `main`, before any thread starts. [`#[rankwise::main]`](main) does that for you.
///
/// ```no_run
/// rankwise::init();
/// let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
/// ```
pub fn init() {
    if boot::assume_role(EntryPoint::Main) {
        boot::join_job();
    }
}
