//! What the workers' code does with a call.

use rankwise_proto::messages::call::STREAM_WINDOW;

use crate::context::{Context, millis};
use crate::wire::Behaviour;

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
    if let Some((_, item)) = &mut behaviour.fails {
        *item = cx.below(items + 1) as u64;
    }
}
