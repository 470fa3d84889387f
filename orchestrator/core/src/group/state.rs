//! A device group's processes start with its first object, end with its last, and are restarted when one is lost.

mod clients;
mod phases;
mod recovery;
mod resizing;
mod restoring;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, RankLocation, Report};
use rankwise_proto::ids::{CallId, NodeId, ObjectId};
use rankwise_proto::messages::worker::StopMode;
use rankwise_proto::schema::Language;

pub use self::clients::HeldCall;
use super::admission::Gate;
use super::blame;
use super::call::PendingCall;
use super::hangs::Hangs;
use super::hook_runs::HookRuns;
use super::io::{
    CallAction, GroupEvent, GroupSettings, ProcessAction, RankEvent, Reach, StartId, StopReason,
};
use super::notice::UnreadNotice;
use super::objects::{Blueprint, Objects};
use super::resize::Resize;
use super::restart::RestartPolicy;
use super::snapshot::StateCodec;
use super::starts::Starts;
use super::stragglers::{self, RankBacklog, Stragglers};
use super::submission::{CallKey, CallKind, Items, MakeChunk, Outcome, Submission};
use super::table::{CallTable, earlier};

/// The grace of ranks whose state is being thrown away: for a restart, and after a failed spawn.
const RESTART_GRACE: Duration = Duration::from_secs(1);
const FAILED_SPAWN_GRACE: Duration = Duration::from_millis(250);

enum Phase {
    /// There are no processes.
    Idle,
    Starting,
    /// Single replicas may be restarting meanwhile.
    Serving,
    /// No object is left, or a signal has come. The calls up to this sequence number still run.
    Draining {
        last: u64,
    },
    /// They have all ended, and the ranks are free to exit.
    Drained {
        last: u64,
    },
    /// The processes are being ended without their calls.
    Interrupted {
        cause: Box<Report>,
        /// The grace that they were first given.
        grace: Duration,
        /// The pause before the restart, if there is to be one.
        restart: Option<Duration>,
    },
}

impl Phase {
    fn gate(&self) -> Gate {
        match self {
            Self::Idle | Self::Starting => Gate::Shut,
            Self::Serving => Gate::Open,
            Self::Draining { last } | Self::Drained { last } => Gate::Draining(*last),
            Self::Interrupted { .. } => Gate::Interrupted,
        }
    }
}

/// After any method that takes `&mut self`, carry out the actions, and set a timer for [`Self::next_timeout`].
pub struct GroupState<P> {
    settings: GroupSettings,
    codec: StateCodec<P>,
    /// The size that calls are cut for. Only during a resize does it differ from that in `settings`.
    world_size: usize,
    phase: Phase,
    table: CallTable<P>,
    objects: Objects<P>,
    starts: Starts<P>,
    hook_runs: HookRuns,
    policy: RestartPolicy,
    stragglers: Stragglers,
    hangs: Hangs,
    resize: Option<Resize<P>>,
    has_remote_ranks: bool,
    /// Whether the user has skipped the grace of the stop that is under way.
    is_hurried: bool,
    /// The signal for which the group is being drained. It counts as a loss once that is over.
    signal: Option<(Report, Reach)>,
    /// The replicas that are being drained for a signal, while the others serve.
    saving_replicas: BTreeSet<(StartId, usize)>,
    /// The nodes whose loss has been counted, each with when that was, and the starts that it may have hit.
    lost_nodes: BTreeMap<NodeId, (Instant, BTreeSet<StartId>)>,
    actions: VecDeque<ProcessAction>,
}

/// For callers.
impl<P: Clone + Default> GroupState<P> {
    pub fn new(settings: GroupSettings, codec: StateCodec<P>) -> Self {
        Self {
            world_size: settings.world_size,
            phase: Phase::Idle,
            table: CallTable::new(&settings.name, settings.world_size),
            objects: Objects::new(),
            starts: Starts::new(),
            hook_runs: HookRuns::default(),
            policy: RestartPolicy::new(settings.max_restarts),
            stragglers: Stragglers::new(settings.straggler_warning),
            hangs: Hangs::new(settings.hang_timeout),
            resize: None,
            has_remote_ranks: false,
            is_hurried: false,
            signal: None,
            saving_replicas: BTreeSet::new(),
            lost_nodes: BTreeMap::new(),
            actions: VecDeque::new(),
            settings,
            codec,
        }
    }

