//! A job of `rankwise run` whose nodes come and go and whose ranks fail, on the real rendezvous.

use std::time::Duration;

use rankwise_core::rendezvous::{Gathering, Rendezvous, RendezvousSettings};
use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::head::{Member, Share};

use crate::check::check;
use crate::context::{Context, millis, time_of};
use crate::tally::Section;

const STEPS: u64 = 40;

struct Job {
    settings: RendezvousSettings,
    rendezvous: Rendezvous,
    members: Vec<Member>,
    /// Empty while it waits for nodes.
    running: Vec<Member>,
    stopped_at: Duration,
    /// That, or when it last came to have enough nodes or too few.
    waits_since: Duration,
    failures: usize,
}

/// Panics on a violation.
pub fn run_elastic_job(mut cx: Context<'_>) {
    let min_nodes = 1 + cx.below(3);
    let settings = RendezvousSettings {
        min_nodes,
        max_nodes: min_nodes + cx.below(3),
        is_static: false,
        join_timeout: millis(5000),
        last_call: cx.up_to(millis(2000)),
        max_restarts: cx.below(4),
    };
    let rendezvous = Rendezvous::new(settings);
    let mut job = Job {
        settings,
        rendezvous,
        members: Vec::new(),
        running: Vec::new(),
        stopped_at: cx.now(),
        waits_since: cx.now(),
        failures: 0,
    };
    for step in 0..STEPS {
        let had_enough = job.members.len() >= min_nodes;
        let has_failed = step > 0 && cx.one_in(8);
        if step == 0 || cx.one_in(2) {
            let share = Share { processes: Some(1), role: String::new(), address: None };
            job.members.push(Member {
                id: NodeId(step),
                name: cx.below(9).to_string(),
                node_rank: step as usize,
                share,
            });
        } else if job.members.len() > 1 && cx.one_in(2) {
            job.members.remove(1 + cx.below(job.members.len() - 1));
        }
        if had_enough != (job.members.len() >= min_nodes) {
            job.waits_since = cx.now();
        }
        if !job.react(&mut cx, has_failed) || !job.gather(&mut cx) {
            return;
        }
    }
}

impl Job {
    /// Stops it if it must be. Returns whether it goes on.
    fn react(&mut self, cx: &mut Context<'_>, has_failed: bool) -> bool {
        let RendezvousSettings { min_nodes, max_nodes, max_restarts, .. } = self.settings;
        let has_lost = self.running.iter().any(|node| !self.members.contains(node));
        if self.running.is_empty() {
            return true;
        } else if has_lost || has_failed {
            let may_go_on = self.failures < max_restarts || (has_lost && min_nodes < max_nodes);
            let goes_on = self.rendezvous.on_failure(cx.instant(), &self.members).is_some();
            check!(
                Budget,
                goes_on == may_go_on,
                "after {} failures, {:?} goes on: {goes_on}",
                self.failures,
                self.settings
            );
            self.failures += 1;
            if !goes_on {
                return false;
            }
            cx.count(Section::Reached, if has_lost { "script's node lost" } else { "script restarted" });
        } else if self.rendezvous.newcomer(&self.members).is_some() {
            check!(
                Gathered,
                self.running.len() < self.members.len().min(max_nodes),
                "it restarts for no gain"
            );
            cx.count(Section::Reached, "script's node joined");
        } else {
            check!(Gathered, self.running.len() == self.members.len().min(max_nodes), "a node is left out");
            return true;
        }
        (self.running, self.stopped_at, self.waits_since) = (Vec::new(), cx.now(), cx.now());
        true
    }

    /// Starts it if it can be, and lets time pass. Returns whether it goes on.
    fn gather(&mut self, cx: &mut Context<'_>) -> bool {
        let RendezvousSettings { min_nodes, max_nodes, join_timeout, last_call, .. } = self.settings;
        let (count, mut next) = (self.members.len(), cx.now() + cx.up_to(millis(1500)));
        let limit = self.waits_since + if count < min_nodes { join_timeout } else { last_call };
        match self.running.is_empty().then(|| self.rendezvous.gather(cx.instant(), &self.members)) {
            Some(Gathering::Start(nodes)) => {
                let is_whole = nodes.len() == count.min(max_nodes)
                    && nodes.iter().all(|node| self.members.contains(node));
                check!(
                    Gathered,
                    is_whole && count >= min_nodes && nodes.contains(&self.members[0]),
                    "it starts on {nodes:?}"
                );
                self.running = nodes;
            }
            Some(Gathering::Wait(_, end)) => {
                check!(
                    Ends,
                    cx.now() < time_of(end) && time_of(end) <= limit,
                    "it waits until {:?}",
                    time_of(end)
                );
                next = next.min(time_of(end));
            }
            Some(Gathering::GiveUp(_)) => {
                check!(
                    Gathered,
                    count < min_nodes && cx.now() >= self.stopped_at + join_timeout,
                    "it gives up with {count} nodes"
                );
                return false;
            }
            None => {}
        }
        cx.advance_to(next);
        true
    }
}
