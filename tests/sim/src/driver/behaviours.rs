//! What the workers' code does with a call.

use rankwise_proto::messages::call::STREAM_WINDOW;

use crate::context::{Context, millis};
use crate::scenario::Scenario;
use crate::wire::{Behaviour, Nesting, Waiting};

const DEEPEST: usize = 3;

pub(super) fn draw_behaviour(cx: &mut Context<'_>, world_size: usize) -> Behaviour {
    Behaviour {
        work: millis(cx.pick(&[1, 1, 20, 20, 20, 100, 100, 2000])),
        has_collective: cx.one_in(3),
        skips_collective: cx.one_in(10).then(|| cx.below(world_size)),
        fails: cx.one_in(10).then(|| (cx.below(world_size), 0)),
        ..Behaviour::default()
    }
}

pub(super) fn draw_stream(cx: &mut Context<'_>, behaviour: &mut Behaviour) {
    if cx.one_in(300) {
        // Only so many small items use up the credit of a rank that does not answer.
        *behaviour = Behaviour { items: Some(1500), item_size: 1, ..Behaviour::default() };
        return;
    }
    // Peers would wait for a rank that skips the collective, while that waits for the credit of their items.
    behaviour.skips_collective = None;
    let items = cx.below(8);
    behaviour.items = Some(items as u64);
    behaviour.item_size = cx.pick(&[1, STREAM_WINDOW / 5, STREAM_WINDOW]);
    behaviour.work = behaviour.work.min(millis(100));
    if let Some(nesting) = &mut behaviour.nesting {
        nesting.item = cx.below(items + 1) as u64;
    }
    if let Some((_, item)) = &mut behaviour.fails {
        *item = cx.below(items + 1) as u64;
    }
}

/// For a function that is `depth` calls away from one that no rank has made. One in `rarity` makes calls.
pub(super) fn draw_nesting(
    cx: &mut Context<'_>,
    scenario: &Scenario,
    depth: usize,
    rarity: usize,
) -> Option<Nesting> {
    if !scenario.has_clients || depth == DEEPEST || !cx.one_in(rarity) {
        return None;
    }
    let gives_up = Waiting::GivesUpAfter(cx.up_to(millis(1500)));
    Some(Nesting {
        depth: depth + 1,
        count: cx.pick(&[1, 1, 1, 2]),
        one_in: cx.pick(&[1, 1, 2, scenario.world_size()]),
        item: 0,
        waiting: cx.pick(&[
            Waiting::Awaits,
            Waiting::Awaits,
            Waiting::Awaits,
            Waiting::Blocks,
            Waiting::Blocks,
            gives_up,
            Waiting::Never,
        ]),
        passes_failure_on: false,
    })
}
