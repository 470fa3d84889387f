//! Which operations some ranks have entered, summed up so that one rank can judge all.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::collective::Signature;
use crate::element::ElementKind;

/// One end of a send and its receive, within a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Transfer {
    pub from: usize,
    pub to: usize,
    /// How many transfers between the same two ranks come before it.
    pub index: usize,
    pub elements: (ElementKind, usize),
    pub is_send: bool,
}

/// What one rank has entered: an operation, or a group of them.
#[derive(Clone, Debug)]
pub struct Entered {
    pub signature: Signature,
    pub transfers: Vec<Transfer>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Vote {
    signature: Signature,
    ranks: usize,
    lowest_rank: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Votes {
    votes: Vec<Vote>,
    /// Those whose other end has not been seen.
    unmatched: Vec<Transfer>,
}

/// The next operations of some ranks on one communicator, as far as all of them have come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tally {
    /// The fingerprint of the communicator, if all of them have the same one.
    pub communicator: Option<u64>,
    operations: Vec<Votes>,
    /// The data of a small collective on the host, in any order.
    pub contributions: Vec<Contribution>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contribution {
    pub position: usize,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

/// What the root makes of a whole tally.
#[derive(Serialize, Deserialize)]
pub struct Decision {
    /// How many of the tally's operations all ranks have entered.
    pub agreed: usize,
    /// For a new communicator, if they do not all have the same one.
    pub new_id: Option<Vec<u8>>,
}

/// The first thing that the ranks differ in.
#[derive(Debug, PartialEq, Eq)]
pub struct Dissent {
    /// Which of the tally's operations.
    pub operation: usize,
    pub rank: usize,
    pub difference: Difference,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Difference {
    Signature {
        own: Signature,
        usual: Signature,
        usual_ranks: usize,
    },
    /// Another rank's transfer, of which this one lacks the other end.
    Transfer(Transfer),
}

impl Difference {
    /// What the rank at fault did, as the collective with this number among so many ranks.
    pub fn reason(&self, number: u64, size: usize) -> String {
        match self {
            Self::Signature { own, usual, usual_ranks } => {
                format!(
                    "entered {own} as collective {number}, where {usual_ranks} of the {size} ranks entered {usual}"
                )
            }
            Self::Transfer(transfer) => {
                let (kind, len) = transfer.elements;
                let (lacks, other, does) = match transfer.is_send {
                    true => ("recv", transfer.from, "sends"),
                    false => ("send", transfer.to, "expects"),
                };
                format!(
                    "has no {lacks} for the {len} {kind} that rank {other} of the communicator {does}, in the \
                     group that is collective {number}"
                )
            }
        }
    }
}

impl Tally {
    pub fn of<'a>(
        rank: usize,
        communicator: Option<u64>,
        entered: impl Iterator<Item = &'a Entered>,
    ) -> Self {
        let votes = |entered: &Entered| Votes {
            votes: vec![Vote { signature: entered.signature, ranks: 1, lowest_rank: rank }],
            unmatched: entered.transfers.clone(),
        };
        Self { communicator, operations: entered.map(votes).collect(), contributions: Vec::new() }
    }

    /// Of one rank in a collective on the host.
    pub fn on_host(rank: usize, signature: Signature) -> Self {
        Self::of(rank, None, [Entered { signature, transfers: Vec::new() }].iter())
    }

    #[allow(clippy::len_without_is_empty, reason = "every rank enters at least one")]
    pub fn len(&self) -> usize {
        self.operations.len()
    }

    pub fn merge(&mut self, other: Self) {
        if self.communicator != other.communicator {
            self.communicator = None;
        }
        self.operations.truncate(other.len());
        self.contributions.extend(other.contributions);
        for (own, other) in self.operations.iter_mut().zip(other.operations) {
            for vote in other.votes {
                match own.votes.iter_mut().find(|known| known.signature == vote.signature) {
                    Some(known) => {
                        known.ranks = known.ranks.saturating_add(vote.ranks);
                        known.lowest_rank = known.lowest_rank.min(vote.lowest_rank);
                    }
                    None => own.votes.push(vote),
                }
            }
            own.unmatched.extend(other.unmatched);
            own.unmatched = unmatched(&own.unmatched);
        }
    }

    /// Once all ranks are in the tally: blames the first that differs from the majority. A tie goes to the lower ranks.
    pub fn dissent(&self) -> Option<Dissent> {
        for (operation, Votes { votes, unmatched: transfers }) in self.operations.iter().enumerate() {
            let usual = votes.iter().max_by_key(|vote| (vote.ranks, std::cmp::Reverse(vote.lowest_rank)))?;
            let others = votes.iter().filter(|vote| vote.signature != usual.signature);
            if let Some(odd) = others.min_by_key(|vote| vote.lowest_rank) {
                let difference = Difference::Signature {
                    own: odd.signature,
                    usual: usual.signature,
                    usual_ranks: usual.ranks,
                };
                return Some(Dissent { operation, rank: odd.lowest_rank, difference });
            }
            // Where the two ends differ in length, the receiver is blamed.
            if let Some(transfer) = unmatched(transfers).into_iter().min_by_key(|transfer| !transfer.is_send)
            {
                let rank = if transfer.is_send { transfer.to } else { transfer.from };
                return Some(Dissent { operation, rank, difference: Difference::Transfer(transfer) });
            }
        }
        None
    }
}

fn unmatched(transfers: &[Transfer]) -> Vec<Transfer> {
    let mut ends = BTreeMap::new();
    for transfer in transfers {
        let pair = Transfer { is_send: true, ..*transfer };
        if ends.remove(&pair).is_none() {
            ends.insert(pair, *transfer);
        }
    }
    ends.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::ReduceOp;
    use crate::messages::collective::Operation;

    fn sum_of(len: usize) -> Signature {
        Operation::AllReduce(ReduceOp::Sum).of::<f32>(len)
    }

    /// Merges from the last rank on, since the order must not matter.
    fn tally(ranks: &[Vec<Entered>]) -> Tally {
        let tallies =
            ranks.iter().enumerate().map(|(rank, entered)| Tally::of(rank, Some(7), entered.iter()));
        let merge = |mut all: Tally, one| {
            all.merge(one);
            all
        };
        tallies.rev().reduce(merge).unwrap()
    }

    fn of_lengths(ranks: &[&[usize]]) -> Tally {
        let entered = |&len: &usize| Entered { signature: sum_of(len), transfers: vec![] };
        tally(&ranks.iter().map(|lengths| lengths.iter().map(entered).collect()).collect::<Vec<_>>())
    }

    #[test]
    fn ranks_agree_as_far_as_the_slowest_has_come() {
        let tally = of_lengths(&[&[1, 2, 3], &[1, 2], &[1, 2, 9]]);
        assert_eq!((tally.len(), tally.dissent(), tally.communicator), (2, None, Some(7)));
    }

    #[test]
    fn the_first_rank_outside_the_majority_is_blamed_and_a_tie_goes_to_the_lower() {
        let difference = Difference::Signature { own: sum_of(5), usual: sum_of(2), usual_ranks: 2 };
        assert_eq!(
            of_lengths(&[&[1, 5], &[1, 2], &[1, 6], &[1, 2]]).dissent(),
            Some(Dissent { operation: 1, rank: 0, difference })
        );
        assert_eq!(of_lengths(&[&[1], &[2], &[2], &[1]]).dissent().unwrap().rank, 1);
    }

    #[test]
    fn a_communicator_is_common_only_if_all_have_it() {
        for other in [None, Some(8)] {
            let mut tally = Tally::of(0, other, [].iter());
            tally.merge(Tally::of(1, Some(7), [].iter()));
            tally.merge(Tally::of(2, Some(7), [].iter()));
            assert_eq!(tally.communicator, None);
        }
    }

    #[test]
    fn every_send_needs_a_receive_of_its_length() {
        let end = |from, to, len, is_send| Transfer {
            from,
            to,
            index: 0,
            elements: (ElementKind::F32, len),
            is_send,
        };
        let judge = |ranks: [Vec<Transfer>; 3]| {
            let dissent =
                tally(&ranks.map(|transfers| vec![Entered { signature: sum_of(0), transfers }])).dissent();
            dissent.map(|dissent| (dissent.rank, dissent.difference))
        };
        let ring =
            |rank: usize| vec![end(rank, (rank + 1) % 3, 4, true), end((rank + 2) % 3, rank, 4, false)];
        assert_eq!(judge([0, 1, 2].map(ring)), None);
        let send = end(0, 2, 4, true);
        let short = end(0, 2, 3, false);
        assert_eq!(judge([vec![send], vec![], vec![short]]), Some((2, Difference::Transfer(send))));
        assert_eq!(judge([vec![], vec![], vec![short]]), Some((0, Difference::Transfer(short))));
    }
}
