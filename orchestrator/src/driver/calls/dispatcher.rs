//! Feeds a group's state machine with replies, and carries out its actions.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rankwise_core::group::{
    CallAction, CallKey, GroupEvent, GroupSettings, GroupState, PerRank, ProcessAction, RankEvent, StartId,
    StateCodec,
};
use rankwise_proto::error::{Error, RankLocation, Report};
use rankwise_proto::ids::MAX_IN_FLIGHT;
use rankwise_proto::messages::call::{Reply, ReplyKind, Signal};
use rankwise_proto::messages::relay::Up;
use rankwise_proto::messages::worker::StopMode;
use rankwise_transport::lane::{Frame, SpinPolicy};
use rankwise_transport::payload::{Payload, shards};
use tokio::sync::oneshot;

use super::references::References;
use super::relay::Relay;
use super::routes::{Route, Routes};
use crate::driver::services::JobServices;

pub(crate) const STATE_CODEC: StateCodec<Payload> = StateCodec {
    // A rank that gets a garbled shard back says so.
    item_count: |shard| shards::open(shard.clone()).map_or(0, |(item_count, _)| item_count),
    of_shards: shards::share,
    size: Payload::size,
};

/// A caller whose call crosses to more nodes than this sleeps at once.
const MOST_POLLED_RELAYS: usize = 4;

pub(super) type ToSupervisor = Box<dyn Fn(ProcessAction) + Send>;

/// Everything behind a group's lock.
pub(super) struct Dispatcher {
    pub state: GroupState<Payload>,
    pub spin_policy: SpinPolicy,
    pub gateway_spin_policy: SpinPolicy,
    /// Absent only while the group is being set up.
    pub supervisor: Option<ToSupervisor>,
    group: String,
    services: Arc<JobServices>,
    routes: Routes,
    /// By the calls' keys.
    sleepers: Vec<Option<Waker>>,
    /// To be woken once the lock is let go.
    woken: PerRank<Waker>,
    stop_waiters: Vec<oneshot::Sender<Result<(), Error>>>,
    pub resize_waiter: Option<oneshot::Sender<Result<(), Box<Report>>>>,
    /// Whether a reply has just become one that no caller polls for.
    must_listen: bool,
    /// Whether the lanes notify of replies. That costs a system call and two wake-ups, so they do only when they must.
    is_listening: bool,
}

impl Dispatcher {
    pub fn new(settings: GroupSettings, services: Arc<JobServices>) -> Self {
        Self {
            group: settings.name.clone(),
            routes: Routes::new(settings.world_size),
            state: GroupState::new(settings, STATE_CODEC),
            spin_policy: SpinPolicy::default(),
            gateway_spin_policy: SpinPolicy::default(),
            supervisor: None,
            services,
            sleepers: Vec::new(),
            woken: PerRank::new(),
            stop_waiters: Vec::new(),
            resize_waiter: None,
            must_listen: false,
            is_listening: false,
        }
    }

    /// Ends every turn under the lock. Gives the callers to wake.
    #[inline]
    pub fn finish_turn(&mut self) -> PerRank<Waker> {
        self.perform_actions();
        if (self.must_listen || self.state.needs_replies()) && !self.is_listening {
            self.is_listening = true;
            self.receive_all();
        }
        self.must_listen = false;
        self.is_listening &= self.state.has_calls_in_flight() || self.state.needs_replies();
        std::mem::take(&mut self.woken)
    }

    #[inline]
    fn perform_actions(&mut self) {
        if self.state.has_actions() {
            self.perform_queued_actions();
        }
    }

    fn perform_queued_actions(&mut self) {
        while let Some(action) = self.state.next_call_action() {
            match action {
                CallAction::Send { request, parts } => {
                    self.routes.send(request, &parts, self.state.in_flight_count() == 1)
                }
                CallAction::Signal { rank, call, signal } => {
                    if matches!(signal, Signal::Cancel | Signal::Halt) {
                        self.must_listen = true;
                        self.services.clients.cancel_children(&self.group, rank, call);
                    }
                    let begun = self.routes.signal(rank, call, signal);
                    if let (Signal::Halt, Some(begun)) = (signal, begun) {
                        self.state.handle_rank(Instant::now(), rank, call, RankEvent::Halted { begun });
                    }
                }
                CallAction::Wake(key) => self.woken.extend(self.sleepers[key.index()].take()),
                CallAction::CloseLanes => self.routes.close_lanes(),
                CallAction::Disconnect(ranks) => {
                    for rank in ranks {
                        self.routes.disconnect(rank);
                    }
                }
            }
        }
        while let Some(action) = self.state.next_process_action() {
            self.perform_or_pass_on(action);
        }
    }

