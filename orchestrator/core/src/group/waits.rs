//! What each of a group's pending calls waits for. It follows `admission`, and leaves out whatever time alone resolves.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_proto::ids::CallId;

use super::admission::{Gate, Readiness};
use super::call::{PendingCall, Stage};
use super::hook_runs::HookRuns;
use super::loads::{Availability, moved};
use super::resize::{self, Resize};
use super::submission::{CallKey, CallKind, Issuer, QueueClass};
use super::table::CallTable;
use crate::deadlock::{Event, GroupKey, Subject, VertexId, WaitGraph};

/// One rank's part of a call in flight.
struct Running {
    ended: VertexId,
    class: QueueClass,
}

struct GroupWaits<'a, P> {
    graph: &'a mut WaitGraph,
    group: GroupKey,
    table: &'a CallTable<P>,
    resize: Option<&'a Resize<P>>,
    hook_runs: &'a HookRuns,
    /// By rank, in the order in which they were sent.
    running: BTreeMap<usize, Vec<Running>>,
    /// The calls that are about to fail whatever their ranks do, each by [`first_sequence`].
    failing: BTreeSet<u64>,
}

/// The same for all chunks of a call.
fn first_sequence<P>(call: &PendingCall<P>) -> u64 {
    call.chunks.as_ref().map_or(call.sequence, |chunks| chunks.start)
}

pub(super) fn add<P: Clone + Default>(
    graph: &mut WaitGraph,
    name: &str,
    table: &CallTable<P>,
    resize: Option<&Resize<P>>,
    hook_runs: &HookRuns,
) {
    let group = graph.group(name);
    let failing = table.iter().filter(|call| call.is_failing()).map(first_sequence).collect();
    let mut waits = GroupWaits { graph, group, table, resize, hook_runs, running: BTreeMap::new(), failing };
    for key in table.admission.in_flight() {
        if let Some(id) = table.id_of(key) {
            waits.add_sent(key, id);
        }
    }
    waits.add_queued();
    if table.admission.loads.availability(0) == Availability::Hooks {
        let (serving, hooks) = (waits.graph.vertex(Event::Serving(group)), waits.hooks_ended(0));
        waits.graph.needs(serving, hooks);
    }
}

