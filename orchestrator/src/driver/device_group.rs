//! A device group in a running job: its state machine, and the supervisor that acts for it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use ractor::ActorCell;
use rankwise_core::group::{
    CallKey, Completed, GroupEvent, GroupSettings, GroupState, HeldCall, RankBacklog, Snapshot, Submission,
};
use rankwise_proto::error::{Error, ErrorKind, Report, error};
use rankwise_proto::ids::{ClientCall, ObjectId};
use rankwise_proto::messages::agent::{Answer, Ask, Fault};
use rankwise_proto::messages::stack::SharedStack;
use rankwise_proto::messages::status::{RankView, WaitView};
use rankwise_proto::messages::worker::Activity;
use rankwise_proto::resources::{GroupSpec, Restart};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::CONTROL;

use super::calls::{SharedGroup, Ticket};
use super::hooks::Hooks;
use super::services::JobServices;
use super::supervisor::{self, CurrentLaunch, ScriptRunner, ScriptSettings, Supervisor};

pub(crate) struct DeviceGroup {
    /// As the config has it. A resize does not change its ranks or its mesh.
    pub spec: Arc<GroupSpec>,
    pub(super) hooks: Arc<Hooks>,
    pub(super) shared: Arc<SharedGroup>,
    pub(super) services: Arc<JobServices>,
    supervisor: ActorCell,
    current: CurrentLaunch,
    /// If so, its size is that of its places, and `shared` knows nothing of its ranks.
    runs_scripts: AtomicBool,
}

impl DeviceGroup {
    /// Starts no process yet. Call it on the control runtime. `data` is the one that moves payloads.
    pub(super) async fn start(
        spec: GroupSpec,
        services: Arc<JobServices>,
        data: &tokio::runtime::Handle,
    ) -> Result<Arc<Self>, Error> {
        let settings = GroupSettings {
            name: spec.name().to_owned(),
            world_size: spec.demand.world_size(),
            mesh: spec.mesh.clone(),
            restarts_replicas: spec.restart == Restart::Replica,
            max_restarts: spec.max_restarts,
            max_message: services.settings.max_message,
            hang_timeout: spec.hang_timeout,
            shutdown_grace: services.settings.shutdown_grace,
            straggler_warning: services.settings.straggler_warning,
        };
        let spec = Arc::new(spec);
        let shared = SharedGroup::new(settings.clone(), services.clone(), data);
        let (current, hooks) = (CurrentLaunch::default(), Arc::<Hooks>::default());
        let supervisor = Supervisor {
            spec: spec.clone(),
            settings,
            services: services.clone(),
            group: shared.clone(),
            current: current.clone(),
            hooks: hooks.clone(),
        };
        let supervisor =
            supervisor.start().await.map_err(|cause| error(ErrorKind::Spawn, cause.to_string()))?;
        Ok(Arc::new(Self {
            spec,
            hooks,
            shared,
            services,
            supervisor: supervisor.get_cell(),
            current,
            runs_scripts: AtomicBool::new(false),
        }))
    }

    pub fn world_size(&self) -> usize {
        self.shared.world_size()
    }

    /// Submits one of the framework's own calls now.
    pub(super) fn run(
        &self,
        call: Submission<Payload>,
    ) -> impl Future<Output = Result<Completed<Payload>, Error>> {
        self.outcome_of(self.shared.with_state(|state| state.submit(call)))
    }

    fn outcome_of(&self, key: CallKey) -> impl Future<Output = Result<Completed<Payload>, Error>> {
        let ticket = Ticket::new(&self.shared, key);
        async {
            match ticket.await {
                Ok(completed) => Ok(completed),
                Err(report) => Err(self.explain(*report).await),
            }
        }
    }

    /// Takes an object's ranks to `snapshot`, which becomes the one for restarts.
    pub(super) async fn restore(&self, object: ObjectId, snapshot: Snapshot<Payload>) -> Result<(), Error> {
        // Each further round follows a restart, so the budget bounds them.
        loop {
            let call = self
                .shared
                .with_state(|state| state.restore_call(object, &snapshot))
                .map_err(|report| *report)?;
            let restored = self.run(call).await?;
            if self
                .shared
                .with_state(|state| state.confirm_restored(object, &restored, Some(snapshot.clone())))
            {
                return Ok(());
            }
        }
    }

