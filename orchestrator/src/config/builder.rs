//! A config in code. It builds the tree that a file would, so both pass the same checks.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use rankwise_proto::error::Error;
use rankwise_proto::resources::{Device, GroupSpec, MAX_RANKS, Restart, Strategy, Visibility, Word};

use super::checked::Config;
use super::read;
use super::tree::{Node, Shape};

/// A mapping in which a later value replaces an earlier one.
#[derive(Clone, Debug, Default)]
struct Fields(Vec<(Node, Node)>);

fn text(value: impl Display) -> Node {
    Shape::Text(value.to_string()).into()
}

impl Fields {
    fn set(&mut self, key: &str, value: Node) {
        self.0.retain(|(earlier, _)| earlier.text() != Some(key));
        self.0.push((text(key), value));
    }

    fn into_node(self) -> Node {
        Shape::Map(self.0).into()
    }
}

/// One device group, for [`ConfigBuilder::group`]. Each method sets the file's key of the same name.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupConfig {
    name: String,
    fields: Fields,
    labels: Fields,
    env: Fields,
}

impl GroupConfig {
    /// A group of one rank, whose one role is its name.
    pub fn new(name: impl Into<String>, device: Device) -> Self {
        let name = name.into();
        let group = Self {
            name: name.clone(),
            fields: Fields::default(),
            labels: Fields::default(),
            env: Fields::default(),
        };
        group.set("device", text(device.word())).ranks(1).workers([name])
    }

    fn set(mut self, key: &str, value: Node) -> Self {
        self.fields.set(key, value);
        self
    }

    /// How many processes the group has.
    pub fn ranks(self, count: usize) -> Self {
        self.set("ranks", text(count))
    }

    /// The slots that the ranks take, in order: `ranks` as a list.
    pub fn slots(self, slots: impl IntoIterator<Item = usize>) -> Self {
        self.set("ranks", Shape::List(slots.into_iter().take(MAX_RANKS + 1).map(text).collect()).into())
    }

    /// The roles that the group serves.
    pub fn workers(self, roles: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.set("workers", Shape::List(roles.into_iter().map(|role| text(role.into())).collect()).into())
    }

    /// How many accelerators each rank gets.
    pub fn devices_per_rank(self, count: usize) -> Self {
        self.set("devices_per_rank", text(count))
    }

    /// How many cores are reserved for each rank.
    pub fn cpus_per_rank(self, cores: f64) -> Self {
        self.set("cpus_per_rank", text(cores))
    }

    /// How many bytes of memory are reserved for each rank.
    pub fn memory_per_rank(self, bytes: u64) -> Self {
        self.set("memory_per_rank", text(bytes))
    }

    /// How the ranks are laid out over nodes.
    pub fn strategy(self, strategy: Strategy) -> Self {
        self.set("strategy", text(strategy.word()))
    }

    /// Adds a label that the group's nodes must have.
    pub fn label(mut self, key: &str, value: &str) -> Self {
        self.labels.set(key, text(value));
        self
    }

    /// Shares another group's devices.
    pub fn colocate_with(self, group: &str) -> Self {
        self.set("colocate_with", text(group))
    }

    /// Which devices each rank sees.
    pub fn visibility(self, visibility: Visibility) -> Self {
        self.set("visibility", text(visibility.word()))
    }

    /// Names the axes of the group's ranks. The last varies fastest.
    pub fn mesh<'a>(self, axes: impl IntoIterator<Item = (&'a str, usize)>) -> Self {
        self.set(
            "mesh",
            Shape::Map(axes.into_iter().map(|(axis, size)| (text(axis), text(size))).collect()).into(),
        )
    }

    /// The interpreter of the group's Python workers.
    pub fn python(self, interpreter: &str) -> Self {
        self.set("python", text(interpreter))
    }

    /// How often the group is restarted after losing a rank.
    pub fn max_restarts(self, count: usize) -> Self {
        self.set("max_restarts", text(count))
    }

    /// Which ranks are restarted when one is lost.
    pub fn restart(self, scope: Restart) -> Self {
        self.set("restart", text(scope.word()))
    }

    /// How long a call may run before its rank counts as lost.
    pub fn hang_timeout(self, limit: Duration) -> Self {
        self.set("hang_timeout", text(humantime::format_duration(limit)))
    }

    /// Adds a variable for the group's ranks.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.set(name, text(value));
        self
    }

    /// Checks the group as an addition to those of a running cluster.
    pub(crate) fn added_to(self, existing: &[GroupSpec]) -> Result<Vec<GroupSpec>, Error> {
        Config::builder().group(self).read(existing).map(|config| config.groups)
    }
}

