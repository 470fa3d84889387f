use rankwise_proto::mesh::Axis;
use rankwise_proto::state::StateLayout::{self, PerRank, Replicated, Sharded};

use super::*;
use crate::group::fixtures::*;
use crate::group::io::GroupEvent;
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