    /// What users see is done here, so that a warning is out before the caller or the shutdown that it concerns goes on.
    fn perform_or_pass_on(&mut self, action: ProcessAction) {
        match action {
            ProcessAction::Warn(text) => self.services.console.warn(text),
            ProcessAction::RecordFailure(report) => {
                self.services.directories.note_loss(&self.group, &report);
                self.services.note_failure(&report);
            }
            ProcessAction::StopEnded(result) => {
                let result = result.map_err(|report| Error::from(*report));
                if let Err(failure) = &result
                    && self.stop_waiters.is_empty()
                {
                    self.services.console.warn(failure);
                }
                for waiter in self.stop_waiters.drain(..) {
                    let _ = waiter.send(result.clone());
                }
            }
            ProcessAction::ResizeEnded(result) => {
                self.services.directories.resize(&self.group, self.state.world_size());
                self.services.metrics.lock().resize_group(&self.group, self.state.world_size());
                // After a failure, it has gone back to its old size with no pause.
                self.services.clients.announce_resize(&self.group);
                if let Some(waiter) = self.resize_waiter.take() {
                    let _ = waiter.send(result);
                }
            }
            action => {
                match action {
                    ProcessAction::Start { replica: None, world_size, .. } => {
                        self.services.directories.resize(&self.group, world_size);
                    }
                    // During a resize, replicas start for either size.
                    ProcessAction::Start { world_size, .. } => {
                        self.services.directories.grow(&self.group, world_size);
                    }
                    _ => {}
                }
                if let Some(supervisor) = &self.supervisor {
                    supervisor(action);
                }
            }
        }
    }

    /// The replies that are there come first, since they tell how far each rank got.
    pub fn handle(&mut self, event: GroupEvent) {
        self.receive_all();
        self.state.handle(Instant::now(), event);
    }

    /// Fails every call, now and from now on, and ends the processes.
    pub fn fail(&mut self, cause: Report) {
        self.perform_or_pass_on(ProcessAction::Stop { mode: StopMode::Abandon, grace: Duration::ZERO });
        self.state.handle(Instant::now(), GroupEvent::SupervisorFailed(cause.in_group(&self.group)));
    }

    /// Takes up a start's routes, unless the group has given that start up.
    pub fn connect(&mut self, start: StartId, routes: Vec<Route>, locations: Vec<(usize, RankLocation)>) {
        if self.state.awaits(start) {
            let is_remote = routes.iter().any(Route::is_relayed);
            for route in routes {
                self.routes.connect(route);
            }
            // The new lanes have not been asked to notify.
            self.must_listen = true;
            self.is_listening = false;
            self.state.handle(Instant::now(), GroupEvent::Started { start, locations, is_remote });
        }
    }

    /// `None` for a rank that is not connected.
    pub fn references(&mut self, rank: usize) -> Option<&mut References> {
        self.routes.references(rank)
    }

    /// Takes in one frame from a rank.
    fn on_reply(&mut self, now: Instant, rank: usize, reply: Reply, mut payload: Payload) {
        let Some(references) = self.routes.references(rank) else { return };
        references.import(reply.exports, &mut payload);
        let (call, event) = match reply.kind {
            ReplyKind::Done(call) => (call, RankEvent::Done(payload)),
            ReplyKind::Failed(call, failure) => (call, RankEvent::Failed(*failure)),
            ReplyKind::Opened(call) => (call, RankEvent::Opened),
            ReplyKind::Item(call) => (call, RankEvent::Item { size: payload.full_size(), payload }),
            ReplyKind::Released(id) => return references.release(id),
            ReplyKind::Spans(spans) => {
                if let Some(timeline) = &self.services.timeline {
                    timeline.add(&self.group, rank, spans);
                }
                return;
            }
        };
        self.state.handle_rank(now, rank, call, event);
        self.perform_actions();
    }

