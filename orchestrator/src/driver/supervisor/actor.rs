//! The actor that carries out what a group's state machine asks for its processes, and tells it what they do.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::try_join_all;
use parking_lot::Mutex;
use ractor::{Actor, ActorProcessingErr, ActorRef, SpawnErr};
use rankwise_core::group::{GroupEvent, GroupSettings, ProcessAction, Reach, StartId};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{CallId, ObjectId};
use rankwise_proto::messages::worker::StopMode;
use rankwise_proto::resources::GroupSpec;
use rankwise_transport::runtime::{BlockingThread, Task, spawn_supervised};

use super::connect::routes_to;
use super::group_launch::GroupLaunch;
use super::hangs::Hang;
use super::launch_specs::interpreter_for;
use super::node_launch::{LaunchResult, NodeLaunch, OnLoss, RankLoss};
use crate::driver::calls::SharedGroup;
use crate::driver::hooks::Hooks;
use crate::driver::services::JobServices;

/// The group's processes, while it has any.
pub(crate) type CurrentLaunch = Arc<Mutex<Option<Arc<GroupLaunch>>>>;

pub(crate) enum Message {
    Perform(ProcessAction),
    Happened(GroupEvent),
    TaskPanicked,
}

impl ractor::Message for Message {}

#[derive(Clone)]
pub(crate) struct Supervisor {
    pub spec: Arc<GroupSpec>,
    pub settings: GroupSettings,
    pub services: Arc<JobServices>,
    pub group: Arc<SharedGroup>,
    pub current: CurrentLaunch,
    pub hooks: Arc<Hooks>,
}

/// What a task is for. A later one for the same ends the one before.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    /// Starts or stops one replica, or with `None` the whole group.
    Processes(Option<usize>),
    Hooks(StartId),
    Hang(CallId),
    Resize,
}

type Tasks = BTreeMap<Purpose, Task>;

impl Actor for Supervisor {
    type Msg = Message;
    type State = Tasks;
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Message>, (): ()) -> Result<Tasks, ActorProcessingErr> {
        self.group.set_supervisor(move |action| _ = myself.cast(Message::Perform(action)));
        Ok(Tasks::new())
    }

    async fn handle(
        &self,
        myself: ActorRef<Message>,
        message: Message,
        tasks: &mut Tasks,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            Message::Perform(action) => self.perform(action, &myself, tasks),
            Message::Happened(event) => {
                if let GroupEvent::Stopped(_) = event {
                    *self.current.lock() = None;
                }
                if let GroupEvent::HooksRan { start, .. } = event {
                    tasks.remove(&Purpose::Hooks(start));
                }
                if let GroupEvent::Hung { call, .. } = event {
                    tasks.remove(&Purpose::Hang(call));
                }
                self.group.handle(event);
            }
            Message::TaskPanicked => return Err("one of its tasks panicked".into()),
        }
        Ok(())
    }
}

/// Runs `work`, and tells the actor the event that it gives.
fn spawn(actor: &ActorRef<Message>, work: impl Future<Output = Option<GroupEvent>> + Send + 'static) -> Task {
    let actor = actor.clone();
    Task::spawn(async move {
        let _ = match AssertUnwindSafe(work).catch_unwind().await {
            Ok(Some(event)) => actor.cast(Message::Happened(event)),
            Ok(None) => Ok(()),
            Err(_) => actor.cast(Message::TaskPanicked),
        };
    })
}

impl Supervisor {
    /// Call it on the control runtime. If the actor fails, so do the group's calls, and its processes are ended.
    pub async fn start(self) -> Result<ActorRef<Message>, SpawnErr> {
        let name = self.settings.name.clone();
        let group = Arc::downgrade(&self.group);
        let current = self.current.clone();
        let on_failure = move |why: String| {
            if let Some(launch) = current.lock().take() {
                tokio::spawn(launch.stop(StopMode::Abandon, Duration::ZERO));
            }
            if let Some(group) = group.upgrade() {
                group.handle(GroupEvent::SupervisorFailed(
                    Report::new(ErrorKind::WorkerLost, why).in_group(&name),
                ));
            }
        };
        spawn_supervised("the group's supervisor", self, (), on_failure).await
    }

