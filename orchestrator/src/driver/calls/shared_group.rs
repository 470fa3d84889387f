//! A group's state machine behind its lock, with the tasks that feed it.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rankwise_core::group::{
    Completed, GroupEvent, GroupSettings, GroupState, ProcessAction, RankBacklog, Snapshot, StartId,
    StopReason,
};
use rankwise_core::relay::MOST_HELD;
use rankwise_proto::error::{Error, ErrorKind, RankLocation, Report};
use rankwise_proto::ids::ObjectId;
use rankwise_transport::lane::{FrameStream, Lane};
use rankwise_transport::net::RemoteStream;
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::{Task, on_panic};
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

use super::dispatcher::Dispatcher;
use super::references::{OwnerHandle, References};
use super::relay::Relay;
use super::routes::Route;
use crate::driver::services::JobServices;

struct Locked {
    dispatcher: Dispatcher,
    /// When the timer next wakes by itself.
    timer_set_for: Option<Instant>,
}

/// The call that has taken an object's states in one group.
pub(crate) struct Taken<'a> {
    pub group: &'a SharedGroup,
    pub object: ObjectId,
    pub completed: Completed<Payload>,
}

pub(crate) struct SharedGroup {
    locked: Mutex<Locked>,
    /// That calls are cut for, as of the latest turn.
    world_size: AtomicUsize,
    /// Held for reading while a call is cut and submitted, and for writing while a resize changes the size.
    cutting: RwLock<()>,
    timer_is_late: Arc<Notify>,
    /// The runtime that moves payloads.
    data: Handle,
    _timer: Task,
}

impl SharedGroup {
    pub fn new(settings: GroupSettings, services: Arc<JobServices>, data: &Handle) -> Arc<Self> {
        let timer_is_late = Arc::new(Notify::new());
        let (made, is_made) = oneshot::channel();
        let shared = Arc::new(Self {
            world_size: AtomicUsize::new(settings.world_size),
            cutting: RwLock::new(()),
            locked: Mutex::new(Locked {
                dispatcher: Dispatcher::new(settings, services),
                timer_set_for: None,
            }),
            _timer: Task::spawn_on(data, run_timer(is_made, timer_is_late.clone())),
            timer_is_late,
            data: data.clone(),
        });
        let _ = made.send(Arc::downgrade(&shared));
        shared
    }

    /// One turn under the lock: `work`, and then the actions that it has caused.
    pub(super) fn turn<T>(&self, work: impl FnOnce(&mut Dispatcher) -> T) -> T {
        let mut locked = self.locked.lock();
        let result = work(&mut locked.dispatcher);
        let woken = locked.dispatcher.finish_turn();
        self.world_size.store(locked.dispatcher.state.world_size(), Ordering::Relaxed);
        if let Some(next) = locked.dispatcher.state.next_timeout()
            && locked.timer_set_for.is_none_or(|set_for| next < set_for)
        {
            locked.timer_set_for = Some(next);
            self.timer_is_late.notify_one();
        }
        drop(locked);
        for waker in woken {
            waker.wake();
        }
        result
    }

    /// A turn that needs only the state machine.
    pub fn with_state<T>(&self, work: impl FnOnce(&mut GroupState<Payload>) -> T) -> T {
        self.turn(|dispatcher| work(&mut dispatcher.state))
    }

    /// `None` for a rank that is not connected.
    pub fn with_references<T>(&self, rank: usize, work: impl FnOnce(&mut References) -> T) -> Option<T> {
        self.turn(|dispatcher| dispatcher.references(rank).map(work))
    }

    #[inline]
    pub fn world_size(&self) -> usize {
        self.world_size.load(Ordering::Relaxed)
    }

