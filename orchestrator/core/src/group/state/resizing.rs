//! The steps of a [`Resize`].

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::messages::call::Action;
use rankwise_proto::messages::worker::StopMode;

use super::{GroupState, Phase, RESTART_GRACE};
use crate::group::call;
use crate::group::io::{CallAction, ProcessAction, StartId};
use crate::group::loads::Availability;
use crate::group::rebuilds::Rebuilds;
use crate::group::resize::{Resize, Stage, Way};
use crate::group::snapshot::{Snapshot, snapshot_call};
use crate::group::submission::{CallKind, Part, Submission};

/// Whether a step was taken, so that another may be due.
type Step = Result<bool, Box<Report>>;

impl<P: Clone + Default> GroupState<P> {
    /// Begins to change the size to one that the mesh allows, and whose ranks all have a place.
    /// [`ProcessAction::ResizeEnded`] follows, and no other resize may begin before it.
    pub fn resize(&mut self, now: Instant, world_size: usize) {
        self.table.admission.loads.make_room_for(world_size);
        self.resize = Some(Resize::new(self.world_size, world_size));
        self.advance(now);
    }

    pub(super) fn advance_resize(&mut self, now: Instant) {
        while let Some(mut resize) = self.resize.take() {
            if self.is_over(&resize) {
                self.take_size(resize.final_size());
                return self
                    .actions
                    .push_back(ProcessAction::ResizeEnded(resize.failure.map_or(Ok(()), Err)));
            }
            let step = self.step(now, &mut resize);
            self.resize = Some(resize);
            match step {
                Ok(true) => {}
                Ok(false) => return,
                Err(failure) => self.give_up_resize(now, failure),
            }
        }
    }

    fn is_over(&self, resize: &Resize<P>) -> bool {
        match &resize.stage {
            Stage::Stopping(replicas) => replicas.is_empty(),
            Stage::Restarting => matches!(self.phase, Phase::Serving | Phase::Idle),
            _ => false,
        }
    }

