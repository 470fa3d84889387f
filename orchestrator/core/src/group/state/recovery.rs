//! What a group does about a lost or signalled rank: it restarts a replica, restarts whole, or gives up.

use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, Report, list_of};
use rankwise_proto::ids::CallId;
use rankwise_proto::messages::worker::StopMode;

use super::{FAILED_SPAWN_GRACE, GroupState, Phase, RESTART_GRACE};
use crate::group::io::{CallAction, ProcessAction, Reach, StartId};
use crate::group::loads::Availability;
use crate::group::resize::Resize;
use crate::group::starts::Extent;

/// Losses on one node that come within this time are one fault.
const ONE_FAULT: Duration = Duration::from_secs(60);

impl<P: Clone + Default> GroupState<P> {
    pub(super) fn on_lost(
        &mut self,
        now: Instant,
        (start, replica): (StartId, usize),
        mut cause: Report,
        reach: Reach,
    ) {
        if !self.starts.is_current(start, replica) {
            return;
        }
        let lacks_checkpoint = cause.kind == ErrorKind::Checkpoint;
        if lacks_checkpoint {
            cause.kind = ErrorKind::WorkerLost;
        }
        match self.phase {
            Phase::Starting | Phase::Serving => {}
            Phase::Draining { .. } => return self.lose_while_draining(now, cause),
            // Ranks are meant to exit now, and whatever comes after a loss follows from it.
            Phase::Drained { .. } | Phase::Interrupted { .. } | Phase::Idle => return,
        }
        if self.is_being_added(Some(replica)) {
            return self.give_up_resize(now, Box::new(cause));
        }
        if reach != Reach::Cluster && self.is_trying_new_size() {
            return self.restart_at_old_size(cause);
        }
        // Another try would read the same files. It is worth it only while other replicas serve.
        if lacks_checkpoint && !self.restarts_replicas() {
            return self.await_resume(cause);
        }
        match self.count_loss(now, Some(start), cause, reach) {
            (cause, Some(pause)) if self.restarts_replicas() => {
                self.lose_replica(now, (start, replica), cause, (pause, StopMode::Abandon))
            }
            (cause, None) if lacks_checkpoint => self.await_resume(cause),
            (cause, restart) => self.lose_group(cause, restart),
        }
    }

    fn await_resume(&mut self, cause: Report) {
        let live = self.objects.live();
        self.lose_group(
            cause.note("`resume` brings the group back, from the latest checkpoint that is whole"),
            None,
        );
        self.objects.await_resume(&live);
    }

    fn is_trying_new_size(&self) -> bool {
        self.resize.as_ref().is_some_and(Resize::is_trying_restart) && self.objects.have_state()
    }

    pub(super) fn on_unplaceable(&mut self, now: Instant, start: StartId, cause: Report) {
        match self.starts.launching(start) {
            Some(extent) if self.is_being_added(extent) => self.give_up_resize(now, Box::new(cause)),
            Some(_) if self.is_trying_new_size() => self.restart_at_old_size(cause),
            Some(_) => self.lose_group(cause, None),
            None => {}
        }
    }

    /// A hook that fails has failed the restart.
    pub(super) fn on_hooks_ran(&mut self, now: Instant, start: StartId, result: Result<(), String>) {
        if self.on_hooks_of_resize(now, start, &result) {
            return;
        }
        let Some(extent) = self.starts.rebuilt(start) else { return };
        let Err(problem) = result else { return self.serve(now, extent) };
        let message = format!("could not be restarted, because `on_restart` failed: {problem}");
        let rank = self.settings.ranks_of(extent)[0];
        let cause = Report::new(ErrorKind::WorkerLost, message).in_group(&self.settings.name).on_rank(rank);
        self.on_lost(now, (start, extent.unwrap_or(0)), cause, Reach::Rank);
    }

