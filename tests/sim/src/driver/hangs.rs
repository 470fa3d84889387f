//! Checks each hang that the group reports against what has crossed the connections, and finds whom to blame.

use rankwise_proto::error::Report;
use rankwise_proto::ids::CallId;

use super::connections::Connections;
use super::world::World;
use crate::check::{check, violation};
use crate::context::millis;
use crate::event::{Event, SupervisorEvent};
use crate::tally::Section;
use crate::wire::ProcessNumber;

#[derive(Default)]
pub(super) struct HangTracer {
    has_blamed_a_bystander: bool,
}

impl HangTracer {
    /// Blames the rank that really hangs, if one does. Once in an episode it may be wrong.
    pub fn trace(
        &mut self,
        world: &mut World<'_>,
        connections: &Connections,
        call: CallId,
        mut cause: Report,
    ) {
        world.cx.count(Section::Reached, "hang traced");
        let since = cause.rank.and_then(|rank| connections.traffic.running_since(call, rank));
        let (Some(since), Some(limit)) = (since, world.scenario.hang_timeout) else {
            violation!(Hangs, "{call:?} does not run, or has no limit: {cause}")
        };
        check!(Hangs, since + limit <= world.cx.now(), "{call:?} has run only since {since:?}: {cause}");
        let connected: Vec<ProcessNumber> =
            (0..world.scenario.most_ranks()).filter_map(|rank| connections.process_of(rank)).collect();
        let named = cause.rank.and_then(|rank| connections.process_of(rank));
        let mut blamed =
            named.iter().chain(&connected).copied().find(|&process| world.cluster.hangs(process)).or(named);
        if world.cx.one_in(4) && !std::mem::replace(&mut self.has_blamed_a_bystander, true) {
            blamed = world.cx.pick_if_any(&connected);
        }
        let Some(process) = blamed else { violation!(Hangs, "a rank without a process hangs: {cause}") };
        if blamed != named {
            world.cx.count(Section::Reached, "hang traced to another rank");
            (cause.rank, cause.place) = (Some(world.history.rank_of(process)), None);
        }
        let traced = SupervisorEvent::HangTraced { call, process, cause: Box::new(cause) };
        world.cx.within(millis(1000), Event::Supervisor(traced));
    }
}
