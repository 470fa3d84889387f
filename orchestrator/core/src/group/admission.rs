//! Which queued call goes to the ranks next. The driver decides it, so that the order is the same on all of them.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};
use std::time::Instant;

use rankwise_proto::ids::{CallId, MAX_IN_FLIGHT};
use slab::Slab;

use super::call::{PendingCall, Stage};
use super::loads::{Availability, Loads};
use super::overtaking::Overtaking;
use super::submission::{CallKey, CallKind, QueueClass, Submission};

/// The argument bytes that may be in flight. A larger call goes alone.
pub const WINDOW: u64 = 64 << 20;

/// Kept from concurrent functions that already run, so that another can still get through to end them.
const RESERVED_SLOTS: usize = 64;

/// Which queued calls may go to the ranks. It follows from the group's phase. Rebuilds always may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gate {
    Shut,
    Open,
    /// The processes are ending. Calls up to this sequence number still run.
    Draining(u64),
    /// A rank is lost. Replies are noted, but complete nothing.
    Interrupted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    /// With the coordinate of the replica that is to run it, if it may choose.
    Now(Option<usize>),
    /// Its ranks cannot take it yet. Concurrent calls may pass.
    Held,
    /// The gate is shut or the window is full.
    NoRoom,
}

/// A queued call, as it was counted. A resize may have changed its parts since.
struct Queued {
    key: CallKey,
    parts: usize,
    first_rank: Option<usize>,
}

/// `None` for a call that may choose its ranks.
fn first_rank<P>(call: &Submission<P>) -> Option<usize> {
    Some(call.parts.first().filter(|_| call.scheduling.any.is_none())?.rank)
}

pub(super) struct Admission {
    pub gate: Gate,
    /// Calls after this sequence number were cut for processes that a resize has yet to start.
    pub fence: Option<u64>,
    pub loads: Loads,
    /// By class and sequence number.
    queued: BTreeMap<(QueueClass, u64), Queued>,
    /// How many of those have each rank as their first.
    queued_by_rank: BTreeMap<usize, usize>,
    queued_size: u64,
    in_flight: BTreeMap<CallId, CallKey>,
    /// Of the calls that are queued or in flight.
    parts: usize,
    size_in_flight: u64,
    /// Calls are numbered again as they go out, since ranks rely on ids that rise, and a rebuild passes the queue.
    sent: u64,
    /// The number of the latest call that the ranks are through with.
    last_ended: u64,
    /// The concurrent calls in flight, by the number under which they were sent.
    concurrent: BTreeMap<u64, CallKey>,
    /// Of the first exclusive call in the queue, while concurrent ones are in its way.
    overtaking: Option<Overtaking>,
}

impl Admission {
    pub fn new(world_size: usize) -> Self {
        Self {
            gate: Gate::Shut,
            fence: None,
            loads: Loads::new(world_size),
            queued: BTreeMap::new(),
            queued_by_rank: BTreeMap::new(),
            queued_size: 0,
            in_flight: BTreeMap::new(),
            parts: 0,
            size_in_flight: 0,
            sent: 0,
            last_ended: 0,
            concurrent: BTreeMap::new(),
            overtaking: None,
        }
    }

    pub fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    pub fn has_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    pub fn in_flight_count(&self) -> usize {
        self.in_flight.len()
    }

    /// The bytes that count against the window, queued or in flight.
    pub fn size(&self) -> u64 {
        self.queued_size + self.size_in_flight
    }

    pub fn queued(&self) -> Vec<CallKey> {
        self.queued.values().map(|queued| queued.key).collect()
    }

    pub fn queued_among(&self, class: QueueClass, sequences: &Range<u64>) -> Vec<CallKey> {
        self.queued
            .range((class, sequences.start)..(class, sequences.end))
            .map(|(_, queued)| queued.key)
            .collect()
    }

    /// In the order in which they were sent.
    pub fn in_flight(&self) -> Vec<CallKey> {
        self.in_flight.values().copied().collect()
    }

    /// `None` unless a call with this id is in flight.
    pub fn key_of(&self, id: CallId) -> Option<CallKey> {
        self.in_flight.get(&id).copied()
    }

    /// Whether the call before it has ended, or a later one has.
    pub fn is_next_to_end(&self, id: CallId) -> bool {
        id.sequence() <= self.last_ended + 1
    }

