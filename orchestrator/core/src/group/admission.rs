//! Which queued call goes to the ranks next. The driver decides it, so that the order is the same on all of them.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};
use std::time::Instant;

use rankwise_proto::ids::{CallId, MAX_IN_FLIGHT};
use slab::Slab;

use super::call::{PendingCall, Stage};
use super::loads::{Availability, Loads};
use super::overtaking::Overtaking;
use super::submission::{CallKey, CallKind, QueueClass};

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

pub(super) struct Admission {
    pub gate: Gate,
    /// Calls after this sequence number were cut for processes that a resize has yet to start.
    pub fence: Option<u64>,
    pub loads: Loads,
    /// By class and sequence number.
    queued: BTreeMap<(QueueClass, u64), CallKey>,
    queued_size: u64,
    /// By slot.
    in_flight: Slab<(CallId, CallKey)>,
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
            queued_size: 0,
            in_flight: Slab::new(),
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

    /// The bytes that count against the window, queued or in flight.
    pub fn size(&self) -> u64 {
        self.queued_size + self.size_in_flight
    }

    pub fn queued(&self) -> Vec<CallKey> {
        self.queued.values().copied().collect()
    }

    pub fn queued_among(&self, class: QueueClass, sequences: &Range<u64>) -> Vec<CallKey> {
        self.queued.range((class, sequences.start)..(class, sequences.end)).map(|(_, &key)| key).collect()
    }

    /// In the order in which they were sent.
    pub fn in_flight(&self) -> Vec<CallKey> {
        let mut calls: Vec<(CallId, CallKey)> = self.in_flight.iter().map(|(_, &call)| call).collect();
        calls.sort_unstable();
        calls.into_iter().map(|(_, key)| key).collect()
    }

    /// `None` unless a call with this id is in flight.
    pub fn key_of(&self, id: CallId) -> Option<CallKey> {
        self.in_flight.get(id.slot()).filter(|(held_by, _)| *held_by == id).map(|&(_, key)| key)
    }

    /// Whether the call before it has ended, or a later one has.
    pub fn is_next_to_end(&self, id: CallId) -> bool {
        id.sequence() <= self.last_ended + 1
    }

    /// The first call of each class, with its sequence number.
    pub fn heads(&self) -> Vec<(QueueClass, u64, CallKey)> {
        let mut heads = Vec::new();
        let mut head = self.queued.first_key_value();
        while let Some((&(class, sequence), &key)) = head {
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

    /// Whether the slots that are left are kept from it.
    #[inline]
    pub fn lacks_slot<P>(&self, call: &PendingCall<P>) -> bool {
        self.in_flight.len() >= MAX_IN_FLIGHT - RESERVED_SLOTS
            && self.loads.runs_anywhere(call.submission.class())
    }

    /// Whether the call could go now, if no other were queued.
    pub fn readiness<P>(&self, call: &PendingCall<P>) -> Readiness {
        let submission = &call.submission;
        if !self.may_pass(call) || self.in_flight.len() >= MAX_IN_FLIGHT {
            return Readiness::NoRoom;
        }
        if self.lacks_slot(call) {
            return Readiness::Held;
        }
        if let Some(axis) = submission.scheduling.any {
            return self
                .loads
                .least_busy(submission, axis)
                .map_or(Readiness::Held, |chosen| Readiness::Now(Some(chosen)));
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
            && call.silent_ranks().any(|rank| !self.loads.is_available_for(rank, submission))
    }

    /// Looks at whether concurrent calls may still pass the first exclusive one. Call it when one has ended.
    pub fn review_overtaking<P>(&mut self, now: Instant, calls: &Slab<PendingCall<P>>) {
        let mut exclusive = self.queued.range((QueueClass::Hook, 0)..=(QueueClass::Exclusive, u64::MAX));
        let first = exclusive.next().filter(|_| !self.concurrent.is_empty());
        let Some((&(_, sequence), key)) = first else {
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
        self.gate == Gate::Open
            && self.size() + call.submission.size <= WINDOW
            && self.in_flight.len() + self.queued.len() < MAX_IN_FLIGHT
    }

    pub fn enqueue<P>(&mut self, key: CallKey, call: &PendingCall<P>) {
        self.queued.insert((call.submission.queue(), call.sequence), key);
        self.queued_size += call.submission.size;
    }

    /// Gives a call whose turn it is its slot and its id.
    pub fn start<P>(&mut self, key: CallKey, call: &mut PendingCall<P>, chosen: Option<usize>) -> CallId {
        self.remove(call);
        self.sent += 1;
        let id = CallId::new(self.sent, self.in_flight.vacant_key());
        self.in_flight.insert((id, key));
        if call.submission.scheduling.concurrent.is_some() {
            self.concurrent.insert(self.sent, key);
        }
        self.size_in_flight += call.submission.size_in_flight();
        self.loads.add(&mut call.submission, chosen);
        call.stage = Stage::Sent(id);
        id
    }

    /// Takes a call out of the queue, or off the ranks that still have it.
    pub fn remove<P>(&mut self, call: &mut PendingCall<P>) {
        let class = call.submission.class();
        match std::mem::replace(&mut call.stage, Stage::Over) {
            Stage::Queued => {
                if self.queued.remove(&(call.submission.queue(), call.sequence)).is_some() {
                    self.queued_size -= call.submission.size;
                }
            }
            Stage::Sent(id) => {
                self.in_flight.remove(id.slot());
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
    use super::super::submission::Submission;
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
    fn one_concurrent_function_leaves_slots_for_another() {
        let many = (0..MAX_IN_FLIGHT).map(|_| concurrent_to(&[0], 1, usize::MAX));
        let order = sent(Gate::Open, many.chain([concurrent_to(&[0], 2, 1)]));
        assert_eq!((order.len(), order.last()), (MAX_IN_FLIGHT - RESERVED_SLOTS + 1, Some(&MAX_IN_FLIGHT)));
    }
}