impl<P: Clone + Default> GroupWaits<'_, P> {
    fn ended(&mut self, key: CallKey) -> VertexId {
        self.graph.vertex(Event::Ended(self.group, self.table.get(key).sequence))
    }

    fn sent(&mut self, key: CallKey) -> VertexId {
        let call = self.table.get(key);
        let subject = Subject::Queued(self.group, call.submission.function.clone());
        self.graph.name(Event::Sent(self.group, call.sequence), subject)
    }

    /// Whoever has made the call waits for its end.
    fn add_call(&mut self, key: CallKey) -> VertexId {
        let (call, ended) = (self.table.get(key), self.ended(key));
        let waiter = match call.submission.issuer {
            Issuer::Client(call, _) => Some(Event::Answered(call)),
            Issuer::Hook(object) => Some(Event::HookEnded(object)),
            Issuer::Driver => None,
        };
        if let Some(waiter) =
            waiter.filter(|_| call.is_awaited() && !self.failing.contains(&first_sequence(call)))
        {
            self.graph.awaits(waiter, ended);
        }
        ended
    }

    /// A rank runs an exclusive call alone, and in its order.
    fn add_sent(&mut self, key: CallKey, id: CallId) {
        let (call, call_ended, group) = (self.table.get(key), self.add_call(key), self.group);
        let is_concurrent = call.submission.scheduling.concurrent.is_some();
        for rank in call.silent_ranks() {
            let function = call.submission.function.clone();
            let subject = Subject::Function { group, rank, function, is_from_hook: call.is_from_hook() };
            let ended = self.graph.name(Event::EndedOn(group, rank, id), subject);
            self.graph.needs(call_ended, [ended]);
            let earlier = self.running.entry(rank).or_default();
            let ahead = earlier.iter().rfind(|one| !matches!(one.class, QueueClass::Concurrent(..)));
            self.graph.needs(ended, ahead.map(|ahead| ahead.ended));
            if is_concurrent {
                let unblocked = self.graph.vertex(Event::Unblocked(group, rank));
                self.graph.needs(ended, [unblocked]);
            } else if earlier.is_empty() {
                let free = self.graph.vertex(Event::CurrentEnded(group, rank));
                self.graph.needs(free, [ended]);
            }
            earlier.push(Running { ended, class: call.submission.class() });
        }
    }

    /// Calls of one class leave the queue in their order, so only the first of each waits for anything else.
    fn add_queued(&mut self) {
        let (table, mut previous) = (self.table, None);
        for key in table.admission.queued() {
            let (class, ended, sent) =
                (table.get(key).submission.queue(), self.add_call(key), self.sent(key));
            self.graph.needs(ended, [sent]);
            let needed = match previous.replace((class, sent)) {
                Some((earlier_class, earlier)) if earlier_class == class => vec![earlier],
                _ => self.obstacles(table.get(key)),
            };
            self.graph.needs(sent, needed);
        }
        let heads = table.admission.heads_in_turn(table.calls());
        for (position, &(class, _, key)) in heads.iter().enumerate() {
            let sent = self.sent(key);
            for &(.., earlier) in &heads[..position] {
                let needed = match table.admission.readiness(table.get(earlier)) {
                    _ if class == QueueClass::Exclusive => self.sent(earlier),
                    Readiness::NoRoom => self.passable(earlier, &heads),
                    Readiness::Now(_) | Readiness::Held => continue,
                };
                self.graph.needs(sent, [needed]);
            }
        }
    }

    /// A call that lacks room holds up all later ones. But a concurrent call before it may yet go to its ranks, and
    /// then it waits for that one, and can be passed.
    fn passable(&mut self, key: CallKey, heads: &[(QueueClass, u64, CallKey)]) -> VertexId {
        let table = self.table;
        let before = heads.iter().map(|&(.., head)| head).take_while(|&head| head != key);
        let concurrent = before.filter(|&head| table.get(head).submission.scheduling.concurrent.is_some());
        let sent = concurrent.chain([key]).map(|key| self.sent(key)).collect();
        self.graph.any_of(sent)
    }

    /// All that must happen before the first call of a class can be sent.
    fn obstacles(&mut self, call: &PendingCall<P>) -> Vec<VertexId> {
        let (admission, submission) = (&self.table.admission, &call.submission);
        if !admission.may_pass(call) {
            return self.gate_opened();
        }
        let lacks_slot = admission.lacks_slot(call);
        if lacks_slot || admission.readiness(call) == Readiness::NoRoom {
            let mut in_the_way = admission.in_flight();
            if lacks_slot && submission.scheduling.any.is_none() {
                in_the_way.retain(|&key| {
                    call.silent_ranks().any(|rank| self.table.get(key).part_of(rank).is_some())
                });
            }
            let ends = Vec::from_iter(in_the_way.into_iter().map(|key| self.ended(key)));
            return vec![self.graph.any_of(ends)];
        }
        let Some(axis) = submission.scheduling.any else {
            return call.silent_ranks().flat_map(|rank| self.obstacles_on(rank, call)).collect();
        };
        let mut replicas = Vec::new();
        for coordinate in 0..axis.size {
            let ranks = call.silent_ranks().map(|rank| moved(axis, rank, coordinate));
            let obstacles = Vec::from_iter(ranks.flat_map(|rank| self.obstacles_on(rank, call)));
            replicas.push(self.graph.all_of(obstacles));
        }
        vec![self.graph.any_of(replicas)]
    }

    fn obstacles_on(&mut self, rank: usize, call: &PendingCall<P>) -> Vec<VertexId> {
        let (loads, submission) = (&self.table.admission.loads, &call.submission);
        if submission.kind == CallKind::Rebuild {
            return Vec::new();
        }
        // A drain gives up the starts that are under way, so that rank will not be back before it is over.
        if matches!(self.table.admission.gate, Gate::Draining(_)) && !loads.is_available_for(rank, submission)
        {
            return self.gate_opened();
        }
        if loads.availability(rank) == Availability::None {
            return self.states_taken_for(rank).unwrap_or_else(|| self.rebuilt(rank));
        }
        if !loads.is_available_for(rank, submission) {
            return self.hooks_ended(rank);
        }
        let running = self.running.get(&rank).map_or(&[][..], Vec::as_slice);
        let of = |is_meant: &dyn Fn(QueueClass) -> bool| {
            Vec::from_iter(running.iter().filter(|one| is_meant(one.class)).map(|one| one.ended))
        };
        match submission.scheduling.concurrent {
            Some(limit) => {
                let rivals = of(&|class| class == submission.class());
                if rivals.len() < limit { Vec::new() } else { vec![self.graph.any_of(rivals)] }
            }
            None if submission.scheduling.any.is_some() => of(&|_| true),
            None => of(&|class| matches!(class, QueueClass::Concurrent(..))),
        }
    }

    fn hooks_ended(&mut self, rank: usize) -> Vec<VertexId> {
        let objects = self.hook_runs.awaited_by(rank).iter();
        objects.map(|&object| self.graph.name(Event::HookEnded(object), Subject::Hook(self.group))).collect()
    }

    /// A rank that has done its own part still waits for the rest of its replica.
    fn rebuilt(&mut self, rank: usize) -> Vec<VertexId> {
        let table = self.table;
        let is_its_rebuild = |key: &CallKey| {
            table.get(*key).submission.kind == CallKind::Rebuild && table.get(*key).part_of(rank).is_some()
        };
        table.admission.in_flight().into_iter().filter(is_its_rebuild).map(|key| self.ended(key)).collect()
    }

    /// For a rank that a resize has added, and that takes no call before it has the others' states.
    fn states_taken_for(&mut self, rank: usize) -> Option<Vec<VertexId>> {
        let (table, resize) = (self.table, self.resize.filter(|resize| resize.is_adding(rank))?);
        let resize::Stage::Saving { calls, last, .. } = &resize.stage else { return None };
        let mut needed = Vec::new();
        for key in table.admission.in_flight().into_iter().chain(table.admission.queued()) {
            let call = table.get(key);
            let is_save =
                call.is_awaited() && !call.is_failing() && calls.iter().any(|(_, save)| *save == key);
            match call.stage {
                _ if is_save => needed.push(self.ended(key)),
                _ if !resize.waits_for(call, *last) => {}
                Stage::Queued => needed.push(self.sent(key)),
                Stage::Sent(_) | Stage::Over => needed.push(self.ended(key)),
            }
        }
        Some(needed)
    }

    /// For a call that a restart, a resize or a drain holds back.
    fn gate_opened(&mut self) -> Vec<VertexId> {
        let (table, admission) = (self.table, &self.table.admission);
        let is_in_the_way = |key: &CallKey| match (admission.gate, admission.fence) {
            (Gate::Open, Some(last)) => table.get(*key).sequence <= last,
            (Gate::Shut, _) => table.get(*key).submission.kind == CallKind::Rebuild,
            (Gate::Draining(_), _) => table.id_of(*key).is_some(),
            _ => false,
        };
        let keys = admission.in_flight().into_iter().chain(admission.queued()).filter(is_in_the_way);
        let mut needed = Vec::from_iter(keys.map(|key| self.ended(key)));
        if admission.gate == Gate::Shut && admission.loads.availability(0) == Availability::Hooks {
            needed.extend(self.hooks_ended(0));
        }
        needed
    }
}