    /// The first call of each class, with its sequence number.
    pub fn heads(&self) -> Vec<(QueueClass, u64, CallKey)> {
        let mut heads = Vec::new();
        let mut head = self.queued.first_key_value();
        while let Some((&(class, sequence), &Queued { key, .. })) = head {
            heads.push((class, sequence, key));
            head = self.queued.range((Bound::Excluded((class, u64::MAX)), Bound::Unbounded)).next();
        }
        heads
    }

    pub fn may_pass<P>(&self, call: &PendingCall<P>) -> bool {
        match self.gate {
            _ if call.submission.kind == CallKind::Rebuild => true,
            Gate::Open => self.fence.is_none_or(|last| call.sequence <= last),
            Gate::Draining(last) => call.sequence <= last,
            Gate::Shut => {
                call.submission.scheduling.is_from_hook && self.loads.availability(0) == Availability::Hooks
            }
            Gate::Interrupted => false,
        }
    }

    /// Why it cannot have a slot on its ranks, or on those of the chosen replica.
    #[inline]
    fn want_of_slot<P>(&self, call: &Submission<P>, chosen: Option<usize>) -> Option<Readiness> {
        const UNRESERVED: usize = MAX_IN_FLIGHT - RESERVED_SLOTS;
        if self.in_flight.len() < UNRESERVED {
            return None;
        }
        match self.loads.free_slot(call, chosen) {
            None => Some(Readiness::NoRoom),
            Some(UNRESERVED..) if self.loads.runs_anywhere(call.class()) => Some(Readiness::Held),
            Some(_) => None,
        }
    }

    /// Whether it waits for a slot.
    pub fn lacks_slot<P>(&self, call: &PendingCall<P>) -> bool {
        let submission = &call.submission;
        let chosen = submission.scheduling.any.map(|axis| self.loads.least_busy(submission, axis));
        chosen != Some(None) && self.want_of_slot(submission, chosen.flatten()).is_some()
    }

    /// Whether the call could go now, if no other were queued.
    pub fn readiness<P>(&self, call: &PendingCall<P>) -> Readiness {
        let submission = &call.submission;
        if !self.may_pass(call) {
            return Readiness::NoRoom;
        }
        if let Some(axis) = submission.scheduling.any {
            let Some(chosen) = self.loads.least_busy(submission, axis) else { return Readiness::Held };
            return self.want_of_slot(submission, Some(chosen)).unwrap_or(Readiness::Now(Some(chosen)));
        }
        if let Some(want) = self.want_of_slot(submission, None) {
            return want;
        }
        if !self.loads.can_take(submission) {
            return Readiness::Held;
        }
        let size = submission.size_in_flight();
        if size == 0 || self.size_in_flight == 0 || self.size_in_flight + size <= WINDOW {
            Readiness::Now(None)
        } else {
            Readiness::NoRoom
        }
    }

    /// Those of [`Self::heads`] that may go once there is room, in the order in which they get their turn.
    pub fn heads_in_turn<P>(&self, calls: &Slab<PendingCall<P>>) -> Vec<(QueueClass, u64, CallKey)> {
        let mut heads = self.heads();
        heads.retain(|&(.., key)| self.may_pass(&calls[key.0]));
        // Ranks that are being added may in turn wait for the calls behind a hook's.
        heads.retain(|&(class, _, key)| class != QueueClass::Hook || !self.lacks_ranks(&calls[key.0]));
        heads.sort_by_key(|&(class, sequence, _)| (class.min(QueueClass::Exclusive), sequence));
        heads
    }

    /// The queued call that can go now, and the replica that is chosen for it.
    pub fn next<P>(&self, calls: &Slab<PendingCall<P>>) -> Option<(CallKey, Option<usize>)> {
        let holding = self.overtaking.as_ref().filter(|overtaking| overtaking.held_until().is_some());
        for (passed, (class, sequence, key)) in self.heads_in_turn(calls).into_iter().enumerate() {
            match self.readiness(&calls[key.0]) {
                Readiness::Now(chosen) if passed == 0 || class != QueueClass::Exclusive => {
                    return Some((key, chosen));
                }
                Readiness::NoRoom => return None,
                _ if holding.is_some_and(|holding| holding.sequence == sequence)
                    && !self.lacks_ranks(&calls[key.0]) =>
                {
                    return None;
                }
                Readiness::Now(_) | Readiness::Held => {}
            }
        }
        None
    }

