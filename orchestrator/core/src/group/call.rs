//! One pending call: where it is, what its ranks have said, and whether anyone still waits for it.

use std::ops::Range;
use std::time::Instant;

use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::CallId;

use super::notice::NoticeId;
use super::stream::StreamState;
use super::submission::{CallKey, CallKind, MakeChunk, Outcome, Part, PerRank, Submission};

pub(super) enum Caller<P> {
    Waiting {
        is_asleep: bool,
    },
    /// The outcome is not taken yet. If it tells of a restart, taking it delivers that notice.
    Completed(Outcome<P>, Option<NoticeId>),
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Queued,
    Sent(CallId),
    /// No rank has it any more.
    Over,
}

/// What the ranks have said since the call was last sent.
pub(super) struct Replies<P> {
    /// One for each part.
    results: PerRank<Option<P>>,
    outstanding: usize,
    /// The parts before this one have all replied.
    first_silent: usize,
    /// In order of arrival, each with its rank.
    pub failures: Vec<(usize, Failure)>,
    /// When the first came, unless it was the only one.
    pub first_at: Option<Instant>,
    /// Whether one of its ranks was lost while the rest of the group went on.
    pub lost_a_rank: bool,
}

impl<P> Replies<P> {
    fn none(parts: usize) -> Self {
        Self {
            results: (0..parts).map(|_| None).collect(),
            outstanding: parts,
            first_silent: 0,
            failures: Vec::new(),
            first_at: None,
            lost_a_rank: false,
        }
    }

    pub fn are_all_in(&self) -> bool {
        self.outstanding == 0
    }
}

pub struct PendingCall<P> {
    pub(super) submission: Submission<P>,
    /// Its place in the group's order.
    pub(super) sequence: u64,
    /// The sequence numbers of all chunks of its call, if it is one.
    pub(super) chunks: Option<Range<u64>>,
    /// Only the last chunk that has been made has it, and only while more are to come.
    pub(super) make_next: Option<MakeChunk<P>>,
    /// The chunk that was made when this one was sent, until the caller takes it.
    pub(super) next_chunk: Option<CallKey>,
    pub(super) stage: Stage,
    pub(super) caller: Caller<P>,
    pub(super) replies: Replies<P>,
    pub(super) stream: Option<Box<StreamState<P>>>,
    /// When it next needs attention: its deadline, or the end of the wait for like failures.
    pub(super) due: Option<Instant>,
    /// Whether it has room in the window, and so waits only for ranks.
    pub(super) has_room: bool,
    /// One that is queued, as its object is stopped, is cancelled as soon as it is sent.
    pub(super) is_cancelled: bool,
    /// Ranks had it before a restart, so it may have run though it is queued.
    pub(super) was_sent_before: bool,
    /// How many losses the group had seen when it was sent.
    pub(super) losses: u64,
}

impl<P: Clone + Default> PendingCall<P> {
    pub(super) fn new(submission: Submission<P>, sequence: u64, chunks: Option<Range<u64>>) -> Self {
        let answers = submission.parts.iter().map(|part| part.answer);
        Self {
            stream: submission.scheduling.is_stream.then(|| Box::new(StreamState::new(answers))),
            replies: Replies::none(submission.parts.len()),
            submission,
            sequence,
            chunks,
            make_next: None,
            next_chunk: None,
            stage: Stage::Queued,
            caller: Caller::Waiting { is_asleep: false },
            due: None,
            has_room: false,
            is_cancelled: false,
            was_sent_before: false,
            losses: 0,
        }
    }

    /// Only a call that may run again keeps its arguments.
    pub(super) fn parts_to_send(&mut self) -> PerRank<Part<P>> {
        if self.submission.kind == CallKind::Retry {
            return self.submission.parts.clone();
        }
        let take = |part: &mut Part<P>| Part { payload: std::mem::take(&mut part.payload), ..*part };
        self.submission.parts.iter_mut().map(take).collect()
    }

    /// Forgets the replies, so that the call can be sent again.
    pub(super) fn rewind(&mut self) {
        self.replies = Replies::none(self.submission.parts.len());
        self.stage = Stage::Queued;
        self.was_sent_before = true;
    }

    /// See [`Submission::fit`].
    pub(super) fn fit(&mut self, world_size: usize) -> bool {
        let fits = self.submission.fit(world_size);
        self.replies = Replies::none(self.submission.parts.len());
        fits
    }

    /// Returns the rank's part, unless it has none or has replied before.
    pub(super) fn on_reply(&mut self, rank: usize, result: Result<P, Failure>) -> Option<usize> {
        let part = self.part_of(rank).filter(|&part| self.replies.results[part].is_none())?;
        let kept = match result {
            Ok(payload) if self.is_awaited() => payload,
            Ok(_) => P::default(),
            Err(failure) => {
                self.replies.failures.push((rank, failure));
                P::default()
            }
        };
        self.replies.results[part] = Some(kept);
        self.replies.outstanding -= 1;
        while self.replies.results.get(self.replies.first_silent).is_some_and(Option::is_some) {
            self.replies.first_silent += 1;
        }
        Some(part)
    }

