//! One spawn's objects, on the ranks of one or more device groups.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use futures::TryFutureExt;
use futures::future::{BoxFuture, OptionFuture, join_all, try_join_all};
use rankwise_core::group::{Blueprint, Issuer, Snapshot, StopReason, snapshot_call};
use rankwise_core::plan::Division;
use rankwise_node::console::Console;
use rankwise_proto::error::{Error, ErrorKind, Report, error};
use rankwise_proto::ids::ObjectId;
use rankwise_proto::messages::agent::Fault;
use rankwise_proto::messages::gateway::{Description, GroupShape, HandleId};
use rankwise_proto::schema::{SnapshotFunctions, WorkerSchema};
use rankwise_transport::runtime::CONTROL;

use super::calls::{STATE_CODEC, SharedGroup, Taken, Ticket};
use super::device_group::DeviceGroup;
use super::hooks::{Hook, hooked_object, refuse_in_hook};
use super::job::Job;
use super::pieces::{self, Pieces};
use crate::batch::arguments::Arguments;

/// A device group, and the roles that the spawn plays there.
struct Home {
    group: Arc<DeviceGroup>,
    roles: Vec<String>,
}

pub(crate) struct Spawn {
    pub schema: Arc<WorkerSchema>,
    pub(super) object: ObjectId,
    /// The first role's comes first.
    homes: Vec<Home>,
}

impl Spawn {
    /// The one that a handle of this job's has travelled for. It fails if that has been stopped.
    pub fn find(job: &Job, handle: &HandleId) -> Result<Arc<Self>, Error> {
        let (mut schema, mut homes) = (None, Vec::new());
        for group in job.groups()? {
            if let Some((found, roles)) = group.shared.with_state(|state| state.describe(handle.object)) {
                let at = if group.spec.name() == handle.group { 0 } else { homes.len() };
                homes.insert(at, Home { group, roles });
                schema = Some(found);
            }
        }
        let schema = schema.filter(|_| homes[0].group.spec.name() == handle.group);
        let stopped = || {
            Report::new(ErrorKind::Stopped, "these workers were stopped; spawn new ones")
                .in_group(&handle.group)
        };
        Ok(Arc::new(Self { schema: schema.ok_or_else(stopped)?, object: handle.object, homes }))
    }

    /// What its handles travel as.
    pub fn handle_id(&self) -> HandleId {
        let first = self.group_of(None);
        first.services.has_shared_handles.store(true, Ordering::Relaxed);
        HandleId {
            job: first.services.id,
            object: self.object,
            worker: self.schema.name.to_string(),
            group: first.spec.name().to_owned(),
            world_size: first.world_size(),
        }
    }

    pub(super) fn describe(&self) -> Description {
        let shape = |Home { group, roles }: &Home| GroupShape {
            name: group.spec.name().to_owned(),
            roles: roles.clone(),
            world_size: group.world_size(),
            mesh: group.spec.mesh.clone(),
        };
        Description { schema: self.schema.clone(), groups: self.homes.iter().map(shape).collect() }
    }

    /// The device group of a role, or of the first. After `spawn_in`, the worker's one role has another name, and
    /// means the first too.
    pub fn group_of(&self, role: Option<&str>) -> &Arc<DeviceGroup> {
        let named =
            role.and_then(|role| self.homes.iter().find(|home| home.roles.iter().any(|own| own == role)));
        &named.unwrap_or(&self.homes[0]).group
    }

    pub fn groups(&self) -> impl Iterator<Item = &Arc<DeviceGroup>> {
        self.homes.iter().map(|home| &home.group)
    }

    pub fn console(&self) -> &Console {
        &self.homes[0].group.services.console
    }

    /// Queues the drop in one group. `None` if the object is gone already.
    fn destroy(&self, group: &DeviceGroup) -> Option<Ticket> {
        group.hooks.remove(Some(self.object));
        let key = group.shared.with_state(|state| state.destroy(self.object))?;
        Some(Ticket::new(&group.shared, key))
    }

    /// Boxed, as all futures are that the public ones await, or a user's crate would compile them again.
    pub fn stop(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(self.drop_and_stop())
    }

