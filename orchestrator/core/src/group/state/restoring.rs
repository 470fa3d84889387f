//! What the program can ask for its objects' states: to keep them, to go back to them, and to start afresh.

use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::ObjectId;
use rankwise_proto::messages::call::Action;

use super::{GroupState, Phase};
use crate::group::io::ProcessAction;
use crate::group::loads::Availability;
use crate::group::objects::StatefulObject;
use crate::group::snapshot::Snapshot;
use crate::group::submission::{CallKey, CallKind, Completed, Part, Submission};

impl<P: Clone + Default> GroupState<P> {
    /// Oldest first. Lost ones are among them.
    pub fn stateful_objects(&self) -> Vec<StatefulObject> {
        self.objects.stateful(false)
    }

    /// Whether its ranks have lost their state at any time.
    pub fn has_been_restarted(&self) -> bool {
        self.table.losses > 0
    }

    /// Whether [`Self::keep_snapshot`] may follow. The error must reach the caller, who then counts as told of it.
    pub fn check_snapshot(&mut self, object: ObjectId, taken: &Completed<P>) -> Result<(), Box<Report>> {
        let checked = self.objects.check_snapshot(object, taken.losses != self.table.losses);
        checked.map_err(|report| Box::new(report.in_group(&self.settings.name)))
    }

    /// `snapshot` is what the call `taken` has made.
    pub fn keep_snapshot(&mut self, object: ObjectId, taken: &Completed<P>, snapshot: Snapshot<P>) {
        self.objects.keep_snapshot(object, taken.sequence, snapshot);
    }

    /// The one that a restart would go back to.
    pub fn snapshot(&self, object: ObjectId) -> Result<Option<&Snapshot<P>>, Box<Report>> {
        self.check_present(object).map(|()| self.objects.snapshot(object))
    }

    /// From now on, a restart leaves the object as its constructor makes it.
    pub fn forget_snapshot(&mut self, object: ObjectId) -> Result<(), Box<Report>> {
        if !self.awaiting_resume().contains(&object) {
            self.check_present(object)?;
        }
        self.objects.forget_snapshot(object);
        Ok(())
    }

    /// The objects that were given up because a restart could not read their checkpoint. A resume has each forget
    /// its snapshot, and restarts it.
    pub fn awaiting_resume(&self) -> Vec<ObjectId> {
        self.objects.awaiting_resume()
    }

    /// Fails if an object has been given up, whether or not it has a `#[snapshot]`.
    pub fn check_none_lost(&self) -> Result<(), Box<Report>> {
        let named = |cause: &Report| Box::new(cause.clone().in_group(&self.settings.name));
        self.objects.first_loss().map(named).map_or(Ok(()), Err)
    }

    fn check_present(&self, object: ObjectId) -> Result<(), Box<Report>> {
        self.objects
            .absence(object)
            .map_or(Ok(()), |report| Err(Box::new(report.in_group(&self.settings.name))))
    }

    /// The call that takes all ranks to `snapshot`. The news of a restart does not hold it up, nor does a loss fail it.
    /// [`Self::confirm_restored`] must follow it.
    pub fn restore_call(
        &self,
        object: ObjectId,
        snapshot: &Snapshot<P>,
    ) -> Result<Submission<P>, Box<Report>> {
        self.check_present(object)?;
        let ranks = Vec::from_iter(0..self.world_size);
        let call = self.objects.schema(object).and_then(|schema| {
            snapshot.restore_call((object, schema), &ranks, self.world_size, CallKind::Retry)
        });
        call.ok_or_else(|| Box::new(Report::new(ErrorKind::Config, "the worker has no `#[restore]` method")))
    }

    /// A call to all ranks that runs no code of the user's, and so can always run again.
    pub fn own_call(
        &self,
        object: ObjectId,
        action: Action,
        name: &'static str,
        payloads: Vec<P>,
    ) -> Submission<P> {
        let mut payloads = payloads.into_iter();
        let part = |rank| Part { rank, payload: payloads.next().unwrap_or_default(), answer: true };
        let parts = (0..self.world_size).map(part).collect();
        Submission::plain(object, action, name.into(), CallKind::Retry, parts, self.world_size)
    }

    /// Returns whether the ranks are still as the call `restored` has left them. If so, no earlier restart is news to
    /// the object's callers, and `snapshot` becomes the one for later restarts.
    pub fn confirm_restored(
        &mut self,
        object: ObjectId,
        restored: &Completed<P>,
        snapshot: Option<Snapshot<P>>,
    ) -> bool {
        if restored.losses != self.table.losses {
            return false;
        }
        self.objects.settle_notice(object);
        if let Some(snapshot) = snapshot {
            self.objects.keep_snapshot(object, restored.sequence, snapshot);
        }
        true
    }

    /// A call that ends when the ranks that are being restarted serve again. `None` if there are none.
    pub fn ping_restarting_ranks(&self) -> Option<Submission<P>> {
        let mut ping = self.own_call(*self.objects.live().first()?, Action::Ping, "resume", Vec::new());
        let serves = |rank| {
            matches!(self.phase, Phase::Serving)
                && self.table.admission.loads.availability(rank) == Availability::All
        };
        ping.parts.retain(|part| !serves(part.rank));
        (!ping.parts.is_empty()).then_some(ping)
    }

    /// The program has gone back to a point of its own choice. So a restart is no news for objects that keep no state.
    pub fn settle_stateless(&mut self) {
        let stateful = self.objects.stateful(true);
        for id in self.objects.live().into_iter().filter(|id| stateful.iter().all(|object| object.id != *id))
        {
            self.objects.settle_notice(id);
        }
    }

    /// From now on, each restart of this object is followed by [`ProcessAction::RunHooks`].
    pub fn add_hook(&mut self, object: ObjectId) {
        self.objects.add_hook(object);
    }

    /// Replaces all processes, whatever the budget says, and even if `object` has been given up.
    /// Gives a call that ends when the new ones serve.
    pub fn restart(&mut self, now: Instant, object: ObjectId) -> CallKey {
        self.objects.revive(object, self.language());
        if self.objects.is_live(object) {
            self.replace_processes(now);
        }
        let ping = self.own_call(object, Action::Ping, "restart", Vec::new());
        let key = self.submit(ping);
        self.advance(now);
        key
    }

    fn replace_processes(&mut self, now: Instant) {
        let cause = Report::new(ErrorKind::WorkerLost, "was ended, because the program restarted its group");
        let rank = self.table.busy_ranks().first().copied().unwrap_or(0);
        let cause = cause.in_group(&self.settings.name).on_rank(rank);
        // The states that a resize is carrying over are later than the snapshot.
        if self.resize.as_mut().is_some_and(|resize| resize.take_back_states()) {
            self.loss(&cause).before_restart(true);
        }
        match &mut self.phase {
            Phase::Idle => {
                self.policy.request();
                self.start_if_needed(now, Some(Duration::ZERO));
            }
            Phase::Starting | Phase::Serving => {
                self.policy.request();
                self.actions.push_back(ProcessAction::RecordFailure(cause.clone()));
                self.stop_for_restart(cause, Duration::ZERO);
            }
            Phase::Interrupted { restart: restart @ None, .. } => {
                *restart = Some(Duration::ZERO);
                self.policy.request();
            }
            // New processes follow these anyway, unless a signal has ended the group for good.
            Phase::Draining { .. } | Phase::Drained { .. } if self.signal.is_none() => self.policy.request(),
            Phase::Interrupted { .. } | Phase::Draining { .. } | Phase::Drained { .. } => {}
        }
    }
}

#[cfg(test)]
mod tests;