    /// Of the ranks whose results are wanted.
    pub(super) fn take_results(&mut self) -> PerRank<(usize, P)> {
        let mut results = PerRank::new();
        for (part, result) in self.submission.parts.iter().zip(&mut self.replies.results) {
            if let Some(result) = result
                && part.answer
            {
                results.push((part.rank, std::mem::take(result)));
            }
        }
        results
    }
}

impl<P> PendingCall<P> {
    pub(super) fn part_of(&self, rank: usize) -> Option<usize> {
        self.submission.parts.binary_search_by_key(&rank, |part| part.rank).ok()
    }

    fn ranks(&self, have_replied: bool) -> impl Iterator<Item = usize> {
        let parts = self.submission.parts.iter().zip(&self.replies.results);
        let parts = parts.skip(if have_replied { 0 } else { self.replies.first_silent });
        parts.filter(move |(_, result)| result.is_some() == have_replied).map(|(part, _)| part.rank)
    }

    pub(super) fn replied_ranks(&self) -> impl Iterator<Item = usize> {
        self.ranks(true)
    }

    /// The ranks that have not replied.
    pub fn silent_ranks(&self) -> impl Iterator<Item = usize> {
        self.ranks(false)
    }

    /// Its place in the group's order, by which a [`Circle`](crate::deadlock::Circle) names it.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    pub fn part_count(&self) -> usize {
        self.submission.parts.len()
    }

    /// Whether this rank has the call now.
    pub fn is_running_on(&self, rank: usize) -> bool {
        self.part_of(rank).and_then(|part| self.running_rank(part)).is_some()
    }

    /// The rank of this part, if that has the call now.
    pub fn running_rank(&self, part: usize) -> Option<usize> {
        let is_running = matches!(self.stage, Stage::Sent(_)) && self.replies.results[part].is_none();
        is_running.then(|| self.submission.parts[part].rank)
    }

    /// Whether its caller waits for an outcome that it does not have yet.
    pub fn is_awaited(&self) -> bool {
        matches!(self.caller, Caller::Waiting { .. })
    }

    /// Whether it has failed, or a rank has and the others are only given a moment to do so too.
    pub(super) fn is_failing(&self) -> bool {
        match self.caller {
            Caller::Waiting { .. } => !self.replies.failures.is_empty() && !self.replies.lost_a_rank,
            Caller::Completed(ref outcome, _) => outcome.is_err(),
            Caller::Gone => false,
        }
    }

    /// Whether it has failed for a loss, of which its caller does not know yet.
    pub fn has_unread_loss(&self) -> bool {
        let Caller::Completed(Err(report), _) = &self.caller else { return false };
        matches!(report.kind, ErrorKind::WorkerLost | ErrorKind::Restarted)
    }

    /// Whether it has room in the window, or has failed.
    pub fn is_admitted(&self) -> bool {
        self.stage != Stage::Queued || self.has_room || !self.is_awaited()
    }

    /// Whether it is a chunk after which another will be made, once it is sent.
    pub fn awaits_next_chunk(&self) -> bool {
        self.make_next.is_some() && self.is_awaited()
    }

    /// Whether its ranks have been told that nobody waits for it.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }

    /// See [`Scheduling::is_from_hook`](super::Scheduling::is_from_hook).
    pub fn is_from_hook(&self) -> bool {
        self.submission.scheduling.is_from_hook
    }

    /// See [`Submission::job_losses`].
    pub fn job_losses(&self) -> Option<u64> {
        self.submission.job_losses
    }

    /// Whether it is a stream that is open on all its ranks, or that has an item.
    pub fn is_open_stream(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.is_open_on_all_ranks() || stream.has_items())
    }

    /// Returns whether its caller was asleep.
    pub(super) fn wake(&mut self) -> bool {
        match &mut self.caller {
            Caller::Waiting { is_asleep } => std::mem::take(is_asleep),
            Caller::Completed(..) | Caller::Gone => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{call_to, failure};
    use super::*;

    #[test]
    fn only_a_ranks_first_reply_counts() {
        let mut call = PendingCall::new(call_to(&[1, 3]), 1, None);
        let parts = [3, 3, 2].map(|rank| call.on_reply(rank, Ok(30)));
        assert_eq!(parts, [Some(1), None, None]);
        assert_eq!(Vec::from_iter(call.silent_ranks()), [1]);
        call.on_reply(1, Ok(10));
        assert!(call.replies.are_all_in());
        assert_eq!(call.take_results()[..], [(1, 10), (3, 30)]);
    }

    #[test]
    fn only_a_call_that_may_run_again_keeps_its_arguments() {
        for (kind, kept) in [(CallKind::Once, 0), (CallKind::Retry, 7)] {
            let mut call = PendingCall::new(Submission { kind, ..call_to(&[0]) }, 1, None);
            assert_eq!(call.parts_to_send()[0].payload, 7);
            call.on_reply(0, Err(failure("no")));
            call.rewind();
            assert!(call.replies.failures.is_empty() && !call.replies.are_all_in());
            assert_eq!(call.parts_to_send()[0].payload, kept);
        }
    }
}
