//! What the driver does with the results of a snapshot's call.

use rankwise_core::group::{Completed, GroupState, PerRank, Snapshot};

use super::world::World;
use crate::states::{CODEC, Taken};
use crate::tally::Section;
use crate::wire::{CallNumber, Payload};

pub(super) fn snapshot_of(
    world: &mut World<'_>,
    number: CallNumber,
    completed: &Completed<Payload>,
    is_stored: bool,
) -> (Snapshot<Payload>, Taken) {
    let spec = world.history.call(number).spec.clone();
    let layout = world.history.object(spec.object).layout.expect("only a stateful object is saved");
    let taken = Taken { number, layout, world_size: spec.world_size, is_stored };
    let state_of = |(rank, _): &(usize, Payload)| (*rank, world.cx.payloads.make(taken.saved_by(*rank)));
    let states: PerRank<(usize, Payload)> = completed.results.iter().map(state_of).collect();
    let snapshot = if is_stored {
        Snapshot::stored(CODEC, layout, states.into_iter().map(|(_, state)| state).collect())
    } else {
        Snapshot::in_memory(CODEC, layout, states)
    };
    (snapshot, taken)
}

/// Returns whether it can still be kept.
pub(super) fn check_snapshot(
    world: &mut World<'_>,
    group: &mut GroupState<Payload>,
    number: CallNumber,
    completed: &Completed<Payload>,
) -> bool {
    let object = world.history.call(number).spec.object;
    let Err(report) = group.check_snapshot(object, completed) else { return true };
    world.cx.trace(format_args!("  snapshot {number} is refused: {report}"));
    world.cx.count(Section::Reached, "snapshot refused");
    world.history.on_error(world.cx.now(), number, &report);
    false
}

pub(super) fn keep_snapshot(
    world: &mut World<'_>,
    group: &mut GroupState<Payload>,
    number: CallNumber,
    completed: &Completed<Payload>,
    is_stored: bool,
) {
    if check_snapshot(world, group, number, completed) {
        world.cx.trace(format_args!("  snapshot {number} is kept"));
        let (snapshot, taken) = snapshot_of(world, number, completed, is_stored);
        world.history.on_snapshot_kept(number, taken);
        group.keep_snapshot(world.history.call(number).spec.object, completed, snapshot);
    }
}
