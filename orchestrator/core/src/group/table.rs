//! The one owner of a group's pending calls. Reply, timeout and drop all end here.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, RankLocation, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::{CallId, ObjectId};
use rankwise_proto::messages::call::{Request, Signal};
use slab::Slab;

use super::admission::{Admission, Gate, Readiness};
use super::blame::{self, Obstacle};
use super::call::{Caller, PendingCall, Stage};
use super::io::CallAction;
use super::notice::NoticeId;
use super::stream::UNLIMITED_CREDIT;
use super::submission::{CallKey, CallKind, Completed, Items, MakeChunk, Outcome, PerRank, Submission};

/// After one rank fails, the others get this long to report, so that one error can speak for all.
const WAIT_FOR_FAILURES: Duration = Duration::from_millis(200);

/// After a failed collective, the cause gets this long to arrive: a death, or another rank's own error.
const WAIT_FOR_CAUSE: Duration = Duration::from_millis(1500);

pub(super) struct CallTable<P> {
    group: String,
    calls: Slab<PendingCall<P>>,
    pub admission: Admission,
    due: BTreeSet<(Instant, CallKey)>,
    last_sequence: u64,
    /// How often serving ranks have been lost.
    pub losses: u64,
    /// How often replicas have come back, or been added.
    pub epoch: u64,
    /// The ranks up to here are those that a call may choose among.
    choice: usize,
    /// The sizes that a call may be cut for, to run again. They differ from a resize's switch until its end.
    pub sizes: [usize; 2],
    /// What calls fail with in place of `Stopped`, while they are being stopped for a signal.
    pub stop_cause: Option<Report>,
    pub locations: BTreeMap<usize, RankLocation>,
    pub actions: VecDeque<CallAction<P>>,
}

#[inline]
pub(super) fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}

impl<P: Clone + Default> CallTable<P> {
    pub fn new(group: &str, world_size: usize) -> Self {
        Self {
            group: group.to_owned(),
            calls: Slab::new(),
            admission: Admission::new(world_size),
            due: BTreeSet::new(),
            last_sequence: 0,
            losses: 0,
            epoch: 0,
            choice: world_size,
            sizes: [world_size; 2],
            stop_cause: None,
            locations: BTreeMap::new(),
            actions: VecDeque::new(),
        }
    }

    pub fn get(&self, key: CallKey) -> &PendingCall<P> {
        &self.calls[key.0]
    }

    pub fn calls(&self) -> &Slab<PendingCall<P>> {
        &self.calls
    }

