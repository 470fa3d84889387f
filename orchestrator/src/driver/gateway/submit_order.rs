//! Submits one client's calls to each group in the order in which it has made them.
//!
//! Nearly all go at once. One whose ranks must first fetch its arguments holds up the later calls to its group.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankwise_proto::ids::CallNumber;
use tokio::sync::oneshot;

use super::served_call::ServedCall;

enum Entry {
    Call(CallNumber),
    /// A resize, which is told when no call is left before it.
    Pause(oneshot::Sender<()>),
}

#[derive(Default)]
pub(super) struct SubmitOrder {
    entries: VecDeque<Entry>,
    /// By group. No ranks fetch for the next call until this one has room, so that its window bounds what they hold.
    last_prefetched: BTreeMap<String, CallNumber>,
}

impl SubmitOrder {
    pub fn push_call(&mut self, number: CallNumber) {
        self.entries.push_back(Entry::Call(number));
    }

    pub fn push_pause(&mut self, paused: oneshot::Sender<()>) {
        self.entries.push_back(Entry::Pause(paused));
    }

    /// Submits those whose turn it is, and adds them to `submitted`.
    pub fn advance(&mut self, calls: &mut BTreeMap<CallNumber, ServedCall>, submitted: &mut Vec<CallNumber>) {
        let mut held_groups = BTreeSet::new();
        for _ in 0..self.entries.len() {
            match self.entries.pop_front() {
                Some(Entry::Pause(paused)) if held_groups.is_empty() => _ = paused.send(()),
                Some(Entry::Call(number)) if self.submit(number, calls, &mut held_groups) => {
                    submitted.push(number)
                }
                waiting => self.entries.extend(waiting),
            }
        }
    }

    /// Returns false if the call has to wait, and then its group is among `held_groups`.
    fn submit(
        &mut self,
        number: CallNumber,
        calls: &mut BTreeMap<CallNumber, ServedCall>,
        held_groups: &mut BTreeSet<String>,
    ) -> bool {
        let Some(call) = calls.get(&number) else { return true };
        let (group, needs_prefetch) = (call.callee.group().clone(), call.needs_prefetch());
        let name = group.spec.name();
        let earlier = self.last_prefetched.get(name).filter(|_| needs_prefetch);
        let must_wait = held_groups.contains(name)
            || earlier.and_then(|earlier| calls.get_mut(earlier)).is_some_and(ServedCall::lacks_room);
        if must_wait || calls.get_mut(&number).is_some_and(|call| call.poll_submit().is_pending()) {
            held_groups.insert(name.to_owned());
            return false;
        }
        if needs_prefetch {
            self.last_prefetched.insert(name.to_owned(), number);
        }
        true
    }
}
