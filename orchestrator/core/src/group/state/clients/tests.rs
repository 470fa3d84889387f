use std::time::Duration;

use rankwise_proto::error::ErrorKind;
use rankwise_proto::ids::{CallId, CallNumber};
use rankwise_proto::mesh::Axis;
use rankwise_proto::messages::worker::{Activity, CallWait, Wait};

use super::super::super::fixtures::*;
use super::super::super::io::GroupEvent;
use super::super::super::submission::{CallKey, Submission};
use super::super::bench::Bench;
use super::*;
use crate::deadlock::find_circles;

/// One group, whose ranks call it back. Each rank is the client of its own number.
struct Job {
    bench: Bench,
    ranks: [Activity; 2],
    calls: u64,
}

impl Job {
    fn new() -> Self {
        Self { bench: Bench::serving(1, false), ranks: Default::default(), calls: 0 }
    }

    /// A call that goes to the ranks at once.
    fn run(&mut self, call: Submission<u32>) -> CallId {
        self.bench.group.submit(call);
        assert_eq!(self.bench.actions().len(), 1);
        self.bench.unanswered.last().unwrap().1
    }

    /// The function that `rank` runs for `waiter` makes a call, and has waited for it for less than those before.
    fn call(&mut self, (rank, waiter): (usize, CallId), call: Submission<u32>) -> CallKey {
        self.calls += 1;
        let awaited = ClientCall(ClientId(rank as u64), CallNumber(self.calls));
        let length = Duration::from_secs(100 - self.calls);
        self.ranks[rank].call_waits.push(CallWait { waiter, awaited, blocks_rank: false, length });
        let key = self.bench.group.submit(from_client(rank as u64, self.calls, call));
        self.bench.actions();
        key
    }

    fn wait_in_collective(&mut self, (rank, waiter): (usize, CallId)) {
        self.ranks[rank].wait = Some(Wait {
            waiter: Some(waiter),
            collective: "barrier".into(),
            peer: ("g".into(), 1 - rank),
            length: Duration::from_secs(9),
            is_inside_nccl: false,
            is_meeting: false,
        });
    }

    /// Breaks them, and gives the steps of each.
    fn circles(&mut self) -> Vec<Vec<String>> {
        let mut graph = WaitGraph::default();
        self.bench.group.add_waits(&mut graph);
        for (rank, activity) in self.ranks.iter().enumerate() {
            graph.add_rank("g", rank, activity);
        }
        let mut all = Vec::new();
        for circle in find_circles(&graph) {
            let steps = circle.report.message.lines().skip(1);
            all.push(steps.map(|step| step.trim().replace(" of group `g`", "").replace("W::", "")).collect());
            self.bench.group.break_circle(circle.sequence, circle.report);
        }
        all
    }

    fn error_of(&mut self, key: CallKey) -> Option<ErrorKind> {
        self.bench.group.take_outcome(key).map(|outcome| outcome.unwrap_err().kind)
    }
}

fn named(name: &'static str, call: Submission<u32>) -> Submission<u32> {
    Submission { function: name.into(), ..call }
}

fn to_any(mut call: Submission<u32>) -> Submission<u32> {
    call.scheduling.any = Some(Axis { index: 0, size: 2, stride: 1 });
    call
}

#[test]
fn a_call_behind_its_own_caller_fails_and_shows_the_circle() {
    let mut job = Job::new();
    let outer = job.run(call_to(&[0]));
    let middle = job.call((0, outer), named("g", call_to(&[1])));
    assert!(job.circles().is_empty());
    let running = job.bench.unanswered.last().unwrap().1;
    let inner = job.call((1, running), named("h", call_to(&[0])));
    let steps = [
        "`g` on rank 1 waits for its call of `h` on rank 0",
        "`h` on rank 0 is behind `f` on rank 0",
        "`f` on rank 0 waits for its call of `g` on rank 1",
    ];
    assert_eq!(job.circles(), [steps]);
    assert_eq!([job.error_of(inner), job.error_of(middle)], [Some(ErrorKind::Deadlock), None]);
    assert!(job.circles().is_empty());
}

#[test]
fn a_call_that_nobody_waits_for_or_has_just_been_made_is_in_no_circle() {
    let mut job = Job::new();
    let outer = job.run(call_to(&[0]));
    job.call((0, outer), call_to(&[0]));
    job.ranks[0].call_waits[0].length = Duration::from_millis(5);
    assert!(job.circles().is_empty());
    job.ranks[0].call_waits.clear();
    assert!(job.circles().is_empty());
}

