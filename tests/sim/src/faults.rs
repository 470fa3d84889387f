//! Chooses a fault, and something for it to hit.

use crate::context::{Context, millis};
use crate::driver::{Driver, World};
use crate::event::Event;
use crate::scenario::Scenario;
use crate::tally::Section;
use crate::wire::Work;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Death,
    /// It thaws before the liveness limit.
    ShortFreeze,
    LongFreeze,
    NodeDeath,
    Cut,
    Delay,
    FailedStart,
    FailedRebuild,
    StaleEvent,
    Signal,
    /// A call never ends on one rank.
    Hang,
}

/// One that is listed twice comes twice as often.
const FAULTS: [Fault; 17] = [
    Fault::Death,
    Fault::Death,
    Fault::Death,
    Fault::ShortFreeze,
    Fault::LongFreeze,
    Fault::NodeDeath,
    Fault::Cut,
    Fault::Delay,
    Fault::FailedStart,
    Fault::FailedStart,
    Fault::FailedRebuild,
    Fault::FailedRebuild,
    Fault::StaleEvent,
    Fault::Signal,
    Fault::Signal,
    Fault::Hang,
    Fault::Hang,
];

/// How often a fault is drawn again when it finds nothing to hit.
const ATTEMPTS: usize = 3;

pub struct Faults {
    /// A fault leads to starts and stops, which draw further faults, so an episode needs a limit to end.
    left: usize,
}

impl Faults {
    pub fn draw(cx: &mut Context<'_>) -> Self {
        Self { left: cx.pick(&[1, 4, 12, 24]) }
    }

    pub fn schedule(&self, cx: &mut Context<'_>, scenario: &Scenario) {
        for _ in 0..self.left.div_ceil(2) {
            let delay = cx.up_to(scenario.duration);
            cx.after(delay, Event::Fault);
        }
    }

    pub fn inject(&mut self, world: &mut World<'_>, driver: &mut Driver) {
        if self.left == 0 {
            return;
        }
        for _ in 0..ATTEMPTS {
            let fault = world.cx.pick(&FAULTS);
            if try_fault(world, driver, fault) {
                self.left -= 1;
                return;
            }
        }
    }
}

/// Returns whether there was anything for it to hit.
fn try_fault(world: &mut World<'_>, driver: &mut Driver, fault: Fault) -> bool {
    let phase = driver.phase();
    let (has_hit, name) = match fault {
        Fault::FailedStart => (driver.fail_start(world), Some("failed start")),
        Fault::StaleEvent => (driver.send_stale_event(world), Some("stale event")),
        Fault::Signal => (driver.signal(world), Some("signal")),
        Fault::Death => (hit_process(world, fault), Some("death")),
        Fault::ShortFreeze => (hit_process(world, fault), Some("short freeze")),
        Fault::LongFreeze => (hit_process(world, fault), Some("long freeze")),
        Fault::NodeDeath => (hit_process(world, fault), Some("node death")),
        Fault::Cut => (hit_process(world, fault), Some("cut")),
        // These are counted later, if a message, a rebuild or a call meets them.
        Fault::Delay | Fault::FailedRebuild | Fault::Hang => (hit_process(world, fault), None),
    };
    if has_hit && let Some(name) = name {
        world.cx.count_fault(name);
        world.cx.count(Section::Phase, phase);
    }
    has_hit
}

fn hit_process(world: &mut World<'_>, fault: Fault) -> bool {
    let World { cx, cluster, scenario, .. } = world;
    let Some(process) = cx.pick_if_any(&cluster.running()) else { return false };
    cx.trace(format_args!("  {fault:?} is tried on process {process}"));
    match fault {
        Fault::Death => cluster.kill(cx, process),
        Fault::ShortFreeze | Fault::LongFreeze => {
            let least =
                if matches!(fault, Fault::LongFreeze) { scenario.liveness + millis(1) } else { millis(0) };
            let duration = least + cx.up_to(scenario.liveness);
            return cluster.freeze(cx, process, duration);
        }
        Fault::NodeDeath | Fault::Cut if !cluster.is_local(process) => {
            cluster.lose_node(cx, process, matches!(fault, Fault::Cut));
            if !cx.one_in(4) {
                cx.within(millis(4000), Event::SpareNode);
            }
        }
        Fault::Delay => cluster.delay(process, cx.now() + cx.up_to(scenario.liveness)),
        Fault::FailedRebuild => cluster.fail_next(cx.pick(&[Work::Rebuild, Work::Restore, Work::Carry])),
        Fault::Hang if scenario.hang_timeout.is_some() => cluster.hang_next(scenario.longest_hang()),
        _ => return false,
    }
    true
}
