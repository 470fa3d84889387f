//! One call: what was asked, where it went, and what each rank made of it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use rankwise_core::group::Issuer;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::ObjectId;
use rankwise_proto::messages::call::item_cost;

use super::losses::LossNumber;
use crate::check::check;
use crate::functions::{Recipient, Routing};
use crate::wire::{Behaviour, CallNumber, Payload, ProcessNumber, Value};

/// What a caller asked for.
#[derive(Clone, Debug)]
pub struct CallSpec {
    pub object: ObjectId,
    pub routing: Routing,
    /// The size that it was cut for.
    pub world_size: usize,
    pub issuer: Issuer,
    /// A hook has made it, or a call that a hook has made.
    pub is_from_hook: bool,
    pub retry: bool,
    pub limit: Option<usize>,
    pub size: u64,
    pub deadline: Option<Duration>,
    pub behaviour: Behaviour,
    /// The numbers of all chunks of its call, or just its own.
    pub chunks: Range<CallNumber>,
}

/// What one rank has done with the call, over all of that rank's processes.
#[derive(Clone, Default)]
struct OnRank {
    runs: usize,
    has_succeeded: bool,
    items_read: u64,
    credit: u64,
}

/// How things stood when a call was made.
#[derive(Clone)]
pub struct Moment {
    /// The latest loss of its object that its caller had read of.
    pub known_loss: Option<LossNumber>,
    /// Those for which it must not be refused.
    pub spent_losses: BTreeSet<LossNumber>,
    /// The latest that the program had put behind it, by taking the object to a state of its choice.
    pub settled_loss: Option<LossNumber>,
    pub next_loss: LossNumber,
    pub next_process: ProcessNumber,
}

pub struct CallRecord {
    pub spec: CallSpec,
    number: CallNumber,
    pub made: Moment,
    /// The number of the next process, when it was last sent.
    pub sent_before: ProcessNumber,
    /// Of the latest time that it was sent.
    recipients: Vec<Recipient>,
    ranks: Vec<OnRank>,
    /// Each with the rank that it names.
    failures: Vec<(ErrorKind, usize)>,
    /// The ranks of a halted stream may make further items, which they do not send.
    pub is_halted: bool,
    stopped_after: Option<u64>,
    is_said_not_to_run: bool,
    /// Its caller has taken its outcome, or dropped it.
    pub is_unwanted: bool,
    /// The gateway has dropped all chunks of its call.
    pub is_withdrawn: bool,
}

impl CallRecord {
    pub(super) fn new(number: CallNumber, spec: CallSpec, most_ranks: usize, made: Moment) -> Self {
        Self {
            spec,
            number,
            made,
            sent_before: 0,
            recipients: Vec::new(),
            ranks: vec![OnRank::default(); most_ranks],
            failures: Vec::new(),
            is_halted: false,
            stopped_after: None,
            is_said_not_to_run: false,
            is_unwanted: false,
            is_withdrawn: false,
        }
    }

    pub fn was_sent(&self) -> bool {
        !self.recipients.is_empty()
    }

    pub fn on_sent(&mut self, recipients: Vec<Recipient>) {
        check!(Cancelled, !self.is_withdrawn, "call {} goes out after it was withdrawn", self.number);
        self.recipients = recipients;
    }

    pub(super) fn on_begun(&mut self, rank: usize) {
        let number = self.number;
        check!(NeverRan, !self.is_said_not_to_run, "call {number} runs after it was said not to");
        self.ranks[rank].runs += 1;
        check!(
            AtMostOnce,
            self.spec.retry || self.ranks[rank].runs == 1,
            "call {number} runs twice on {rank}"
        );
    }

    pub fn on_ended(&mut self, rank: usize, failure: Option<&Failure>) {
        match failure {
            Some(failure) => {
                self.failures.push((failure.kind, failure.origin.as_ref().map_or(rank, |origin| origin.rank)))
            }
            None => self.ranks[rank].has_succeeded = true,
        }
    }

    /// A rank of a halted stream has stopped where it was told to, after making so many items.
    pub fn on_stopped_after(&mut self, items: u64) {
        let (number, others) = (self.number, *self.stopped_after.get_or_insert(items));
        check!(StreamItems, others == items, "ranks of call {number} stop after {others} and {items} items");
    }

    fn answers(&self, rank: usize) -> bool {
        self.recipients.iter().any(|recipient| recipient.rank == rank && recipient.answers)
    }

    pub fn on_item_read(&mut self, rank: usize, item: &Payload) {
        self.ranks[rank].items_read += 1;
        let expected = Value::Item { call: self.number, rank, number: self.ranks[rank].items_read };
        check!(StreamItems, item.value == expected, "{item:?} comes in place of {expected:?}");
    }

    pub fn on_credit(&mut self, rank: usize, amount: u64) {
        if self.answers(rank) {
            self.ranks[rank].credit += amount;
            let read = self.ranks[rank].items_read * item_cost(self.spec.behaviour.item_size);
            check!(
                Limits,
                self.ranks[rank].credit <= read,
                "call {} gets credit for unread items",
                self.number
            );
        }
    }

    pub(super) fn on_said_not_to_run(&mut self, report: &Report) {
        let has_run = self.ranks.iter().any(|rank| rank.runs > 0);
        check!(NeverRan, !has_run, "call {} has run, and its caller is told: {report}", self.number);
        self.is_said_not_to_run = true;
    }

    /// Whether a rank really reported this.
    pub(super) fn has_failure(&self, report: &Report) -> bool {
        report.rank.is_some_and(|rank| self.failures.contains(&(report.kind, rank)))
    }

    /// The items that a rank made before it failed come before its failure.
    pub(super) fn check_items_before(&self, report: &Report) {
        if let Some((rank, item)) = self.spec.behaviour.fails
            && report.kind == ErrorKind::Method
            && self.answers(rank)
            && !self.is_halted
            && !self.spec.behaviour.nesting.is_some_and(|nesting| nesting.passes_failure_on)
        {
            let read = self.ranks[rank].items_read;
            check!(
                StreamItems,
                read == item.saturating_sub(1),
                "call {} fails after {read} items",
                self.number
            );
        }
    }

    pub fn check_success(&self, results: &[(usize, Payload)]) {
        let number = self.number;
        check!(RightOutcome, self.was_sent(), "call {number} succeeds without being sent");
        let mut results = results.iter();
        for &Recipient { rank, piece, answers } in &self.recipients {
            check!(
                RightOutcome,
                self.ranks[rank].has_succeeded,
                "call {number} succeeds without rank {rank}"
            );
            if !answers {
                continue;
            }
            let result = results.next().map(|(from, payload)| (*from, payload.value));
            let is_right = match (result, self.spec.behaviour.items) {
                (Some((from, _)), Some(items)) => {
                    let read = self.ranks[rank].items_read;
                    check!(StreamItems, read == items, "call {number} ends after {read} of {items} items");
                    from == rank
                }
                (Some((from, Value::Result { call, piece: got, rank: maker })), None) => {
                    (from, maker, call, got) == (rank, rank, number, piece)
                }
                _ => false,
            };
            check!(RightOutcome, is_right, "call {number} has {result:?} for rank {rank}");
        }
        check!(RightOutcome, results.next().is_none(), "call {number} has a result that nobody wants");
    }
}
