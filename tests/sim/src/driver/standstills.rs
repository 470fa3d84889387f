//! Finds the circles and the unread streams that have held calls up for too long, from the ranks' true states.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwise_proto::ids::{CallId, ClientCall};

use super::callers::LONGEST_STALL;
use super::connections::Connections;
use super::gateway::Gateway;
use super::world::World;
use crate::check::check;
use crate::cluster::{Held, Hindrance};
use crate::context::millis;
use crate::tally::Section;
use crate::wire::{ProcessNumber, Work};

const VERDICT_WITHIN: Duration = millis(2000);
/// A client may leave an ended stream unread. And while concurrent calls run, others may be held for some seconds.
const LONGEST_PAUSE: Duration = millis(60_000);

/// One rank's part of a call.
type Part = (ProcessNumber, CallId);

#[derive(Default)]
pub(super) struct Standstills {
    /// When anything was last seen to happen, anywhere.
    last_movement: Duration,
    /// Since when each of these has been known to be stuck, with no verdict for any.
    stuck_since: BTreeMap<ClientCall, Duration>,
}

impl Standstills {
    pub fn on_movement(&mut self, now: Duration) {
        self.last_movement = now;
    }

    pub fn reset(&mut self, now: Duration) {
        self.stuck_since.clear();
        self.on_movement(now);
    }

    /// Also for one that is held back.
    pub fn on_verdict(&mut self, now: Duration) {
        let since = std::mem::replace(&mut self.last_movement, now);
        check!(
            TimelyVerdict,
            now <= since + VERDICT_WITHIN,
            "a circle is found that has stood since {since:?}"
        );
        self.stuck_since.clear();
    }

    /// All `may_stand_still` while processes are awaited or a hook works, and when nobody waits for anything.
    pub fn check(
        &mut self,
        world: &mut World<'_>,
        connections: &Connections,
        gateway: &Gateway,
        may_stand_still: bool,
    ) {
        let now = world.cx.now();
        let processes = Vec::from_iter(connections.processes().map(|(_, process)| process));
        if processes.iter().any(|&process| !world.cluster.is_responsive(now, process)) {
            return self.reset(now);
        }
        let mut held = BTreeMap::new();
        for &process in &processes {
            held.extend(world.cluster.held_by(process).into_iter().map(|one| ((process, one.id), one)));
        }
        self.check_ranks(world, gateway, &held);
        if may_stand_still || held.values().any(|one| one.hindrance == Hindrance::None) {
            return self.on_movement(now);
        }
        let since = self.last_movement;
        if held.values().any(|one| one.hindrance == Hindrance::Reader) {
            let is_late = now > since + LONGEST_STALL + VERDICT_WITHIN;
            check!(Unharmed, !is_late, "an unread stream has held up others since {since:?}, with {held:?}");
            return;
        }
        let limit = if held.is_empty() || held.values().any(|one| one.is_concurrent) {
            LONGEST_PAUSE
        } else {
            VERDICT_WITHIN
        };
        check!(TimelyVerdict, now <= since + limit, "all has stood still since {since:?}, with {held:?}");
    }

    /// For circles among calls that ranks have, which need not wait until all else is still.
    fn check_ranks(&mut self, world: &mut World<'_>, gateway: &Gateway, held: &BTreeMap<Part, Held>) {
        let mut stuck = BTreeSet::from_iter(held.keys().copied());
        while let Some(&free) = stuck.iter().find(|part| !waits_for_any(gateway, held, **part, &stuck)) {
            stuck.remove(&free);
        }
        let now = world.cx.now();
        if !stuck.is_empty() && self.stuck_since.is_empty() {
            world.cx.count(Section::Circle, "seen in the ranks' states");
        }
        let awaited_by =
            |part| if let Hindrance::Call(call) = held[part].hindrance { Some(call) } else { None };
        let calls = BTreeSet::from_iter(stuck.iter().filter_map(awaited_by));
        // A circle has ended, so the others may by now be stuck behind a new one.
        if self.stuck_since.keys().any(|call| !calls.contains(call)) {
            self.stuck_since.clear();
        }
        for call in calls {
            let since = *self.stuck_since.entry(call).or_insert(now);
            // It may have closed just after the look before.
            let is_late = now + millis(500) > since + VERDICT_WITHIN;
            check!(TimelyVerdict, !is_late, "{call:?} has been stuck since {since:?}, with {held:?}");
        }
    }
}

fn waits_for_any(
    gateway: &Gateway,
    held: &BTreeMap<Part, Held>,
    part @ (process, id): Part,
    others: &BTreeSet<Part>,
) -> bool {
    match &held[&part].hindrance {
        Hindrance::None | Hindrance::Reader => false,
        Hindrance::Behind(ahead) => others.contains(&(process, *ahead)),
        Hindrance::Collective(peer) => others.contains(&(*peer, id)),
        Hindrance::Call(call) => others.iter().any(|other| is_part_of(gateway, &held[other], *call)),
    }
}

fn is_part_of(gateway: &Gateway, held: &Held, call: ClientCall) -> bool {
    let Work::Function(number) = held.work else { return false };
    gateway.chunks_of(call).is_some_and(|chunks| chunks.contains(&number))
}