    pub fn snapshot(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(self.take_and_keep_snapshot())
    }

    pub fn restore(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(self.restore_all())
    }

    pub fn restart(&self) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async {
            refuse_in_hook("restart")?;
            let restarts: Vec<_> = self.groups().map(|group| group.restart(vec![self.object])).collect();
            join_all(restarts).await.into_iter().collect()
        })
    }

    pub fn add_hook(&self, hook: &Hook) {
        for group in self.groups() {
            group.hooks.add(self.object, hook.clone());
            group.shared.with_state(|state| state.add_hook(self.object));
        }
    }

    pub fn inject(&self, rank: usize, fault: Fault) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(self.group_of(None).inject(rank, fault))
    }

    async fn drop_and_stop(&self) -> Result<(), Error> {
        let mut stops = Vec::new();
        for group in self.groups() {
            let dropped = OptionFuture::from(self.destroy(group));
            let stopped = group.shared.stop_if_unused(StopReason::ObjectStopped);
            stops.push(async move {
                let dropped = dropped.await.transpose();
                stopped.await?;
                dropped.map(drop).map_err(|report| Error::from(*report))
            });
        }
        join_all(stops).await.into_iter().collect()
    }

    fn snapshot_functions(&self) -> Result<SnapshotFunctions, Error> {
        self.schema.snapshot_functions.ok_or_else(|| {
            let name = &self.schema.name;
            error(
                ErrorKind::Config,
                format!("`{name}` has no `#[snapshot]` method; add one, and a `#[restore]`"),
            )
        })
    }

    async fn take_and_keep_snapshot(&self) -> Result<(), Error> {
        let SnapshotFunctions { snapshot: function, layout, .. } = self.snapshot_functions()?;
        let mut takes = Vec::new();
        for group in self.groups() {
            let _cutting = group.shared.begin_cutting();
            let Some(mut call) = snapshot_call(self.object, &self.schema, group.world_size(), None) else {
                continue;
            };
            call.scheduling.is_from_hook = hooked_object().is_some();
            call.issuer = hooked_object().map_or(Issuer::Driver, Issuer::Hook);
            takes.push(group.run(call).map_ok(|completed| Taken {
                group: &group.shared,
                object: self.object,
                completed,
            }));
        }
        let mut taken = try_join_all(takes).await?;
        let results = taken.iter_mut().map(|one| std::mem::take(&mut one.completed.results));
        let snapshots = results.map(|results| Snapshot::in_memory(STATE_CODEC, layout, results)).collect();
        let kept = SharedGroup::keep_snapshots(&taken, snapshots);
        kept.map_err(|report| report.in_function(self.schema.function_name(function)).into())
    }

    async fn restore_all(&self) -> Result<(), Error> {
        self.snapshot_functions()?;
        refuse_in_hook("restore")?;
        let _turn = self.homes[0].group.services.state_changes.take("a `restore`").await;
        let mut restores = Vec::new();
        for group in self.groups() {
            let kept = group.shared.with_state(|state| state.snapshot(self.object).map(Option::<&_>::cloned));
            let Some(snapshot) = kept.map_err(|report| *report)? else {
                let name = &self.schema.name;
                let problem =
                    format!("`{name}` has no snapshot to go back to; take one first, or use `restart`");
                return Err(error(ErrorKind::Config, problem));
            };
            restores.push(group.restore(self.object, snapshot));
        }
        join_all(restores).await.into_iter().collect()
    }
}

/// What becomes of a spawn whose guard is dropped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WhenDropped {
    /// It frees what it took, without waiting for ranks that are still building.
    Undo,
    /// Ranks that have a call finish it, and then go.
    StopWhenIdle,
    Stay,
}

/// A spawn that no user holds: one that is still being built, or a free function's, which lives for one call.
pub(crate) struct SpawnGuard {
    pub(super) spawn: Arc<Spawn>,
    /// One for each device group.
    constructors: Vec<Ticket>,
    when_dropped: WhenDropped,
}

