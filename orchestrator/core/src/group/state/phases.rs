//! How a group goes from one phase to the next.

use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, RankLocation, Report};
use rankwise_proto::messages::call::CollectiveScope;
use rankwise_proto::messages::worker::StopMode;

use super::{FAILED_SPAWN_GRACE, GroupState, Phase};
use crate::group::blame::overdue_warning;
use crate::group::io::{CallAction, ProcessAction, StartId};
use crate::group::loss::Loss;
use crate::group::restart::RestartPolicy;
use crate::group::starts::{Extent, Rebuilt};
use crate::group::submission::Submission;

impl<P: Clone + Default> GroupState<P> {
    pub(super) fn set_phase(&mut self, phase: Phase) -> Phase {
        self.table.admission.gate = phase.gate();
        let before = std::mem::replace(&mut self.phase, phase);
        if self.is_stopping() {
            self.starts.give_up_all(&mut self.table);
            self.stragglers.stop();
        }
        before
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
        if restart.is_none() {
            self.policy = RestartPolicy::new(self.settings.max_restarts);
            self.lost_nodes.clear();
        }
        self.set_phase(Phase::Starting);
        self.stragglers.schedule(now);
        self.starts.begin_group(now + restart.unwrap_or_default(), self.policy.used(), language);
        self.starts.launch_due(now, &mut self.actions);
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
        let scope = match self.settings.replicas {
            _ if ranks.len() == self.settings.world_size => CollectiveScope::All,
            Some(axis) if self.settings.has_mesh => CollectiveScope::Replicas(axis.index),
            _ => CollectiveScope::Few,
        };
        let rebuilds = self.objects.rebuilds(&ranks).into_iter().map(|call| Submission { scope, ..call });
        self.starts.on_launched(extent, rebuilds.collect());
    }

    /// Takes the steps that waited for calls to end.
    pub(super) fn advance(&mut self, now: Instant) {
        while self.starts.is_any_under_way()
            && let Some((extent, rebuilt)) = self.starts.advance(&mut self.table)
        {
            match rebuilt {
                Rebuilt::Whole => self.serve(now, extent),
                Rebuilt::Failed(start, cause) => {
                    let replica = extent.unwrap_or(0);
                    self.actions.push_back(ProcessAction::Explain { start, replica, cause: *cause });
                }
            }
        }
        self.close_lanes_if_drained();
    }

    fn serve(&mut self, now: Instant, extent: Extent) {
        if extent.is_some() {
            self.table.admission.loads.set_down(&self.settings.ranks_of(extent), false);
            self.table.epoch += 1;
        } else {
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
        let ranks = self.settings.ranks_of(None);
        self.table.admission.loads.set_down(&ranks, false);
        self.table.actions.push_back(CallAction::Disconnect(ranks));
        self.starts.forget_all();
        self.saving_replicas.clear();
        let may_miss_replies = std::mem::take(&mut self.has_remote_ranks);
        self.loss(&cause).after_stop(may_miss_replies);
        self.loss(&stopped).fail_orphans();
        self.actions.push_back(ProcessAction::StopEnded(result.map(drop)));
        self.start_if_needed(now, restart);
    }
}
