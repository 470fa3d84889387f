//! Shows that a verdict is true, with no model of what waits for what: it is held back, and its call must not end.

use std::time::Duration;

use rankwise_core::deadlock::Circle;

use super::callers::{Callers, Group};
use super::world::World;
use crate::check::check;
use crate::context::{Context, millis};
use crate::tally::Section;
use crate::wire::CallNumber;

struct Trial {
    /// Each with its verdict.
    accused: Vec<(CallNumber, String)>,
    until: Duration,
    calls_given_up: usize,
}

#[derive(Default)]
pub(super) struct Trials {
    current: Option<Trial>,
    /// By the time that the ranks were last asked.
    pub calls_given_up: usize,
}

impl Trials {
    pub fn is_under_way(&self) -> bool {
        self.current.is_some()
    }

    /// Returns whether the circles are to stay unbroken for now.
    pub fn holds_back(
        &mut self,
        cx: &mut Context<'_>,
        group: &Group,
        callers: &Callers,
        found: &[Circle],
    ) -> bool {
        if self.current.take_if(|trial| trial.until <= cx.now()).is_some() {
            cx.count(Section::Circle, "stayed while its verdict was held back");
            return false;
        }
        if self.current.is_none() && !found.is_empty() && cx.one_in(2) {
            let accuse = |circle: &Circle| {
                Some((callers.with_sequence(group, circle.sequence)?, circle.report.message.clone()))
            };
            let accused = Vec::from_iter(found.iter().filter_map(accuse));
            cx.trace(format_args!("  held back: {accused:?}"));
            // The longer one outlasts the slowest function, and the time for which concurrent calls are held.
            let until = cx.now() + millis(cx.pick(&[2500, 6000]));
            self.current = Some(Trial { accused, until, calls_given_up: self.calls_given_up });
        }
        self.current.is_some()
    }

    /// Something has happened that can end a true circle, and that the graph could not know of: a call has failed,
    /// timed out or been dropped, a hook's has gone ahead of the queue, or processes have been stopped.
    pub fn call_off(&mut self, cx: &mut Context<'_>) {
        if self.current.take().is_some() {
            cx.count(Section::Circle, "disturbed while its verdict was held back");
        }
    }

    pub fn check(&mut self, world: &mut World<'_>, group: &Group, callers: &Callers) {
        if self.current.as_ref().is_some_and(|trial| trial.calls_given_up < world.cluster.calls_given_up()) {
            self.call_off(&mut world.cx);
        }
        for (number, verdict) in self.current.iter().flat_map(|trial| &trial.accused) {
            let has_ended = !callers.is_awaited(group, *number);
            check!(TrueVerdict, !has_ended, "call {number} ends by itself, and was to be told: {verdict}");
        }
    }
}
