//! When the user's program does what.

use std::time::Duration;

use crate::context::{Context, millis};
use crate::event::{Event, Operation, UserEvent};
use crate::scenario::Scenario;

pub fn schedule_program(cx: &mut Context<'_>, scenario: &Scenario) {
    let mut events = vec![UserEvent::Snapshot; cx.below(4)];
    for _ in 0..cx.below(3) {
        events.extend([UserEvent::Spawn, UserEvent::StopAny]);
    }
    events.extend(vec![UserEvent::Spawn; cx.below(2)]);
    events.extend(cx.one_in(4).then_some(UserEvent::StopAny));
    events.extend(cx.one_in(6).then_some(UserEvent::Close));
    events.extend(cx.one_in(500).then_some(UserEvent::Flood));
    events.extend(cx.one_in(60).then_some(UserEvent::BeginTraffic));
    events.extend(vec![UserEvent::Call; 1 + cx.below(5)]);
    if scenario.resizes {
        events.extend(vec![UserEvent::Begin(Operation::Resize); 1 + cx.below(6)]);
    }
    if scenario.goes_back {
        for operation in [Operation::Checkpoint, Operation::Resume, Operation::Restore] {
            events.extend(vec![UserEvent::Begin(operation); cx.below(3)]);
        }
        events.extend(vec![UserEvent::Restart; cx.below(3)]);
    }
    cx.after(Duration::ZERO, Event::User(UserEvent::Spawn));
    // Starvation can be told from other waits only when all else is over.
    if cx.one_in(60) {
        cx.after(scenario.duration + millis(120_000), Event::User(UserEvent::BeginTraffic));
    }
    for event in events {
        // Calls come in bursts around each of these, so that there is a queue for it to meet.
        let start = cx.up_to(scenario.duration);
        for event in [event].into_iter().chain(vec![UserEvent::Call; cx.below(5)]) {
            let delay = start + cx.up_to(millis(20));
            cx.after(delay, Event::User(event));
        }
    }
}

/// Starts, stops and the steps of an operation are short, and events at random times would seldom fall into them.
pub(super) fn disturb(cx: &mut Context<'_>, scenario: &Scenario, is_amid_operation: bool) {
    if cx.one_in(3) {
        cx.within(millis(150), Event::Fault);
    }
    if is_amid_operation && cx.one_in(3) {
        let restart = if scenario.goes_back { UserEvent::Restart } else { UserEvent::Snapshot };
        let rare =
            cx.pick(&[UserEvent::Snapshot, UserEvent::Spawn, UserEvent::Spawn, UserEvent::StopAny, restart]);
        for event in [rare, UserEvent::Call, UserEvent::Call] {
            if cx.one_in(2) {
                cx.within(millis(100), Event::User(event));
            }
        }
    }
}

/// Most hooks are short too, and a circle leads through one only if a rank makes a call meanwhile.
pub(super) fn call_amid_hooks(cx: &mut Context<'_>, scenario: &Scenario) {
    if scenario.nests_deeply {
        for _ in 0..3 {
            cx.within(millis(100), Event::User(UserEvent::Call));
        }
    }
}
