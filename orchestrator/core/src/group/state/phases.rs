//! How a group goes from one phase to the next.

use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, RankLocation, Report};
use rankwise_proto::messages::worker::StopMode;

use super::{FAILED_SPAWN_GRACE, GroupState, Phase};
use crate::group::blame::overdue_warning;
use crate::group::io::{CallAction, GroupSettings, ProcessAction, StartId};
use crate::group::loads::Availability;
use crate::group::loss::Loss;
use crate::group::resize::Resize;
use crate::group::restart::RestartPolicy;
use crate::group::starts::{Extent, Rebuilt};
use crate::group::submission::{CallKind, Submission};

/// The size that the processes of a start are to know. While replicas come or go, it depends on the replica.
fn size_for<P>(settings: &GroupSettings, resize: Option<&Resize<P>>, extent: Extent) -> usize {
    match (resize, extent) {
        (Some(resize), Some(replica)) => resize.size_for(replica * settings.replicas().stride),
        _ => settings.world_size,
    }
}

impl<P: Clone + Default> GroupState<P> {
    pub(super) fn set_phase(&mut self, phase: Phase) -> Phase {
        self.table.admission.gate = phase.gate();
        let before = std::mem::replace(&mut self.phase, phase);
        if self.is_stopping() {
            self.starts.give_up_all(&mut self.table);
            self.stragglers.stop();
            self.hangs.stop();
            if self.resize.is_some() {
                self.interrupt_resize(self.cause_of_stop());
            }
        }
        before
    }

    fn cause_of_stop(&self) -> Report {
        match (&self.phase, &self.signal) {
            (Phase::Interrupted { cause, .. }, _) => Report::clone(cause),
            (_, Some((cause, _))) => cause.clone(),
            (_, None) => self.objects.stopped(),
        }
    }

    pub(super) fn loss<'a>(&'a mut self, cause: &'a Report) -> Loss<'a, P> {
        Loss { table: &mut self.table, objects: &mut self.objects, cause }
    }

    pub(super) fn warn(&mut self, report: &Report) {
        self.actions.push_back(ProcessAction::Warn(report.to_string()));
    }

    pub(super) fn grace_up_to(&self, limit: Duration) -> Duration {
        self.settings.shutdown_grace.min(limit)
    }

    /// A start that is no restart has a new budget.
    pub(super) fn start_if_needed(&mut self, now: Instant, restart: Option<Duration>) {
        let (Phase::Idle, Some(language)) = (&self.phase, self.objects.language()) else { return };
        if restart.is_none() && !self.objects.have_state() {
            self.policy = RestartPolicy::new(self.settings.max_restarts);
            self.lost_nodes.clear();
        }
        self.set_phase(Phase::Starting);
        self.stragglers.schedule(now);
        self.hangs.schedule(now);
        self.starts.begin_group(now + restart.unwrap_or_default(), self.policy.count(), language);
        self.launch_due(now);
    }

    pub(super) fn launch_due(&mut self, now: Instant) {
        let world_size = |extent| size_for(&self.settings, self.resize.as_ref(), extent);
        self.starts.launch_due(now, world_size, &mut self.actions);
    }

    pub(super) fn on_started(
        &mut self,
        start: StartId,
        locations: Vec<(usize, RankLocation)>,
        is_remote: bool,
    ) {
        let Some(extent) = self.starts.launching(start) else { return };
        self.table.locations.extend(locations);
        self.has_remote_ranks |= is_remote;
        let ranks = self.settings.ranks_of(extent);
        let scope = self.settings.scope_of(ranks.len());
        let world_size = size_for(&self.settings, self.resize.as_ref(), extent);
        let rebuilds = self.rebuilds(&ranks, world_size).into_iter().map(|call| Submission { scope, ..call });
        self.starts.on_launched(extent, rebuilds.collect());
    }

    /// The calls that bring the live objects back on `ranks`, which ascend.
    fn rebuilds(&self, ranks: &[usize], world_size: usize) -> Vec<Submission<P>> {
        // Added replicas get their states later.
        if let Some(resize) = self.resize.as_ref().filter(|resize| resize.is_adding(ranks[0])) {
            return resize
                .first_objects
                .iter()
                .filter_map(|&id| self.objects.rebuild(id, ranks, world_size))
                .collect();
        }
        let mut calls = Vec::new();
        let mut objects = self.objects.live();
        if let Some(resize) = self.resize.as_ref().filter(|resize| resize.is_removing(ranks[0])) {
            objects.retain(|id| resize.first_objects.contains(id));
        }
        for id in objects {
            calls.extend(self.objects.rebuild(id, ranks, world_size));
            let carried = self.resize.as_ref().and_then(|resize| resize.state_for_restart(id));
            if let (Some(snapshot), Some(schema)) =
                (carried.or(self.objects.snapshot(id)), self.objects.schema(id))
            {
                calls.extend(snapshot.restore_call((id, schema), ranks, world_size, CallKind::Rebuild));
            }
        }
        calls
    }

