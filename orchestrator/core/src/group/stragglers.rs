//! Who is keeping a call waiting, for warnings and for the status.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, Report, list_of};

use super::admission::Gate;
use super::blame::roughly;
use super::call::PendingCall;
use super::submission::QueueClass;
use super::table::CallTable;

/// What the driver knows of one rank's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RankBacklog {
    /// The calls that it has, or that are queued for it.
    pub calls: usize,
    /// How long ago another rank answered the oldest call that this one has not.
    pub behind_by: Option<Duration>,
    pub is_serving: bool,
}

/// By rank.
pub(super) fn backlogs<P: Clone + Default>(table: &CallTable<P>, now: Instant) -> Vec<RankBacklog> {
    let admission = &table.admission;
    let of_rank = |rank| RankBacklog {
        calls: admission.loads.calls(rank),
        behind_by: None,
        is_serving: admission.gate != Gate::Shut && !admission.loads.is_down(rank),
    };
    let mut backlogs: Vec<RankBacklog> = (0..admission.loads.rank_count()).map(of_rank).collect();
    for call in admission.queued().into_iter().map(|key| table.get(key)) {
        if call.submission.scheduling.any.is_none() {
            for rank in call.silent_ranks() {
                backlogs[rank].calls += 1;
            }
        }
    }
    for call in admission.in_flight().into_iter().map(|key| table.get(key)) {
        let waited = call.replies.first_at.map(|since| now.saturating_duration_since(since));
        for rank in call.silent_ranks() {
            backlogs[rank].behind_by = backlogs[rank].behind_by.max(waited);
        }
    }
    backlogs
}

fn is_exclusive_stream<P>(call: &PendingCall<P>) -> bool {
    call.stream.is_some() && call.submission.class() == QueueClass::Exclusive
}

/// What is remembered of a call that was seen to wait.
#[derive(Default)]
struct Watched {
    /// When it was first seen to wait for concurrent calls or a stream.
    held_since: Option<Instant>,
    warnings: u32,
}

pub(super) struct Stragglers {
    /// The `straggler_warning` setting.
    warn_after: Duration,
    next_check: Option<Instant>,
    /// By sequence number.
    watched: BTreeMap<u64, Watched>,
}

impl Stragglers {
    pub fn new(warn_after: Duration) -> Self {
        Self { warn_after, next_check: None, watched: BTreeMap::new() }
    }

    #[inline]
    pub fn next_timeout(&self) -> Option<Instant> {
        self.next_check
    }

    /// Calls are checked now and then, so that none of them has to set a timer.
    pub fn schedule(&mut self, now: Instant) {
        let period = (self.warn_after / 4).min(Duration::from_secs(5)).max(self.warn_after / 20);
        self.next_check = now.checked_add(period);
    }

    pub fn stop(&mut self) {
        self.next_check = None;
    }

    /// If a check is due, the warnings: of a call that has waited long on some of its ranks, and of one that waits for
    /// concurrent calls.
    pub fn check<P: Clone + Default>(&mut self, now: Instant, table: &CallTable<P>) -> Vec<Report> {
        if self.next_check.is_none_or(|next| next > now) {
            return Vec::new();
        }
        self.schedule(now);
        let sent: Vec<&PendingCall<P>> =
            table.admission.in_flight().into_iter().map(|key| table.get(key)).collect();
        let heads: Vec<&PendingCall<P>> =
            table.admission.heads().into_iter().map(|(.., key)| table.get(key)).collect();
        self.watched.retain(|sequence, _| sent.iter().chain(&heads).any(|call| call.sequence == *sequence));
        let mut late = self.late_ranks(now, &sent);
        if let Some(report) = &mut late {
            report.place = report.rank.and_then(|rank| table.locations.get(&rank).cloned());
        }
        let oldest_queued = heads.into_iter().min_by_key(|call| call.sequence);
        late.into_iter().chain(self.held_call(now, &sent, oldest_queued)).collect()
    }

    /// How long the call has waited, if a warning is due: after the setting's time, and then each time twice as long.
    fn overdue(&mut self, sequence: u64, since: Instant, now: Instant) -> Option<String> {
        let watched = self.watched.entry(sequence).or_default();
        let waited = now.saturating_duration_since(since);
        if waited < self.warn_after.saturating_mul(2_u32.saturating_pow(watched.warnings)) {
            return None;
        }
        watched.warnings += 1;
        Some(roughly(waited))
    }

