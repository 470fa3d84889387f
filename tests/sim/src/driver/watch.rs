//! The driver's search for circles: it asks the ranks what they wait for, and gives their answers to the real graph.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankwise_core::deadlock::{Circle, WaitGraph, find_circles};
use rankwise_proto::ids::ClientCall;
use rankwise_proto::messages::worker::Activity;

use super::callers::Group;
use super::connections::Connections;
use super::world::World;
use crate::context::{Context, millis};
use crate::event::{Event, WatchEvent};
use crate::scenario::GROUP;
use crate::tally::Section;
use crate::wire::ProcessNumber;

const INTERVAL: Duration = millis(500);
/// Later answers are left out. Two that lie further apart than the shortest wait which counts could show a circle
/// that never was.
const ANSWER_TIME: Duration = millis(300);

#[derive(Default)]
pub(super) struct Watch {
    is_scheduled: bool,
    round: u64,
    /// The clients' calls that the group had at the latest look.
    held: BTreeSet<ClientCall>,
    activities: BTreeMap<ProcessNumber, Activity>,
}

impl Watch {
    pub fn schedule(&mut self, cx: &mut Context<'_>) {
        if !std::mem::replace(&mut self.is_scheduled, true) {
            cx.after(INTERVAL, Event::Watch(WatchEvent::Ask));
        }
    }

    /// The ranks are asked only while a hook runs, or a client's call has lasted since the look before.
    pub fn ask(
        &mut self,
        world: &mut World<'_>,
        group: &Group,
        connections: &Connections,
        is_hook_running: bool,
    ) {
        self.is_scheduled = false;
        self.round += 1;
        self.activities.clear();
        let held = group.held_calls().into_iter().map(|held| held.call).collect();
        let earlier = std::mem::replace(&mut self.held, held);
        if !group.has_nested_calls() || (!is_hook_running && earlier.is_disjoint(&self.held)) {
            return;
        }
        for (_, process) in connections.processes() {
            world.cluster.inspect(&mut world.cx, process, self.round);
        }
        let delay = world.cx.pick(&[millis(12), millis(12), ANSWER_TIME]);
        world.cx.after(delay, Event::Watch(WatchEvent::Search));
    }

    pub fn on_activity(&mut self, round: u64, process: ProcessNumber, activity: Activity) {
        if round == self.round {
            self.activities.insert(process, activity);
        }
    }

    pub fn search(&self, group: &Group, connections: &Connections) -> Vec<Circle> {
        let mut graph = WaitGraph::default();
        group.add_waits(&mut graph);
        for (&process, activity) in &self.activities {
            if let Some(rank) = connections.rank_of(process) {
                graph.add_rank(GROUP, rank, activity);
            }
        }
        find_circles(&graph)
    }
}

pub(super) fn count_circle(cx: &mut Context<'_>, circle: &Circle) {
    cx.trace(format_args!("  verdict: {}", circle.report.message));
    cx.count(Section::Circle, "broken");
    let message = &circle.report.message;
    for (words, name) in [
        ("in the queue", "through the queue"),
        ("in a collective", "through a collective"),
        ("thread blocked", "through a blocked thread"),
        ("`on_restart` hook", "through a hook"),
    ] {
        if message.contains(words) {
            cx.count(Section::Circle, name);
        }
    }
    if message.matches("waits for its call").count() > 1 {
        cx.count(Section::Circle, "through several callers");
    }
}