    /// Takes the steps that waited for calls to end.
    pub(super) fn advance(&mut self, now: Instant) {
        while self.starts.is_any_under_way()
            && let Some(Rebuilt { start, extent, result }) = self.starts.advance(&mut self.table)
        {
            match result {
                Ok(()) => self.on_rebuilt(now, start, extent),
                Err(cause) => {
                    let replica = extent.unwrap_or(0);
                    self.actions.push_back(ProcessAction::Explain { start, replica, cause: *cause });
                }
            }
        }
        if self.resize.is_some() {
            self.advance_resize(now);
        }
        self.close_lanes_if_drained();
    }

    fn on_rebuilt(&mut self, now: Instant, start: StartId, extent: Extent) {
        if self.is_being_added(extent) {
            return self.starts.finish(extent);
        }
        self.table.epoch += u64::from(extent.is_some());
        if !self.run_hooks(start, &self.settings.ranks_of(extent)) {
            self.serve(now, extent);
        }
    }

    pub(super) fn is_being_added(&self, extent: Extent) -> bool {
        let (Some(resize), Some(replica)) = (&self.resize, extent) else { return false };
        resize.is_adding(replica * self.settings.replicas().stride)
    }

    /// Returns whether there are any. `ranks` then take their calls.
    pub(super) fn run_hooks(&mut self, start: StartId, ranks: &[usize]) -> bool {
        let objects = self.objects.hooked();
        if objects.is_empty() {
            return false;
        }
        self.table.admission.loads.set_availability(ranks, Availability::Hooks);
        self.table.admit();
        self.hook_runs.begin(start, ranks, &objects);
        self.actions.push_back(ProcessAction::RunHooks { start, objects });
        true
    }

    pub(super) fn serve(&mut self, now: Instant, extent: Extent) {
        self.starts.finish(extent);
        self.table.admission.loads.set_availability(&self.settings.ranks_of(extent), Availability::All);
        if extent.is_none() {
            self.set_phase(Phase::Serving);
        }
        self.policy.serving(now);
        self.table.admit();
    }

    pub(super) fn drain(&mut self) {
        self.set_phase(Phase::Draining { last: self.table.last_sequence() });
        self.actions
            .push_back(ProcessAction::Stop { mode: StopMode::Drain, grace: self.settings.shutdown_grace });
        self.table.admit();
        self.close_lanes_if_drained();
    }

    /// Only now may a rank exit: one that leaves early can strand a peer inside a collective.
    pub(super) fn close_lanes_if_drained(&mut self) {
        if let Phase::Draining { last } = self.phase
            && !self.table.admission.has_in_flight()
        {
            self.set_phase(Phase::Drained { last });
            self.table.actions.push_back(CallAction::CloseLanes);
        }
    }

    pub(super) fn interrupt(&mut self, cause: Report, grace: Duration, restart: Option<Duration>) {
        let before = self.set_phase(Phase::Interrupted { cause: Box::new(cause.clone()), grace, restart });
        let mut loss = self.loss(&cause);
        match before {
            _ if restart.is_some() => loss.before_restart(matches!(before, Phase::Serving)),
            Phase::Draining { last } => loss.give_up(Some(last)),
            _ => loss.give_up(None),
        }
    }

    pub(super) fn on_stopped(&mut self, now: Instant, result: Result<Vec<usize>, Box<Report>>) {
        if !self.is_stopping() {
            return;
        }
        self.lose_to_signal(now);
        let stopped = self.objects.stopped();
        let (cause, grace, restart) = match self.set_phase(Phase::Idle) {
            Phase::Interrupted { cause, grace, restart } => (*cause, grace, restart),
            _ => (stopped.clone(), self.settings.shutdown_grace, None),
        };
        // Ranks whose state was being thrown away had no time to save it, so their end is no news.
        let may_have_been_saving = restart.is_none() || grace == self.settings.shutdown_grace;
        let is_said = cause.kind == ErrorKind::Stopped && cause.rank.is_some();
        let given = if std::mem::take(&mut self.is_hurried) { Duration::ZERO } else { grace };
        if let Ok(overdue) = &result
            && may_have_been_saving
            && (grace > FAILED_SPAWN_GRACE || cause.kind == ErrorKind::Stopped)
            && !is_said
            && let Some(warning) = overdue_warning(&self.settings.name, overdue, given)
        {
            self.actions.push_back(ProcessAction::Warn(warning));
        }
        self.table.actions.push_back(CallAction::Disconnect(self.settings.ranks_of(None)));
        self.starts.forget_all();
        self.saving_replicas.clear();
        let may_miss_replies = std::mem::take(&mut self.has_remote_ranks);
        self.loss(&cause).after_stop(may_miss_replies);
        self.loss(&stopped).fail_orphans();
        // Before anything is admitted, or a hook's call would go to ranks that are gone.
        self.table.admission.loads.make_all_available();
        self.resize_while_idle();
        self.actions.push_back(ProcessAction::StopEnded(result.map(drop)));
        self.start_if_needed(now, restart);
    }
}
