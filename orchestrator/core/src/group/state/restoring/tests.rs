use super::*;
use crate::group::fixtures::*;
use crate::group::io::{GroupEvent, Reach, StopReason};
use crate::group::state::bench::Bench;

/// Up to where the object is built again.
fn rebuilt_after_a_loss(bench: &mut Bench) -> Vec<String> {
    bench.lose(1);
    bench.stopped();
    bench.tell(100, GroupEvent::Timeout);
    bench.started();
    bench.answer()
}

#[test]
fn a_hooks_calls_go_before_a_retried_one_and_leave_the_news_to_the_callers() {
    let mut bench = Bench::serving(1, false);
    bench.group.add_hook(OBJECT);
    bench.group.submit(retry_to(&[1]));
    assert_eq!(rebuilt_after_a_loss(&mut bench), ["hooks"]);
    bench.group.submit(from_hook(call_to(&[0, 1])));
    assert_eq!(bench.actions(), ["send [0, 1]"]);
    assert_eq!(bench.tell(100, GroupEvent::HooksRan { start: bench.start, result: Ok(()) }), ["send [1]"]);
    assert_eq!(bench.error_of(call_to(&[0])), Some(ErrorKind::Restarted));
}

#[test]
fn a_hook_that_fails_has_failed_the_restart() {
    let mut bench = Bench::serving(1, false);
    bench.group.add_hook(OBJECT);
    rebuilt_after_a_loss(&mut bench);
    bench.tell(100, GroupEvent::HooksRan { start: bench.start, result: Err("no weights".to_owned()) });
    assert_eq!(bench.error_of(retry_to(&[0])), Some(ErrorKind::WorkerLost));
}

#[test]
fn a_restart_that_is_asked_for_needs_no_budget_and_brings_a_lost_object_back() {
    let mut bench = Bench::serving(0, false);
    bench.lose(1);
    bench.stopped();
    let ping = bench.group.restart(millis(0), OBJECT);
    assert_eq!(bench.actions(), ["start None 1"]);
    bench.started();
    bench.answer();
    bench.answer();
    let served = bench.group.take_outcome(ping).unwrap().unwrap();
    assert!(bench.group.confirm_restored(OBJECT, &served, None));
    assert_eq!(bench.error_of(call_to(&[0])), None);
    bench.group.restart(millis(0), OBJECT);
    assert!(!bench.group.confirm_restored(OBJECT, &served, None));
}

#[test]
fn a_snapshot_from_before_an_object_was_given_up_is_out_of_date_when_it_is_back() {
    let mut bench = Bench::serving(0, false);
    let key = bench.group.submit(call_to(&[0, 1]));
    bench.actions();
    bench.answer();
    let taken = bench.group.take_outcome(key).unwrap().unwrap();
    bench.lose(1);
    assert!(!bench.group.confirm_restored(OBJECT, &taken, None));
    bench.group.restart(millis(0), OBJECT);
    assert!(bench.group.check_snapshot(OBJECT, &taken).is_err());
}

#[test]
fn an_object_that_comes_back_during_anothers_stop_counts_as_restarted() {
    let mut bench = Bench::serving(0, false);
    bench.lose(1);
    bench.stopped();
    bench.group.spawn(millis(0), OTHER, blueprint());
    bench.actions();
    bench.started();
    bench.answer();
    bench.group.destroy(OTHER);
    bench.group.stop_if_unused(StopReason::ObjectStopped);
    bench.group.restart(millis(0), OBJECT);
    bench.actions();
    bench.answer();
    assert_eq!(bench.stopped(), ["start None 1"]);
}

#[test]
fn a_restart_that_cannot_read_its_checkpoint_is_not_tried_again_and_waits_for_a_resume() {
    let mut bench = Bench::serving(2, false);
    bench.lose(1);
    bench.stopped();
    bench.tell(100, GroupEvent::Timeout);
    bench.started();
    let cause = Report { kind: ErrorKind::Checkpoint, ..loss_of(0) };
    bench.tell(100, GroupEvent::Lost { start: bench.start, replica: 0, cause, reach: Reach::Rank });
    bench.stopped();
    assert_eq!(bench.error_of(retry_to(&[0])), Some(ErrorKind::WorkerLost));
    assert!(bench.group.check_none_lost().is_err());
    assert_eq!(bench.group.awaiting_resume(), [OBJECT]);

    bench.group.forget_snapshot(OBJECT).unwrap();
    bench.group.restart(millis(100), OBJECT);
    assert!(bench.group.check_none_lost().is_ok() && bench.group.awaiting_resume().is_empty());
    assert_eq!(bench.group.policy.used(), 1);
}

#[test]
fn a_ping_goes_to_the_replica_that_is_restarting_and_waits_for_its_hooks() {
    let mut bench = Bench::serving(1, true);
    bench.group.add_hook(OBJECT);
    assert!(bench.group.ping_restarting_ranks().is_none());
    bench.replace_replica(1);
    assert_eq!(bench.answer(), ["hooks"]);
    bench.group.submit(bench.group.ping_restarting_ranks().unwrap());
    assert_eq!(bench.actions(), [""; 0]);
    assert_eq!(bench.tell(1000, GroupEvent::HooksRan { start: bench.start, result: Ok(()) }), ["send [1]"]);
    assert!(bench.group.ping_restarting_ranks().is_none());
}

#[test]
fn an_outcome_that_nobody_reads_tells_of_no_restart() {
    let mut bench = Bench::serving(1, false);
    let key = bench.group.submit(call_to(&[0, 1]));
    rebuilt_after_a_loss(&mut bench);
    assert!(bench.group.take_unread_outcome(key).unwrap().0.is_err());
    assert_eq!(bench.error_of(call_to(&[0])), Some(ErrorKind::Restarted));
}
