//! The program's `on_restart` hooks. Each makes a few calls, one after another, whatever becomes of its start.

use std::collections::{BTreeMap, VecDeque};

use rankwise_core::group::StartId;
use rankwise_proto::ids::ObjectId;

use super::news::HooksRan;
use super::program::call_amid_hooks;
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
    /// The chunks of its call that have not ended.
    awaited: Vec<CallNumber>,
}

#[derive(Default)]
pub(super) struct Hooks {
    /// By object. Only the first of each runs.
    turns: BTreeMap<ObjectId, VecDeque<Run>>,
    through: VecDeque<(StartId, ObjectId)>,
    ended: VecDeque<HooksRan>,
}

fn go_on_soon(cx: &mut Context<'_>, object: ObjectId) {
    cx.within(millis(200), Event::User(UserEvent::ContinueHook(object)));
}

impl Hooks {
    pub fn run(&mut self, cx: &mut Context<'_>, start: StartId, objects: Vec<ObjectId>) {
        self.enqueue(cx, Run { start, objects, done: 0, calls_left: 0, awaited: Vec::new() });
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
        // A pause lets ranks make calls that wait for this hook, and a search see them.
        if program.world.scenario.nests_deeply && program.world.cx.one_in(5) {
            run.calls_left += 1;
            call_amid_hooks(&mut program.world.cx, &program.world.scenario);
            return program.world.cx.after(millis(2000), Event::User(UserEvent::ContinueHook(object)));
        }
        if run.calls_left == 0 {
            let has_failed = program.world.cx.one_in(20);
            return self.end_hook(&mut program.world.cx, object, has_failed);
        }
        run.calls_left -= 1;
        run.awaited = program.call_from_hook(object).collect();
    }

    /// A hook may pass its call's error on, or bear with it.
    pub fn on_call_ended(&mut self, cx: &mut Context<'_>, object: ObjectId, number: CallNumber, is_ok: bool) {
        let run = self.turns.get_mut(&object).and_then(VecDeque::front_mut);
        let Some(run) = run.filter(|run| run.awaited.contains(&number)) else { return };
        run.awaited.retain(|&chunk| is_ok && chunk != number);
        if !run.awaited.is_empty() {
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
            self.through.push_back((run.start, object));
            self.enqueue(cx, Run { done: run.done + 1, ..run });
        }
    }

    /// Whether one is busy with something other than a call.
    pub fn is_any_working(&self) -> bool {
        self.turns.values().filter_map(VecDeque::front).any(|run| run.awaited.is_empty())
    }

    /// An object whose hook has ended, with the start that it ran for.
    pub fn next_through(&mut self) -> Option<(StartId, ObjectId)> {
        self.through.pop_front()
    }

    pub fn is_any_running(&self) -> bool {
        self.turns.values().any(|turns| !turns.is_empty())
    }

    pub fn next_ended(&mut self) -> Option<HooksRan> {
        self.ended.pop_front()
    }
}