    fn late_ranks<P>(&mut self, now: Instant, sent: &[&PendingCall<P>]) -> Option<Report> {
        let at = sent.iter().position(|call| call.replies.first_at.is_some())?;
        let call = sent[at];
        let waited = self.overdue(call.sequence, call.replies.first_at?, now)?;
        let late = list_of("rank", call.silent_ranks());
        let answered = list_of("rank", call.replied_ranks());
        let message = format!("the call has waited {waited} for {late}; {answered} answered");
        let mut report = Report::new(ErrorKind::Timeout, message).in_function(&call.submission.function);
        report.rank = call.silent_ranks().next();
        if let Some(stream) = sent[..at].iter().find(|ahead| is_exclusive_stream(ahead)) {
            let name = &stream.submission.function;
            report
                .notes
                .push(format!("it is behind the open stream `{name}`; read that to its end, or drop it"));
        }
        Some(report)
    }

    fn held_call<P>(
        &mut self,
        now: Instant,
        sent: &[&PendingCall<P>],
        oldest_queued: Option<&PendingCall<P>>,
    ) -> Option<Report> {
        let mut names = BTreeSet::new();
        let mut ranks = BTreeSet::new();
        for running in sent.iter().filter(|call| call.submission.is_open_ended()) {
            names.insert(&*running.submission.function);
            ranks.extend(running.silent_ranks());
        }
        if names.is_empty() {
            return None;
        }
        // Behind an exclusive stream, a call has been sent and waits in the lane.
        let mut behind_stream = sent.iter().copied().skip_while(|call| !is_exclusive_stream(call)).skip(1);
        let has_not_begun = |call: &&PendingCall<P>| {
            call.replies.first_at.is_none()
                && call.stream.as_ref().is_none_or(|stream| !stream.is_open_on_all_ranks())
        };
        let call = behind_stream.find(has_not_begun).or(oldest_queued)?;
        let since = *self.watched.entry(call.sequence).or_default().held_since.get_or_insert(now);
        let waited = self.overdue(call.sequence, since, now)?;
        let names = Vec::from_iter(names).join("`, `");
        let message =
            format!("the call has waited {waited} for `{names}` to end on {}", list_of("rank", ranks));
        let fix = match call.submission.scheduling.concurrent {
            Some(limit) => format!("its limit is {limit} calls on a rank; raise it with `concurrent = N`"),
            None => "calls run beside each other only if all are `concurrent`; drop a stream that is no longer read".to_owned(),
        };
        Some(Report::new(ErrorKind::Timeout, message).note(fix).in_function(&call.submission.function))
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{call_to, concurrent_to, offer, open_table, seconds};
    use super::*;

    /// The warnings of the first 45 seconds, each with its second.
    fn warnings(table: &CallTable<u32>) -> Vec<(u64, String)> {
        let mut stragglers = Stragglers::new(Duration::from_secs(8));
        stragglers.schedule(seconds(0));
        let at = |second| {
            stragglers.check(seconds(second), table).into_iter().map(move |one| (second, one.message))
        };
        (1..=45).flat_map(at).collect()
    }

    #[test]
    fn a_late_rank_is_named_at_doubling_intervals() {
        let mut table = open_table(3);
        let key = offer(&mut table, call_to(&[0, 1, 2]));
        assert_eq!(warnings(&table), []);
        table.on_reply(seconds(0), key, 1, Ok(0));
        let expected =
            |second| (second, format!("the call has waited {second}s for ranks 0, 2; rank 1 answered"));
        assert_eq!(warnings(&table), [8, 16, 32].map(expected));
        let behind =
            backlogs(&table, seconds(5)).into_iter().map(|rank| (rank.calls, rank.behind_by.is_some()));
        assert_eq!(Vec::from_iter(behind), [(1, true), (0, false), (1, true)]);
    }

    #[test]
    fn a_held_call_names_what_holds_it() {
        let mut table = open_table(2);
        offer(&mut table, concurrent_to(&[1], 1, 4));
        offer(&mut table, call_to(&[0, 1]));
        assert_eq!(
            warnings(&table)[0],
            (10, "the call has waited 8s for `W::concurrent` to end on rank 1".to_owned())
        );
    }
}
