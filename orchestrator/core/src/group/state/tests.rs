use rankwise_proto::error::ErrorKind;
use rankwise_proto::mesh::Axis;

use super::super::fixtures::*;
use super::bench::Bench;
use super::*;

#[test]
fn lanes_close_only_after_the_last_drop_and_a_later_spawn_gets_new_processes() {
    let mut bench = Bench::serving(0, false);
    bench.group.destroy(OBJECT);
    bench.group.stop_if_unused(StopReason::ObjectStopped);
    bench.group.spawn(millis(0), ObjectId(2), blueprint());
    assert_eq!(bench.actions(), ["send [0, 1]", "stop Drain 5s"]);
    assert_eq!(bench.answer(), ["close"]);
    assert_eq!(bench.lose(0), [""; 0]);
    assert_eq!(bench.stopped(), ["start None 0"]);
}

#[test]
fn a_restart_pauses_rebuilds_and_refuses_one_call() {
    let mut bench = Bench::serving(1, false);
    let first_start = bench.start;
    assert_eq!(bench.lose(1), ["warn", "stop Abandon 1s"]);
    assert_eq!(bench.error_of(call_to(&[0])), Some(ErrorKind::Restarted));
    assert_eq!(bench.error_of(call_to(&[0])), None);
    assert_eq!((bench.stopped(), bench.group.next_timeout()), (vec![], Some(millis(100))));
    assert_eq!(bench.tell(100, GroupEvent::Timeout), ["start None 1"]);
    let stale = GroupEvent::Lost { start: first_start, replica: 0, cause: loss_of(0), reach: Reach::Rank };
    assert_eq!(bench.tell(100, stale), [""; 0]);
    assert_eq!(bench.started(), ["send [0, 1]"]);
    assert_eq!(bench.answer(), ["send [0]"]);
}

#[test]
fn a_last_restart_that_fails_while_nobody_calls_is_not_silent() {
    let mut bench = Bench::serving(1, false);
    bench.lose(1);
    bench.stopped();
    bench.tell(100, GroupEvent::Timeout);
    bench.started();
    assert_eq!(bench.lose(0), ["warn", "stop Abandon 5s"]);
    assert_eq!(bench.error_of(retry_to(&[0])), Some(ErrorKind::WorkerLost));
}

#[test]
fn one_replica_is_replaced_while_the_other_serves() {
    let mut bench = Bench::serving(1, true);
    assert_eq!(bench.lose(1), ["warn", "stop replica 1"]);
    assert_eq!(bench.lose(1), [""; 0]);
    bench.group.submit(call_to(&[0]));
    bench.group.submit(retry_to(&[1]));
    assert_eq!(bench.tell(0, GroupEvent::ReplicaStopped { start: bench.start, replica: 1 }), ["send [0]"]);
    assert_eq!(bench.tell(100, GroupEvent::Timeout), ["start Some(1) 1"]);
    assert_eq!(bench.started(), ["send [1]"]);
    assert_eq!(bench.answer(), ["send [1]"]);
}

#[test]
fn a_replica_that_was_still_launching_does_not_cut_a_drain_short() {
    let mut bench = Bench::serving(1, true);
    bench.lose(1);
    bench.tell(0, GroupEvent::ReplicaStopped { start: bench.start, replica: 1 });
    assert_eq!(bench.tell(100, GroupEvent::Timeout), ["start Some(1) 1"]);
    let running = bench.group.submit(call_to(&[0]));
    bench.group.close("shut down");
    assert_eq!(bench.actions(), ["send [0]", "stop Drain 5s"]);
    assert_eq!(bench.lose(1), [""; 0]);
    assert_eq!(bench.answer(), ["close"]);
    assert!(bench.group.take_outcome(running).unwrap().is_ok());
}

#[test]
fn a_stopped_stream_that_may_lack_items_does_not_end_as_a_success() {
    for (begun, error) in [([4, 7], Some(ErrorKind::Stopped)), ([6, 7], None)] {
        let mut bench = Bench::serving(0, false);
        let mut stream = call_to(&[0, 1]);
        stream.scheduling.is_stream = true;
        let key = bench.group.submit(stream);
        bench.actions();
        bench.group.destroy(OBJECT);
        for (rank, call) in bench.unanswered.clone() {
            bench.group.handle_rank(millis(0), rank, call, RankEvent::Halted { begun: begun[rank] });
        }
        bench.answer();
        assert_eq!(bench.group.take_outcome(key).unwrap().err().map(|report| report.kind), error);
    }
}