    /// Unless the call has ended meanwhile, or its rank has been replaced.
    pub(super) fn on_hung(&mut self, now: Instant, call: CallId, cause: Report) {
        let Some(last_start) = self.hangs.take_report(call) else { return };
        let Some(rank) = cause.rank.filter(|&rank| rank < self.settings.world_size) else { return };
        let replica = self.settings.replicas().coordinate(rank);
        if self.table.admission.key_of(call).is_some()
            && self.table.admission.loads.availability(rank) != Availability::None
            && let Some(start) = self.starts.latest_of(replica).filter(|&start| start <= last_start)
        {
            self.on_lost(now, (start, replica), cause, Reach::Rank);
        }
    }

    /// Ranks that serve get the whole grace: a replica's alone if it can be restarted, and else the whole group's.
    pub(super) fn on_signalled(
        &mut self,
        now: Instant,
        (start, replica): (StartId, usize),
        cause: Report,
        reach: Reach,
    ) {
        if !self.starts.is_current(start, replica) || self.is_stopping() {
            return;
        }
        if !matches!(self.phase, Phase::Serving) || self.is_being_added(Some(replica)) {
            return self.on_lost(now, (start, replica), cause, reach);
        }
        if self.restarts_replicas()
            && let (cause, Some(pause)) = self.count_loss(now, Some(start), cause.clone(), reach)
        {
            self.saving_replicas.insert((start, replica));
            return self.lose_replica(now, (start, replica), cause, (pause, StopMode::Drain));
        }
        self.table.stop_cause = Some(cause.clone());
        self.signal = Some((cause, reach));
        self.cancel_open_ended(None);
        self.drain();
    }

    /// After a signal, objects are dropped as their processes exit, when no call is left that could fail.
    pub(super) fn on_crashed(&mut self, (start, replica): (StartId, usize), cause: Report) {
        let is_group_saving = matches!(self.phase, Phase::Drained { .. })
            && self.signal.is_some()
            && self.starts.is_current(start, replica);
        if is_group_saving || self.saving_replicas.contains(&(start, replica)) {
            self.warn(&cause.note("it was being stopped for a signal, and may not have finished saving"));
        }
    }

    fn restarts_replicas(&self) -> bool {
        self.settings.restarts_replicas && matches!(self.phase, Phase::Serving)
    }

    /// Charges the loss of processes of `start` to the budget. Gives the pause before the restart, if there is one.
    fn count_loss(
        &mut self,
        now: Instant,
        start: Option<StartId>,
        mut cause: Report,
        reach: Reach,
    ) -> (Report, Option<Duration>) {
        if !self.objects.have_state() || reach == Reach::Cluster {
            return (cause, None);
        }
        let node = if let Reach::Node(node) = reach { Some(node) } else { None };
        let hit = node.and_then(|node| self.lost_nodes.get(&node)).filter(|(at, _)| now < *at + ONE_FAULT);
        if start.zip(hit).is_some_and(|(start, (_, hit))| hit.contains(&start)) {
            return (cause, Some(self.policy.last_pause()));
        }
        let pause = self.policy.lost(now);
        let budget = self.settings.max_restarts;
        if pause.is_some() {
            self.lost_nodes.extend(node.map(|node| (node, (now, self.starts.launched()))));
        } else if budget > 0 {
            cause.notes.push(format!(
                "the group is not restarted again, because `max_restarts` ({budget}) is spent"
            ));
        }
        (cause, pause)
    }

    fn note_restart_of(&self, what: &str, cause: Report) -> Report {
        let (used, budget) = (self.policy.used(), self.settings.max_restarts);
        cause.note(format!("{what} is being restarted ({used} of {budget} restarts)"))
    }

    fn lose_replica(
        &mut self,
        now: Instant,
        (start, replica): (StartId, usize),
        cause: Report,
        (pause, mode): (Duration, StopMode),
    ) {
        let ranks = self.settings.ranks_of(Some(replica));
        let cause =
            self.note_restart_of(&format!("its replica, {},", list_of("rank", ranks.iter().copied())), cause);
        self.warn(&cause);
        self.record_failure(&cause);
        let mut grace = self.settings.shutdown_grace;
        if mode == StopMode::Abandon {
            self.announce_loss(Some(replica), &cause);
            grace = self.grace_up_to(RESTART_GRACE);
        }
        self.actions.push_back(ProcessAction::StopReplica { start, replica, mode, grace });
        self.table.actions.push_back(CallAction::Disconnect(ranks.clone()));
        self.starts.replace_replica((start, replica), pause, self.policy.count(), &mut self.table);
        self.loss(&cause).of_replica(now, &ranks);
    }

