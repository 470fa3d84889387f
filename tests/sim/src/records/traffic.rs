//! The calls that have been sent and not answered, counted from what crosses the connections.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwise_core::group::WINDOW;
use rankwise_proto::ids::{CallId, MAX_IN_FLIGHT, ObjectId};

use crate::check::{check, violation};
use crate::context::Context;
use crate::tally::Section;
use crate::wire::CallNumber;

/// One concurrent function of one object.
type Function = (ObjectId, u16);

/// The latest call that has gone out: of each concurrent function, and with `None` the exclusive one.
#[derive(Default)]
pub struct Order(BTreeMap<Option<Function>, CallNumber>);

impl Order {
    /// Only a concurrent call may pass another, and only one of another function.
    pub fn check_next(&mut self, number: CallNumber, function: Option<Function>) {
        for class in [None, function] {
            let last = self.0.get(&class).copied();
            check!(OneOrder, last < Some(number), "call {number} goes out after call {last:?}");
        }
        self.0.insert(function, number);
    }
}

pub struct SentCall {
    pub number: Option<CallNumber>,
    /// Those that have not answered.
    pub ranks: Vec<usize>,
    /// What it takes of the window.
    pub size: u64,
    /// With its limit.
    pub concurrent: Option<(Function, usize)>,
    pub needs_idle_ranks: bool,
    /// When it went out, or its latest item came in.
    pub last_news: Duration,
    /// The ranks that have been told that nobody waits for it.
    pub cancelled_on: Vec<usize>,
}

#[derive(Clone, Default)]
struct OnRank {
    /// Of the calls that it has.
    slots: BTreeSet<usize>,
    /// When it last answered an exclusive call.
    last_answer: Duration,
    concurrent: BTreeMap<Function, usize>,
}

pub struct Traffic {
    calls: BTreeMap<CallId, SentCall>,
    ranks: Vec<OnRank>,
    size: u64,
    last_id: Option<CallId>,
}

impl Traffic {
    pub fn new(most_ranks: usize) -> Self {
        let ranks = vec![OnRank::default(); most_ranks];
        Self { calls: BTreeMap::new(), ranks, size: 0, last_id: None }
    }

    pub fn on_sent(&mut self, cx: &mut Context<'_>, id: CallId, call: SentCall) {
        check!(OneOrder, self.last_id < Some(id), "{id:?} goes out after {:?}", self.last_id);
        self.last_id = Some(id);
        let fits = call.size == 0 || self.size == 0 || self.size + call.size <= WINDOW;
        check!(Limits, fits, "{} bytes go out beside {}", call.size, self.size);
        self.size += call.size;
        if call.size > 0 && self.size >= WINDOW {
            cx.count(Section::Reached, "full window");
        }
        for &rank in &call.ranks {
            let load = &mut self.ranks[rank];
            check!(
                Limits,
                !call.needs_idle_ranks || load.slots.is_empty(),
                "{id:?} goes to the busy rank {rank}"
            );
            check!(Limits, load.slots.insert(id.slot()), "{id:?} takes a slot that is in use on rank {rank}");
            if load.slots.len() == MAX_IN_FLIGHT {
                cx.count(Section::Reached, "all slots in use");
            }
            if let Some((function, limit)) = call.concurrent {
                let running = load.concurrent.entry(function).or_default();
                *running += 1;
                check!(Limits, *running <= limit, "rank {rank} gets {running} calls of {function:?}");
            } else {
                let is_clear = load.concurrent.values().all(|&running| running == 0);
                check!(OneOrder, is_clear, "the exclusive {id:?} meets concurrent calls on rank {rank}");
            }
        }
        self.calls.insert(id, call);
    }

    pub fn number_of(&self, id: CallId) -> Option<CallNumber> {
        self.calls.get(&id)?.number
    }

    pub fn is_on_rank(&self, id: CallId, rank: usize) -> bool {
        self.calls.get(&id).is_some_and(|call| call.ranks.contains(&rank))
    }

    pub fn on_cancelled(&mut self, id: CallId, rank: usize) {
        if let Some(call) = self.calls.get_mut(&id) {
            call.cancelled_on.push(rank);
        }
    }

    pub fn check_cancelled(&self, number: CallNumber) {
        for call in self.calls.values().filter(|call| call.number == Some(number)) {
            let untold = call.ranks.iter().find(|rank| !call.cancelled_on.contains(rank));
            check!(
                Cancelled,
                untold.is_none(),
                "rank {untold:?} is not told that call {number} is withdrawn"
            );
        }
    }

    /// Returns whether the call's last rank has now answered.
    pub fn on_answered(&mut self, now: Duration, id: CallId, rank: usize) -> bool {
        let Some(call) = self.calls.get_mut(&id) else { return false };
        let Some(at) = call.ranks.iter().position(|&silent| silent == rank) else { return false };
        call.ranks.remove(at);
        self.ranks[rank].slots.remove(&id.slot());
        if let Some((function, _)) = call.concurrent {
            *self.ranks[rank].concurrent.entry(function).or_default() -= 1;
        } else {
            self.ranks[rank].last_answer = now;
        }
        if !call.ranks.is_empty() {
            return false;
        }
        self.size -= call.size;
        self.calls.remove(&id);
        true
    }

    pub fn on_disconnected(&mut self, now: Duration, rank: usize) {
        let ids: Vec<CallId> = self.calls.keys().copied().collect();
        for id in ids {
            self.on_answered(now, id, rank);
        }
    }

    pub fn on_item(&mut self, now: Duration, id: CallId) {
        if let Some(call) = self.calls.get_mut(&id) {
            call.last_news = now;
        }
    }

    /// Since when the rank can have been at this call, with nothing to show for it. `None` if it does not have it.
    pub fn running_since(&self, id: CallId, rank: usize) -> Option<Duration> {
        let call = self.calls.get(&id).filter(|call| call.ranks.contains(&rank))?;
        if call.concurrent.is_some() {
            return Some(call.last_news);
        }
        let is_ahead = |(_, call): (_, &SentCall)| call.ranks.contains(&rank);
        (!self.calls.range(..id).any(is_ahead)).then(|| call.last_news.max(self.ranks[rank].last_answer))
    }

    pub fn is_idle(&self, rank: usize) -> bool {
        self.ranks[rank].slots.is_empty()
    }

    pub fn check_empty(&self) {
        if let Some((id, call)) = self.calls.first_key_value() {
            violation!(Ends, "ranks {:?} never answer {id:?}, call {:?}", call.ranks, call.number);
        }
    }
}