#[test]
fn a_call_for_any_rank_is_stuck_only_when_all_are_and_one_failure_frees_the_rest() {
    let mut job = Job::new();
    let outer = job.run(call_to(&[0, 1]));
    let first = job.call((0, outer), to_any(call_to(&[0])));
    assert!(job.circles().is_empty());
    let second = job.call((1, outer), to_any(call_to(&[0])));
    assert_eq!(job.circles().len(), 1);
    assert_eq!([job.error_of(first), job.error_of(second)], [None, Some(ErrorKind::Deadlock)]);
}

#[test]
fn each_of_several_circles_is_broken() {
    let mut job = Job::new();
    let outer = job.run(call_to(&[0, 1]));
    let calls = [0, 1].map(|rank| job.call((rank, outer), call_to(&[rank])));
    assert_eq!(job.circles().len(), 2);
    assert_eq!(calls.map(|key| job.error_of(key)), [Some(ErrorKind::Deadlock); 2]);
}

#[test]
fn concurrent_functions_call_each_other_unless_the_limit_or_the_thread_is_taken() {
    for (limit, blocks_rank, last_step) in [
        (2, false, None),
        (1, false, Some("`concurrent` in the queue is behind `concurrent` on rank 0")),
        (2, true, Some("`concurrent` on rank 0 has its thread blocked by `concurrent` on rank 0")),
    ] {
        let mut job = Job::new();
        let outer = job.run(concurrent_to(&[0], 1, limit));
        job.call((0, outer), concurrent_to(&[0], 1, limit));
        job.ranks[0].call_waits[0].blocks_rank = blocks_rank;
        assert_eq!(job.circles().first().and_then(|steps| steps.last()).map(String::as_str), last_step);
    }
}

#[test]
fn an_exclusive_call_of_the_drivers_can_close_a_circle() {
    let mut job = Job::new();
    let outer = job.run(concurrent_to(&[0], 1, 9));
    job.bench.group.submit(named("save", call_to(&[0, 1])));
    job.call((0, outer), call_to(&[1]));
    let steps = [
        "`concurrent` on rank 0 waits for its call of `f` in the queue",
        "`f` in the queue is behind `save` in the queue",
        "`save` in the queue is behind `concurrent` on rank 0",
    ];
    assert_eq!(job.circles(), [steps]);
}

#[test]
fn a_collective_can_close_a_circle_and_is_none_by_itself() {
    let mut job = Job::new();
    let outer = job.run(call_to(&[0, 1]));
    job.call((0, outer), named("g", call_to(&[1])));
    assert!(job.circles().is_empty());
    job.wait_in_collective((1, outer));
    assert_eq!(job.circles()[0][2], "`f` on rank 1 waits in a collective for `f` on rank 0");
    job.ranks[0].call_waits.clear();
    job.wait_in_collective((0, outer));
    assert!(job.circles().is_empty());
}

#[test]
fn a_hook_that_waits_for_a_call_which_waits_for_the_restart_is_a_circle() {
    let mut job = Job::new();
    job.bench.group.add_hook(OBJECT);
    job.bench.lose(0);
    job.bench.stopped();
    job.bench.tell(60_000, GroupEvent::Timeout);
    job.bench.started();
    assert_eq!(job.bench.answer(), ["hooks"]);
    let of_hook = job.run(Submission { issuer: Issuer::Hook(OBJECT), ..from_hook(call_to(&[0])) });
    let inner = job.call((0, of_hook), named("g", retry_to(&[1])));
    assert_eq!(job.circles()[0][1], "`g` in the queue is behind the `on_restart` hook");
    assert_eq!(job.error_of(inner), Some(ErrorKind::Deadlock));
}

#[test]
fn a_queued_call_is_held_by_the_rank_of_the_oldest_in_flight() {
    let mut job = Job::new();
    let outer = job.run(concurrent_to(&[1], 1, 9));
    job.call((1, outer), call_to(&[0, 1]));
    let call = ClientCall(ClientId(1), CallNumber(1));
    assert_eq!(job.bench.group.held_calls(), [HeldCall { call, function: "W::f".into(), rank: 1 }]);
}