    fn perform(&self, action: ProcessAction, myself: &ActorRef<Message>, tasks: &mut Tasks) {
        if let ProcessAction::Start { replica: None, language, .. } = action {
            let python = interpreter_for(&self.spec, language);
            *self.current.lock() = Some(GroupLaunch::new(self.spec.clone(), self.services.clone(), python));
        }
        let Some(launch) = self.current.lock().clone() else {
            // In the pause before a restart, there is nothing to stop.
            if let ProcessAction::Stop { .. } = action {
                self.group.handle(GroupEvent::Stopped(Ok(Vec::new())));
            }
            return;
        };
        match action {
            ProcessAction::Start { start, replica, world_size, restart_count, .. } => {
                let supervisor =
                    Self { settings: GroupSettings { world_size, ..self.settings.clone() }, ..self.clone() };
                let starting = StartTask { supervisor, launch, id: start, actor: myself.clone() };
                tasks
                    .insert(Purpose::Processes(replica), spawn(myself, starting.run(replica, restart_count)));
            }
            ProcessAction::RunHooks { start, objects } => {
                tasks.insert(Purpose::Hooks(start), spawn(myself, self.run_hooks(start, &objects)));
            }
            ProcessAction::TraceHang { call, cause, ranks } => {
                let Self { services, spec, group, .. } = self.clone();
                let explained = async move {
                    let hang = Hang {
                        services: &services,
                        group: &spec,
                        launch: &launch,
                        backlogs: group.backlogs(),
                        ranks,
                    };
                    Some(GroupEvent::Hung { call, cause: hang.explain(cause).await })
                };
                // Reading stacks can take longer than `hang_timeout`, after which the call is reported again.
                tasks.entry(Purpose::Hang(call)).or_insert_with(|| spawn(myself, explained));
            }
            ProcessAction::PauseCutting => {
                tasks.insert(Purpose::Resize, spawn(myself, self.clone().pause_cutting()));
            }
            ProcessAction::Explain { start, replica, cause } => {
                let explain = async move {
                    let cause = launch.with_last_output(cause).await;
                    Some(GroupEvent::Lost { start, replica, cause, reach: Reach::Rank })
                };
                tasks.insert(Purpose::Processes(Some(replica)), spawn(myself, explain));
            }
            ProcessAction::AnnounceLoss { replica, rank, cause } => {
                launch.announce_loss(replica, rank, &cause)
            }
            ProcessAction::StopReplica { start, replica, mode, grace } => {
                let stopped = launch.stop_replica(replica, mode, grace);
                let event = GroupEvent::ReplicaStopped { start, replica };
                tasks.remove(&Purpose::Hooks(start));
                tasks.insert(Purpose::Processes(Some(replica)), spawn(myself, stopped.map(|()| Some(event))));
            }
            ProcessAction::Stop { mode, grace } => {
                tasks.clear();
                let stopped = launch.stop(mode, grace);
                tasks.insert(
                    Purpose::Processes(None),
                    spawn(myself, stopped.map(|result| Some(GroupEvent::Stopped(result)))),
                );
            }
            ProcessAction::WarnOfWait(report) => launch.worker_messages.warn_of_wait(report),
            ProcessAction::Hasten { grace } => launch.hasten(grace),
            // The group's dispatcher does these itself.
            ProcessAction::StopEnded(_)
            | ProcessAction::Warn(_)
            | ProcessAction::RecordFailure(_)
            | ProcessAction::ResizeEnded(_) => {}
        }
    }