    /// With the function of the oldest call that the lost rank had. Call it before the calls are failed.
    fn record_failure(&mut self, cause: &Report) {
        let mut calls = self.table.admission.in_flight().into_iter().map(|key| self.table.get(key));
        let oldest = calls.find(|call| call.silent_ranks().any(|rank| Some(rank) == cause.rank));
        let function = cause.function.clone().or(oldest.map(|call| call.submission.function.to_string()));
        self.actions.push_back(ProcessAction::RecordFailure(Report { function, ..cause.clone() }));
    }

    /// Tells of a loss of the whole group, and gives its cause as callers are to have it.
    fn record_loss(&mut self, mut cause: Report, restart: Option<Duration>) -> Report {
        if restart.is_some() {
            cause = self.note_restart_of("the group", cause);
        }
        self.record_failure(&cause);
        // A caller that waits will tell of it, and once is enough.
        if restart.is_some() || !self.table.has_callers() {
            self.warn(&cause);
        }
        cause
    }

    pub(super) fn lose_group(&mut self, cause: Report, restart: Option<Duration>) {
        let cause = self.record_loss(cause, restart);
        match restart {
            Some(pause) => self.stop_for_restart(cause, pause),
            None if self.objects.have_state() => self.stop_for_loss(cause, Duration::MAX, None),
            None => self.stop_for_loss(cause, FAILED_SPAWN_GRACE, None),
        }
    }

    pub(super) fn stop_for_restart(&mut self, cause: Report, pause: Duration) {
        self.stop_for_loss(cause, RESTART_GRACE, Some(pause));
    }

    fn stop_for_loss(&mut self, cause: Report, longest_grace: Duration, restart: Option<Duration>) {
        let grace = self.grace_up_to(longest_grace);
        self.announce_loss(None, &cause);
        self.interrupt(cause, grace, restart);
        self.actions.push_back(ProcessAction::Stop { mode: StopMode::Abandon, grace });
    }

    /// A drain for a signal is over, or cut short. Unless the objects were stopped meanwhile, their state is lost.
    /// Returns whether it is.
    pub(super) fn lose_to_signal(&mut self, now: Instant) -> bool {
        self.table.stop_cause = None;
        let Some((cause, reach)) = self.signal.take() else { return false };
        if !self.objects.need_processes() {
            // Calls were cancelled for it, and may have passed for finished.
            self.warn(&cause);
            return false;
        }
        let (cause, restart) = self.count_loss(now, None, cause, reach);
        let cause = self.record_loss(cause, restart);
        let grace = self.settings.shutdown_grace;
        self.set_phase(Phase::Interrupted { cause: Box::new(cause.clone()), grace, restart });
        match restart {
            Some(_) => self.loss(&cause).before_restart(true),
            None => self.loss(&cause).give_up(None),
        }
        true
    }

    fn lose_while_draining(&mut self, now: Instant, mut cause: Report) {
        if cause.kind == ErrorKind::Stopped {
            // The grace ran out for all, but the idle ranks were only waiting for the busy ones.
            let busy = self.table.busy_ranks();
            if !cause.rank.is_some_and(|rank| busy.contains(&rank)) {
                cause = Report { rank: busy.first().copied(), place: None, output: Vec::new(), ..cause };
            }
            cause.notes.push(format!("{} had not finished", list_of("rank", busy)));
        }
        // Shutdown succeeds all the same, so this may be the only word of a save that was cut off.
        self.warn(&cause);
        let grace = self.settings.shutdown_grace;
        if !self.lose_to_signal(now) {
            self.interrupt(cause, grace, None);
        }
        self.actions.push_back(ProcessAction::Hasten { grace });
    }

    fn announce_loss(&mut self, replica: Extent, cause: &Report) {
        if let Some(rank) = cause.rank {
            self.actions.push_back(ProcessAction::AnnounceLoss {
                replica,
                rank,
                cause: cause.message.clone(),
            });
        }
    }
}