#[test]
fn a_snapshot_from_before_a_loss_is_refused_and_tells_of_it() {
    let mut bench = Bench::serving(1, false);
    let key = bench.group.submit(call_to(&[0, 1]));
    bench.actions();
    bench.answer();
    let taken = bench.group.take_outcome(key).unwrap().unwrap();
    assert!(bench.group.check_snapshot(OBJECT, &taken).is_ok());
    bench.lose(0);
    assert_eq!(bench.group.check_snapshot(OBJECT, &taken).unwrap_err().kind, ErrorKind::WorkerLost);
    assert_eq!(bench.error_of(call_to(&[0])), None);
}

#[test]
fn a_failed_supervisor_fails_every_call_now_and_later() {
    let mut bench = Bench::serving(3, false);
    let running = bench.group.submit(retry_to(&[0]));
    bench.tell(0, GroupEvent::SupervisorFailed(Report::new(ErrorKind::WorkerLost, "panicked")));
    let spawn = bench.group.spawn(millis(0), ObjectId(2), blueprint());
    for key in [running, spawn] {
        assert_eq!(bench.group.take_outcome(key).unwrap().unwrap_err().message, "panicked");
    }
    assert_eq!((bench.actions(), bench.group.is_stopping(), bench.group.usage()), (vec![], false, (0, 0)));
}

#[test]
fn a_signal_drains_the_group_with_the_whole_grace_and_is_then_a_loss() {
    for (max_restarts, kind) in [(1, ErrorKind::Restarted), (0, ErrorKind::WorkerLost)] {
        let mut bench = Bench::serving(max_restarts, false);
        let before = bench.group.submit(call_to(&[0, 1]));
        bench.actions();
        let signal =
            GroupEvent::Signalled { start: bench.start, replica: 0, cause: loss_of(1), reach: Reach::Rank };
        assert_eq!(bench.tell(0, signal), ["stop Drain 5s"]);
        let after = bench.group.submit(call_to(&[0, 1]));
        assert_eq!(bench.answer(), ["close"]);
        assert!(bench.group.take_outcome(before).unwrap().is_ok());
        bench.stopped();
        let error = bench.group.take_outcome(after).unwrap().unwrap_err();
        assert_eq!((error.kind, error.rank), (kind, Some(1)));
        assert_eq!(bench.tell(100, GroupEvent::Timeout).len(), max_restarts);
    }
}

#[test]
fn a_crash_during_the_save_after_a_signal_is_said() {
    for by_replica in [false, true] {
        let mut bench = Bench::serving(1, by_replica);
        let start = bench.start;
        let crash = || GroupEvent::Crashed { start, replica: 0, cause: loss_of(0) };
        assert_eq!(bench.tell(0, crash()), [""; 0]);
        bench.tell(0, GroupEvent::Signalled { start, replica: 0, cause: loss_of(0), reach: Reach::Rank });
        assert_eq!(bench.tell(0, crash()), ["warn"]);
    }
}

#[test]
fn a_call_is_missed_until_its_loss_is_read_or_for_good() {
    for (max_restarts, is_for_good) in [(1, false), (0, true)] {
        let mut bench = Bench::serving(max_restarts, false);
        assert!(!bench.group.has_missed_a_call());
        bench.lose(1);
        let call = bench.group.submit(call_to(&[0, 1]));
        assert!(bench.group.has_missed_a_call());
        assert!(bench.group.take_outcome(call).unwrap().is_err());
        assert_eq!(bench.group.has_missed_a_call(), is_for_good);
    }
}

#[test]
fn a_much_later_loss_on_the_same_node_counts_again() {
    let mut bench = Bench::serving(1, true);
    let (start, reach) = (bench.start, Reach::Node(NodeId(7)));
    let lose = |replica| GroupEvent::Lost { start, replica, cause: loss_of(replica), reach };
    assert_eq!(bench.tell(0, lose(0)), ["warn", "stop replica 0"]);
    assert_eq!(bench.tell(3_600_000, lose(1)), ["warn", "stop Abandon 5s"]);
}

