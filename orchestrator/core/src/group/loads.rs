//! What each rank is running, and so which calls it can take.

use std::collections::BTreeMap;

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

pub(super) struct Loads {
    by_rank: Vec<Load>,
    last_chosen: usize,
}

/// The rank that has `rank`'s place in the replica with this coordinate.
pub(super) fn moved(axis: Axis, rank: usize, coordinate: usize) -> usize {
    axis.origin(rank) + coordinate * axis.stride
}

impl Loads {
    pub fn new(world_size: usize) -> Self {
        Self { by_rank: vec![Load::default(); world_size], last_chosen: world_size - 1 }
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
        self.by_rank.resize(world_size.max(self.rank_count()), absent);
    }

    pub fn availability(&self, rank: usize) -> Availability {
        self.by_rank[rank].availability
    }

    pub fn is_down(&self, rank: usize) -> bool {
        self.availability(rank) != Availability::All
    }

    pub fn is_available_for<P>(&self, rank: usize, call: &Submission<P>) -> bool {
        self.availability(rank).allows(call)
    }

    pub fn set_availability(&mut self, ranks: &[usize], availability: Availability) {
        for &rank in ranks {
            self.by_rank[rank].availability = availability;
        }
    }

    pub fn make_all_available(&mut self) {
        for load in &mut self.by_rank {
            load.availability = Availability::All;
        }
    }

    pub fn runs_anywhere(&self, class: QueueClass) -> bool {
        self.by_rank.iter().any(|load| load.concurrent.contains_key(&class))
    }

    pub fn can_take<P>(&self, call: &Submission<P>) -> bool {
        call.parts.iter().all(|part| self.by_rank[part.rank].can_take(call))
    }

    /// The coordinate of the least busy replica that can take the call. Equally busy ones take turns.
    pub fn least_busy<P>(&self, call: &Submission<P>, axis: Axis) -> Option<usize> {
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
        let in_turn = (1..=axis.size).map(|step| (self.last_chosen + step) % axis.size);
        in_turn.filter_map(most_calls).min_by_key(|(calls, _)| *calls).map(|(_, coordinate)| coordinate)
    }

    /// Counts a call on its ranks. With `chosen`, it moves to that replica first.
    pub fn add<P>(&mut self, call: &mut Submission<P>, chosen: Option<usize>) {
        if let (Some(axis), Some(coordinate)) = (call.scheduling.any, chosen) {
            for part in &mut call.parts {
                part.rank = moved(axis, part.rank, coordinate);
            }
            self.last_chosen = coordinate;
        }
        let class = call.class();
        for part in &call.parts {
            let load = &mut self.by_rank[part.rank];
            load.calls += 1;
            if let QueueClass::Concurrent(..) = class {
                *load.concurrent.entry(class).or_default() += 1;
            }
        }
    }

    #[inline]
    pub fn remove(&mut self, rank: usize, class: QueueClass) {
        let load = &mut self.by_rank[rank];
        load.calls -= 1;
        if let Some(count) = load.concurrent.get_mut(&class) {
            *count -= 1;
            if *count == 0 {
                load.concurrent.remove(&class);
            }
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
