//! What each of a group's pending calls waits for. It follows `admission`, and leaves out whatever time alone resolves.

use std::collections::BTreeMap;

use rankwise_proto::ids::{CallId, ObjectId};

use super::admission::{Gate, Readiness};
use super::call::PendingCall;
use super::loads::{Availability, moved};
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
    /// By rank, in the order in which they were sent.
    running: BTreeMap<usize, Vec<Running>>,
    /// When the hooks that restarted ranks wait for have ended.
    hooks: Vec<VertexId>,
}

/// `hooked` are the group's objects that have an `on_restart` hook.
pub(super) fn add<P: Clone + Default>(
    graph: &mut WaitGraph,
    name: &str,
    table: &CallTable<P>,
    hooked: &[ObjectId],
) {
    let group = graph.group(name);
    let hooks =
        hooked.iter().map(|&object| graph.name(Event::HookEnded(object), Subject::Hook(group))).collect();
    let mut waits = GroupWaits { graph, group, table, running: BTreeMap::new(), hooks };
    for key in table.admission.in_flight() {
        if let Some(id) = table.id_of(key) {
            waits.add_sent(key, id);
        }
    }
    waits.add_queued();
    if table.admission.loads.availability(0) == Availability::Hooks {
        let serving = waits.graph.vertex(Event::Serving(group));
        waits.graph.needs(serving, waits.hooks);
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
        if let Some(waiter) = waiter.filter(|_| call.is_awaited()) {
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
                if class == QueueClass::Exclusive
                    || table.admission.readiness(table.get(earlier)) == Readiness::NoRoom
                {
                    let earlier = self.sent(earlier);
                    self.graph.needs(sent, [earlier]);
                }
            }
        }
    }

    /// All that must happen before the first call of a class can be sent.
    fn obstacles(&mut self, call: &PendingCall<P>) -> Vec<VertexId> {
        let (admission, submission) = (&self.table.admission, &call.submission);
        if !admission.may_pass(call) {
            return self.gate_opened();
        }
        let is_full = admission.readiness(call) == Readiness::NoRoom;
        if is_full || admission.lacks_slot(call) {
            let ends = Vec::from_iter(admission.in_flight().into_iter().map(|key| self.ended(key)));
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
        let running = self.running.get(&rank).map_or(&[][..], Vec::as_slice);
        let of = |is_meant: &dyn Fn(QueueClass) -> bool| {
            Vec::from_iter(running.iter().filter(|one| is_meant(one.class)).map(|one| one.ended))
        };
        match submission.scheduling.concurrent {
            _ if submission.kind == CallKind::Rebuild => Vec::new(),
            _ if loads.availability(rank) == Availability::None => of(&|class| class == QueueClass::Rebuild),
            _ if !loads.is_available_for(rank, submission) => self.hooks.clone(),
            Some(limit) => {
                let rivals = of(&|class| class == submission.class());
                if rivals.len() < limit { Vec::new() } else { vec![self.graph.any_of(rivals)] }
            }
            None if submission.scheduling.any.is_some() => of(&|_| true),
            None => of(&|class| matches!(class, QueueClass::Concurrent(..))),
        }
    }

    /// For a call that a restart or a resize holds back.
    fn gate_opened(&mut self) -> Vec<VertexId> {
        let (table, admission) = (self.table, &self.table.admission);
        let is_in_the_way = |key: &CallKey| match (admission.gate, admission.fence) {
            (Gate::Open, Some(last)) => table.get(*key).sequence <= last,
            (Gate::Shut, _) => table.get(*key).submission.kind == CallKind::Rebuild,
            _ => false,
        };
        let keys = admission.in_flight().into_iter().chain(admission.queued()).filter(is_in_the_way);
        let mut needed = Vec::from_iter(keys.map(|key| self.ended(key)));
        if admission.gate == Gate::Shut && admission.loads.availability(0) == Availability::Hooks {
            needed.extend(&self.hooks);
        }
        needed
    }
}
