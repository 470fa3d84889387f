//! What a snapshot's states look like, and which part of them the manual says each rank gets back.

use std::ops::Range;

use rankwise_core::group::StateCodec;
use rankwise_proto::state::StateLayout;

use crate::check::{check, violation};
use crate::wire::{Payload, State, Value};

/// An item takes one byte.
pub const CODEC: StateCodec<Payload> = StateCodec {
    item_count: |shard| state_in(shard).count,
    of_shards,
    size: |state| state_in(state).count as u64,
};

fn state_in(payload: &Payload) -> State {
    let Value::State(state) = payload.value else { violation!(Restored, "{payload:?} passes for a state") };
    state
}

fn of_shards(items: Range<usize>, shards: &[Payload]) -> Payload {
    let whole = state_in(&shards[0]);
    let mut end = whole.first;
    for shard in shards.iter().map(state_in) {
        check!(Restored, (shard.snapshot, shard.first) == (whole.snapshot, end), "{shards:?} do not join");
        end += shard.count;
    }
    check!(Restored, whole.first + items.end <= end, "{shards:?} do not have the items {items:?}");
    let mut share = shards[0].clone();
    share.value = Value::State(State { first: whole.first + items.start, count: items.len(), ..whole });
    share
}

/// The states of one object at one point.
#[derive(Clone, Copy, Debug)]
pub struct Taken {
    /// No other snapshot of the episode has it.
    pub number: usize,
    pub layout: StateLayout,
    pub world_size: usize,
    pub is_stored: bool,
}

impl Taken {
    /// Shards are uneven, and some are empty.
    fn count_of(&self, rank: usize) -> usize {
        if self.layout == StateLayout::Sharded { (self.number + rank * (self.number / 4)) % 4 } else { 1 }
    }

    fn items(&self, first: usize, count: usize) -> Value {
        Value::State(State { snapshot: self.number, first, count, is_stored: self.is_stored })
    }

    pub fn saved_by(&self, rank: usize) -> Value {
        self.items((0..rank).map(|before| self.count_of(before)).sum(), self.count_of(rank))
    }

    /// Worked out by dealing the items, without the core's arithmetic.
    pub fn share_of(&self, rank: usize, world_size: usize) -> Value {
        match self.layout {
            StateLayout::Replicated => self.saved_by(0),
            _ if world_size == self.world_size => self.saved_by(rank),
            StateLayout::PerRank => violation!(Restored, "{self:?} is kept for {world_size} ranks"),
            StateLayout::Sharded => {
                let total: usize = (0..self.world_size).map(|rank| self.count_of(rank)).sum();
                let dealt =
                    |to: Range<usize>| (0..total).filter(|item| to.contains(&(item % world_size))).count();
                self.items(dealt(0..rank), dealt(rank..rank + 1))
            }
        }
    }
}
