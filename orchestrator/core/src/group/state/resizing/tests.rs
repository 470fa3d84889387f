use rankwise_proto::mesh::Axis;
use rankwise_proto::state::StateLayout::{self, PerRank, Replicated, Sharded};

use super::*;
use crate::group::fixtures::*;
use crate::group::io::{GroupEvent, RankEvent};
use crate::group::state::bench::Bench;

const NOTHING: [&str; 0] = [];

fn resizing(by_replica: bool, layout: StateLayout, to: usize) -> Bench {
    let mut bench = Bench::with_layout(0, by_replica, layout);
    bench.group.resize(millis(0), to);
    bench
}

fn to_all(world_size: usize) -> Submission<u32> {
    Submission { world_size, ..call_to(&Vec::from_iter(0..world_size)) }
}

fn to_any() -> Submission<u32> {
    let mut call = call_to(&[0]);
    call.scheduling.any = Some(Axis { index: 0, size: 2, stride: 1 });
    call.scheduling.suits_any_size = true;
    call
}

/// Up to the start of the new processes. Each old rank has 5 items.
fn restarted_for(to: usize) -> Bench {
    let mut bench = resizing(false, Sharded, to);
    assert_eq!(bench.actions(), ["pause"]);
    assert_eq!(bench.tell(0, GroupEvent::CuttingPaused), ["send [0, 1]"]);
    assert_eq!(bench.error_of(to_all(2)), Some(ErrorKind::Restarted));
    assert_eq!(bench.error_of(to_all(to)), None);
    assert_eq!(bench.answer_with(5), ["close", "stop Drain 5s"]);
    assert_eq!(bench.stopped(), ["start None 1"]);
    bench
}

#[test]
fn a_restart_cuts_the_state_anew_and_then_runs_the_calls_that_were_cut_for_it() {
    let mut bench = restarted_for(3);
    assert_eq!(bench.started(), ["send [0, 1, 2]"]);
    bench.answer();
    assert_eq!(bench.payloads, [4, 3, 3]);
    assert_eq!(bench.answer(), ["send [0, 1, 2]", "resized true"]);
}

#[test]
fn the_news_of_a_restart_follows_the_states_to_the_old_size_too() {
    let mut bench = Bench::with_layout(1, true, Sharded);
    bench.replace_replica(0);
    bench.answer();
    bench.group.resize(millis(1000), 1);
    assert_eq!(bench.actions(), ["pause"]);
    assert_eq!(bench.tell(1000, GroupEvent::CuttingPaused), ["send [0, 1]"]);
    bench.answer_with(5);
    bench.stopped();
    bench.lose(0);
    bench.stopped();
    bench.tell(60_000, GroupEvent::Timeout);
    assert_eq!(bench.started_size, 2);
    assert_eq!(bench.error_of(call_to(&[1])), Some(ErrorKind::Restarted));
}

#[test]
fn new_processes_that_fail_give_way_to_the_old_size_with_its_state() {
    let mut bench = restarted_for(3);
    assert_eq!(bench.lose(2), ["stop Abandon 1s"]);
    assert_eq!(bench.stopped(), ["start None 2"]);
    assert_eq!(bench.started(), ["send [0, 1]"]);
    bench.answer();
    assert_eq!(bench.payloads, [5, 5]);
    assert_eq!((bench.answer(), bench.group.world_size()), (vec!["resized false".to_owned()], 2));
}

#[test]
fn a_state_that_is_bound_to_its_ranks_or_too_large_for_fewer_changes_nothing() {
    assert_eq!(resizing(true, PerRank, 3).actions(), ["resized false"]);
    let mut bench = resizing(false, Sharded, 1);
    bench.tell(0, GroupEvent::CuttingPaused);
    assert_eq!((bench.answer_with(600), bench.group.world_size()), (vec!["resized false".to_owned()], 2));
}

