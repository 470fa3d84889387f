//! An object's states at one point, and which of them each rank gets back, however many ranks there are by then.

use std::ffi::OsString;
use std::ops::Range;

use rankwise_proto::ids::ObjectId;
use rankwise_proto::messages::call::Action;
use rankwise_proto::schema::{SnapshotFunctions, WorkerSchema};
use rankwise_proto::state::StateLayout;

use super::submission::{CallKind, Part, PerRank, Submission};

/// The call that takes the states, if the worker has a `#[snapshot]`. With `prefix`, they go to files.
///
/// All ranks run it even for a replicated state, since gathering that may take a collective.
pub fn snapshot_call<P: Clone + Default>(
    object: ObjectId,
    schema: &WorkerSchema,
    world_size: usize,
    prefix: Option<OsString>,
) -> Option<Submission<P>> {
    let SnapshotFunctions { snapshot, layout, .. } = schema.snapshot_functions?;
    let mut parts = Part::for_ranks(0..world_size, &P::default(), layout != StateLayout::Replicated);
    parts[0].answer = true;
    let action = prefix.map_or(Action::Invoke(snapshot), |prefix| Action::Save { prefix });
    Some(Submission::plain(object, action, schema.function_name(snapshot), CallKind::Once, parts, world_size))
}

/// What must be done with a payload that holds a state, by code that cannot look into one.
#[derive(Clone, Debug)]
pub struct StateCodec<P> {
    /// Of a shard.
    pub item_count: fn(&P) -> usize,
    /// The argument of a sharded `#[restore]`: these items of the shards, counted from the first one's start.
    pub of_shards: fn(Range<usize>, &[P]) -> P,
    /// What counts against `max_message`.
    pub size: fn(&P) -> u64,
}

#[derive(Clone, Debug)]
pub struct Snapshot<P> {
    codec: StateCodec<P>,
    layout: StateLayout,
    /// By rank, or the one that is replicated.
    states: Vec<P>,
    /// For shards, how many items there are up to the end of each.
    ends: Vec<usize>,
    /// Whether each state is a file's description.
    is_stored: bool,
}

impl<P: Clone + Default> Snapshot<P> {
    /// From the results of a [`snapshot_call`].
    pub fn in_memory(codec: StateCodec<P>, layout: StateLayout, results: PerRank<(usize, P)>) -> Self {
        Self {
            is_stored: false,
            ..Self::stored(codec, layout, results.into_iter().map(|(_, state)| state).collect())
        }
    }

    /// There is at least one file.
    pub fn stored(codec: StateCodec<P>, layout: StateLayout, states: Vec<P>) -> Self {
        let mut ends = Vec::new();
        if layout == StateLayout::Sharded {
            for shard in &states {
                ends.push((codec.item_count)(shard).saturating_add(ends.last().copied().unwrap_or(0)));
            }
        }
        Self { codec, layout, states, ends, is_stored: true }
    }

    fn state_of(&self, rank: usize, world_size: usize) -> P {
        match self.layout {
            StateLayout::PerRank => self.states[rank].clone(),
            StateLayout::Replicated => self.states[0].clone(),
            StateLayout::Sharded => {
                let (shards, items) = share_of(&self.ends, rank, world_size);
                (self.codec.of_shards)(items, &self.states[shards])
            }
        }
    }

    /// The most bytes that one of so many ranks would be sent.
    pub fn largest_part(&self, world_size: usize) -> u64 {
        (0..world_size).map(|rank| (self.codec.size)(&self.state_of(rank, world_size))).max().unwrap_or(0)
    }

    /// The call that gives `ranks`, which ascend, their states.
    pub(super) fn restore_call(
        &self,
        (object, schema): (ObjectId, &WorkerSchema),
        ranks: &[usize],
        world_size: usize,
        kind: CallKind,
    ) -> Option<Submission<P>> {
        let restore = schema.snapshot_functions?.restore;
        let part = |&rank: &usize| Part { rank, payload: self.state_of(rank, world_size), answer: false };
        let action = if self.is_stored { Action::Load } else { Action::Invoke(restore) };
        let parts = ranks.iter().map(part).collect();
        Some(Submission::plain(object, action, schema.function_name(restore), kind, parts, world_size))
    }
}

/// The shards that a rank's items are in, and where those lie from the first one's start. As many ranks as there are
/// shards each get their own back, and any other number gets even shares.
fn share_of(ends: &[usize], rank: usize, world_size: usize) -> (Range<usize>, Range<usize>) {
    let start_of = |shard: usize| shard.checked_sub(1).map_or(0, |before| ends[before]);
    if world_size == ends.len() {
        return (rank..rank + 1, 0..ends[rank] - start_of(rank));
    }
    let total = start_of(ends.len());
    let [start, stop] =
        [rank, rank + 1].map(|rank| rank * (total / world_size) + rank.min(total % world_size));
    let first = ends.partition_point(|&end| end <= start).min(ends.len() - 1);
    let last = ends.partition_point(|&end| end < stop).max(first);
    (first..last + 1, start - start_of(first)..stop - start_of(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_of_any_number_of_ranks_are_the_items_in_order() {
        for counts in [&[3, 3, 2, 2][..], &[0, 9, 0, 1], &[0, 0], &[1], &[7, 0]] {
            let mut next = 0..;
            let shards: Vec<Vec<usize>> =
                counts.iter().map(|&count| next.by_ref().take(count).collect()).collect();
            let ends: Vec<usize> = (1..=counts.len()).map(|end| counts[..end].iter().sum()).collect();
            for world_size in 1..=12 {
                let share = |rank| {
                    let (from, items) = share_of(&ends, rank, world_size);
                    shards[from].concat()[items].to_vec()
                };
                let shares: Vec<Vec<usize>> = (0..world_size).map(share).collect();
                assert_eq!(shares.concat(), shards.concat(), "{counts:?} over {world_size}");
                let is_even = shares.is_sorted_by(|a, b| a.len() >= b.len())
                    && shares[0].len() <= shares[world_size - 1].len() + 1;
                assert!(if world_size == counts.len() { shares == shards } else { is_even }, "{shares:?}");
            }
        }
    }

    #[test]
    fn a_rank_is_sent_only_the_shards_that_it_needs() {
        assert_eq!(share_of(&[3, 6, 9, 12], 1, 3), (1..3, 1..5));
        assert_eq!(share_of(&[3, 6, 9, 12], 1, 2), (2..4, 0..6));
    }
}