    fn step(&mut self, now: Instant, resize: &mut Resize<P>) -> Step {
        let is_settled = matches!(self.phase, Phase::Serving) && !self.starts.is_any_under_way();
        match &mut resize.stage {
            Stage::Waiting if matches!(self.phase, Phase::Idle) => {
                resize.choose_way(&self.settings, &self.objects.stateful(true))?;
                self.check_parts(resize)?;
                resize.stage = Stage::Stopping(BTreeSet::new());
            }
            Stage::Waiting if is_settled => self.prepare(now, resize)?,
            Stage::Preparing if is_settled && !self.has_call_to_run_again() => {
                resize.stage = Stage::Switching;
                self.actions.push_back(ProcessAction::PauseCutting);
            }
            Stage::Saving { .. } => return self.take_states(resize),
            Stage::CatchingUp(rebuilds) => {
                let Some(result) = rebuilds.advance(&mut self.table) else { return Ok(false) };
                result?;
                self.table.epoch += 1;
                let start = self.starts.latest_of(self.settings.replicas().coordinate(resize.from));
                match start.filter(|&start| self.run_hooks(start, &resize.changing_ranks())) {
                    Some(start) => resize.stage = Stage::RunningHooks(start),
                    None => self.admit_replicas(resize),
                }
            }
            Stage::Draining if is_settled && !self.has_calls_for_more_than(resize.to) => {
                self.stop_replicas(resize, StopMode::Drain, self.settings.shutdown_grace);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Such a call would be sent again after the states were taken, and what it did would not be carried over.
    fn has_call_to_run_again(&self) -> bool {
        self.table.iter().any(|call| {
            matches!(call.stage, call::Stage::Sent(_))
                && call.replies.lost_a_rank
                && call.submission.kind == CallKind::Retry
        })
    }

    fn prepare(&mut self, now: Instant, resize: &mut Resize<P>) -> Result<(), Box<Report>> {
        resize.way = resize.choose_way(&self.settings, &self.objects.stateful(true))?;
        resize.stage = Stage::Preparing;
        if resize.way == Way::AddReplicas {
            resize.first_objects = self.objects.live();
            self.settings.world_size = resize.to;
            self.table.admission.loads.set_availability(&resize.changing_ranks(), Availability::None);
            for replica in self.changing_replicas(resize) {
                self.starts.add_replica(now, replica, self.policy.count());
            }
            self.starts.launch_due(now, |_| resize.to, &mut self.actions);
        }
        Ok(())
    }

    fn changing_replicas(&self, resize: &Resize<P>) -> BTreeSet<usize> {
        let axis = self.settings.replicas();
        resize.changing_ranks().into_iter().map(|rank| axis.coordinate(rank)).collect()
    }

    /// The switch.
    pub(super) fn on_cutting_paused(&mut self, now: Instant) {
        let objects = self.objects.stateful(true);
        let is_early = self.starts.is_any_under_way() || self.has_call_to_run_again();
        let Some(resize) = self.resize.as_mut().filter(|resize| matches!(resize.stage, Stage::Switching))
        else {
            return;
        };
        if is_early {
            resize.stage = Stage::Preparing;
            return;
        }
        match resize.choose_way(&self.settings, &objects) {
            Ok(Way::Restart) if resize.way != Way::Restart => {
                let problem = "a worker with a sharded state was spawned meanwhile; resize again";
                return self.give_up_resize(now, Box::new(Report::new(ErrorKind::Config, problem)));
            }
            Ok(_) => {}
            Err(failure) => return self.give_up_resize(now, failure),
        }
        self.world_size = resize.to;
        self.table.sizes = [resize.from, resize.to];
        if resize.way != Way::Restart {
            self.table.set_choice(resize.to);
        }
        if resize.way == Way::RemoveReplicas {
            resize.first_objects = self.objects.ids();
            resize.stage = Stage::Draining;
            return;
        }
        let mut calls = Vec::new();
        for object in objects {
            if self.objects.absence(object.id).is_some() {
                continue;
            }
            // If the new processes fail, these states are cut for the old size.
            self.objects.spread_notice(&object, resize.to.max(resize.from));
            let Some(call) = snapshot_call(object.id, &object.schema, resize.from, None) else { continue };
            // As a retry, it neither is refused for the news of a restart nor takes that from the callers.
            let key = self.table.insert(Submission { kind: CallKind::Retry, ..call });
            self.table.offer(key);
            calls.push((object, key));
        }
        let last = self.table.last_sequence();
        self.table.admission.fence = (resize.way == Way::Restart).then_some(last);
        resize.stage = Stage::Saving { calls, last, losses: self.table.losses };
    }

    fn take_states(&mut self, resize: &mut Resize<P>) -> Step {
        let Stage::Saving { last, losses, .. } = resize.stage else { return Ok(false) };
        if losses != self.table.losses {
            let problem = "a replica was lost while the states were being taken; resize again";
            return Err(Box::new(Report::new(ErrorKind::WorkerLost, problem)));
        }
        if self.table.iter().any(|call| resize.waits_for(call, last)) {
            return Ok(false);
        }
        let Stage::Saving { calls, .. } = &mut resize.stage else { return Ok(false) };
        // Only now is it known which objects were built, and so whose failure to give a state matters.
        while let Some((_, key)) = calls.last() {
            let Some((outcome, _)) = self.table.take_outcome(*key) else { return Ok(false) };
            if let Some((object, _)) = calls.pop().filter(|(object, _)| self.objects.is_live(object.id)) {
                resize.states.insert(
                    object.id,
                    Snapshot::in_memory(self.codec.clone(), object.layout, outcome?.results),
                );
            }
        }
        self.check_parts(resize)?;
        if resize.way == Way::AddReplicas {
            resize.stage = Stage::CatchingUp(Rebuilds::new(self.catch_up_calls(resize)));
            return Ok(true);
        }
        resize.stage = Stage::Restarting;
        self.policy.request();
        let cause = Box::new(Report::new(ErrorKind::Restarted, "was replaced by a resize"));
        let grace = self.settings.shutdown_grace;
        self.set_phase(Phase::Interrupted { cause, grace, restart: Some(Duration::ZERO) });
        self.table.actions.push_back(CallAction::CloseLanes);
        self.actions.push_back(ProcessAction::Stop { mode: StopMode::Drain, grace });
        Ok(true)
    }

    /// A rank that has fewer peers gets more of the shards, now or at a later restart.
    fn check_parts(&self, resize: &Resize<P>) -> Result<(), Box<Report>> {
        for object in self.objects.stateful(false) {
            let snapshots = resize.states.get(&object.id).into_iter().chain(self.objects.snapshot(object.id));
            let largest = snapshots.map(|snapshot| snapshot.largest_part(resize.to)).max().unwrap_or(0);
            if largest > self.settings.max_message {
                let what = format!("one rank's state of `{}` would take", object.schema.name);
                let Failure { kind, message, .. } =
                    Failure::too_large(&what, largest, self.settings.max_message);
                return Err(Box::new(Report::new(kind, message)));
            }
        }
        Ok(())
    }

    fn catch_up_calls(&self, resize: &Resize<P>) -> Vec<Submission<P>> {
        let (ranks, to) = (resize.changing_ranks(), resize.to);
        let mut calls = Vec::new();
        for &id in resize.first_objects.iter().filter(|id| !self.objects.contains(**id)) {
            let parts = Part::for_ranks(ranks.iter().copied(), &P::default(), false);
            calls.push(Submission::plain(id, Action::Destroy, "drop".into(), CallKind::Rebuild, parts, to));
        }
        for id in self.objects.live() {
            if !resize.first_objects.contains(&id) {
                calls.extend(self.objects.rebuild(id, &ranks, to));
            }
            if let (Some(state), Some(schema)) = (resize.states.get(&id), self.objects.schema(id)) {
                calls.extend(state.restore_call((id, schema), &ranks, to, CallKind::Rebuild));
            }
        }
        let scope = self.settings.scope_of(ranks.len());
        calls.into_iter().map(|call| Submission { scope, ..call }).collect()
    }

    /// Returns whether they were the hooks of added replicas.
    pub(super) fn on_hooks_of_resize(
        &mut self,
        now: Instant,
        start: StartId,
        result: &Result<(), String>,
    ) -> bool {
        let is_awaited =
            |resize: &mut Resize<P>| matches!(resize.stage, Stage::RunningHooks(own) if own == start);
        let Some(mut resize) = self.resize.take_if(is_awaited) else { return false };
        if result.is_ok() {
            self.admit_replicas(&mut resize);
        }
        self.resize = Some(resize);
        if let Err(problem) = result {
            let failure = Report::new(ErrorKind::Spawn, format!("`on_restart` failed: {problem}"));
            self.give_up_resize(now, Box::new(failure));
        }
        true
    }

    fn admit_replicas(&mut self, resize: &mut Resize<P>) {
        self.table.admission.loads.set_availability(&resize.changing_ranks(), Availability::All);
        resize.stage = Stage::Stopping(BTreeSet::new());
    }

    fn has_calls_for_more_than(&self, world_size: usize) -> bool {
        self.table.iter().any(|call| match call.stage {
            call::Stage::Queued => call.submission.world_size != world_size,
            call::Stage::Sent(_) if call.submission.scheduling.suits_any_size => {
                call.submission.parts.iter().any(|part| part.rank >= world_size)
            }
            call::Stage::Sent(_) => call.submission.world_size != world_size,
            call::Stage::Over => false,
        })
    }

    fn stop_replicas(&mut self, resize: &mut Resize<P>, mode: StopMode, grace: Duration) {
        let mut stopping = BTreeSet::new();
        for replica in self.changing_replicas(resize) {
            let Some(start) = self.starts.latest_of(replica) else { continue };
            self.starts.remove_replica(replica, &mut self.table);
            self.actions.push_back(ProcessAction::StopReplica { start, replica, mode, grace });
            stopping.insert((start, replica));
        }
        self.table.admission.loads.set_availability(&resize.changing_ranks(), Availability::None);
        self.table.actions.push_back(CallAction::Disconnect(resize.changing_ranks()));
        resize.stage = Stage::Stopping(stopping);
    }

    pub(super) fn on_replica_removed(&mut self, start: StartId, replica: usize) {
        if let Some(Resize { stage: Stage::Stopping(replicas), .. }) = &mut self.resize {
            replicas.remove(&(start, replica));
        }
    }

    /// From now on calls are cut for this size, and those that were cut for another and have not been sent fail.
    fn cut_calls_for(&mut self, world_size: usize) {
        self.world_size = world_size;
        self.table.admission.fence = None;
        self.table.fit_queued(world_size);
    }

    fn take_size(&mut self, world_size: usize) {
        self.settings.world_size = world_size;
        self.cut_calls_for(world_size);
        self.table.admit();
    }

    /// Gives up the resize's own calls.
    fn leave_stage(&mut self, resize: &mut Resize<P>, next: Stage<P>) {
        match std::mem::replace(&mut resize.stage, next) {
            Stage::Saving { calls, .. } => calls.into_iter().for_each(|(_, key)| self.table.abandon(key)),
            Stage::CatchingUp(rebuilds) => rebuilds.give_up(&mut self.table),
            _ => {}
        }
    }

    /// The old ranks serve on, and the added ones are stopped.
    pub(super) fn give_up_resize(&mut self, now: Instant, failure: Box<Report>) {
        let Some(mut resize) = self.resize.take() else { return };
        self.leave_stage(&mut resize, Stage::Stopping(BTreeSet::new()));
        self.cut_calls_for(resize.from);
        if resize.way == Way::AddReplicas {
            for key in self.table.admission.in_flight() {
                let call = &self.table.get(key).submission;
                if call.kind != CallKind::Rebuild && call.parts.iter().any(|part| resize.is_adding(part.rank))
                {
                    self.table.complete(
                        key,
                        Err(Report { kind: ErrorKind::WorkerLost, ..*failure.clone() }),
                        None,
                    );
                }
            }
            self.stop_replicas(&mut resize, StopMode::Abandon, self.grace_up_to(RESTART_GRACE));
            self.loss(&failure).of_replica(now, &resize.changing_ranks());
        }
        resize.failure = Some(failure);
        self.resize = Some(resize);
    }

    /// The processes of the new size have failed before they served. Those of the old size are started in their place.
    pub(super) fn restart_at_old_size(&mut self, cause: Report) {
        let Some(resize) = &mut self.resize else { return };
        resize.failure = Some(Box::new(cause.clone()));
        let from = resize.from;
        self.policy.request();
        self.stop_for_restart(cause, Duration::ZERO);
        self.cut_calls_for(from);
    }

    /// All processes are being ended, for `cause`.
    pub(super) fn interrupt_resize(&mut self, cause: Report) {
        let is_hit = |resize: &mut Resize<P>| {
            !matches!(resize.stage, Stage::Waiting | Stage::Restarting | Stage::Interrupted)
        };
        let Some(mut resize) = self.resize.take_if(is_hit) else { return };
        let is_decided = matches!(resize.stage, Stage::Draining | Stage::Stopping(_));
        self.leave_stage(&mut resize, Stage::Interrupted);
        if !is_decided {
            resize.failure = Some(Box::new(cause));
            self.cut_calls_for(resize.from);
        }
        self.resize = Some(resize);
    }

    /// All processes are gone, so the next can be of any number.
    pub(super) fn resize_while_idle(&mut self) {
        let Some(resize) = self.resize.as_mut().filter(|resize| !matches!(resize.stage, Stage::Waiting))
        else {
            return;
        };
        if matches!(resize.stage, Stage::Interrupted) {
            resize.stage = Stage::Stopping(BTreeSet::new());
        }
        let world_size = resize.final_size();
        self.take_size(world_size);
    }
}

#[cfg(test)]
mod tests;
