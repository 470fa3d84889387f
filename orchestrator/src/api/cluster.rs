//! A program's share of one machine or many.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use futures::future::BoxFuture;
use rankwise_node::console::Console;
use rankwise_node::os::role::{own_entry, program_name};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_transport::limits::explained;
use rankwise_transport::payload::{CodecError, Payload};
use rankwise_transport::runtime::CONTROL;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::group::Group;
use crate::config::{Config, GroupConfig};
use crate::driver::hooks::refuse_in_hook;
use crate::driver::job::{self, Job};
use crate::driver::resume::DriverState;
use crate::driver::{self, exit, gateway};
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
        let name = job::name(&config.experiment.clone().unwrap_or_else(program_name), None);
        let mode = LaunchMode::from_environment()?;
        exit::install()?;
        let console = console.map_or_else(|| Console::start(entry), Ok).map_err(out_of_resources)?;
        // A caller that stops waiting must not leave a request in the head's queue.
        let (_waiting, abandoned) = tokio::sync::oneshot::channel::<()>();
        let starting = async move {
            tokio::select! {
                job = Job::start(name, config, settings, mode, console, exit::register) => {
                    let job = job?;
                    gateway::start(&job);
                    Ok(job)
                }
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

/// As [`in_background`], for what a restart may hold up.
fn outside_hooks<T: Send + 'static>(
    what: &'static str,
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Boxed<T> {
    Box::pin(async move {
        refuse_in_hook(what)?;
        in_background(work).await
    })
}

pub(crate) fn checkpoint(job: Arc<Job>, state: Result<Payload, CodecError>) -> Boxed<()> {
    outside_hooks("checkpoint", async move {
        let unsaveable =
            |cause| error(ErrorKind::Argument, format!("the driver's state cannot be saved: {cause}"));
        driver::checkpoint::checkpoint(&job, state.map_err(unsaveable)?).await
    })
}

pub(crate) fn resume(job: Arc<Job>) -> Boxed<Option<DriverState>> {
    outside_hooks("resume", async move { driver::resume::resume(&job).await })
}

pub(crate) fn resize(job: Arc<Job>, group: String, ranks: usize) -> Boxed<()> {
    outside_hooks("resize", async move { driver::resize::resize(&job, &group, ranks).await })
}

pub(crate) fn publish(job: Arc<Job>, name: &str, group: &Group) -> Boxed<()> {
    let (name, handle) = (name.to_owned(), group.handle_id());
    in_background(async move {
        if handle.job != job.services().id {
            let problem =
                format!("this handle of `{}` is another cluster's; publish it there", handle.worker);
            return Err(error(ErrorKind::Config, problem));
        }
        gateway::publish(job, name, handle).await
    })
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

    /// Changes how many ranks a device group has, behind the same handles.
    ///
    /// With `restart: replica`, replicas come and go while the others serve. Any other group is restarted at its new
    /// size, with the replicated or sharded state that it has now. Calls that are made meanwhile are not lost.
    ///
    /// # Errors
    /// [`ErrorKind::Placement`] when the devices are not there, [`ErrorKind::Config`] when the mesh or a plain
    /// `#[snapshot]` allows no such size, or whatever a new rank fails with. The group then has its old size.
    pub async fn resize(&self, group: &str, ranks: usize) -> Result<(), Error> {
        resize(self.job.clone(), group.to_owned(), ranks).await
    }

    /// Offers a handle under a name, for as long as the job runs. Other programs get it from [`attach`](crate::attach).
    ///
    /// Publishing a name again gives those that attach later the new handle.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] when another job on this machine or this cluster has the name.
    pub async fn publish(&self, name: &str, handle: &impl Deref<Target = Group>) -> Result<(), Error> {
        publish(self.job.clone(), name, handle).await
    }

    /// Saves `state` and every object that has a `#[snapshot]` in the `checkpoint_dir`, all or nothing. That becomes
    /// the objects' snapshot for restarts too.
    ///
    /// ```
    /// # async fn example(cluster: rankwise::Cluster) -> Result<(), rankwise::Error> {
    /// let mut step: u64 = cluster.resume().await?.unwrap_or(0);
    /// while step < 1000 && !cluster.is_preempted() {
    ///     step += 1;
    ///     if step % 50 == 0 || cluster.is_preempted() {
    ///         cluster.checkpoint(&step).await?;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::Checkpoint`] when the folder cannot be used or is full, or whatever a rank fails with. The
    /// checkpoints before it stay whole.
    pub fn checkpoint<T: Serialize + 'static>(
        &self,
        state: &T,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<T> {
        checkpoint(self.job.clone(), Payload::of(state))
    }

    /// Puts every object that has a `#[snapshot]` back at the latest whole checkpoint, and gives the driver's state
    /// from that. It serves at the start, after the spawns, and after a failure alike.
    ///
    /// If there is no checkpoint yet it gives `None`, and after a failure the objects are as `new` makes them.
    ///
    /// # Errors
    /// [`ErrorKind::Checkpoint`] when no checkpoint is whole or the program does not fit it, and
    /// [`ErrorKind::WorkerLost`] when a group has no restart left.
    pub async fn resume<T: DeserializeOwned + 'static>(&self) -> Result<Option<T>, Error> {
        let state = resume(self.job.clone()).await?;
        state.map(|state| state.payload.value().map_err(|cause| state.unreadable(&cause))).transpose()
    }

    /// Whether any of the job's processes has got SIGTERM or SIGUSR1. It is always false without `preemption_grace`.
    pub fn is_preempted(&self) -> bool {
        self.job.services().preemption.has_notice()
    }

    /// Resolves when [`Self::is_preempted`] turns true.
    pub fn preempted(&self) -> impl Future<Output = ()> + Send + use<> {
        let notice = self.job.services().preemption.notice();
        async {
            if notice.await.is_none() {
                std::future::pending().await
            }
        }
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
