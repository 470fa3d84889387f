//! Finds the calls that have run for longer than the group's `hang_timeout`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, Report, list_of};
use rankwise_proto::ids::CallId;

use super::io::StartId;
use super::submission::CallKind;
use super::table::CallTable;

/// A call on one rank.
#[derive(Clone, Copy)]
struct Running {
    /// When it was first seen to run, or its stream to have come this far.
    since: Instant,
    items: u64,
}

pub(super) struct Hangs {
    limit: Option<Duration>,
    next_check: Option<Instant>,
    running: BTreeMap<(CallId, usize), Running>,
    /// The calls whose hang is being traced, each with the latest start by then.
    reported: BTreeMap<CallId, StartId>,
}

impl Hangs {
    pub fn new(limit: Option<Duration>) -> Self {
        Self { limit, next_check: None, running: BTreeMap::new(), reported: BTreeMap::new() }
    }

    #[inline]
    pub fn next_timeout(&self) -> Option<Instant> {
        self.next_check
    }

    /// Calls are checked now and then, so that none of them has to set a timer.
    pub fn schedule(&mut self, now: Instant) {
        self.next_check = self.limit.map(|limit| now + (limit / 10).min(Duration::from_secs(1)));
    }

    pub fn stop(&mut self) {
        self.next_check = None;
    }

    /// Of two reports that overlap, the first counts.
    pub fn on_reported(&mut self, call: CallId, last_start: StartId) {
        self.reported.entry(call).or_insert(last_start);
    }

    /// Gives the latest start whose processes can be to blame.
    pub fn take_report(&mut self, call: CallId) -> Option<StartId> {
        self.reported.remove(&call)
    }

    /// If a check is due, the oldest call that has run too long, and the ranks that have run it for half as long at
    /// least. It then gets the whole time again.
    pub fn check<P: Clone + Default>(
        &mut self,
        now: Instant,
        table: &CallTable<P>,
    ) -> Option<(CallId, Report, Vec<usize>)> {
        let limit = self.limit.filter(|_| self.next_check.is_some_and(|next| next <= now))?;
        self.schedule(now);
        self.look(now, table);
        let (&(id, rank), _) = self.running.iter().find(|(_, running)| running.since + limit <= now)?;
        let ended = self.running.extract_if(.., |(other, _), _| *other == id);
        let late = ended
            .filter(|(_, running)| running.since + limit / 2 <= now)
            .map(|((_, rank), _)| rank)
            .collect();
        let call = table.get(table.admission.key_of(id)?);
        let what = if call.stream.is_some() { "given no item" } else { "run" };
        let message = format!(
            "hangs: `{}` has {what} for longer than `hang_timeout` ({})",
            call.submission.function,
            humantime::format_duration(limit)
        );
        let mut report = Report::new(ErrorKind::WorkerLost, message).on_rank(rank);
        report.place = table.locations.get(&rank).cloned();
        if call.silent_ranks().nth(1).is_some() {
            report.notes.push(format!("{} had not finished", list_of("rank", call.silent_ranks())));
        }
        Some((id, report, late))
    }

    /// Notes which calls run now. A rank runs its exclusive calls in order.
    fn look<P: Clone + Default>(&mut self, now: Instant, table: &CallTable<P>) {
        let before = std::mem::take(&mut self.running);
        let mut busy_ranks = BTreeSet::new();
        for key in table.admission.in_flight() {
            let (call, Some(id)) = (table.get(key), table.id_of(key)) else { continue };
            let waits_for_reader = call.stream.as_ref().is_some_and(|stream| stream.has_items());
            // Loading a model may rightly take far longer than any call.
            let is_timed =
                matches!(call.submission.kind, CallKind::Once | CallKind::Retry) && !waits_for_reader;
            let items = call.stream.as_ref().map_or(0, |stream| stream.arrived());
            for rank in call.silent_ranks() {
                let has_begun = call.submission.scheduling.concurrent.is_some() || busy_ranks.insert(rank);
                if has_begun && is_timed {
                    let known = before.get(&(id, rank)).filter(|known| known.items == items);
                    self.running.insert((id, rank), known.copied().unwrap_or(Running { since: now, items }));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{call_to, offer, open_table, seconds};
    use super::super::submission::{Items, Submission};
    use super::*;

    /// The first of these seconds at which a rank hangs, and that rank.
    fn first_hang(
        hangs: &mut Hangs,
        table: &CallTable<u32>,
        during: std::ops::Range<u64>,
    ) -> Option<(u64, usize)> {
        during.into_iter().find_map(|second| Some((second, hangs.check(seconds(second), table)?.1.rank?)))
    }

    fn of_ten_seconds() -> Hangs {
        let mut hangs = Hangs::new(Some(Duration::from_secs(10)));
        hangs.schedule(seconds(0));
        hangs
    }

    #[test]
    fn a_call_is_timed_from_when_the_one_before_it_has_ended() {
        let (mut hangs, mut table) = (of_ten_seconds(), open_table(2));
        let [first, second] = [(); 2].map(|()| offer(&mut table, call_to(&[0, 1])));
        assert_eq!(first_hang(&mut hangs, &table, 1..9), None);
        for (key, rank) in [(first, 0), (first, 1), (second, 0)] {
            table.on_reply(seconds(9), key, rank, Ok(0));
        }
        assert_eq!(first_hang(&mut hangs, &table, 9..99), Some((19, 1)));
    }

    #[test]
    fn a_rank_that_has_only_just_begun_the_call_is_no_suspect() {
        let (mut hangs, mut table) = (of_ten_seconds(), open_table(3));
        let earlier = offer(&mut table, call_to(&[2]));
        offer(&mut table, call_to(&[0, 1, 2]));
        assert_eq!(first_hang(&mut hangs, &table, 1..9), None);
        table.on_reply(seconds(9), earlier, 2, Ok(0));
        assert_eq!(hangs.check(seconds(11), &table).unwrap().2, [0, 1]);
    }

    #[test]
    fn an_item_that_nobody_wants_is_progress() {
        let (mut hangs, mut table) = (of_ten_seconds(), open_table(1));
        let mut stream = call_to(&[0]);
        stream.scheduling.is_stream = true;
        let stream = offer(&mut table, stream);
        table.abandon(stream);
        assert_eq!(first_hang(&mut hangs, &table, 1..9), None);
        table.on_item(stream, 0, 0, 1);
        assert_eq!(first_hang(&mut hangs, &table, 9..99), Some((19, 0)));
    }

    #[test]
    fn neither_a_constructor_nor_a_stream_that_waits_for_its_reader_hangs() {
        let (mut hangs, mut table) = (of_ten_seconds(), open_table(2));
        offer(&mut table, Submission { kind: CallKind::Build, ..call_to(&[0]) });
        let mut stream = call_to(&[1]);
        stream.scheduling.is_stream = true;
        let stream = offer(&mut table, stream);
        table.on_item(stream, 1, 0, 1);
        assert_eq!(first_hang(&mut hangs, &table, 1..50), None);
        table.take_items(stream, &mut Items::new());
        assert_eq!(first_hang(&mut hangs, &table, 50..99), Some((60, 1)));
    }
}