    /// Whether it waits for a restart, so that holding others back would not help it.
    pub fn lacks_ranks<P>(&self, call: &PendingCall<P>) -> bool {
        let submission = &call.submission;
        submission.scheduling.any.is_none()
            && self.loads.is_any_down()
            && call.silent_ranks().any(|rank| !self.loads.is_available_for(rank, submission))
    }

    /// Looks at whether concurrent calls may still pass the first exclusive one. Call it when one has ended.
    pub fn review_overtaking<P>(&mut self, now: Instant, calls: &Slab<PendingCall<P>>) {
        let mut exclusive = self.queued.range((QueueClass::Hook, 0)..=(QueueClass::Exclusive, u64::MAX));
        let first = exclusive.next().filter(|_| !self.concurrent.is_empty());
        let Some((&(_, sequence), Queued { key, .. })) = first else {
            self.overtaking = None;
            return;
        };
        let waiting = &calls[key.0];
        let is_its_rank =
            |rank| waiting.submission.scheduling.any.is_some() || waiting.part_of(rank).is_some();
        let oldest = self.concurrent.iter().find(|(_, key)| calls[key.0].silent_ranks().any(is_its_rank));
        let oldest = oldest.map(|(&number, _)| number);
        match &mut self.overtaking {
            Some(overtaking) if overtaking.sequence == sequence => overtaking.update(now, oldest, self.sent),
            _ => self.overtaking = Some(Overtaking::new(sequence, now, self.sent)),
        }
    }

    /// When concurrent calls that are being held back may go again.
    pub fn next_timeout(&self) -> Option<Instant> {
        self.overtaking.as_ref()?.held_until()
    }

    /// Whether a new call would fit the window beside all that are queued or in flight.
    pub fn has_room_for<P>(&self, call: &PendingCall<P>) -> bool {
        let calls_for = |rank| self.loads.calls(rank) + self.queued_by_rank.get(&rank).unwrap_or(&0);
        self.gate == Gate::Open
            && first_rank(&call.submission).is_none_or(|rank| calls_for(rank) < MAX_IN_FLIGHT)
            && self.size() + call.submission.size <= WINDOW
            && self.parts + call.submission.parts.len() <= MAX_IN_FLIGHT * self.loads.rank_count()
    }

    pub fn enqueue<P>(&mut self, key: CallKey, call: &PendingCall<P>) {
        let (parts, first_rank) = (call.submission.parts.len(), first_rank(&call.submission));
        self.queued.insert((call.submission.queue(), call.sequence), Queued { key, parts, first_rank });
        self.parts += parts;
        if let Some(rank) = first_rank {
            *self.queued_by_rank.entry(rank).or_default() += 1;
        }
        self.queued_size += call.submission.size;
    }

    /// Gives a call whose turn it is its slot and its id.
    pub fn start<P>(&mut self, key: CallKey, call: &mut PendingCall<P>, chosen: Option<usize>) -> CallId {
        self.remove(call);
        self.sent += 1;
        let id = CallId::new(self.sent, self.loads.add(&mut call.submission, chosen));
        self.in_flight.insert(id, key);
        self.parts += call.submission.parts.len();
        if call.submission.scheduling.concurrent.is_some() {
            self.concurrent.insert(self.sent, key);
        }
        self.size_in_flight += call.submission.size_in_flight();
        call.stage = Stage::Sent(id);
        id
    }