#[test]
fn a_node_counts_once_for_the_replicas_that_it_had_and_a_lost_head_allows_no_restart() {
    let mut bench = Bench::serving(1, true);
    let lose = |start, replica, reach| GroupEvent::Lost { start, replica, cause: loss_of(replica), reach };
    let (first, node) = (bench.start, Reach::Node(NodeId(7)));
    assert_eq!(bench.tell(0, lose(first, 0, node)), ["warn", "stop replica 0"]);
    assert_eq!(bench.tell(0, lose(first, 1, node)), ["warn", "stop replica 1"]);
    bench.tell(0, GroupEvent::ReplicaStopped { start: first, replica: 0 });
    assert_eq!(bench.tell(100, GroupEvent::Timeout), ["start Some(0) 1"]);
    assert_eq!(bench.tell(100, lose(bench.start, 0, node)), ["warn", "stop Abandon 5s"]);

    let mut bench = Bench::serving(9, false);
    bench.tell(0, lose(bench.start, 0, Reach::Cluster));
    assert_eq!(bench.error_of(call_to(&[0])), Some(ErrorKind::WorkerLost));
}

#[test]
fn steady_concurrent_calls_do_not_starve_an_exclusive_one() {
    let mut bench = Bench::serving(0, false);
    bench.group.submit(concurrent_to(&[0], 0, 8));
    bench.group.submit(call_to(&[0, 1]));
    let mut sent = bench.actions();
    for round in 0..4 {
        bench.group.submit(concurrent_to(&[0], 0, 8));
        sent.extend(bench.actions());
        let (rank, call) = bench.unanswered.remove(0);
        bench.group.handle_rank(millis(50 * round), rank, call, RankEvent::Done(0));
        sent.extend(bench.actions());
    }
    assert!(sent.contains(&"send [0, 1]".to_owned()), "{sent:?}");
}

#[test]
fn chunks_are_made_as_they_are_sent_and_keep_their_place() {
    let mut bench = Bench::serving(0, false);
    let any = |_| {
        let mut chunk = call_to(&[0]);
        chunk.scheduling.any = Some(Axis { index: 0, size: 2, stride: 1 });
        chunk
    };
    let first = bench.group.submit_chunks(1_000_000, Box::new(any));
    bench.group.submit(call_to(&[0, 1]));
    assert_eq!((bench.actions().len(), bench.group.usage().0), (2, 4));
    assert_eq!(bench.answer(), ["send [0]", "send [1]"]);
    bench.group.abandon(first);
    assert_eq!(bench.actions(), ["send [0, 1]"]);
}

#[test]
fn another_language_is_refused_until_the_processes_are_being_stopped() {
    let mut bench = Bench::serving(0, false);
    let mut in_python = blueprint();
    std::sync::Arc::make_mut(&mut in_python.schema).language = Language::Python;
    let refusal = |bench: &mut Bench, id, blueprint| {
        let key = bench.group.spawn(millis(0), ObjectId(id), blueprint);
        bench.group.take_outcome(key).map(|outcome| outcome.unwrap_err())
    };
    let refused = refusal(&mut bench, 7, in_python.clone()).unwrap();
    assert!(refused.kind == ErrorKind::Config && refused.message.contains("`colocate_with`"));
    bench.group.destroy(OBJECT);
    assert!(refusal(&mut bench, 8, in_python.clone()).is_some());

    bench.group.stop_if_unused(StopReason::ObjectStopped);
    assert!(refusal(&mut bench, 9, in_python).is_none());
    assert!(refusal(&mut bench, 10, blueprint()).is_some());
    bench.actions();
    bench.answer();
    assert_eq!(bench.tell(0, GroupEvent::Stopped(Ok(Vec::new()))), ["start None 0"]);
    assert_eq!(bench.group.language(), Some(Language::Python));
}

#[test]
fn a_hang_is_no_loss_of_the_process_that_has_replaced_the_blamed_one() {
    let mut bench = Bench::serving(9, true);
    bench.group.submit(call_to(&[0, 1]));
    bench.actions();
    let (_, call) = bench.unanswered[0];
    bench.tell(1000, GroupEvent::Timeout);
    assert_eq!(bench.tell(1_001_000, GroupEvent::Timeout), ["trace"]);
    bench.unanswered.clear();
    bench.replace_replica(1);
    bench.answer();
    assert!(bench.tell(1_002_000, GroupEvent::Hung { call, cause: loss_of(1) }).is_empty());
}
