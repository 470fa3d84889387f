use rankwise_proto::error::ErrorKind::{Restarted, WorkerLost};

use super::super::admission::Gate;
use super::super::fixtures::*;
use super::*;

fn serving(world_size: usize) -> (CallTable<u32>, Objects<u32>) {
    let mut objects = Objects::new();
    objects.add(OBJECT, blueprint(), world_size);
    objects.mark_built(OBJECT);
    (open_table(world_size), objects)
}

#[test]
fn only_a_call_that_no_rank_can_have_begun_fails_as_restarted() {
    for (may_miss_replies, last) in [(false, Restarted), (true, WorkerLost)] {
        let (mut table, mut objects) = serving(2);
        let keys = [(); 3].map(|()| offer(&mut table, call_to(&[0, 1])));
        let retried = offer(&mut table, retry_to(&[0, 1]));
        let cause = &loss_of(0);
        table.admission.gate = Gate::Interrupted;
        Loss { table: &mut table, objects: &mut objects, cause }.before_restart(true);
        assert_eq!(keys.map(|key| table.get(key).is_awaited()), [false, true, true]);

        // The survivor ends its first call, and may begin the second.
        table.on_reply(millis(1), keys[0], 1, Ok(0));
        Loss { table: &mut table, objects: &mut objects, cause }.after_stop(may_miss_replies);
        assert_eq!(keys.map(|key| error_of(&mut table, key).unwrap()), [WorkerLost, WorkerLost, last]);
        assert_eq!(table.admission.queued(), [retried]);
    }
}

#[test]
fn a_lost_replica_fails_only_the_calls_that_need_it() {
    let (mut table, mut objects) = serving(2);
    let elsewhere = offer(&mut table, concurrent_to(&[0], 1, 1));
    let running = offer(&mut table, call_to(&[1]));
    let retried = offer(&mut table, retry_to(&[1]));
    let queued = offer(&mut table, call_to(&[0, 1]));
    Loss { table: &mut table, objects: &mut objects, cause: &loss_of(1) }.of_replica(millis(0), &[1]);
    let errors = [elsewhere, running, retried, queued].map(|key| error_of(&mut table, key));
    assert_eq!(errors, [None, Some(WorkerLost), None, Some(Restarted)]);
    assert_eq!((table.admission.in_flight(), table.admission.queued()), (vec![elsewhere], vec![retried]));
}

#[test]
fn giving_up_in_a_drain_spares_a_later_spawn() {
    let (mut table, mut objects) = serving(1);
    let running = offer(&mut table, retry_to(&[0]));
    table.admission.gate = Gate::Draining(1);
    let later = offer(&mut table, call_to(&[0]));
    Loss { table: &mut table, objects: &mut objects, cause: &loss_of(0) }.give_up(Some(1));
    assert_eq!([running, later].map(|key| error_of(&mut table, key)), [Some(WorkerLost), None]);
}
