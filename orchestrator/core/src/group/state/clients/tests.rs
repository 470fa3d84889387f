use std::time::Duration;

use rankwise_proto::error::ErrorKind;
use rankwise_proto::ids::{CallId, CallNumber};
use rankwise_proto::mesh::Axis;
use rankwise_proto::messages::worker::{Activity, CallWait, Wait};
use rankwise_proto::state::StateLayout;

use super::super::super::fixtures::*;
use super::super::super::io::{GroupEvent, RankEvent, Reach, StartId};
use super::super::super::submission::{CallKey, CallKind, Submission};
use super::super::bench::Bench;
use super::*;
use crate::deadlock::find_circles;
use crate::group::WINDOW;

/// One group, whose ranks call it back. Each rank is the client of its own number.
struct Job {
    bench: Bench,
    ranks: [Activity; 4],
    calls: u64,
}

impl Job {
    fn new() -> Self {
        Self::on(Bench::serving(1, false))
    }

    fn on(bench: Bench) -> Self {
        Self { bench, ranks: Default::default(), calls: 0 }
    }

    /// Two replicas have been built for a resize, whose switch is next.
    fn growing() -> Self {
        let mut bench = Bench::with_layout(1, true, StateLayout::Replicated);
        bench.group.resize(millis(0), 4);
        bench.actions();
        for start in [StartId(bench.start.0 - 1), bench.start] {
            bench.start = start;
            bench.started();
        }
        assert_eq!(bench.answer(), ["pause"]);
        Self::on(bench)
    }

    fn with_hooks_of_replica_1() -> Self {
        let mut bench = Bench::serving(1, true);
        bench.group.add_hook(OBJECT);
        bench.replace_replica(1);
        assert_eq!(bench.answer(), ["hooks"]);
        Self::on(bench)
    }

    /// The hook's call is behind a function of rank 0, which has called rank 1.
    fn wait_for_replica_1_in_hook(&mut self) {
        let outer = self.run(call_to(&[0]));
        self.run(Submission { issuer: Issuer::Hook(OBJECT), ..from_hook(call_to(&[0])) });
        self.call((0, outer), named("g", retry_to(&[1])));
    }