    /// No resize takes effect until this is dropped.
    #[inline]
    pub fn begin_cutting(&self) -> RwLockReadGuard<'_, ()> {
        // It must not queue behind a resize: whoever that waits for may need this thread's GIL.
        self.cutting.read_recursive()
    }

    /// Blocks until no call is being cut, and tells the group.
    pub fn pause_cutting(&self) {
        let _paused = self.cutting.write();
        self.handle(GroupEvent::CuttingPaused);
    }

    /// See [`GroupState::resize`].
    pub async fn resize(&self, world_size: usize) -> Result<(), Box<Report>> {
        let (waiter, ended) = oneshot::channel();
        self.turn(|dispatcher| {
            dispatcher.resize_waiter = Some(waiter);
            dispatcher.state.resize(Instant::now(), world_size);
        });
        let result = ended.await.expect("the group keeps its waiter");
        // The turn that has ended it may not be over.
        self.turn(|_| result)
    }

    /// `supervisor` gets the actions that start and stop processes. It is called under the lock.
    pub fn set_supervisor(&self, supervisor: impl Fn(ProcessAction) + Send + 'static) {
        self.locked.lock().dispatcher.supervisor = Some(Box::new(supervisor));
    }

    pub fn handle(&self, event: GroupEvent) {
        self.turn(|dispatcher| dispatcher.handle(event));
    }

    pub fn connect(&self, start: StartId, routes: Vec<Route>, locations: Vec<(usize, RankLocation)>) {
        self.turn(|dispatcher| dispatcher.connect(start, routes, locations));
    }

    /// Ends the processes, if no object needs them any more. It takes effect whether or not it is awaited.
    pub fn stop_if_unused(
        &self,
        reason: StopReason,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        self.turn(|dispatcher| {
            dispatcher.state.stop_if_unused(reason);
            dispatcher.await_stop()
        })
    }

    /// Drops every object, ends the processes, and refuses further spawns with `reason`.
    pub fn close(&self, reason: &str) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        self.turn(|dispatcher| {
            dispatcher.state.close(reason);
            dispatcher.await_stop()
        })
    }

    /// By rank.
    pub fn backlogs(&self) -> Vec<RankBacklog> {
        self.turn(|dispatcher| {
            dispatcher.receive_all();
            dispatcher.state.backlogs(Instant::now())
        })
    }

    /// Whether [`Self::keep_snapshots`] would succeed now.
    pub fn check_snapshots(taken: &[Taken<'_>]) -> Result<(), Box<Report>> {
        taken.iter().try_for_each(|Taken { group, object, completed }| {
            group.with_state(|state| state.check_snapshot(*object, completed))
        })
    }

    /// Every group keeps its objects' `snapshots`, one for each of `taken`, or none does.
    pub fn keep_snapshots(taken: &[Taken<'_>], snapshots: Vec<Snapshot<Payload>>) -> Result<(), Box<Report>> {
        // One order of locking prevents deadlock. Neither step has actions, so no turn has to be finished.
        let mut by_group: BTreeMap<*const Self, Vec<_>> = BTreeMap::new();
        for (one, snapshot) in taken.iter().zip(snapshots) {
            by_group.entry(one.group).or_default().push((one, snapshot));
        }
        let mut locked: Vec<_> =
            by_group.into_values().map(|own| (own[0].0.group.locked.lock(), own)).collect();
        for (group, own) in &mut locked {
            for (one, _) in own {
                group.dispatcher.state.check_snapshot(one.object, &one.completed)?;
            }
        }
        for (mut group, own) in locked {
            for (one, snapshot) in own {
                group.dispatcher.state.keep_snapshot(one.object, &one.completed, snapshot);
            }
        }
        Ok(())
    }

    /// The route to a rank on this machine. `on_damage` is called under the lock.
    pub fn route_by_lane(
        self: &Arc<Self>,
        rank: usize,
        owner: Arc<dyn OwnerHandle>,
        lane: Lane,
        on_damage: impl FnOnce(io::Error) + Send + 'static,
    ) -> io::Result<Route> {
        let _entered = self.data.enter();
        let notifier = lane.notifier().listen()?;
        let shared = Arc::downgrade(self);
        let panicked = fail_group(shared.clone());
        let listen = async move {
            // A closed lane needs no report: the agent tells how the process ended.
            while notifier.notified().await {
                while shared.upgrade().is_some_and(|shared| !shared.turn(|one| one.receive_and_listen(rank)))
                {
                    tokio::task::yield_now().await;
                }
            }
        };
        let task = Task::spawn(on_panic(listen, panicked));
        Ok(Route::by_lane(rank, owner, lane, Box::new(on_damage), task))
    }

    /// Serves a stream to an agent, until `given_up` or until no launch uses it. Call it on the data runtime.
    pub fn open_relay(
        self: &Arc<Self>,
        stream: RemoteStream,
        max_payload: u64,
        given_up: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<Arc<Relay>> {
        let (stream, task) = FrameStream::new(stream, max_payload.max(MOST_HELD))?;
        let relay = Relay::new(stream);
        let (shared, served) = (Arc::downgrade(self), Arc::downgrade(&relay));
        let panicked = fail_group(shared.clone());
        let serve = async move {
            let take_in = || {
                if let Some((shared, relay)) = shared.upgrade().zip(served.upgrade()) {
                    shared.turn(|dispatcher| dispatcher.receive_relayed(&relay));
                }
            };
            let cause = tokio::select! {
                cause = task.serve(take_in) => cause,
                () = given_up => io::Error::other("its node is lost"),
            };
            if let Some(relay) = served.upgrade() {
                relay.on_end(cause);
            }
        };
        relay.task.get_or_init(|| Task::spawn(on_panic(serve, panicked)));
        Ok(relay)
    }
}

/// For when one of the group's tasks has panicked, so that some of its calls might never end.
fn fail_group(shared: Weak<SharedGroup>) -> impl FnOnce() {
    move || {
        if let Some(shared) = shared.upgrade() {
            shared.turn(|dispatcher| {
                dispatcher.fail(Report::new(ErrorKind::WorkerLost, "a task of the driver has panicked"))
            });
        }
    }
}

/// Timeouts run here, so they fire for calls that nobody polls, and on runtimes without timers.
async fn run_timer(shared: oneshot::Receiver<Weak<SharedGroup>>, is_late: Arc<Notify>) {
    let Ok(shared) = shared.await else { return };
    on_panic(fire_timeouts(shared.clone(), is_late), fail_group(shared)).await;
}

async fn fire_timeouts(shared: Weak<SharedGroup>, is_late: Arc<Notify>) {
    while let Some(shared) = shared.upgrade() {
        let next = {
            let mut locked = shared.locked.lock();
            locked.timer_set_for = locked.dispatcher.state.next_timeout();
            locked.timer_set_for
        };
        if next.is_some_and(|next| next <= Instant::now()) {
            shared.handle(GroupEvent::Timeout);
            continue;
        }
        drop(shared);
        match next {
            Some(next) => _ = tokio::time::timeout_at(next.into(), is_late.notified()).await,
            None => is_late.notified().await,
        }
    }
}
