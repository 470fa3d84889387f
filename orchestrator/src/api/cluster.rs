//! A program's share of one machine or many.

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;
use rankwise_node::console::Console;
use rankwise_node::os::role::own_entry;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_transport::limits::explained;
use rankwise_transport::runtime::CONTROL;

use crate::config::{Config, GroupConfig};
use crate::driver::exit;
use crate::driver::job::Job;
use crate::site::LaunchMode;

/// The devices that a program has reserved, and the processes on them.
///
/// Dropping it shuts it down, and blocks the thread until that is done.
///
/// ```
/// use rankwise::{Cluster, Config, Device, GroupConfig};
///
/// # async fn example() -> Result<(), rankwise::Error> {
/// let cluster = Cluster::start(Config::load("config/local.yaml")?).await?;
/// cluster.add_group(GroupConfig::new("judge", Device::Cpu).ranks(2)).await?;
/// cluster.remove_group("judge").await?;
/// cluster.shutdown().await
/// # }
/// ```
pub struct Cluster {
    pub(crate) job: Arc<Job>,
}

/// The public `async fn`s only await one of these. A user's crate compiles all that they hold, at every edit.
pub(crate) type Boxed<T> = BoxFuture<'static, Result<T, Error>>;

fn out_of_resources(cause: std::io::Error) -> Error {
    error(ErrorKind::Spawn, format!("Rankwise cannot run its own threads: {}", explained(&cause)))
}

/// It starts at its first poll, and then finishes whether or not anyone waits.
pub(crate) fn in_background<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Boxed<T> {
    Box::pin(async { CONTROL.run(work).await.map_err(out_of_resources)? })
}

/// Without a `console`, output goes to the process's own streams.
pub(crate) fn start(config: Config, console: Option<Console>) -> Boxed<Arc<Job>> {
    Box::pin(async {
        let entry = own_entry()?;
        let settings = config.settings()?;
        let mode = LaunchMode::from_environment()?;
        exit::install()?;
        let console = console.map_or_else(|| Console::start(entry), Ok).map_err(out_of_resources)?;
        // A caller that stops waiting must not leave a request in the head's queue.
        let (_waiting, abandoned) = tokio::sync::oneshot::channel::<()>();
        let starting = async move {
            tokio::select! {
                job = Job::start(config, settings, mode, console, exit::register) => job,
                _ = abandoned => Err(error(ErrorKind::Stopped, "nobody waits for this cluster")),
            }
        };
        in_background(starting).await
    })
}

fn add_group(job: Arc<Job>, group: GroupConfig) -> Boxed<()> {
    in_background(async move { job.add_groups(|existing| group.added_to(existing)).await })
}

pub(crate) fn remove_group(job: Arc<Job>, name: String) -> Boxed<()> {
    in_background(async move { job.remove_group(&name).await })
}

impl Cluster {
    /// Reserves all of the config's groups, or none. Their processes start with the first spawn.
    ///
    /// The environment decides between one machine, one job on many, and a standing cluster.
    ///
    /// # Errors
    /// [`ErrorKind::Placement`] when the groups do not fit, [`ErrorKind::Config`] when the program is not
    /// set up for workers, and [`ErrorKind::Auth`] or [`ErrorKind::Network`] when other machines refuse.
    pub async fn start(config: Config) -> Result<Self, Error> {
        Ok(Self { job: start(config, None).await? })
    }

    /// Reserves one more device group. Its slots count from the devices that are free now.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] when its name or a role is taken, and [`ErrorKind::Placement`] when it does not fit.
    pub async fn add_group(&self, group: GroupConfig) -> Result<(), Error> {
        add_group(self.job.clone(), group).await
    }

    /// Drops a device group's objects, ends its processes and gives its devices back.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] when there is no such group, or another is colocated with it.
    pub async fn remove_group(&self, name: &str) -> Result<(), Error> {
        remove_group(self.job.clone(), name.to_owned()).await
    }

    /// Lets the ranks finish their calls and drop their objects, and ends whatever is left after
    /// `shutdown_grace`. When it returns, no process is left.
    ///
    /// # Errors
    /// When a process survives SIGKILL.
    pub fn shutdown(&self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let job = self.job.clone();
        in_background(async move { job.shut_down("the program asked for it").await })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let job = self.job.clone();
        let _ = CONTROL.wait(async move { job.shut_down("it was dropped").await });
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").finish_non_exhaustive()
    }
}
