//! What the gateway and the search for deadlocks ask of a group.

use std::sync::Arc;

use rankwise_proto::error::Report;
use rankwise_proto::ids::{ClientCall, ClientId, ObjectId};
use rankwise_proto::schema::{Name, WorkerSchema};

use super::super::admission::Readiness;
use super::super::call::Stage;
use super::super::io::StartId;
use super::super::submission::{CallKey, Issuer};
use super::super::waits;
use super::GroupState;
use crate::deadlock::WaitGraph;

/// A client's call that has no outcome yet.
#[derive(Debug, PartialEq, Eq)]
pub struct HeldCall {
    pub call: ClientCall,
    pub function: Name,
    /// The first that has it and has not answered. For one that is queued, that of the oldest call in flight.
    pub rank: usize,
}

impl<P: Clone + Default> GroupState<P> {
    /// A spawn's type and its roles here, until it is stopped.
    pub fn describe(&self, object: ObjectId) -> Option<(Arc<WorkerSchema>, Vec<String>)> {
        Some((self.objects.schema(object)?.clone(), self.objects.roles(object)?.to_vec()))
    }

    /// For one whose connection has ended. Its calls must have been abandoned.
    pub fn forget_client(&mut self, client: ClientId) {
        self.objects.remove_client(client);
    }

    /// Those that ranks have come first, oldest first.
    pub fn held_calls(&self) -> Vec<HeldCall> {
        let in_flight = self.table.admission.in_flight();
        let oldest = in_flight.first().and_then(|&key| self.table.get(key).silent_ranks().next());
        let held = |key| {
            let pending = self.table.get(key);
            let Issuer::Client(call, _) = pending.submission.issuer else { return None };
            let own = pending.silent_ranks().next();
            let rank = if pending.stage == Stage::Queued { oldest.or(own) } else { own }?;
            pending.is_awaited().then(|| HeldCall {
                call,
                function: pending.submission.function.clone(),
                rank,
            })
        };
        in_flight.iter().copied().chain(self.table.admission.queued()).filter_map(held).collect()
    }

    /// Whether it has a call for another than the driver's own program, and so may be part of a circle.
    pub fn has_nested_calls(&self) -> bool {
        self.table.iter().any(|call| call.submission.issuer != Issuer::Driver && call.is_awaited())
    }

    /// Whether ranks have the call, and another call or a resize waits that might go if they did not.
    pub fn holds_up_others(&self, key: CallKey) -> bool {
        let call = self.table.get(key);
        let is_behind = |other: CallKey| {
            other != key && call.silent_ranks().any(|rank| self.table.get(other).part_of(rank).is_some())
        };
        let is_exclusive = call.submission.scheduling.concurrent.is_none();
        let admission = &self.table.admission;
        let needs_its_place = |key: CallKey| {
            let other = self.table.get(key);
            let excludes = is_exclusive
                || other.submission.scheduling.concurrent.is_none()
                || other.submission.class() == call.submission.class();
            let wants_its_rank = other.submission.scheduling.any.is_some() || is_behind(key);
            (excludes && wants_its_rank)
                || admission.lacks_slot(other)
                || admission.readiness(other) == Readiness::NoRoom
        };
        self.table.id_of(key).is_some()
            && (admission.queued().into_iter().any(needs_its_place)
                || self.resize.is_some()
                || is_exclusive && admission.in_flight().into_iter().any(is_behind))
    }

    /// One of the objects of [`RunHooks`](crate::group::ProcessAction::RunHooks) is through. Its hook may now run for
    /// another start, which the ranks of this one do not wait for.
    pub fn on_hook_ended(&mut self, start: StartId, object: ObjectId) {
        self.hook_runs.end(start, object);
    }

    /// Says what each pending call waits for.
    pub fn add_waits(&self, graph: &mut WaitGraph) {
        waits::add(graph, &self.settings.name, &self.table, self.resize.as_ref(), &self.hook_runs);
    }

    /// Fails the call that a [`Circle`](crate::deadlock::Circle) names, unless it has an outcome by now.
    pub fn break_circle(&mut self, sequence: u64, report: Report) {
        let mut keys = self.table.admission.in_flight().into_iter().chain(self.table.admission.queued());
        if let Some(key) = keys.find(|&key| self.table.get(key).sequence == sequence) {
            self.table.complete(key, Err(report), None);
            self.table.admit();
            self.close_lanes_if_drained();
        }
    }
}

#[cfg(test)]
mod tests;
