//! One pending call.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rankwise_worker::codec::Payload;
use rankwise_worker::error::Report;
use rankwise_worker::failure::Failure;
use rankwise_worker::ids::{CallId, ObjectId};
use rankwise_worker::protocol::Action;

use super::objects::Notice;

/// One rank's share of a call.
#[derive(Clone)]
pub(crate) struct Part {
    pub rank: usize,
    pub payload: Payload,
    /// Whether this rank's result is wanted.
    pub answer: bool,
}

impl Part {
    /// The same payload for every rank, with no result wanted.
    pub fn for_all(world_size: usize, payload: &Payload) -> Vec<Self> {
        (0..world_size).map(|rank| Self { rank, payload: payload.clone(), answer: false }).collect()
    }
}

/// What becomes of a call when its group loses a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Fails.
    Once,
    /// Runs again after the restart.
    Retry,
    /// Builds an object for the first time.
    Build,
    /// Builds or restores an object during a restart, ahead of the queue.
    Rebuild,
    /// Drops an object, which a lost process has done anyway.
    Destroy,
}

/// A call's timeout.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    pub length: Duration,
    pub end: Instant,
}

impl Limit {
    /// `None` for a length beyond the end of the clock.
    pub fn starting_now(length: Duration) -> Option<Self> {
        Instant::now().checked_add(length).map(|end| Self { length, end })
    }
}

pub(crate) struct Submission {
    pub object: ObjectId,
    pub action: Action,
    /// For reports.
    pub function: std::borrow::Cow<'static, str>,
    pub purpose: Purpose,
    /// In rank order.
    pub parts: Vec<Part>,
    pub limit: Option<Limit>,
}

/// A call that succeeded.
pub(crate) struct Settled {
    /// Of the ranks whose results were wanted, in rank order.
    pub results: Vec<(usize, Payload)>,
    /// The call's place in the group's order.
    pub sequence: u64,
    /// How many losses the group had seen when the call ended.
    pub losses: u64,
}

pub(super) type Outcome = Result<Settled, Box<Report>>;

pub(super) enum Caller {
    Waiting(Option<Waker>),
    /// The outcome is not taken yet. If it tells of a restart, it carries the notice.
    Served(Outcome, Option<Arc<Notice>>),
    Gone,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Queued,
    Sent(CallId),
    /// No rank has it any more.
    Over,
}

pub(super) struct Entry {
    pub submission: Submission,
    pub sequence: u64,
    pub stage: Stage,
    pub caller: Caller,
    /// The bytes that count against the window.
    pub weight: u64,
    /// One for each part.
    pub replies: Vec<Option<Payload>>,
    pub outstanding: usize,
    /// In order of arrival, by rank.
    pub failures: Vec<(usize, Failure)>,
    /// When the entry next needs attention: its timeout, or the end of the wait for like failures.
    pub alarm: Option<Instant>,
    pub first_reply: Option<Instant>,
    pub warnings: u32,
}

impl Entry {
    pub fn new(submission: Submission, sequence: u64) -> Self {
        let parts = &submission.parts;
        let distinct = parts.chunk_by(|a, b| a.payload.is_same(&b.payload));
        Self {
            weight: distinct.map(|same| same[0].payload.size()).sum(),
            replies: vec![None; parts.len()],
            outstanding: parts.len(),
            submission,
            sequence,
            stage: Stage::Queued,
            caller: Caller::Waiting(None),
            failures: Vec::new(),
            alarm: None,
            first_reply: None,
            warnings: 0,
        }
    }

    /// Forgets the replies, so that the call can be sent again.
    pub fn rewind(&mut self) {
        self.replies.fill(None);
        self.outstanding = self.replies.len();
        self.failures.clear();
        self.first_reply = None;
        self.stage = Stage::Queued;
    }

    /// The ranks that have replied, or those that have not.
    pub fn ranks(&self, replied: bool) -> impl Iterator<Item = usize> + Clone {
        let parts = self.submission.parts.iter().zip(&self.replies);
        parts.filter(move |(_, reply)| reply.is_some() == replied).map(|(part, _)| part.rank)
    }

    pub fn is_awaited(&self) -> bool {
        matches!(self.caller, Caller::Waiting(_))
    }
}