/// Builds a [`Config`]. Each method sets the file's key of the same name.
///
/// ```
/// use rankwise::{Config, Device, GroupConfig};
///
/// let config = Config::builder()
///     .group(GroupConfig::new("sample_group", Device::Gpu).ranks(2).workers(["sampler"]))
///     .group(GroupConfig::new("reward", Device::Cpu).ranks(4).max_restarts(3))
///     .seed(7)
///     .build()?;
/// # Ok::<(), rankwise::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConfigBuilder {
    top: Fields,
    groups: Fields,
    env: Fields,
    settings: Fields,
}

impl ConfigBuilder {
    /// Adds a device group. Their order decides their slots.
    pub fn group(mut self, group: GroupConfig) -> Self {
        let GroupConfig { name, mut fields, labels, env } = group;
        fields.set("labels", labels.into_node());
        fields.set("env", env.into_node());
        self.groups.0.push((text(name), fields.into_node()));
        self
    }

    /// How many accelerators are used on each node.
    pub fn nproc_per_node(mut self, count: usize) -> Self {
        self.groups.set("nproc_per_node", text(count));
        self
    }

    /// Adds a variable for all workers: the file's `ENV`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.set(name, text(value));
        self
    }

    /// The experiment's name: the file's `ray_exp_name`.
    pub fn experiment(mut self, name: &str) -> Self {
        self.top.set("ray_exp_name", text(name));
        self
    }

    fn setting(mut self, key: &str, value: impl Display) -> Self {
        self.settings.set(key, text(value));
        self
    }

    /// What [`Context::seed`](rankwise_worker::context::Context::seed) returns.
    pub fn seed(self, seed: u64) -> Self {
        self.setting("seed", seed)
    }

    /// How soon a frozen process or a cut-off node is noticed.
    pub fn liveness_timeout(self, limit: Duration) -> Self {
        self.setting("liveness_timeout", humantime::format_duration(limit))
    }

    /// How long ranks get to finish and drop their objects.
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        self.setting("shutdown_grace", humantime::format_duration(grace))
    }

    /// How long to wait for nodes and devices.
    pub fn placement_timeout(self, limit: Duration) -> Self {
        self.setting("placement_timeout", humantime::format_duration(limit))
    }

    /// How long a call waits on some of its ranks before a warning names them.
    pub fn straggler_warning(self, delay: Duration) -> Self {
        self.setting("straggler_warning", humantime::format_duration(delay))
    }

    /// How long an operation may stay inside NCCL before it is aborted.
    pub fn nccl_timeout(self, limit: Duration) -> Self {
        self.setting("nccl_timeout", humantime::format_duration(limit))
    }

    /// The most bytes in one rank's arguments or result.
    pub fn max_message(self, bytes: u64) -> Self {
        self.setting("max_message", bytes)
    }

    /// The folder, on each node, that holds the run folders.
    pub fn log_dir(self, folder: impl AsRef<Path>) -> Self {
        self.setting("log_dir", folder.as_ref().display())
    }

    /// The most bytes of output that are kept for each rank.
    pub fn max_log_size(self, bytes: u64) -> Self {
        self.setting("max_log_size", bytes)
    }

    /// How many finished runs keep their folders.
    pub fn keep_runs(self, count: usize) -> Self {
        self.setting("keep_runs", count)
    }

    /// The file that gets a Chrome trace of every call and collective.
    pub fn timeline(self, file: impl AsRef<Path>) -> Self {
        self.setting("timeline", file.as_ref().display())
    }

    /// The folder for checkpoints, which all nodes must see.
    pub fn checkpoint_dir(self, folder: impl AsRef<Path>) -> Self {
        self.setting("checkpoint_dir", folder.as_ref().display())
    }

    /// How many checkpoints are kept.
    pub fn keep_checkpoints(self, count: usize) -> Self {
        self.setting("keep_checkpoints", count)
    }

    /// Makes SIGTERM and SIGUSR1 a notice, after which the job runs on for up to this long.
    pub fn preemption_grace(self, grace: Duration) -> Self {
        self.setting("preemption_grace", humantime::format_duration(grace))
    }

    /// Checks the config.
    ///
    /// # Errors
    /// [`ErrorKind::Config`](rankwise_proto::error::ErrorKind::Config), for whatever would be an error in a file.
    pub fn build(self) -> Result<Config, Error> {
        self.read(&[])
    }

    fn read(self, existing: &[GroupSpec]) -> Result<Config, Error> {
        let Self { mut top, groups, env, settings } = self;
        top.set("device_groups", groups.into_node());
        top.set("ENV", env.into_node());
        top.set("rankwise", settings.into_node());
        read::config(&top.into_node(), existing).map_err(|mistake| mistake.explain(None))
    }
}

impl Config {
    /// Says in code all that a file can.
    pub fn builder() -> ConfigBuilder {
        ConfigBuilder::default()
    }
}
