//! What the loss of processes does to each call: it fails as one that may have run, fails as one that did not, or
//! runs again.

use std::collections::BTreeSet;
use std::time::Instant;

use rankwise_proto::error::Report;

use super::blame;
use super::call::Stage;
use super::loads::Availability;
use super::objects::Objects;
use super::submission::{CallKey, CallKind, PerRank};
use super::table::CallTable;

/// Whether any rank may have run any of a call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Begun {
    Perhaps,
    No,
}

/// One loss, and what it acts on.
pub(super) struct Loss<'a, P> {
    pub table: &'a mut CallTable<P>,
    pub objects: &'a mut Objects<P>,
    pub cause: &'a Report,
}

impl<P: Clone + Default> Loss<'_, P> {
    /// There will be no restart. With `last_drained`, later calls stay queued: a spawn that came while the processes
    /// were ending anyway gets new ones.
    pub fn give_up(&mut self, last_drained: Option<u64>) {
        if last_drained.is_none() {
            // The program may yet restart them, and what was taken or restored before is then out of date.
            self.table.losses += u64::from(self.objects.have_state());
            self.objects.lose_all(self.cause);
        }
        let mut queued = self.table.admission.queued();
        queued.retain(|&key| last_drained.is_none_or(|last| self.table.get(key).sequence <= last));
        for key in self.table.admission.in_flight().into_iter().chain(queued) {
            self.fail(key, Begun::Perhaps);
        }
    }

    /// The group will be restarted. Fails at once the calls whose fate is clear, and leaves the rest to
    /// [`Self::after_stop`]. If it was not serving yet, no state was lost that callers have not been told about.
    pub fn before_restart(&mut self, was_serving: bool) {
        if was_serving {
            self.table.losses += 1;
            self.objects.note_restart(self.cause, None);
        }
        let begun = self.begun();
        // All stay in flight, since the survivors may yet begin those behind them.
        for key in self.table.admission.in_flight() {
            // A failure that came just before the loss followed from it, and must not fail a call that runs again.
            self.table.wait_for_deadline(key);
            if begun.contains(&key) && !self.runs_again(key) {
                self.complete(key, self.cause.clone());
            }
        }
        for key in self.table.admission.queued() {
            if was_serving && !self.runs_again(key) {
                self.fail(key, Begun::No);
            }
        }
    }

    /// The processes are gone. Calls that they still had fail, or go back to the queue. If replies may have been lost
    /// on the network, it is unknown how far those ranks got.
    pub fn after_stop(&mut self, may_miss_replies: bool) {
        let begun = self.begun();
        for key in self.table.admission.in_flight() {
            if self.runs_again(key) {
                self.table.requeue(key);
            } else {
                self.fail(
                    key,
                    if may_miss_replies || begun.contains(&key) { Begun::Perhaps } else { Begun::No },
                );
            }
        }
    }

    /// While there are no processes, what is queued for a stopped object has nothing to wait for.
    pub fn fail_orphans(&mut self) {
        for key in self.table.admission.queued() {
            if !self.objects.contains(self.table.get(key).submission.object) {
                self.fail(key, Begun::Perhaps);
            }
        }
    }

    /// The replica of these ranks is lost, and the others go on serving. Calls that it had fail, or run again once
    /// their other ranks have answered.
    pub fn of_replica(&mut self, now: Instant, ranks: &[usize]) {
        let was_serving = ranks.iter().any(|&rank| !self.table.admission.loads.is_down(rank));
        self.table.admission.loads.set_availability(ranks, Availability::None);
        if was_serving {
            self.table.losses += 1;
            self.objects.note_restart(self.cause, Some(ranks));
            for key in self.table.admission.queued() {
                let call = &self.table.get(key).submission;
                if self.objects.notice(call.object).is_some_and(|notice| notice.concerns(call)) {
                    self.fail(key, Begun::No);
                }
            }
        }
        let mut unanswered = Vec::new();
        for key in self.table.admission.in_flight() {
            let call = self.table.get(key);
            let silent: Vec<usize> = ranks.iter().copied().filter(|&rank| call.is_running_on(rank)).collect();
            // An object that is not whole yet is not built again, even if the replica had built its part.
            let is_half_built = call.submission.kind == CallKind::Build && call.part_of(ranks[0]).is_some();
            if !silent.is_empty() || is_half_built {
                self.table.mark_lost_rank(key);
                if !self.runs_again(key) {
                    self.complete(key, self.cause.clone());
                }
            }
            for &rank in ranks {
                self.table.on_halted(key, rank, 0);
            }
            unanswered.extend(silent.into_iter().map(|rank| (key, rank)));
        }
        // Only now, because a call that ends lets queued ones go, and those of a call that fails must not.
        for (key, rank) in unanswered {
            self.table.on_reply(now, key, rank, Ok(P::default()));
        }
        self.table.admit();
    }

    /// The calls in flight that some rank may have begun. A rank runs its exclusive calls in order.
    fn begun(&self) -> BTreeSet<CallKey> {
        let mut begun = BTreeSet::new();
        let mut busy_ranks = BTreeSet::new();
        for key in self.table.admission.in_flight() {
            let call = self.table.get(key);
            let is_concurrent = call.submission.scheduling.concurrent.is_some();
            let mut has_begun = is_concurrent || call.replied_ranks().next().is_some();
            if !is_concurrent {
                for rank in call.silent_ranks() {
                    has_begun |= busy_ranks.insert(rank);
                }
            }
            if has_begun {
                begun.insert(key);
            }
        }
        begun
    }

    /// Whether the call is to run in the next processes.
    fn runs_again(&self, key: CallKey) -> bool {
        let call = self.table.get(key);
        let object = call.submission.object;
        call.is_awaited()
            && match call.submission.kind {
                CallKind::Retry => self.objects.is_live(object),
                CallKind::Build => self.objects.contains(object) && call.stage == Stage::Queued,
                CallKind::Once | CallKind::Rebuild | CallKind::Destroy => false,
            }
    }

    /// Gives the caller its error. A call that is in flight stays there.
    fn complete(&mut self, key: CallKey, report: Report) {
        let call = &self.table.get(key).submission;
        match call.kind {
            CallKind::Destroy => self.table.complete(key, Ok(PerRank::new()), None),
            CallKind::Once if !call.scheduling.is_from_hook => {
                let notice = self.objects.notice(call.object).map(|notice| notice.id);
                self.table.complete(key, Err(report), notice);
            }
            CallKind::Once | CallKind::Retry | CallKind::Build | CallKind::Rebuild => {
                self.table.complete(key, Err(report), None)
            }
        }
    }

    /// Gives the caller its error, and takes the call out of the queue or off its ranks.
    fn fail(&mut self, key: CallKey, begun: Begun) {
        let call = self.table.get(key);
        let mut report = match self.objects.notice(call.submission.object) {
            Some(notice) if begun == Begun::No => notice.restarted(),
            _ => self.cause.clone(),
        };
        report.notes.extend(blame::failures_beside_loss(call));
        self.complete(key, report);
        self.table.release(key);
    }
}

#[cfg(test)]
mod tests;
