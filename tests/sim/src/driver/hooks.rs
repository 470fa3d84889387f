//! The program's `on_restart` hooks. Each makes a few calls, one after another, whatever becomes of its start.

use std::collections::{BTreeMap, VecDeque};

use rankwise_core::group::StartId;
use rankwise_proto::ids::ObjectId;

use super::news::HooksRan;
use super::workload::Program;
use crate::context::{Context, millis};
use crate::event::{Event, UserEvent};
use crate::tally::Section;
use crate::wire::CallNumber;

struct Run {
    start: StartId,
    objects: Vec<ObjectId>,
    /// How many of them are through.
    done: usize,
    calls_left: usize,
    awaited: Option<CallNumber>,
}

#[derive(Default)]
pub(super) struct Hooks {
    /// By object. Only the first of each runs.
    turns: BTreeMap<ObjectId, VecDeque<Run>>,
    ended: VecDeque<HooksRan>,
}

fn go_on_soon(cx: &mut Context<'_>, object: ObjectId) {
    cx.within(millis(200), Event::User(UserEvent::ContinueHook(object)));
}

impl Hooks {
    pub fn run(&mut self, cx: &mut Context<'_>, start: StartId, objects: Vec<ObjectId>) {
        self.enqueue(cx, Run { start, objects, done: 0, calls_left: 0, awaited: None });
    }

    fn enqueue(&mut self, cx: &mut Context<'_>, mut run: Run) {
        let Some(&object) = run.objects.get(run.done) else {
            return self.ended.push_back(HooksRan {
                start: run.start,
                objects: run.objects,
                has_failed: false,
            });
        };
        run.calls_left = cx.below(3);
        let turns = self.turns.entry(object).or_default();
        turns.push_back(run);
        if turns.len() == 1 {
            go_on_soon(cx, object);
        } else {
            cx.count(Section::Reached, "hook waits for another");
        }
    }

    pub fn go_on(&mut self, program: &mut Program<'_, '_>, object: ObjectId) {
        let Some(run) = self.turns.get_mut(&object).and_then(VecDeque::front_mut) else { return };
        if run.calls_left == 0 {
            let has_failed = program.world.cx.one_in(20);
            return self.end_hook(&mut program.world.cx, object, has_failed);
        }
        run.calls_left -= 1;
        run.awaited = Some(program.call_from_hook(object));
    }

    /// A hook may pass its call's error on, or bear with it.
    pub fn on_call_ended(&mut self, cx: &mut Context<'_>, object: ObjectId, number: CallNumber, is_ok: bool) {
        let run = self.turns.get_mut(&object).and_then(VecDeque::front_mut);
        if run.and_then(|run| run.awaited.take_if(|awaited| *awaited == number)).is_none() {
            return;
        }
        if !is_ok && cx.one_in(4) {
            self.end_hook(cx, object, true);
        } else {
            go_on_soon(cx, object);
        }
    }

    fn end_hook(&mut self, cx: &mut Context<'_>, object: ObjectId, has_failed: bool) {
        let turns = self.turns.entry(object).or_default();
        let Some(run) = turns.pop_front() else { return };
        if !turns.is_empty() {
            go_on_soon(cx, object);
        }
        if has_failed {
            self.ended.push_back(HooksRan { start: run.start, objects: run.objects, has_failed });
        } else {
            self.enqueue(cx, Run { done: run.done + 1, ..run });
        }
    }

    pub fn next_ended(&mut self) -> Option<HooksRan> {
        self.ended.pop_front()
    }
}