    /// The size to cut calls for.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// Gives a call its place in the order, or its failure at once.
    pub fn submit(&mut self, submission: Submission<P>) -> CallKey {
        let key = self.table.insert(submission);
        self.refuse_or_offer(key)
    }

    /// The `count` chunks of one call take one stretch of the order, and fail together. Gives the first. Each further
    /// one is made when the one before it is sent, and is had from [`Self::take_next_chunk`].
    pub fn submit_chunks(&mut self, count: usize, make: MakeChunk<P>) -> CallKey {
        let key = self.table.insert_chunks(count, make);
        self.refuse_or_offer(key)
    }

    /// The chunk after this one, if it has been made. Take it before this one's outcome.
    pub fn take_next_chunk(&mut self, key: CallKey) -> Option<CallKey> {
        self.table.take_next_chunk(key)
    }

    fn refuse_or_offer(&mut self, key: CallKey) -> CallKey {
        let call = self.table.get(key);
        if let Some(client) = call.submission.issuer.client() {
            self.objects.add_client(call.submission.object, client);
        }
        let fits = call.submission.world_size == self.world_size || call.submission.scheduling.suits_any_size;
        match self.objects.refusal(&call.submission) {
            Some((report, notice)) => self.table.complete(key, Err(report), notice),
            None if !fits => {
                self.table.complete(key, Err(blame::cut_for_another_size(call, self.world_size)), None)
            }
            None => self.table.offer(key),
        }
        key
    }

    /// Queues an object's constructor, and starts the processes if there are none.
    pub fn spawn(&mut self, now: Instant, object: ObjectId, blueprint: Blueprint<P>) -> CallKey {
        if let Some(language) = self.language().filter(|language| *language != blueprint.schema.language) {
            let problem = format!(
                "the group's processes run {language}, and `{}` is a {} worker; give its role a device group of \
                 its own, which can share these devices by `colocate_with`",
                blueprint.schema.name, blueprint.schema.language
            );
            let key = self.table.insert(blueprint.build(object, self.world_size));
            self.table.complete(key, Err(Report::new(ErrorKind::Config, problem)), None);
            return key;
        }
        let build = self.objects.add(object, blueprint, self.world_size);
        let key = self.submit(build);
        self.start_if_needed(now, None);
        key
    }

    /// Of the processes that would build a new object, unless that is still open.
    fn language(&self) -> Option<Language> {
        match self.phase {
            Phase::Starting | Phase::Serving => Some(self.starts.language()),
            _ => self.objects.language(),
        }
    }

    /// Forgets an object, and queues its drop behind the calls that it already has. `None` if it is gone already.
    /// [`Self::stop_if_unused`] must follow.
    pub fn destroy(&mut self, object: ObjectId) -> Option<CallKey> {
        let drop = self.objects.remove(object, self.world_size)?;
        self.cancel_open_ended(Some(object));
        Some(self.submit(drop))
    }

    /// Cancels the calls that might never end by themselves: those of one object, or all.
    fn cancel_open_ended(&mut self, object: Option<ObjectId>) {
        for key in self.table.admission.in_flight().into_iter().chain(self.table.admission.queued()) {
            let call = &self.table.get(key).submission;
            if object.is_none_or(|object| object == call.object) && call.is_open_ended() {
                self.table.cancel(key);
            }
        }
    }

    /// Drops every object, newest first, ends the processes, and refuses further spawns with `reason`.
    pub fn close(&mut self, reason: &str) {
        for object in self.objects.close(reason) {
            if let Some(key) = self.destroy(object) {
                self.table.abandon(key);
            }
        }
        self.stop_if_unused(StopReason::ObjectStopped);
    }

    /// The call behind a key that is not void.
    pub fn call(&self, key: CallKey) -> &PendingCall<P> {
        self.table.get(key)
    }

    /// Whether the ranks have the call, and no earlier one is known to be ahead of it.
    pub fn is_next_to_end(&self, key: CallKey) -> bool {
        self.table.id_of(key).is_some_and(|id| self.table.admission.is_next_to_end(id))
    }

    /// Asks for one [`CallAction::Wake`], at the call's next change.
    pub fn sleep(&mut self, key: CallKey) {
        self.table.sleep(key);
    }