    /// Takes in one turn's worth of a lane's frames. Returns whether that was all.
    fn receive(&mut self, rank: usize) -> bool {
        let mut now = None;
        for _ in 0..MAX_IN_FLIGHT {
            let Some(frame) = self.routes.receive(rank) else { return true };
            self.on_reply(*now.get_or_insert_with(Instant::now), rank, frame.header, frame.payload);
        }
        false
    }

    /// As [`Self::receive`], and asks to be notified. Returns whether that can be waited for.
    pub fn receive_and_listen(&mut self, rank: usize) -> bool {
        self.receive(rank) && self.routes.ask_to_be_notified(rank, self.is_listening)
    }

    /// Of the lanes. What comes by a relay is taken in by whoever has read it.
    pub fn receive_all(&mut self) {
        let mut next = 0;
        while let Some(rank) = self.routes.next_lane(next) {
            while !self.receive_and_listen(rank) {}
            next = rank + 1;
        }
    }

    /// Takes in what a call's own ranks have put in their lanes.
    pub fn receive_for(&mut self, key: CallKey) {
        let parts = self.state.call(key).part_count();
        if parts <= self.routes.lane_count() {
            for part in 0..parts {
                if let Some(rank) = self.state.call(key).running_rank(part)
                    && self.routes.has_work(rank)
                {
                    self.receive(rank);
                }
            }
            return;
        }
        let mut next = 0;
        while let Some(rank) = self.routes.next_lane(next) {
            if self.routes.has_work(rank) {
                self.receive(rank);
            }
            next = rank + 1;
        }
    }

    /// Takes in all that has been read from a relay.
    pub fn receive_relayed(&mut self, relay: &Arc<Relay>) {
        // A rank that has been restarted may have another by now.
        let is_current =
            |routes: &Routes, rank| routes.relay_of(rank).is_some_and(|own| Arc::ptr_eq(own, relay));
        while let Some(Frame { header, payload: bundle }) = relay.stream.receive() {
            let now = Instant::now();
            match header {
                Up::Replies(replies) => {
                    for (rank, reply, place) in replies {
                        let Some(payload) = bundle.unbundle(&place) else {
                            return relay.on_end(std::io::ErrorKind::InvalidData.into());
                        };
                        if is_current(&self.routes, rank) {
                            self.on_reply(now, rank, reply, payload);
                        }
                    }
                }
                Up::Halted(rank, call, begun) if is_current(&self.routes, rank) => {
                    self.state.handle_rank(now, rank, call, RankEvent::Halted { begun });
                    self.perform_actions();
                }
                Up::Halted(..) | Up::Flush => {}
                Up::Damaged(launch, rank, cause) => relay.on_damaged(launch, rank, cause),
                Up::Attached(launch, refusal) => relay.on_attached(launch, refusal),
                Up::Broken(node, cause) => relay.on_forwarding_ended(node, cause),
            }
        }
    }

    /// The relays to poll beside the lanes, if the call's reply is the next to come and polling for it may pay.
    pub fn relays_to_poll(&self, key: CallKey) -> Option<Vec<Arc<Relay>>> {
        let mut relays = self.state.is_next_to_end(key).then(Vec::new)?;
        for relay in self.state.call(key).silent_ranks().filter_map(|rank| self.routes.relay_of(rank)) {
            if !relays.iter().any(|known| Arc::ptr_eq(known, relay)) {
                if relays.len() == MOST_POLLED_RELAYS {
                    return None;
                }
                relays.push(relay.clone());
            }
        }
        Some(relays)
    }

    /// `waker` is woken at the call's next change.
    pub fn sleep(&mut self, key: CallKey, waker: &Waker) {
        if self.sleepers.len() <= key.index() {
            self.sleepers.resize(key.index() + 1, None);
        }
        self.sleepers[key.index()] = Some(waker.clone());
        self.state.sleep(key);
        self.must_listen = true;
    }

    /// Gives back the caller's waker, to be dropped once the lock is let go.
    pub fn abandon(&mut self, key: CallKey) -> Option<Waker> {
        self.state.abandon(key);
        self.must_listen = true;
        self.sleepers.get_mut(key.index())?.take()
    }

    /// Resolves once no stop is under way.
    pub fn await_stop(&mut self) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let (waiter, ended) = oneshot::channel();
        if self.state.is_stopping() {
            self.stop_waiters.push(waiter);
        }
        async { ended.await.unwrap_or(Ok(())) }
    }
}
