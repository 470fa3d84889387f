//! One spawn's objects, on the ranks of one or more device groups.

use std::fmt;
use std::io::Write;
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::messages::gateway::HandleId;
use rankwise_transport::limits::explained;
use rankwise_transport::runtime::BlockingThread;
use rankwise_worker::invocation::to_completion;
use tokio::runtime::Runtime;

use crate::driver::hooks::{Hook, HookRun};
use crate::driver::raw_call::Objects;
use crate::driver::spawn::Spawn;

/// What every worker's handle can do. A handle derefs to this.
///
/// The objects live until [`Group::stop`] or the cluster's shutdown. Dropping handles does not end them.
///
/// A handle can be an argument or a result, and a worker calls through it as the driver does. Of the methods here, only
/// [`Group::world_size`] works outside the driver, and the others fail with [`ErrorKind::Config`].
///
/// ```
/// # async fn example(trainer: rankwise::Group) -> Result<(), rankwise::Error> {
/// println!("saving {} ranks", trainer.world_size());
/// trainer.snapshot().await?;
/// trainer.stop().await
/// # }
/// ```
#[derive(Clone)]
pub struct Group(pub(crate) Objects);

impl Group {
    /// For what only the driver can do.
    pub(crate) fn own_spawn_for(&self, what: &str) -> Result<&Spawn, Error> {
        match &self.0 {
            Objects::Own(spawn) => Ok(spawn),
            Objects::Proxy(proxy) => {
                let problem = format!(
                    "`{what}` works only in the driver that has spawned `{}`, while that runs",
                    proxy.id.worker
                );
                Err(Report::new(ErrorKind::Config, problem).in_group(&proxy.id.group).into())
            }
        }
    }

    pub(crate) fn handle_id(&self) -> HandleId {
        match &self.0 {
            Objects::Own(spawn) => spawn.handle_id(),
            Objects::Proxy(proxy) => proxy.id.clone(),
        }
    }

    /// How many ranks the worker's first role has.
    pub fn world_size(&self) -> usize {
        match &self.0 {
            Objects::Own(spawn) => spawn.group_of(None).world_size(),
            Objects::Proxy(proxy) => proxy.world_size(),
        }
    }

    /// Drops the objects, after the calls that are already queued. Later calls fail with [`ErrorKind::Stopped`].
    ///
    /// If they are the last in their device group, its processes end too, within `shutdown_grace`. Calls that are
    /// waiting for a restart then fail in the same way.
    ///
    /// # Errors
    /// When an object's `Drop` panics, or a process cannot be ended.
    pub async fn stop(&self) -> Result<(), Error> {
        self.own_spawn_for("stop")?.stop().await
    }

    /// Takes each rank's state from its `#[snapshot]` method, at one point in the order of calls.
    /// After a restart, each rank's `#[restore]` method gets its own back.
    ///
    /// # Errors
    /// When any rank fails, which leaves the snapshot before in place, or the worker has no such methods.
    pub async fn snapshot(&self) -> Result<(), Error> {
        self.own_spawn_for("snapshot")?.snapshot().await
    }

    /// Takes the objects back to their last snapshot or checkpoint, in the same processes.
    ///
    /// # Errors
    /// [`ErrorKind::Config`] when there is none, or whatever a `#[restore]` fails with.
    pub async fn restore(&self) -> Result<(), Error> {
        self.own_spawn_for("restore")?.restore().await
    }

    /// Replaces the processes of the objects' device groups, as after a loss, and returns when the new ones serve.
    ///
    /// It does not wait for running calls, does not count against `max_restarts`, and also brings back objects whose
    /// restarts are spent.
    ///
    /// # Errors
    /// When the new processes fail, and no restart is left.
    pub async fn restart(&self) -> Result<(), Error> {
        self.own_spawn_for("restart")?.restart().await
    }

    /// Has `hook` run after each restart of the objects' ranks, and when a resize has added some, before any queued or
    /// retried call gets to those. If it fails, so has the restart.
    ///
    /// It runs on a thread and a tokio runtime of its own, and the calls that it makes there go first.
    ///
    /// ```
    /// # struct Policy;
    /// # #[rankwise::worker]
    /// # impl Policy {
    /// #     fn new() -> Self { Self }
    /// #     #[function(collect = "first")]
    /// #     fn weights(&self) -> Vec<f32> { Vec::new() }
    /// #     #[function]
    /// #     fn set_weights(&self, _weights: Vec<f32>) {}
    /// # }
    /// # fn example(trainer: PolicyGroup, sampler: PolicyGroup) {
    /// let restarted = sampler.clone();
    /// sampler.on_restart(async move || restarted.set_weights(trainer.weights().await?).await);
    /// # }
    /// # fn main() {}
    /// ```
    pub fn on_restart<T>(&self, mut hook: impl AsyncFnMut() -> Result<T, Error> + Send + 'static) {
        self.add_hook(Box::new(move |runtime| {
            to_completion(hook(), |running| run_on(runtime, running)).map(drop)
        }));
    }

    fn add_hook(&self, hook: BlockingHook) {
        // Not by Rankwise's prefix, since it runs the user's code, which may exit.
        let (thread, hook) = (BlockingThread::new("on_restart"), Arc::new(Mutex::new(hook)));
        let start: Hook = Arc::new(move |run| {
            let hook = hook.clone();
            let _ = thread.start(move || run_hook(run, &mut hook.lock()));
        });
        match self.own_spawn_for("on_restart") {
            Ok(spawn) => spawn.add_hook(&start),
            Err(refusal) => {
                _ = writeln!(std::io::stderr(), "rankwise: warning: the hook will never run: {refusal}")
            }
        }
    }
}

type BlockingHook = Box<dyn FnMut(&Runtime) -> Result<(), Error> + Send>;

fn run_on(runtime: &Runtime, running: Pin<&mut dyn Future<Output = ()>>) {
    runtime.block_on(running);
}

fn run_hook(run: HookRun, hook: &mut BlockingHook) {
    if run.begin() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let result = runtime.map_err(|cause| explained(&cause)).and_then(|runtime| {
            let _entered = runtime.enter();
            hook(&runtime).map_err(|failure| failure.to_string())
        });
        run.end(result);
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (worker, groups) = match &self.0 {
            Objects::Own(spawn) => {
                (&*spawn.schema.name, spawn.groups().map(|group| group.spec.name()).collect())
            }
            Objects::Proxy(proxy) => (&*proxy.id.worker, vec![&*proxy.id.group]),
        };
        f.debug_struct("Group").field("worker", &worker).field("groups", &groups).finish_non_exhaustive()
    }
}
