//! What each rank is running, and so which calls it can take.

use std::cell::Cell;
use std::collections::BTreeMap;

use rankwise_proto::ids::MAX_IN_FLIGHT;
use rankwise_proto::mesh::Axis;

use super::submission::{QueueClass, Submission};

/// Which calls a rank takes, besides rebuilds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Availability {
    #[default]
    All,
    /// Its objects are rebuilt, and their hooks have yet to end.
    Hooks,
    /// Its replica is being started or stopped.
    None,
}

impl Availability {
    fn allows<P>(self, call: &Submission<P>) -> bool {
        self == Self::All || (self == Self::Hooks && call.scheduling.is_from_hook)
    }
}

#[derive(Clone, Default)]
struct Load {
    calls: usize,
    /// By class. A class with none is absent.
    concurrent: BTreeMap<QueueClass, usize>,
    availability: Availability,
    /// A bit for each slot that a call holds. It is held until all its ranks have ended it.
    slots: [u64; MAX_IN_FLIGHT / 64],
}

impl Load {
    fn can_take<P>(&self, call: &Submission<P>) -> bool {
        let class = call.class();
        match call.scheduling.concurrent {
            _ if class == QueueClass::Rebuild => true,
            _ if !self.availability.allows(call) => false,
            Some(limit) => self.concurrent.get(&class).is_none_or(|count| *count < limit),
            // Behind even one call, it might wait while another rank stands idle.
            None if call.scheduling.any.is_some() => self.calls == 0,
            None => self.concurrent.is_empty(),
        }
    }
}

/// Among more replicas than this, the one that has just ended a call is looked at before those whose turn it is.
const MANY_REPLICAS: usize = 64;

/// It is asked at every reply while a call is queued, so it keeps what spares it a look at every rank.
pub(super) struct Loads {
    by_rank: Vec<Load>,
    last_chosen: usize,
    /// The rank that has ended a call last.
    last_freed: usize,
    /// The rank that was last found in a call's way. It likely still is, or one after it.
    last_obstacle: Cell<usize>,
    /// How many ranks are down.
    down: usize,
    /// The concurrent calls on all ranks together. A class with none is absent.
    concurrent: BTreeMap<QueueClass, usize>,
    /// How many ranks have no call, one call, and so on.
    ranks_by_calls: Vec<usize>,
    /// What the least busy rank has.
    fewest_calls: usize,
}

fn count_down(counts: &mut BTreeMap<QueueClass, usize>, class: QueueClass) {
    if let Some(count) = counts.get_mut(&class) {
        *count -= 1;
        if *count == 0 {
            counts.remove(&class);
        }
    }
}

/// The rank that has `rank`'s place in the replica with this coordinate.
pub(super) fn moved(axis: Axis, rank: usize, coordinate: usize) -> usize {
    axis.origin(rank) + coordinate * axis.stride
}

impl Loads {
    pub fn new(world_size: usize) -> Self {
        Self {
            by_rank: vec![Load::default(); world_size],
            last_chosen: world_size - 1,
            last_freed: 0,
            last_obstacle: Cell::new(0),
            down: 0,
            concurrent: BTreeMap::new(),
            ranks_by_calls: vec![world_size],
            fewest_calls: 0,
        }
    }

    pub fn calls(&self, rank: usize) -> usize {
        self.by_rank[rank].calls
    }

    /// The most ranks that the group has had, or been about to have.
    pub fn rank_count(&self) -> usize {
        self.by_rank.len()
    }

    pub fn make_room_for(&mut self, world_size: usize) {
        let absent = Load { availability: Availability::None, ..Load::default() };
        let Some(added) = world_size.checked_sub(self.rank_count()).filter(|added| *added > 0) else {
            return;
        };
        self.by_rank.resize(world_size, absent);
        self.down += added;
        self.ranks_by_calls[0] += added;
        self.fewest_calls = 0;
    }

    pub fn availability(&self, rank: usize) -> Availability {
        self.by_rank[rank].availability
    }

    pub fn is_down(&self, rank: usize) -> bool {
        self.availability(rank) != Availability::All
    }

    pub fn is_any_down(&self) -> bool {
        self.down > 0
    }