    /// Moves some of a stream's unread items into `into`, which earns its ranks credit.
    pub fn take_items(&mut self, key: CallKey, into: &mut Items<P>) {
        self.table.take_items(key, into);
    }

    /// Takes the outcome if there is one, after which `key` is void. A stream's items must have been taken first.
    pub fn take_outcome(&mut self, key: CallKey) -> Option<Outcome<P>> {
        let (outcome, notice) = self.take_unread_outcome(key)?;
        if let Some(notice) = notice {
            self.mark_read(notice);
        }
        Some(outcome)
    }

    /// As [`Self::take_outcome`], for one that the program has yet to read, if it ever does. Any news of a restart in it
    /// stays owed until [`Self::mark_read`].
    #[inline]
    pub fn take_unread_outcome(&mut self, key: CallKey) -> Option<(Outcome<P>, Option<UnreadNotice>)> {
        let Submission { object, issuer, .. } = self.table.get(key).submission;
        let (outcome, notice) = self.table.take_outcome(key)?;
        Some((outcome, notice.map(|id| UnreadNotice { object, client: issuer.client(), id })))
    }

    pub fn mark_read(&mut self, notice: UnreadNotice) {
        self.objects.mark_told(notice);
    }

    /// The caller no longer wants the outcome, after which `key` is void.
    pub fn abandon(&mut self, key: CallKey) {
        self.table.abandon(key);
        self.table.admit();
        self.close_lanes_if_drained();
    }

    /// By rank.
    pub fn backlogs(&self, now: Instant) -> Vec<RankBacklog> {
        stragglers::backlogs(&self.table, now)
    }

    /// The call that ranks know by this id, while they have it.
    pub fn call_in_flight(&self, id: CallId) -> Option<&PendingCall<P>> {
        self.table.admission.key_of(id).map(|key| self.table.get(key))
    }

    /// Whether a user waits for an exclusive call, which may yet come to `across`.
    pub fn has_exclusive_calls(&self) -> bool {
        let mut keys = self.table.admission.in_flight().into_iter().chain(self.table.admission.queued());
        keys.any(|key| {
            let call = self.table.get(key);
            call.is_awaited()
                && call.submission.scheduling.concurrent.is_none()
                && call.submission.kind != CallKind::Rebuild
        })
    }

    /// Whether it is lost for good, or an exclusive call has failed for a loss and its caller has yet to look.
    pub fn has_missed_a_call(&self) -> bool {
        let is_missed =
            |call: &PendingCall<P>| call.submission.scheduling.concurrent.is_none() && call.has_unread_loss();
        self.objects.are_all_lost() || self.table.iter().any(is_missed)
    }

    /// Where a rank's latest process runs.
    pub fn location(&self, rank: usize) -> Option<&RankLocation> {
        self.table.locations.get(&rank)
    }

    pub fn has_calls_in_flight(&self) -> bool {
        self.table.admission.has_in_flight()
    }

    pub fn in_flight_count(&self) -> usize {
        self.table.admission.in_flight_count()
    }

    /// How many calls it remembers, and how many bytes of theirs count against the window.
    pub fn usage(&self) -> (usize, u64) {
        (self.table.len(), self.table.admission.size())
    }
}

/// For whoever carries out its actions.
impl<P: Clone + Default> GroupState<P> {
    pub fn has_actions(&self) -> bool {
        !(self.table.actions.is_empty() && self.actions.is_empty())
    }

    pub fn next_call_action(&mut self) -> Option<CallAction<P>> {
        self.table.actions.pop_front()
    }

    pub fn next_process_action(&mut self) -> Option<ProcessAction> {
        self.actions.pop_front()
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let of_starts = if self.starts.is_any_under_way() { self.starts.next_timeout() } else { None };
        let of_checks = earlier(self.stragglers.next_timeout(), self.hangs.next_timeout());
        earlier(earlier(self.table.next_timeout(), of_starts), of_checks)
    }

    /// Whether the group itself waits for replies, and not only callers that may be polling for their own.
    pub fn needs_replies(&self) -> bool {
        !matches!(self.phase, Phase::Serving)
            || self.table.admission.has_queued()
            || self.starts.is_any_under_way()
            || self.resize.is_some()
    }

    /// Whether [`GroupEvent::Started`] for this start would be taken, so that its ranks are to be connected.
    pub fn awaits(&self, start: StartId) -> bool {
        self.starts.launching(start).is_some()
    }