    async fn pause_cutting(self) -> Option<GroupEvent> {
        let _clients = self.services.clients.pause(&self.settings.name).await;
        let group = self.group.clone();
        let paused = BlockingThread::new("rankwise-resize").run(move || group.pause_cutting());
        // With no thread to wait on, a call that is being cut just now is refused.
        paused.await.err().map(|_| GroupEvent::CuttingPaused)
    }

    fn run_hooks(
        &self,
        start: StartId,
        objects: &[ObjectId],
    ) -> impl Future<Output = Option<GroupEvent>> + use<> {
        let (services, name, group) = (self.services.clone(), self.settings.name.clone(), self.group.clone());
        let on_ended = move |object| group.with_state(|state| state.on_hook_ended(start, object));
        let running = self.hooks.run(objects, on_ended);
        async move {
            let words = |waited| {
                format!(
                    "group `{name}`: its calls have waited {waited} for an `on_restart` hook; it would wait for ever \
                     for a call to this group from another thread"
                )
            };
            Some(GroupEvent::HooksRan { start, result: services.warn_while(running, words).await })
        }
    }
}

/// One start of the processes of a replica, or of all.
struct StartTask {
    supervisor: Supervisor,
    launch: Arc<GroupLaunch>,
    id: StartId,
    actor: ActorRef<Message>,
}

impl StartTask {
    /// Gives the group its routes, or else the event that says why not.
    async fn run(self, replica: Option<usize>, restart_count: usize) -> Option<GroupEvent> {
        let Supervisor { settings, services, .. } = &self.supervisor;
        let ranks = settings.ranks_of(replica);
        let launches = match self.launch.find_nodes(&ranks, settings.replicas(), restart_count).await {
            Ok(launches) => launches,
            Err(cause) => return Some(GroupEvent::Unplaceable { start: self.id, cause: *cause }),
        };
        match replica {
            None => {
                services.directories.reset(&settings.name, Some(self.launch.id));
                self.launch.relays.plan(&launches);
            }
            Some(_) => services.directories.reopen(&settings.name, &ranks),
        }
        let cause = self.start_and_connect(&launches).await.err()?;
        let lost_node = launches.iter().find(|launch| launch.agent.loss().is_some());
        let RankLoss { cause, reach, .. } = match lost_node {
            Some(launch) => launch.node_loss(*cause),
            None => launches[0].loss(*cause),
        };
        Some(GroupEvent::Lost { start: self.id, replica: replica.unwrap_or(0), cause, reach })
    }

    async fn start_and_connect(&self, launches: &[Arc<NodeLaunch>]) -> LaunchResult<()> {
        let Supervisor { settings, services, group, .. } = &self.supervisor;
        let start = self.id;
        let actor = self.actor.clone();
        let on_loss: OnLoss =
            Arc::new(move |RankLoss { replica, cause, reach, signal, is_crash, .. }| {
                if is_crash {
                    let _ = actor.cast(Message::Happened(GroupEvent::Crashed {
                        start,
                        replica,
                        cause: cause.clone(),
                    }));
                }
                let _ = actor.cast(Message::Happened(match signal {
                    Some(_) => GroupEvent::Signalled { start, replica, cause, reach },
                    None => GroupEvent::Lost { start, replica, cause, reach },
                }));
            });
        let on_loss = &on_loss;
        let mut on_each_node = Vec::new();
        for (node, spec) in launches.iter().zip(self.launch.specs_for(launches, settings.world_size).await?) {
            on_each_node.push(async move {
                let locations = self.launch.start_processes(node, spec, on_loss.clone()).await?;
                LaunchResult::Ok((
                    locations,
                    routes_to(node, (services, &self.launch.relays), group, on_loss).await?,
                ))
            });
        }
        let (locations, routes): (Vec<_>, Vec<_>) = try_join_all(on_each_node).await?.into_iter().unzip();
        group.connect(start, routes.into_iter().flatten().collect(), locations.concat());
        Ok(())
    }
}
