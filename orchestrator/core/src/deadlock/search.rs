//! Finds the events that can never come, and the fewest calls whose failure lets them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankwise_proto::error::Report;

use super::graph::{Event, Reason, VertexId, WaitGraph};
use super::words;

/// One circle, with the call that is to fail for it.
#[derive(Debug)]
pub struct Circle {
    pub group: String,
    /// The call's place in that group's order.
    pub sequence: u64,
    pub report: Report,
}

struct Search<'a> {
    graph: &'a WaitGraph,
    needed_by: Vec<Vec<VertexId>>,
    /// How many more of its needs each vertex lacks.
    lacking: Vec<usize>,
    stuck: BTreeSet<VertexId>,
}

impl<'a> Search<'a> {
    fn new(graph: &'a WaitGraph) -> Self {
        let mut needed_by = vec![Vec::new(); graph.vertices.len()];
        let mut lacking = Vec::new();
        for (id, vertex) in graph.vertices.iter().enumerate() {
            for &(needed, _) in &vertex.needs {
                needed_by[needed].push(id);
            }
            lacking.push(if vertex.needs_any { vertex.needs.len().min(1) } else { vertex.needs.len() });
        }
        let free = Vec::from_iter((0..lacking.len()).filter(|&id| lacking[id] == 0));
        let mut search = Self { graph, needed_by, stuck: (0..lacking.len()).collect(), lacking };
        search.let_come(free);
        search
    }

    /// These events come, and so do all that need nothing else.
    fn let_come(&mut self, mut coming: Vec<VertexId>) {
        while let Some(id) = coming.pop() {
            if !self.stuck.remove(&id) {
                continue;
            }
            for &waiter in &self.needed_by[id] {
                self.lacking[waiter] = self.lacking[waiter].saturating_sub(1);
                if self.lacking[waiter] == 0 {
                    coming.push(waiter);
                }
            }
        }
    }

    fn stuck_needs(&self, id: VertexId) -> impl Iterator<Item = (VertexId, Reason)> {
        self.graph.vertices[id].needs.iter().copied().filter(|(needed, _)| self.stuck.contains(needed))
    }

    /// What can be reached from `first`, each with the step that got there soonest.
    fn reach(&self, first: VertexId) -> BTreeMap<VertexId, (VertexId, Reason)> {
        let (mut reached, mut next) = (BTreeMap::new(), VecDeque::from([first]));
        while let Some(id) = next.pop_front() {
            for (needed, reason) in self.stuck_needs(id) {
                reached.entry(needed).or_insert_with(|| {
                    next.push_back(needed);
                    (id, reason)
                });
            }
        }
        reached
    }

    /// Stuck events that all need each other, and none besides. Any others are stuck only because of such a knot.
    fn knot_behind(&self, mut first: VertexId) -> Vec<VertexId> {
        loop {
            let reached = self.reach(first);
            let (mut leading_back, mut next) = (BTreeSet::from([first]), vec![first]);
            while let Some(id) = next.pop() {
                let waiters = self.needed_by[id].iter().filter(|waiter| reached.contains_key(waiter));
                next.extend(waiters.filter(|waiter| leading_back.insert(**waiter)));
            }
            match reached.keys().rfind(|id| !leading_back.contains(id)) {
                Some(&beyond) => first = beyond,
                None => return leading_back.into_iter().collect(),
            }
        }
    }

    /// The call that has closed the knot, which is the one that has been waited for least, and its waiter.
    fn youngest_call(&self, knot: &[VertexId]) -> Option<(VertexId, VertexId)> {
        let calls_of = |&waiter: &VertexId| {
            let calls = self.stuck_needs(waiter).filter(|(_, reason)| *reason == Reason::Call);
            calls.map(move |(call, _)| (call, waiter))
        };
        let age = |&(_, waiter): &(VertexId, VertexId)| {
            let awaited = self.graph.vertices[waiter].awaited;
            // A hook's failure costs a restart.
            (awaited.is_none(), awaited)
        };
        knot.iter().flat_map(calls_of).min_by_key(age)
    }

    /// From the call's end to its waiter, each with why it needs the next.
    fn way_round(&self, call: VertexId, waiter: VertexId) -> Vec<(VertexId, Reason)> {
        let (reached, mut way, mut id) = (self.reach(call), vec![(waiter, Reason::Call)], waiter);
        while id != call {
            way.push(reached[&id]);
            id = reached[&id].0;
        }
        way.reverse();
        way
    }
}

/// Circles of collectives alone are left to the ranks, which can tell them from a long exchange.
pub fn find_circles(graph: &WaitGraph) -> Vec<Circle> {
    let (mut search, mut circles) = (Search::new(graph), Vec::new());
    while let Some(&first) = search.stuck.first() {
        let knot = search.knot_behind(first);
        let Some((call, waiter)) = search.youngest_call(&knot) else {
            search.let_come(knot);
            continue;
        };
        if let Some(Event::Ended(group, sequence)) = graph.vertices[call].event {
            let report = words::report(graph, &search.way_round(call, waiter));
            circles.push(Circle { group: graph.groups[group.0].clone(), sequence, report });
        }
        search.let_come(vec![waiter]);
    }
    circles
}