    pub fn len(&self) -> usize {
        self.calls.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &PendingCall<P>> {
        self.calls.iter().map(|(_, call)| call)
    }

    pub fn last_sequence(&self) -> u64 {
        self.last_sequence
    }

    /// Whether a user waits for any call.
    pub fn has_callers(&self) -> bool {
        self.calls.iter().any(|(_, call)| call.is_awaited() && call.submission.kind != CallKind::Rebuild)
    }

    /// The ranks that still have a call.
    pub fn busy_ranks(&self) -> BTreeSet<usize> {
        self.admission.in_flight().into_iter().flat_map(|key| self.get(key).silent_ranks()).collect()
    }

    /// Gives a call its place in the order. [`Self::offer`] or [`Self::complete`] must follow.
    pub fn insert(&mut self, mut submission: Submission<P>) -> CallKey {
        submission.fit_choice(self.choice);
        self.last_sequence += 1;
        CallKey(self.calls.insert(PendingCall::new(submission, self.last_sequence, None)))
    }

    /// As [`Self::insert`] for the first of `count` chunks, which all get their places now.
    pub fn insert_chunks(&mut self, count: usize, mut make: MakeChunk<P>) -> CallKey {
        let first = self.last_sequence + 1;
        let mut chunk = PendingCall::new(make(0), first, Some(first..first + count as u64));
        chunk.submission.fit_choice(self.choice);
        chunk.make_next = (count > 1).then_some(make);
        self.last_sequence += count as u64;
        CallKey(self.calls.insert(chunk))
    }

    /// Queues the chunk after one that is being sent. So one is always queued to stand for the rest, until the last.
    fn make_next_chunk(&mut self, key: CallKey) {
        let call = &mut self.calls[key.0];
        let (Some(mut make), Some(chunks)) = (call.make_next.take(), call.chunks.clone()) else { return };
        let sequence = call.sequence + 1;
        let mut next =
            PendingCall::new(make((sequence - chunks.start) as usize), sequence, Some(chunks.clone()));
        next.make_next = (sequence + 1 < chunks.end).then_some(make);
        next.submission.fit_choice(self.choice);
        next.is_cancelled = call.is_cancelled;
        let next = CallKey(self.calls.insert(next));
        self.calls[key.0].next_chunk = Some(next);
        self.wait_for_deadline(next);
        self.admission.enqueue(next, &self.calls[next.0]);
    }

    pub fn take_next_chunk(&mut self, key: CallKey) -> Option<CallKey> {
        self.calls[key.0].next_chunk.take()
    }

    /// Sends a new call at once, or queues it.
    pub fn offer(&mut self, key: CallKey) {
        self.wait_for_deadline(key);
        let call = &mut self.calls[key.0];
        if !self.admission.has_queued()
            && let Readiness::Now(chosen) = self.admission.readiness(call)
        {
            self.send(key, chosen);
            return self.admit();
        }
        call.has_room = self.admission.has_room_for(call);
        self.admission.enqueue(key, call);
        self.admit();
    }

    /// Sends what is queued, for as long as something can go.
    pub fn admit(&mut self) {
        while self.admission.has_queued()
            && let Some((key, chosen)) = self.admission.next(&self.calls)
        {
            self.send(key, chosen);
        }
    }

    fn send(&mut self, key: CallKey, chosen: Option<usize>) {
        let call = &mut self.calls[key.0];
        let id = self.admission.start(key, call, chosen);
        call.losses = self.losses;
        let parts = call.parts_to_send();
        if call.stream.is_some() {
            let open = |rank| CallAction::Signal { rank, call: id, signal: Signal::Open };
            self.actions.extend(call.silent_ranks().map(open));
        }
        let request = Request {
            call: id,
            object: call.submission.object,
            action: call.submission.action.clone(),
            answer: false,
            collective_scope: call.submission.scope,
            world_size: call.submission.world_size,
            epoch: self.epoch,
            client: call.submission.issuer.needs(),
            references: Vec::new(),
        };
        self.actions.push_back(CallAction::Send { request, parts });
        if call.is_cancelled {
            self.cancel(key);
        }
        if self.get(key).make_next.is_some() {
            self.make_next_chunk(key);
        }
        self.wake(key);
    }

    /// Notes that a rank has ended a call. Returns the object that this has built on its last rank, if any.
    pub fn on_reply(
        &mut self,
        now: Instant,
        key: CallKey,
        rank: usize,
        result: Result<P, Failure>,
    ) -> Option<ObjectId> {
        let call = &mut self.calls[key.0];
        let wait = match &result {
            Ok(_) => None,
            Err(failure) if failure.kind == ErrorKind::Collective => Some(WAIT_FOR_CAUSE),
            Err(_) => Some(WAIT_FOR_FAILURES),
        };
        let part = call.on_reply(rank, result)?;
        self.admission.loads.remove(rank, call.submission.class());
        if self.admission.gate == Gate::Interrupted {
            return None;
        }
        let mut built = None;
        if call.replies.are_all_in() {
            built = self.finish(key);
        } else {
            call.replies.first_at.get_or_insert(now);
            if let Some(wait) = wait
                && call.is_awaited()
                && !call.replies.lost_a_rank
            {
                let due = call.due.map_or(now + wait, |due| due.min(now + wait));
                self.set_due(key, Some(due));
            }
            self.free_ranks_without_reader(key, part);
        }
        if self.admission.has_queued() {
            self.admission.review_overtaking(now, &self.calls);
            self.admit();
        }
        built
    }

    /// For a call that all its ranks have ended.
    fn finish(&mut self, key: CallKey) -> Option<ObjectId> {
        let call = &mut self.calls[key.0];
        if call.replies.lost_a_rank && call.is_awaited() {
            self.requeue(key);
            return None;
        }
        let result = match blame::failed(call, &self.group).or_else(|| blame::cut_short(call)) {
            Some(report) => {
                Err(self.stop_cause.clone().filter(|_| report.kind == ErrorKind::Stopped).unwrap_or(report))
            }
            None => Ok(call.take_results()),
        };
        let is_built = call.submission.kind == CallKind::Build && result.is_ok() && !call.replies.lost_a_rank;
        let built = is_built.then_some(call.submission.object);
        self.complete(key, result, None);
        self.release(key);
        built
    }

    /// Gives the caller its outcome, if it has none yet. Ranks that have the call still finish it.
    pub fn complete(
        &mut self,
        key: CallKey,
        result: Result<PerRank<(usize, P)>, Report>,
        notice: Option<NoticeId>,
    ) {
        if !self.get(key).is_awaited() {
            return;
        }
        self.set_due(key, None);
        self.wake(key);
        let call = &mut self.calls[key.0];
        let mut unsent_chunks = None;
        let outcome = match result {
            Ok(results) => Ok(Completed { results, sequence: call.sequence, losses: call.losses }),
            Err(mut report) => {
                report.function.get_or_insert_with(|| call.submission.function.to_string());
                if *report.group.get_or_insert_with(|| self.group.clone()) == self.group {
                    report.place = report.place.or_else(|| self.locations.get(&report.rank?).cloned());
                }
                if let Some(chunks) = &call.chunks {
                    let queued = self.admission.queued_among(call.submission.queue(), chunks);
                    unsent_chunks = Some((queued, report.clone()));
                }
                Err(Box::new(report))
            }
        };
        call.caller = Caller::Completed(outcome, notice);
        call.make_next = None;
        self.withdraw(key);
        // The chunks that have not begun fail with it, whether or not anyone polls them.
        if let Some((queued, report)) = unsent_chunks {
            for chunk in queued {
                self.calls[chunk.0].chunks = None;
                self.complete(chunk, Err(report.clone()), notice);
            }
        }
    }

    /// For a call that nobody waits for any more: it leaves the queue, or is cancelled on the ranks that have it.
    fn withdraw(&mut self, key: CallKey) {
        match self.get(key).stage {
            Stage::Sent(_) => self.cancel(key),
            Stage::Queued | Stage::Over => self.release(key),
        }
    }

    /// Takes a call out of the queue or off its ranks. It is forgotten, unless its caller still wants the outcome.
    pub fn release(&mut self, key: CallKey) {
        let call = &mut self.calls[key.0];
        self.admission.remove(call);
        if let Caller::Gone = call.caller {
            self.calls.remove(key.0);
        }
    }

    /// Puts a call that has been sent back in its place in the queue.
    pub fn requeue(&mut self, key: CallKey) {
        let call = &mut self.calls[key.0];
        self.admission.remove(call);
        call.rewind();
        call.submission.fit_choice(self.choice);
        self.admission.enqueue(key, call);
        if !self.sizes.contains(&call.submission.world_size) {
            self.fit_or_fail(key, self.sizes[1]);
        }
    }

    /// From now on, calls that any replica may take choose among the first so many ranks.
    pub fn set_choice(&mut self, world_size: usize) {
        self.choice = world_size;
        for key in self.admission.queued() {
            self.calls[key.0].submission.fit_choice(world_size);
        }
    }

    /// Fits the queued calls to a group of this size, and fails those that were cut for another.
    pub fn fit_queued(&mut self, world_size: usize) {
        self.set_choice(world_size);
        self.sizes = [world_size; 2];
        for key in self.admission.queued() {
            self.fit_or_fail(key, world_size);
        }
    }

    fn fit_or_fail(&mut self, key: CallKey, world_size: usize) {
        let call = &mut self.calls[key.0];
        if call.submission.kind != CallKind::Rebuild && call.stage == Stage::Queued && !call.fit(world_size) {
            let report = blame::cut_for_another_size(call, world_size);
            self.complete(key, Err(report), None);
        }
    }

    /// The call is to run again, or to fail, whatever its other ranks say.
    pub fn mark_lost_rank(&mut self, key: CallKey) {
        self.calls[key.0].replies.lost_a_rank = true;
        self.wait_for_deadline(key);
    }

    /// Tells the ranks that have the call that it is cancelled, now or when it is sent. A stream is halted.
    pub fn cancel(&mut self, key: CallKey) {
        let call = &mut self.calls[key.0];
        call.is_cancelled = true;
        if call.stage == Stage::Queued || call.replies.are_all_in() {
            return;
        }
        let ranks: Vec<usize> = call.silent_ranks().collect();
        match call.stream.as_mut().map(|stream| stream.halt(&ranks)) {
            None => self.signal_silent_ranks(key, Signal::Cancel),
            Some(true) => self.signal_silent_ranks(key, Signal::Halt),
            Some(false) => {}
        }
    }

    fn signal_silent_ranks(&mut self, key: CallKey, signal: Signal) {
        let call = &self.calls[key.0];
        if let Stage::Sent(id) = call.stage {
            self.actions.extend(call.silent_ranks().map(|rank| CallAction::Signal {
                rank,
                call: id,
                signal,
            }));
        }
    }

    fn give_credit(&mut self, key: CallKey, part: usize, amount: u64) {
        let call = self.get(key);
        if let (Stage::Sent(id), Some(rank)) = (call.stage, call.running_rank(part)) {
            self.actions.push_back(CallAction::Signal { rank, call: id, signal: Signal::Credit(amount) });
        }
    }

    fn free_ranks_without_reader(&mut self, key: CallKey, ended: usize) {
        if self.calls[key.0].stream.as_mut().is_some_and(|stream| stream.on_ended(ended)) {
            for part in 0..self.get(key).part_count() {
                if !self.get(key).submission.parts[part].answer {
                    self.give_credit(key, part, UNLIMITED_CREDIT);
                }
            }
        }
    }

    pub fn on_opened(&mut self, key: CallKey) {
        if let Some(stream) = &mut self.calls[key.0].stream {
            stream.on_opened();
            self.wake(key);
        }
    }

    pub fn on_item(&mut self, key: CallKey, rank: usize, payload: P, size: u64) {
        let call = &mut self.calls[key.0];
        if let (Some(part), Some(stream)) = (call.part_of(rank), &mut call.stream) {
            // Even an item that nobody wants shows that the rank does not hang.
            stream.push(part, rank, payload, size);
            if matches!(call.caller, Caller::Gone) {
                stream.discard_items();
            }
            self.wake(key);
        }
    }

    pub fn on_halted(&mut self, key: CallKey, rank: usize, begun: u64) {
        if let Some(last) = self.calls[key.0].stream.as_mut().and_then(|stream| stream.on_halted(rank, begun))
        {
            self.signal_silent_ranks(key, Signal::StopAt(last));
        }
    }

    pub fn take_items(&mut self, key: CallKey, into: &mut Items<P>) {
        let Some(stream) = &mut self.calls[key.0].stream else { return };
        for (part, amount) in stream.take(into) {
            self.give_credit(key, part, amount);
        }
    }

    /// Takes the outcome if there is one, after which `key` is void.
    pub fn take_outcome(&mut self, key: CallKey) -> Option<(Outcome<P>, Option<NoticeId>)> {
        let call = &mut self.calls[key.0];
        if call.is_awaited() {
            return None;
        }
        let Caller::Completed(outcome, notice) = std::mem::replace(&mut call.caller, Caller::Gone) else {
            return None;
        };
        if call.stage == Stage::Over {
            self.calls.remove(key.0);
        }
        Some((outcome, notice))
    }

    /// The caller no longer wants the outcome, nor the chunks that it has not taken, after which `key` is void.
    /// [`Self::admit`] should follow.
    pub fn abandon(&mut self, key: CallKey) {
        let mut next = Some(key);
        while let Some(key) = next {
            next = self.take_next_chunk(key);
            self.abandon_one(key);
        }
    }

    fn abandon_one(&mut self, key: CallKey) {
        self.set_due(key, None);
        let call = &mut self.calls[key.0];
        call.caller = Caller::Gone;
        if let Some(stream) = &mut call.stream {
            stream.discard_items();
        }
        // A drop runs whether or not anyone waits for it.
        if call.submission.kind != CallKind::Destroy || call.stage == Stage::Over {
            self.withdraw(key);
        }
    }

    pub fn sleep(&mut self, key: CallKey) {
        if let Caller::Waiting { is_asleep } = &mut self.calls[key.0].caller {
            *is_asleep = true;
        }
    }

    fn wake(&mut self, key: CallKey) {
        if self.calls[key.0].wake() {
            self.actions.push_back(CallAction::Wake(key));
        }
    }

    /// From now on only its deadline fails the call, and no failure that a rank has reported.
    pub fn wait_for_deadline(&mut self, key: CallKey) {
        let call = self.get(key);
        let deadline = call.submission.deadline.filter(|_| call.is_awaited());
        self.set_due(key, deadline.map(|deadline| deadline.at));
    }

    fn set_due(&mut self, key: CallKey, due: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.calls[key.0].due, due) {
            self.due.remove(&(old, key));
        }
        if let Some(due) = due {
            self.due.insert((due, key));
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        earlier(self.due.first().map(|&(at, _)| at), self.admission.next_timeout())
    }

    /// Fails the calls whose time has come.
    pub fn handle_timeouts(&mut self, now: Instant) {
        if self.next_timeout().is_none_or(|next| next > now) {
            return;
        }
        self.admission.review_overtaking(now, &self.calls);
        let oldest = self.admission.in_flight().into_iter().min_by_key(|&key| self.get(key).sequence);
        while let Some(&(_, key)) = self.due.first().filter(|(at, _)| *at <= now) {
            let call = self.get(key);
            let obstacle = match (call.stage, self.admission.gate) {
                (Stage::Sent(_), _) => {
                    let ahead = oldest
                        .map(|oldest| self.get(oldest))
                        .filter(|oldest| oldest.sequence < call.sequence);
                    ahead.map_or(Obstacle::None, Obstacle::Call)
                }
                (_, Gate::Draining(last)) if call.sequence > last => Obstacle::Stop,
                (_, Gate::Shut | Gate::Interrupted) => Obstacle::Start,
                _ if self.admission.lacks_ranks(call) => Obstacle::Start,
                // Concurrent calls that have passed it may be all that is left in its way.
                _ => oldest.map_or(Obstacle::Start, |oldest| Obstacle::Call(self.get(oldest))),
            };
            let report =
                blame::failed(call, &self.group).unwrap_or_else(|| blame::timed_out(call, &obstacle));
            self.complete(key, Err(report), None);
        }
        self.admit();
    }

    /// The id under which the ranks know a call that they have.
    pub fn id_of(&self, key: CallKey) -> Option<CallId> {
        if let Stage::Sent(id) = self.get(key).stage { Some(id) } else { None }
    }
}

#[cfg(test)]
mod tests;