    pub fn is_available_for<P>(&self, rank: usize, call: &Submission<P>) -> bool {
        self.availability(rank).allows(call)
    }

    pub fn set_availability(&mut self, ranks: &[usize], availability: Availability) {
        for &rank in ranks {
            self.down -= usize::from(self.is_down(rank));
            self.by_rank[rank].availability = availability;
            self.down += usize::from(self.is_down(rank));
        }
    }

    pub fn make_all_available(&mut self) {
        for load in &mut self.by_rank {
            load.availability = Availability::All;
        }
        self.down = 0;
    }

    pub fn runs_anywhere(&self, class: QueueClass) -> bool {
        self.concurrent.contains_key(&class)
    }

    /// For a call that is bound to its ranks.
    pub fn can_take<P>(&self, call: &Submission<P>) -> bool {
        if !self.is_any_down() && self.concurrent.is_empty() && call.scheduling.any.is_none() {
            return true;
        }
        let (before, rest) =
            call.parts.split_at(call.parts.partition_point(|part| part.rank < self.last_obstacle.get()));
        let obstacle = rest.iter().chain(before).find(|part| !self.by_rank[part.rank].can_take(call));
        obstacle.inspect(|part| self.last_obstacle.set(part.rank)).is_none()
    }

    /// The coordinate of the least busy replica that can take the call. Equally busy ones take turns.
    pub fn least_busy<P>(&self, call: &Submission<P>, axis: Axis) -> Option<usize> {
        let are_all_full = match call.scheduling.concurrent {
            Some(limit) => {
                self.concurrent.get(&call.class()).is_some_and(|count| count / self.rank_count() >= limit)
            }
            None => self.fewest_calls > 0,
        };
        if are_all_full {
            return None;
        }
        let most_calls = |coordinate: usize| {
            let mut most = 0;
            for part in &call.parts {
                let load = &self.by_rank[moved(axis, part.rank, coordinate)];
                if !load.can_take(call) {
                    return None;
                }
                most = most.max(load.calls);
            }
            Some((most, coordinate))
        };
        let just_freed = (axis.size > MANY_REPLICAS).then(|| axis.coordinate(self.last_freed));
        let in_turn = (1..=axis.size).map(|step| (self.last_chosen + step) % axis.size);
        let mut best: Option<(usize, usize)> = None;
        for (calls, coordinate) in just_freed.into_iter().chain(in_turn).filter_map(most_calls) {
            if calls == self.fewest_calls {
                return Some(coordinate);
            }
            best = best.filter(|(fewest, _)| *fewest <= calls).or(Some((calls, coordinate)));
        }
        best.map(|(_, coordinate)| coordinate)
    }

    /// The lowest that is free on all the call's ranks, or with `chosen` on those of that replica.
    pub fn free_slot<P>(&self, call: &Submission<P>, chosen: Option<usize>) -> Option<usize> {
        let choice = call.scheduling.any.zip(chosen);
        let rank_of = |rank| choice.map_or(rank, |(axis, coordinate)| moved(axis, rank, coordinate));
        (0..MAX_IN_FLIGHT / 64).find_map(|word| {
            let mut words = call.parts.iter().map(|part| self.by_rank[rank_of(part.rank)].slots[word]);
            let held = words.try_fold(0, |held, more| Some(held | more).filter(|held| *held != u64::MAX))?;
            Some(word * 64 + held.trailing_ones() as usize)
        })
    }

    /// Counts a call on its ranks, and gives its slot. With `chosen`, it moves to that replica first.
    pub fn add<P>(&mut self, call: &mut Submission<P>, chosen: Option<usize>) -> usize {
        if let (Some(axis), Some(coordinate)) = (call.scheduling.any, chosen) {
            for part in &mut call.parts {
                part.rank = moved(axis, part.rank, coordinate);
            }
            self.last_chosen = coordinate;
        }
        let (class, slot) =
            (call.class(), self.free_slot(call, None).expect("a call that may go should have a slot"));
        for part in &call.parts {
            self.set_calls(part.rank, self.calls(part.rank) + 1);
            let load = &mut self.by_rank[part.rank];
            load.slots[slot / 64] |= 1 << (slot % 64);
            if let QueueClass::Concurrent(..) = class {
                *load.concurrent.entry(class).or_default() += 1;
                *self.concurrent.entry(class).or_default() += 1;
            }
        }
        slot
    }