    /// Takes a call out of the queue, or off the ranks that still have it.
    pub fn remove<P>(&mut self, call: &mut PendingCall<P>) {
        let class = call.submission.class();
        match std::mem::replace(&mut call.stage, Stage::Over) {
            Stage::Queued => {
                if let Some(Queued { parts, first_rank, .. }) =
                    self.queued.remove(&(call.submission.queue(), call.sequence))
                {
                    self.parts -= parts;
                    if let Some(count) = first_rank.and_then(|rank| self.queued_by_rank.get_mut(&rank)) {
                        *count -= 1;
                    }
                    self.queued_size -= call.submission.size;
                }
            }
            Stage::Sent(id) => {
                self.in_flight.remove(&id);
                self.parts -= call.submission.parts.len();
                self.loads.release_slot(&call.submission, id.slot());
                self.concurrent.remove(&id.sequence());
                self.size_in_flight -= call.submission.size_in_flight();
                self.last_ended = self.last_ended.max(id.sequence());
                for rank in call.silent_ranks() {
                    self.loads.remove(rank, class);
                }
            }
            Stage::Over => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{call_to, concurrent_to, from_hook};
    use super::*;

    /// The indices of the calls that go out, in their order.
    fn sent(gate: Gate, submissions: impl IntoIterator<Item = Submission<u32>>) -> Vec<usize> {
        let mut admission = Admission::new(2);
        admission.gate = gate;
        let mut calls = Slab::new();
        for (sequence, submission) in (1..).zip(submissions) {
            let key = CallKey(calls.insert(PendingCall::new(submission, sequence, None)));
            admission.enqueue(key, &calls[key.0]);
        }
        while let Some((key, chosen)) = admission.next(&calls) {
            admission.start(key, &mut calls[key.0], chosen);
        }
        let order = admission.in_flight().into_iter().map(CallKey::index).collect();
        for (_, call) in &mut calls {
            admission.remove(call);
        }
        assert_eq!((admission.size(), admission.loads.calls(0), admission.has_queued()), (0, 0, false));
        order
    }

    #[test]
    fn the_gate_lets_a_rebuild_pass_and_a_drain_finish() {
        let calls =
            || [call_to(&[0]), call_to(&[0]), Submission { kind: CallKind::Rebuild, ..call_to(&[1]) }];
        assert_eq!(sent(Gate::Shut, calls()), [2]);
        assert_eq!(sent(Gate::Draining(1), calls()), [2, 0]);
        assert_eq!(sent(Gate::Open, calls()), [2, 0, 1]);
    }

    #[test]
    fn a_full_window_holds_all_later_calls_and_a_larger_call_goes_alone() {
        let sized = |sizes: [u64; 3]| sizes.map(|size| Submission { size, ..call_to(&[0]) });
        assert_eq!(sent(Gate::Open, sized([WINDOW - 1, 1, 1])), [0, 1]);
        assert_eq!(sent(Gate::Open, sized([1, WINDOW, 1])), [0]);
        assert_eq!(sent(Gate::Open, sized([2 * WINDOW, 0, 1])), [0, 1]);
    }

    #[test]
    fn concurrent_calls_pass_a_held_call_and_exclusive_ones_do_not() {
        let calls = [concurrent_to(&[0], 1, 9), call_to(&[0]), call_to(&[1]), concurrent_to(&[0], 1, 9)];
        assert_eq!(sent(Gate::Open, calls), [0, 3]);
    }

    #[test]
    fn a_hooks_call_goes_first_but_not_to_ranks_that_are_not_rebuilt() {
        assert_eq!(sent(Gate::Open, [call_to(&[0]), from_hook(call_to(&[0]))]), [1, 0]);
        assert_eq!(sent(Gate::Shut, [from_hook(call_to(&[0]))]), []);
        assert_eq!(sent(Gate::Draining(1), [call_to(&[0]), from_hook(call_to(&[0]))]), [0]);
    }

    #[test]
    fn each_rank_has_slots_of_its_own() {
        let to = |ranks: &'static [usize]| (0..MAX_IN_FLIGHT).map(|_| call_to(ranks));
        assert_eq!(sent(Gate::Open, to(&[0]).chain(to(&[1])).chain(to(&[0]))).len(), 2 * MAX_IN_FLIGHT);
        assert_eq!(sent(Gate::Open, to(&[0, 1]).chain(to(&[1]))).len(), MAX_IN_FLIGHT);
    }

    #[test]
    fn one_concurrent_function_leaves_slots_for_another() {
        let many = (0..MAX_IN_FLIGHT).map(|_| concurrent_to(&[0], 1, usize::MAX));
        let order = sent(Gate::Open, many.chain([concurrent_to(&[0], 2, 1)]));
        assert_eq!((order.len(), order.last()), (MAX_IN_FLIGHT - RESERVED_SLOTS + 1, Some(&MAX_IN_FLIGHT)));
    }
}
