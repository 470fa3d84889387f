//! Which agents forward a group's calls to others, and when an agent passes its ranks' replies on.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rankwise_proto::ids::CallId;
use rankwise_proto::messages::call::ReplyKind;

/// To how many nodes the driver sends a call itself.
pub const MOST_RELAYS: usize = 256;

/// How long a reply waits for those of the node's other ranks. For so long, the driver may take its rank for a late one.
const LONGEST_HOLD: Duration = Duration::from_millis(10);

/// How many bytes go in one message, unless one reply has more.
pub const MOST_HELD: u64 = 1 << 20;

/// The nodes that each relay serves. It leads to the first of them, which forwards to the others.
///
/// A node that is lost takes those behind it out of reach, so there are as few behind each as can be.
pub fn nodes_by_relay<T>(nodes: &[T], most_relays: usize) -> impl Iterator<Item = &[T]> {
    let relays = nodes.len().min(most_relays.max(1));
    (0..relays).map(move |relay| &nodes[nodes.len() * relay / relays..nodes.len() * (relay + 1) / relays])
}

/// The replies that an agent holds back, so that a call gets one message for all its ranks there. They keep their order.
pub struct HeldReplies<R> {
    unanswered: BTreeSet<(CallId, usize)>,
    replies: Vec<R>,
    size: u64,
    due: Option<Instant>,
}

impl<R> Default for HeldReplies<R> {
    fn default() -> Self {
        Self { unanswered: BTreeSet::new(), replies: Vec::new(), size: 0, due: None }
    }
}

/// What a reply means for those that are held.
#[derive(Clone, Copy, Debug)]
pub enum Urgency {
    /// They can wait for the call's other ranks.
    Done(CallId),
    Failed(CallId),
    /// A reader may be waiting for this very one.
    High,
    Low,
}

impl Urgency {
    pub fn of(kind: &ReplyKind) -> Self {
        match kind {
            ReplyKind::Done(call) => Self::Done(*call),
            ReplyKind::Failed(call, _) => Self::Failed(*call),
            ReplyKind::Opened(_) | ReplyKind::Item(_) => Self::High,
            ReplyKind::Released(_) | ReplyKind::Spans(_) => Self::Low,
        }
    }
}

impl<R> HeldReplies<R> {
    pub fn on_sent(&mut self, call: CallId, rank: usize) {
        self.unanswered.insert((call, rank));
    }

    /// These will answer nothing more. They ascend.
    pub fn forget(&mut self, ranks: &[usize]) {
        self.unanswered.retain(|(_, rank)| ranks.binary_search(rank).is_err());
    }

    pub fn awaits_any(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Gives those that must go first, if this one does not fit beside them.
    #[must_use]
    pub fn add(
        &mut self,
        now: Instant,
        rank: usize,
        urgency: Urgency,
        size: u64,
        reply: R,
    ) -> Option<Vec<R>> {
        let earlier = (self.size + size > MOST_HELD).then(|| self.take_all()).flatten();
        if let Urgency::Done(call) | Urgency::Failed(call) = urgency {
            self.unanswered.remove(&(call, rank));
        }
        self.replies.push(reply);
        self.size += size;
        let may_wait = match urgency {
            Urgency::Done(call) => self.unanswered.range((call, 0)..=(call, usize::MAX)).next().is_some(),
            Urgency::Low => self.awaits_any(),
            Urgency::Failed(_) | Urgency::High => false,
        };
        let due = if may_wait && self.size < MOST_HELD { now + LONGEST_HOLD } else { now };
        self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        earlier
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.due
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Vec<R>> {
        self.due.filter(|due| *due <= now).and_then(|_| self.take_all())
    }

    /// For when something else is to follow them.
    pub fn take_all(&mut self) -> Option<Vec<R>> {
        self.size = 0;
        self.due.take().map(|_| std::mem::take(&mut self.replies))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::fixtures::millis;

    fn sent_to(ranks: usize) -> (HeldReplies<usize>, CallId) {
        let (mut held, call) = (HeldReplies::default(), CallId::new(1, 0));
        (0..ranks).for_each(|rank| held.on_sent(call, rank));
        (held, call)
    }

    #[test]
    fn replies_wait_for_the_last_rank_but_not_for_long() {
        let (mut held, call) = sent_to(4);
        let mut reply = |at, rank| {
            assert_eq!(held.add(millis(at), rank, Urgency::Done(call), 1, rank), None);
            held.take_due(millis(at))
        };
        assert_eq!(
            [reply(0, 2), reply(10, 0), reply(11, 3), reply(12, 1)],
            [None, Some(vec![2, 0]), None, Some(vec![3, 1])]
        );
        assert!(!held.awaits_any() && held.next_timeout().is_none());
    }

    #[test]
    fn a_failure_or_an_item_takes_the_others_along_at_once() {
        for urgency in [Urgency::Failed(CallId::new(1, 0)), Urgency::High] {
            let (mut held, call) = sent_to(3);
            let _ = held.add(millis(0), 0, Urgency::Done(call), 1, 0);
            let _ = held.add(millis(0), 0, Urgency::Low, 1, 9);
            assert_eq!((held.take_due(millis(0)), held.next_timeout()), (None, Some(millis(10))));
            let _ = held.add(millis(1), 1, urgency, 1, 1);
            assert_eq!(held.take_due(millis(1)), Some(vec![0, 9, 1]));
        }
    }

    #[test]
    fn a_large_reply_goes_alone_and_a_rank_that_is_gone_is_not_waited_for() {
        let (mut held, call) = sent_to(4);
        assert_eq!(held.add(millis(0), 0, Urgency::Done(call), 1, 0), None);
        assert_eq!(held.add(millis(0), 1, Urgency::Done(call), MOST_HELD, 1), Some(vec![0]));
        assert_eq!(held.take_due(millis(0)), Some(vec![1]));
        held.forget(&[3]);
        assert_eq!(
            (held.add(millis(0), 2, Urgency::Done(call), 1, 2), held.take_due(millis(0))),
            (None, Some(vec![2]))
        );
    }

    #[test]
    fn nodes_forward_only_past_the_limit_and_to_as_few_as_can_be() {
        let sizes = |nodes, most| Vec::from_iter(nodes_by_relay(&vec![(); nodes], most).map(<[()]>::len));
        assert_eq!(
            [sizes(0, 3), sizes(3, 3), sizes(4, 3), sizes(7, 2)],
            [vec![], vec![1, 1, 1], vec![1, 1, 2], vec![3, 4]]
        );
        assert_eq!(sizes(12_500, MOST_RELAYS).into_iter().max(), Some(49));
    }
}