    fn signal(&mut self, start: StartId, rank: usize) {
        let signalled =
            GroupEvent::Signalled { start, replica: rank, cause: loss_of(rank), reach: Reach::Rank };
        assert_eq!(self.bench.tell(0, signalled), ["stop Drain 5s"]);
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
        self.ranks[rank].call_waits.push(CallWait {
            waiter,
            awaited,
            blocks_rank: false,
            length,
            confirmed_length: length,
        });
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
            let steps = circle.report.message.lines().filter(|line| line.starts_with("    "));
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
    job.ranks[0].call_waits[0].confirmed_length = Duration::from_millis(5);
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
fn a_hook_is_waited_for_even_after_its_object_is_stopped() {
    let mut job = Job::with_hooks_of_replica_1();
    job.wait_for_replica_1_in_hook();
    job.bench.group.destroy(OBJECT);
    assert_eq!(job.circles()[0][1], "`g` in the queue is behind the `on_restart` hook");
}

#[test]
fn a_replica_does_not_wait_for_a_hook_that_has_ended_for_its_own_start() {
    for (is_its_own, circles) in [(true, 0), (false, 1)] {
        let mut job = Job::with_hooks_of_replica_1();
        let start = StartId(job.bench.start.0 + u64::from(!is_its_own));
        job.bench.group.on_hook_ended(start, OBJECT);
        job.wait_for_replica_1_in_hook();
        assert_eq!(job.circles().len(), circles);
    }
}

#[test]
fn a_call_that_waits_for_a_drain_which_waits_for_its_caller_is_a_circle() {
    let mut job = Job::new();
    let outer = job.run(call_to(&[0]));
    job.signal(job.bench.start, 0);
    job.call((0, outer), named("g", call_to(&[1])));
    assert_eq!(job.circles()[0][1], "`g` in the queue is behind `f` on rank 0");
}

#[test]
fn a_replica_whose_restart_a_drain_has_given_up_is_not_back_before_that_ends() {
    let mut job = Job::on(Bench::serving(1, true));
    let first_start = job.bench.start;
    job.bench.lose(1);
    let outer = job.run(call_to(&[0]));
    job.call((0, outer), named("g", retry_to(&[1])));
    assert!(job.circles().is_empty());
    job.signal(first_start, 0);
    assert_eq!(job.circles()[0][1], "`g` in the queue is behind `f` on rank 0");
}

#[test]
fn an_added_replica_waits_for_the_states_and_those_for_the_calls_before_them() {
    let mut job = Job::growing();
    let outer = job.run(call_to(&[0]));
    job.bench.tell(0, GroupEvent::CuttingPaused);
    job.call((0, outer), Submission { world_size: 4, ..named("g", call_to(&[3])) });
    let steps = ["`g` in the queue is behind `save` on rank 0", "`save` on rank 0 is behind `f` on rank 0"];
    assert_eq!(job.circles()[0][1..], steps);
}

#[test]
fn a_rank_that_is_restored_still_waits_for_those_that_came_with_it() {
    let mut job = Job::growing();
    job.bench.tell(0, GroupEvent::CuttingPaused);
    assert_eq!(job.bench.answer(), ["send [2, 3]"]);
    let restore = job.bench.unanswered[0].1;
    job.bench.group.handle_rank(millis(0), 3, restore, RankEvent::Done(0));
    job.call((2, restore), Submission { world_size: 4, ..named("g", call_to(&[3])) });
    assert_eq!(job.circles()[0][1], "`g` in the queue is behind `load` on rank 2");
}

#[test]
fn a_full_window_is_no_circle_while_another_call_can_make_room() {
    let mut job = Job::new();
    let outer = job.run(Submission { size: 1, ..call_to(&[0]) });
    job.run(Submission { size: WINDOW - 1, ..call_to(&[1]) });
    job.call((0, outer), Submission { size: 1, ..call_to(&[1]) });
    assert_eq!(job.bench.unanswered.len(), 2);
    assert!(job.circles().is_empty());
}

#[test]
fn a_call_behind_one_that_lacks_room_is_in_no_circle_while_that_may_yet_be_passed() {
    for (has_concurrent_before, circles) in [(false, 1), (true, 0)] {
        let mut job = Job::on(Bench::serving(1, true));
        job.bench.lose(1);
        let outer = job.run(Submission { size: WINDOW, ..call_to(&[0]) });
        if has_concurrent_before {
            job.bench.group.submit(Submission { kind: CallKind::Retry, ..concurrent_to(&[0, 1], 1, 9) });
        }
        job.bench.group.submit(Submission { size: 1, ..call_to(&[0]) });
        job.call((0, outer), Submission { kind: CallKind::Retry, ..concurrent_to(&[1], 2, 9) });
        assert_eq!(job.circles().len(), circles);
    }
}

#[test]
fn a_concurrent_call_holds_up_only_those_that_need_its_place() {
    let mut bench = Bench::with_layout(1, true, StateLayout::Replicated);
    let key = bench.group.submit(concurrent_to(&[0], 1, 1));
    for others in [concurrent_to(&[1], 1, 1), concurrent_to(&[0], 2, 1)] {
        bench.group.submit(others.clone());
        bench.group.submit(others);
    }
    bench.actions();
    assert!(!bench.group.holds_up_others(key));
    bench.group.submit(call_to(&[0]));
    assert!(bench.group.holds_up_others(key));
}

#[test]
fn a_call_that_a_resize_waits_for_holds_up_others() {
    let mut bench = Bench::with_layout(1, true, StateLayout::Replicated);
    let key = bench.group.submit(concurrent_to(&[1], 1, 9));
    bench.actions();
    assert!(!bench.group.holds_up_others(key));
    bench.group.resize(millis(0), 1);
    assert_eq!(bench.actions(), ["pause"]);
    assert!(bench.tell(0, GroupEvent::CuttingPaused).is_empty());
    assert!(bench.group.holds_up_others(key));
}

#[test]
fn a_call_that_has_failed_on_one_rank_keeps_that_error() {
    let mut job = Job::new();
    let outer = job.run(call_to(&[0]));
    let inner = job.call((0, outer), call_to(&[0, 1]));
    let id = job.bench.unanswered.last().unwrap().1;
    job.bench.group.handle_rank(millis(0), 1, id, RankEvent::Failed(failure("no")));
    assert!(job.circles().is_empty());
    job.bench.tell(200, GroupEvent::Timeout);
    assert_eq!(job.error_of(inner), Some(ErrorKind::Method));
}

#[test]
fn a_queued_call_is_held_by_the_rank_of_the_oldest_in_flight() {
    let mut job = Job::new();
    let outer = job.run(concurrent_to(&[1], 1, 9));
    job.call((1, outer), call_to(&[0, 1]));
    let call = ClientCall(ClientId(1), CallNumber(1));
    assert_eq!(job.bench.group.held_calls(), [HeldCall { call, function: "W::f".into(), rank: 1 }]);
}