impl SpawnGuard {
    /// Queues the constructors.
    pub fn new(
        job: &Job,
        schema: Arc<WorkerSchema>,
        roles: &[&str],
        arguments: Arguments,
    ) -> Result<Self, Error> {
        let mut homes: Vec<Home> = Vec::new();
        for &role in roles {
            let group = job.home_of(role)?;
            match homes.iter_mut().find(|home| Arc::ptr_eq(&home.group, &group)) {
                Some(home) => home.roles.push(role.to_owned()),
                None => homes.push(Home { group, roles: vec![role.to_owned()] }),
            }
        }
        let first = &homes[0].group;
        let blame =
            |report: Box<Report>| report.in_group(first.spec.name()).in_function(schema.constructor_name());
        let pieces = pieces::encode(arguments, Division::Even { takers: 1 }, first, Some).map_err(blame)?;
        let Pieces::Takers { mut payloads, size, .. } = pieces else {
            unreachable!("only a balanced call has chunks")
        };
        let arguments = payloads.swap_remove(0);
        let object = ObjectId(job.services().fresh_id());
        let mut constructors = Vec::new();
        for Home { group, roles } in &homes {
            let blueprint = Blueprint {
                schema: schema.clone(),
                roles: roles.clone(),
                arguments: arguments.clone(),
                size,
            };
            let key = group.shared.with_state(|state| state.spawn(Instant::now(), object, blueprint));
            constructors.push(Ticket::new(&group.shared, key));
        }
        Ok(Self {
            spawn: Arc::new(Spawn { schema, object, homes }),
            constructors,
            when_dropped: WhenDropped::Undo,
        })
    }

    /// Waits for the constructors. The first failure ends the whole spawn.
    pub async fn built(mut self) -> Result<Arc<Spawn>, Error> {
        let mut builds = Vec::new();
        for (constructor, group) in self.constructors.iter_mut().zip(self.spawn.groups()) {
            builds.push(async move {
                let Err(mut report) = constructor.await else { return Ok(()) };
                if matches!(report.kind, ErrorKind::Method | ErrorKind::Panic | ErrorKind::WorkerLost) {
                    report.kind = ErrorKind::Spawn;
                }
                Err(group.explain(*report).await)
            });
        }
        let built = try_join_all(builds).await;
        self.when_dropped = WhenDropped::Stay;
        if let Err(failure) = built {
            join_all(self.undo()).await;
            return Err(failure);
        }
        Ok(self.spawn.clone())
    }

    /// For a free function whose call is on its way.
    pub(super) fn let_calls_finish(&mut self) {
        self.when_dropped = WhenDropped::StopWhenIdle;
    }

    pub(super) async fn stop(mut self) -> Result<(), Error> {
        self.when_dropped = WhenDropped::Stay;
        self.spawn.stop().await
    }

    /// The futures tell when the processes that only this spawn needed are gone.
    fn undo(&mut self) -> Vec<impl Future<Output = Result<(), Error>> + use<>> {
        self.constructors.clear();
        let mut stops = Vec::new();
        for group in self.spawn.groups() {
            drop(self.spawn.destroy(group));
            stops.push(group.shared.stop_if_unused(StopReason::SpawnFailed));
        }
        stops
    }

    /// Returns false if no rank has a call.
    fn stop_when_idle(&self) -> bool {
        let group = self.spawn.group_of(None).clone();
        let is_busy = group.shared.with_state(|state| state.has_calls_in_flight());
        let Some(control) = CONTROL.handle().ok().filter(|_| is_busy) else { return false };
        let dropped = OptionFuture::from(self.spawn.destroy(&group));
        control.spawn(async move {
            dropped.await;
            group.shared.stop_if_unused(StopReason::ObjectStopped).await
        });
        true
    }
}

impl Drop for SpawnGuard {
    fn drop(&mut self) {
        match self.when_dropped {
            WhenDropped::Stay => {}
            WhenDropped::StopWhenIdle if self.stop_when_idle() => {}
            WhenDropped::StopWhenIdle | WhenDropped::Undo => _ = self.undo(),
        }
    }
}