#[test]
fn an_added_replica_is_built_while_the_others_serve_and_then_gets_their_state() {
    let mut bench = resizing(true, Replicated, 3);
    assert_eq!(bench.actions(), ["start Some(2) 0"]);
    bench.group.submit(to_all(2));
    assert_eq!(bench.started(), ["send [0, 1]", "send [2]"]);
    assert_eq!(bench.answer(), ["pause"]);
    assert_eq!(bench.tell(0, GroupEvent::CuttingPaused), ["send [0, 1]"]);
    bench.group.submit(to_all(3));
    assert_eq!((bench.answer_with(42), &bench.payloads[..]), (vec!["send [2]".to_owned()], &[42][..]));
    assert_eq!(bench.answer(), ["send [0, 1, 2]", "resized true"]);
}

#[test]
fn an_added_replica_that_fails_is_stopped_and_harms_no_other() {
    let mut bench = resizing(true, Replicated, 3);
    bench.actions();
    assert_eq!(bench.lose(2), ["stop replica 2"]);
    let stopped = GroupEvent::ReplicaStopped { start: bench.start, replica: 2 };
    assert_eq!(bench.tell(0, stopped), ["resized false"]);
    bench.group.submit(to_all(2));
    assert_eq!(bench.actions(), ["send [0, 1]"]);
}

#[test]
fn a_replica_that_is_to_go_finishes_its_calls_and_gets_no_more() {
    let mut bench = resizing(true, Replicated, 1);
    for _ in 0..4 {
        bench.group.submit(to_any());
    }
    assert_eq!(bench.actions(), ["send [0]", "send [1]", "pause"]);
    assert_eq!(bench.tell(0, GroupEvent::CuttingPaused), NOTHING);
    assert_eq!(bench.answer(), ["send [0]", "stop replica 1"]);
    assert_eq!(bench.answer(), ["send [0]"]);
    assert_eq!(bench.lose(0).last().unwrap(), "stop Abandon 5s");
    assert_eq!((bench.stopped(), bench.group.world_size()), (vec!["resized true".to_owned()], 1));
}

/// Up to the switch, with a budget for restarts.
fn about_to_switch(layout: StateLayout, to: usize) -> Bench {
    let mut bench = Bench::with_layout(9, true, layout);
    bench.group.resize(millis(0), to);
    if bench.actions() != ["pause"] {
        bench.started();
        assert_eq!(bench.answer(), ["pause"]);
    }
    bench
}

#[test]
fn a_hooks_call_does_not_go_to_new_processes_that_have_given_way() {
    let mut bench = restarted_for(3);
    bench.group.add_hook(OBJECT);
    bench.started();
    bench.answer();
    assert_eq!(bench.answer(), ["hooks"]);
    bench.lose(2);
    bench.group.submit(from_hook(to_all(2)));
    assert_eq!(bench.stopped(), ["start None 2"]);
}

#[test]
fn a_snapshot_that_fails_while_its_object_is_still_being_built_fails_the_resize() {
    let mut bench = resizing(false, Sharded, 3);
    bench.group.spawn(millis(0), OTHER, blueprint_with(Sharded));
    bench.tell(0, GroupEvent::CuttingPaused);
    let (_, snapshot) = *bench.unanswered.last().unwrap();
    bench.group.handle_rank(millis(0), 0, snapshot, RankEvent::Failed(failure("no memory")));
    bench.tell(500, GroupEvent::Timeout);
    assert_eq!(bench.answer(), ["resized false"]);
}

#[test]
fn a_call_that_has_run_across_a_resize_does_not_run_again_at_another_size() {
    for is_resized_again in [false, true] {
        let mut bench = about_to_switch(Replicated, 3);
        let key = bench.group.submit(retry_to(&[1]));
        bench.actions();
        bench.unanswered.clear();
        bench.tell(0, GroupEvent::CuttingPaused);
        bench.answer();
        assert_eq!(bench.answer(), ["resized true"]);
        if is_resized_again {
            bench.group.resize(millis(0), 1);
            bench.tell(0, GroupEvent::CuttingPaused);
        }
        bench.replace_replica(1);
        assert_eq!(bench.group.take_outcome(key).unwrap().unwrap_err().kind, ErrorKind::WorkerLost);
    }
}