    /// Replaces the processes now. Once the new ones serve, that is no news to the callers of `objects`.
    pub(super) fn restart(&self, objects: Vec<ObjectId>) -> impl Future<Output = Result<(), Error>> {
        let served =
            self.outcome_of(self.shared.with_state(|state| state.restart(Instant::now(), objects[0])));
        async {
            let served = served.await?;
            for object in objects {
                self.shared.with_state(|state| state.confirm_restored(object, &served, None));
            }
            Ok(())
        }
    }

    /// Has the objects with a `#[snapshot]` made again by their constructors, if there are any.
    pub(super) async fn start_afresh(&self) -> Result<(), Error> {
        let forget_all = |state: &mut GroupState<Payload>| {
            let objects = state.stateful_objects().into_iter();
            objects
                .map(|object| state.forget_snapshot(object.id).map(|()| object.id))
                .collect::<Result<Vec<_>, _>>()
        };
        let objects = self.shared.with_state(forget_all).map_err(|report| *report)?;
        if objects.is_empty() { Ok(()) } else { self.restart(objects).await }
    }

    /// Restarts, with no state, the objects whose checkpoint could not be read. Fails if any other has been given up.
    pub(super) fn prepare_to_resume(&self) -> Result<(), Error> {
        let prepare = |state: &mut GroupState<Payload>| {
            for object in state.awaiting_resume() {
                state.forget_snapshot(object)?;
                let served = state.restart(Instant::now(), object);
                state.abandon(served);
            }
            state.check_none_lost()
        };
        let advice = "to resume all the same, `restart` or `stop` that group's workers first";
        self.shared.with_state(prepare).map_err(|report| report.note(advice).into())
    }

    /// Waits until no rank is being restarted. Earlier restarts are then no news for objects that keep no state.
    pub(super) async fn finish_resuming(&self) -> Result<(), Error> {
        let settle = |state: &mut GroupState<Payload>| {
            let ping = state.ping_restarting_ranks();
            if ping.is_none() {
                state.settle_stateless();
            }
            ping
        };
        while let Some(ping) = self.shared.with_state(settle) {
            self.run(ping).await?;
        }
        Ok(())
    }

    /// Drops every object, ends the processes, and refuses further spawns with `reason`.
    pub(super) async fn close(&self, reason: &str) -> Result<(), Error> {
        let closed = self.shared.close(reason).await;
        self.hooks.remove(None);
        self.supervisor.stop(None);
        closed
    }

    /// Skips what is left of the grace.
    pub(super) fn hurry(&self) {
        self.shared.handle(GroupEvent::Hurry);
    }

    /// Finds the rank behind a timeout, and adds the blamed rank's last output if the report has none.
    pub(super) async fn explain(&self, report: Report) -> Error {
        if matches!(report.kind, ErrorKind::WorkerLost | ErrorKind::Restarted)
            && report.group.as_deref() == Some(self.spec.name())
        {
            self.services.directories.renew_loss(self.spec.name());
        }
        self.explain_to_client(report).await
    }

    /// As [`Self::explain`], where the driver's own program does not learn of the failure.
    pub(super) async fn explain_to_client(&self, report: Report) -> Error {
        // A loss comes with its output. Its error must not wait either, for the caller counts as told of it.
        let is_loss =
            matches!(report.kind, ErrorKind::WorkerLost | ErrorKind::Restarted | ErrorKind::Stopped);
        if is_loss && report.group.as_deref() == Some(self.spec.name()) {
            return report.into();
        }
        // Another group's rank may have been restarted by now, and its new process is not to blame.
        let recorded = report.group.as_deref().and_then(|group| self.services.directories.latest_loss(group));
        match recorded.filter(|loss| loss.rank == report.rank) {
            Some(loss) if is_loss => {
                return Report { place: loss.place, output: loss.output, ..report }.into();
            }
            Some(_)
                if report.kind == ErrorKind::Collective
                    && report.group.as_deref() != Some(self.spec.name()) =>
            {
                self.services.note_failure(&report);
                return report.into();
            }
            _ => {}
        }
        if report.rank.is_none() || !report.output.is_empty() {
            return report.into();
        }
        let (bare, services) = (report.clone(), self.services.clone());
        let explained = CONTROL.run(async move {
            let report = if report.kind == ErrorKind::Timeout {
                services.diagnosis.trace(report).await
            } else {
                report
            };
            let Some(groups) = services.diagnosis.groups() else { return report };
            groups.describe_rank(report).await
        });
        let report = explained.await.unwrap_or(bare);
        self.services.note_failure(&report);
        report.into()
    }

