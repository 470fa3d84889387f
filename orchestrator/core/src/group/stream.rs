//! A stream's unread items, the credit that reading them earns, and the item after which its ranks stop.

use std::collections::{BTreeSet, VecDeque};

use rankwise_proto::messages::call::{STREAM_WINDOW, item_cost};

use super::submission::Items;

/// Credit goes back in amounts of this size, since each costs a system call.
const CREDIT_STEP: u64 = STREAM_WINDOW / 4;

/// For ranks whose items are not wanted, once there is no reader to keep pace with.
pub(super) const UNLIMITED_CREDIT: u64 = 1 << 60;

struct Item<P> {
    part: usize,
    rank: usize,
    payload: P,
    cost: u64,
}

/// What the reader owes one part.
struct Credit {
    amount: u64,
    is_answering: bool,
}

struct Halt {
    /// The ranks that have not said how many items they have begun.
    awaited: BTreeSet<usize>,
    fewest_begun: u64,
    most_begun: u64,
}

pub(super) struct StreamState<P> {
    unopened: usize,
    items: VecDeque<Item<P>>,
    /// How many have ever come.
    arrived: u64,
    credits: Vec<Credit>,
    has_reader_to_follow: bool,
    halt: Option<Halt>,
}

impl<P> StreamState<P> {
    /// `answers` tells for each part whether its items are wanted.
    pub fn new(answers: impl Iterator<Item = bool>) -> Self {
        let credits: Vec<Credit> = answers.map(|is_answering| Credit { amount: 0, is_answering }).collect();
        Self {
            unopened: credits.len(),
            items: VecDeque::new(),
            arrived: 0,
            credits,
            has_reader_to_follow: true,
            halt: None,
        }
    }

    pub fn on_opened(&mut self) {
        self.unopened = self.unopened.saturating_sub(1);
    }

    pub fn is_open_on_all_ranks(&self) -> bool {
        self.unopened == 0
    }

    pub fn has_items(&self) -> bool {
        !self.items.is_empty()
    }

    pub fn arrived(&self) -> u64 {
        self.arrived
    }

    pub fn push(&mut self, part: usize, rank: usize, payload: P, size: u64) {
        self.arrived += 1;
        self.items.push_back(Item { part, rank, payload, cost: item_cost(size) });
    }

    pub fn discard_items(&mut self) {
        self.items.clear();
    }

    /// Moves up to one step's worth of items into `into`, and gives the credit that is now due, by part.
    /// Parts whose items are not wanted earn it at the same pace.
    pub fn take(&mut self, into: &mut Items<P>) -> Vec<(usize, u64)> {
        let mut cost = 0;
        let mut count = 0;
        while cost < CREDIT_STEP
            && let Some(item) = self.items.pop_front()
        {
            self.credits[item.part].amount += item.cost;
            cost += item.cost;
            count += 1;
            into.push_back((item.rank, item.payload));
        }
        let mut due = Vec::new();
        for (part, credit) in self.credits.iter_mut().enumerate() {
            if !credit.is_answering {
                credit.amount += count * item_cost(0);
            }
            if credit.amount >= CREDIT_STEP {
                due.push((part, std::mem::take(&mut credit.amount)));
            }
        }
        due
    }

    /// Notes that a part has ended. Returns whether the parts that do not answer now need [`UNLIMITED_CREDIT`].
    pub fn on_ended(&mut self, part: usize) -> bool {
        self.credits[part].is_answering && std::mem::take(&mut self.has_reader_to_follow)
    }

    /// Returns whether `ranks` are to be halted, which they are only once.
    pub fn halt(&mut self, ranks: &[usize]) -> bool {
        if self.halt.is_some() {
            return false;
        }
        self.halt =
            Some(Halt { awaited: ranks.iter().copied().collect(), fewest_begun: u64::MAX, most_begun: 0 });
        true
    }

    /// Notes how many items a halted rank has begun. With the last rank, gives the count at which all are to stop.
    pub fn on_halted(&mut self, rank: usize, begun: u64) -> Option<u64> {
        let halt = self.halt.as_mut()?;
        if !halt.awaited.remove(&rank) {
            return None;
        }
        halt.fewest_begun = halt.fewest_begun.min(begun);
        halt.most_begun = halt.most_begun.max(begun);
        halt.awaited.is_empty().then_some(halt.most_begun)
    }

    /// A halted rank does not send the items that it makes only to catch up. If the furthest rank was already looking
    /// past the last item, all reach the end and report success, though those items are missing.
    pub fn may_lack_items(&self) -> bool {
        self.halt.as_ref().is_some_and(|halt| halt.most_begun.saturating_sub(halt.fewest_begun) > 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_that_does_not_answer_earns_credit_at_the_readers_pace() {
        let mut stream = StreamState::new([true, false].into_iter());
        for number in 0..300 {
            stream.push(0, 4, number, 1);
        }
        let mut read = Items::new();
        assert_eq!(stream.take(&mut read), [(0, CREDIT_STEP), (1, CREDIT_STEP)]);
        assert_eq!(read.len(), 256);
        assert_eq!(stream.take(&mut read), []);
        assert_eq!(read, (0..300).map(|number| (4, number)).collect::<Items<_>>());
    }

    #[test]
    fn the_first_answering_rank_to_end_frees_the_others() {
        let mut stream = StreamState::<()>::new([false, true, true].into_iter());
        assert_eq!([0, 1, 2].map(|part| stream.on_ended(part)), [false, true, false]);
    }

    #[test]
    fn all_ranks_stop_at_the_furthest_item_and_are_told_once() {
        let mut stream = StreamState::<()>::new([true; 3].into_iter());
        assert_eq!(stream.on_halted(0, 99), None);
        assert!(stream.halt(&[0, 2]) && !stream.halt(&[0]));
        let answers = [(2, 7), (1, 50), (0, 5), (0, 5)].map(|(rank, begun)| stream.on_halted(rank, begun));
        assert_eq!(answers, [None, None, Some(7), None]);
    }
}