#[test]
fn replicas_are_not_added_while_a_call_for_the_old_size_is_queued() {
    let mut bench = Bench::serving(0, true);
    let mut stateless = blueprint();
    std::sync::Arc::make_mut(&mut stateless.schema).snapshot_functions = None;
    bench.group.spawn(millis(0), OTHER, stateless);
    bench.group.destroy(OBJECT);
    bench.actions();
    bench.answer();
    bench.group.resize(millis(0), 3);
    bench.actions();
    bench.started();
    bench.answer();
    for _ in 0..2 {
        bench.group.submit(Submission { object: OTHER, ..concurrent_to(&[0], 1, 1) });
    }
    assert_eq!(bench.tell(0, GroupEvent::CuttingPaused), ["send [0]"]);
    assert_eq!(bench.answer(), ["send [0]", "resized true"]);
}

#[test]
fn a_spawn_on_the_old_replicas_outlives_an_added_one() {
    let mut bench = resizing(true, Replicated, 3);
    let build = bench.group.spawn(millis(0), OTHER, blueprint_with(Replicated));
    bench.actions();
    bench.lose(2);
    bench.answer();
    assert!(bench.group.take_outcome(build).unwrap().is_ok());
}

#[test]
fn the_news_of_a_restart_goes_wherever_that_replicas_state_does() {
    for (layout, lost, error) in [
        (Sharded, 1, Some(ErrorKind::Restarted)),
        (Replicated, 0, Some(ErrorKind::Restarted)),
        (Replicated, 1, None),
    ] {
        let mut bench = about_to_switch(layout, 3);
        bench.replace_replica(lost);
        bench.answer();
        bench.tell(0, GroupEvent::CuttingPaused);
        assert_eq!(bench.error_of(Submission { world_size: 3, ..call_to(&[2]) }), error, "{layout}");
    }
}

#[test]
fn a_replica_restarts_at_the_size_of_its_objects_and_with_no_others() {
    let mut bench = about_to_switch(Replicated, 3);
    bench.replace_replica(0);
    assert_eq!(bench.started_size, 2);

    for (rank, size, further) in [(0, 1, &["send [0]"][..]), (1, 2, &["stop replica 1"])] {
        let mut bench = about_to_switch(Replicated, 1);
        bench.group.submit(call_to(&[1]));
        bench.tell(0, GroupEvent::CuttingPaused);
        bench.unanswered.clear();
        bench.group.spawn(millis(0), OTHER, blueprint());
        bench.actions();
        bench.answer();
        bench.replace_replica(rank);
        assert_eq!(bench.started_size, size);
        assert_eq!(bench.answer(), further);
    }
}

#[test]
fn a_hooks_call_that_waits_for_added_replicas_does_not_hold_up_their_states() {
    let mut bench = about_to_switch(Replicated, 3);
    bench.group.submit(concurrent_to(&[0], 1, 1));
    assert_eq!(bench.tell(0, GroupEvent::CuttingPaused), ["send [0]"]);
    bench.group.submit(from_hook(to_all(3)));
    assert_eq!(bench.answer(), ["send [0, 1]"]);
}

#[test]
fn the_switch_waits_until_a_call_that_lost_a_rank_has_been_sent_again() {
    let mut bench = Bench::with_layout(1, true, Replicated);
    bench.group.submit(retry_to(&[0, 1]));
    bench.actions();
    let (rank, slow) = bench.unanswered.remove(0);
    bench.replace_replica(1);
    bench.answer();
    bench.group.resize(millis(1000), 1);
    assert_eq!(bench.actions(), NOTHING);
    bench.group.handle_rank(millis(1000), rank, slow, RankEvent::Done(0));
    assert_eq!(bench.actions(), ["send [0, 1]", "pause"]);
}