    /// Adds where the report's rank runs, and its last output. Await it on the control runtime.
    pub(super) fn describe_rank(&self, mut report: Report) -> impl Future<Output = Report> + use<> {
        let place = || self.shared.with_state(|state| state.location(report.rank?).cloned());
        report.place = report.place.clone().or_else(place);
        let launch = self.current.lock().clone();
        async move {
            match launch {
                Some(launch) => launch.with_last_output(report).await,
                None => report,
            }
        }
    }

    /// An agent passes on all that a rank has printed before it tells its last lines.
    pub(super) async fn fetch_output(&self) {
        let Some(launch) = self.current.lock().clone() else { return };
        futures::future::join_all((0..self.world_size()).map(|rank| launch.ask(rank, Ask::LastOutput(rank))))
            .await;
    }

    pub async fn inject(&self, rank: usize, fault: Fault) -> Result<(), Error> {
        let launch = self.current.lock().clone();
        if let Some(launch) = launch
            && let Some(Answer::Done) = launch.ask(rank, Ask::Inject(rank, fault)).await
        {
            return Ok(());
        }
        Err(Report::new(ErrorKind::Argument, "it is not running")
            .in_group(self.spec.name())
            .on_rank(rank)
            .into())
    }

    /// In rank order. Call it on the control runtime.
    pub(super) async fn inspect(&self, held: &BTreeMap<ClientCall, WaitView>, watch: bool) -> Vec<RankView> {
        let backlogs = if self.runs_scripts.load(Ordering::Relaxed) {
            vec![RankBacklog::default(); self.services.placements(self.spec.name()).len()]
        } else {
            self.shared.backlogs()
        };
        let launch = self.current.lock().clone();
        supervisor::inspect(&self.services, &self.spec, &backlogs, launch.as_deref(), held, watch).await
    }

    /// Of the ranks of `views`, which ascend. Call it on the control runtime.
    pub(super) async fn stacks(&self, views: &[&RankView]) -> Vec<SharedStack> {
        let launch = self.current.lock().clone();
        supervisor::stacks(launch.as_deref(), views).await
    }

    /// If its node answers soon. Call it on the control runtime.
    pub(super) async fn last_output(&self, rank: usize) -> Option<Vec<String>> {
        let launch = self.current.lock().clone()?;
        supervisor::last_output(&launch, rank).await
    }

    /// Of the ranks that answer soon. Call it on the control runtime.
    pub(super) async fn activities(&self) -> Vec<(usize, Activity)> {
        let Some(launch) = self.current.lock().clone() else { return Vec::new() };
        supervisor::activities(&launch).await
    }

    /// What a wait for each of the clients' calls here is a wait for. The lengths are not known.
    pub(super) fn held_calls(&self) -> BTreeMap<ClientCall, WaitView> {
        let view = |HeldCall { call, function, rank }| {
            let (name, group) = (function.into_owned(), self.spec.name().to_owned());
            (call, WaitView { name, seconds: 0.0, group, rank, inside_nccl: false, is_meeting: false })
        };
        self.shared.with_state(|state| state.held_calls()).into_iter().map(view).collect()
    }

    /// For a group whose ranks are scripts, and have no objects.
    pub(super) fn script_runner(&self, settings: ScriptSettings) -> ScriptRunner {
        self.runs_scripts.store(true, Ordering::Relaxed);
        ScriptRunner::new(&self.spec, self.services.clone(), self.current.clone(), settings)
    }
}

impl Drop for DeviceGroup {
    fn drop(&mut self) {
        self.supervisor.stop(None);
    }
}