    /// Whether a [`ProcessAction::StopEnded`] is to come.
    pub fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::Draining { .. } | Phase::Drained { .. } | Phase::Interrupted { .. })
    }

    /// Takes in what a rank says of a call. What matches no call in flight is ignored.
    pub fn handle_rank(&mut self, now: Instant, rank: usize, call: CallId, event: RankEvent<P>) {
        let Some(key) = self.table.admission.key_of(call) else { return };
        let result = match event {
            RankEvent::Opened => return self.table.on_opened(key),
            RankEvent::Item { payload, size } => return self.table.on_item(key, rank, payload, size),
            RankEvent::Halted { begun } => return self.table.on_halted(key, rank, begun),
            RankEvent::Done(payload) => Ok(payload),
            RankEvent::Failed(failure) => Err(failure),
        };
        if let Some(object) = self.table.on_reply(now, key, rank, result) {
            self.objects.mark_built(object);
        }
        self.advance(now);
    }

    pub fn handle(&mut self, now: Instant, event: GroupEvent) {
        match event {
            GroupEvent::Started { start, locations, is_remote } => {
                self.on_started(start, locations, is_remote)
            }
            GroupEvent::Lost { start, replica, cause, reach } => {
                self.on_lost(now, (start, replica), cause, reach)
            }
            GroupEvent::Signalled { start, replica, cause, reach } => {
                self.on_signalled(now, (start, replica), cause, reach)
            }
            GroupEvent::Crashed { start, replica, cause } => self.on_crashed((start, replica), cause),
            GroupEvent::Unplaceable { start, cause } => self.on_unplaceable(now, start, cause),
            GroupEvent::HooksRan { start, result } => self.on_hooks_ran(now, start, result),
            GroupEvent::Hung { call, cause } => self.on_hung(now, call, cause),
            GroupEvent::CuttingPaused => self.on_cutting_paused(now),
            GroupEvent::ReplicaStopped { start, replica } => {
                self.saving_replicas.remove(&(start, replica));
                self.on_replica_removed(start, replica);
                self.starts.on_replica_stopped(now, start, replica)
            }
            GroupEvent::Stopped(result) => self.on_stopped(now, result),
            GroupEvent::Hurry => {
                if self.is_stopping() {
                    self.is_hurried = true;
                    self.actions.push_back(ProcessAction::Hasten { grace: Duration::ZERO });
                }
            }
            GroupEvent::SupervisorFailed(cause) => {
                self.signal = None;
                self.objects.close(&cause.message);
                self.objects.lose_all(&cause);
                self.interrupt(cause.clone(), Duration::ZERO, None);
                self.loss(&cause).give_up(None);
                self.on_stopped(now, Err(Box::new(cause)));
            }
            GroupEvent::Timeout => {
                self.table.handle_timeouts(now);
                for warning in self.stragglers.check(now, &self.table) {
                    self.actions.push_back(ProcessAction::WarnOfWait(warning.in_group(&self.settings.name)));
                }
                if let Some((call, cause, ranks)) = self.hangs.check(now, &self.table) {
                    self.hangs.on_reported(call, self.starts.last_id());
                    let cause = cause.in_group(&self.settings.name);
                    self.actions.push_back(ProcessAction::TraceHang { call, cause, ranks });
                }
                self.launch_due(now);
            }
        }
        self.advance(now);
    }

    /// Ends the processes, if no object needs them any more.
    pub fn stop_if_unused(&mut self, reason: StopReason) {
        if self.objects.need_processes() || self.is_stopping() {
            return;
        }
        let stopped = self.objects.stopped();
        // Someone may be waiting for another spawn's `Drop`.
        let is_hasty = reason == StopReason::SpawnFailed && !self.table.has_callers();
        let grace = self.grace_up_to(if is_hasty { FAILED_SPAWN_GRACE } else { Duration::MAX });
        match self.phase {
            Phase::Idle => self.loss(&stopped).fail_orphans(),
            Phase::Serving if !is_hasty => self.drain(),
            _ => {
                self.interrupt(stopped, grace, None);
                self.actions.push_back(ProcessAction::Stop { mode: StopMode::Abandon, grace });
            }
        }
    }
}

#[cfg(test)]
mod bench;
#[cfg(test)]
mod tests;