    /// The rank has ended a call.
    #[inline]
    pub fn remove(&mut self, rank: usize, class: QueueClass) {
        self.set_calls(rank, self.calls(rank) - 1);
        self.last_freed = rank;
        count_down(&mut self.by_rank[rank].concurrent, class);
        count_down(&mut self.concurrent, class);
    }

    pub fn release_slot<P>(&mut self, call: &Submission<P>, slot: usize) {
        for part in &call.parts {
            self.by_rank[part.rank].slots[slot / 64] &= !(1 << (slot % 64));
        }
    }

    /// To one more or one less than it has.
    #[inline]
    fn set_calls(&mut self, rank: usize, calls: usize) {
        if calls == self.ranks_by_calls.len() {
            self.ranks_by_calls.push(0);
        }
        self.ranks_by_calls[std::mem::replace(&mut self.by_rank[rank].calls, calls)] -= 1;
        self.ranks_by_calls[calls] += 1;
        if calls < self.fewest_calls || self.ranks_by_calls[self.fewest_calls] == 0 {
            self.fewest_calls = calls;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{call_to, concurrent_to};
    use super::*;

    #[test]
    fn a_concurrent_function_keeps_exclusive_calls_and_its_own_excess_out() {
        let mut loads = Loads::new(2);
        let mut running = concurrent_to(&[0], 1, 1);
        loads.add(&mut running, None);
        let calls = [call_to(&[0, 1]), call_to(&[1]), concurrent_to(&[0], 1, 1), concurrent_to(&[0], 2, 1)];
        assert_eq!(calls.each_ref().map(|call| loads.can_take(call)), [false, true, false, true]);
        loads.remove(0, running.class());
        assert!(calls.iter().all(|call| loads.can_take(call)));
    }

    #[test]
    fn a_slot_is_shared_only_by_calls_with_no_rank_in_common() {
        let mut loads = Loads::new(3);
        let slots =
            [&[0][..], &[1], &[1], &[0, 2], &[0, 1]].map(|ranks| loads.add(&mut call_to(ranks), None));
        assert_eq!(slots, [0, 0, 1, 1, 2]);
        loads.release_slot(&call_to(&[1]), 0);
        assert_eq!(
            [&[1][..], &[0, 1]].map(|ranks| loads.free_slot(&call_to(ranks), None)),
            [Some(0), Some(3)]
        );
    }

    #[test]
    fn among_many_replicas_the_least_busy_is_still_the_one_chosen() {
        let (axis, mut rng) = (Axis { index: 0, size: 100, stride: 1 }, fastrand::Rng::with_seed(1));
        let mut loads = Loads::new(100);
        for _ in 0..3000 {
            let (mut call, rank) = (concurrent_to(&[0], 1, 3), rng.usize(..100));
            call.scheduling.any = Some(axis);
            if rng.bool() && loads.calls(rank) > 0 {
                loads.remove(rank, call.class());
            }
            let fewest = (0..100).map(|rank| loads.calls(rank)).min().filter(|calls| *calls < 3);
            let chosen = loads.least_busy(&call, axis);
            assert_eq!(chosen.map(|rank| loads.calls(rank)), fewest);
            if chosen.is_some() {
                loads.add(&mut call, chosen);
            }
        }
    }

    #[test]
    fn replicas_that_are_up_and_idle_take_turns() {
        let axis = Axis { index: 0, size: 3, stride: 2 };
        let mut loads = Loads::new(6);
        loads.set_availability(&[2, 3], Availability::None);
        let mut send = || {
            let mut call = call_to(&[0, 1]);
            call.scheduling.any = Some(axis);
            let chosen = loads.least_busy(&call, axis)?;
            loads.add(&mut call, Some(chosen));
            Some([call.parts[0].rank, call.parts[1].rank])
        };
        assert_eq!([send(), send(), send()], [Some([0, 1]), Some([4, 5]), None]);
    }
}
