use super::super::fixtures::{CODEC, OBJECT, blueprint, call_to, from_client, loss_of};
use super::*;

fn live() -> Objects<u32> {
    let mut objects = Objects::new();
    objects.add(OBJECT, blueprint(), 3);
    objects.mark_built(OBJECT);
    objects
}

fn refused_ranks(objects: &Objects<u32>) -> Vec<usize> {
    (0..3).filter(|&rank| objects.refusal(&call_to(&[rank])).is_some()).collect()
}

fn latest(objects: &Objects<u32>, client: Option<u64>) -> UnreadNotice {
    UnreadNotice { object: OBJECT, client: client.map(ClientId), id: objects.notice(OBJECT).unwrap().id }
}

#[test]
fn the_driver_and_each_client_that_has_called_are_told_apart() {
    let mut objects = live();
    objects.add_client(OBJECT, ClientId(1));
    objects.add_client(OBJECT, ClientId(2));
    objects.note_restart(&loss_of(0), None);
    objects.add_client(OBJECT, ClientId(3));
    let refused = |objects: &Objects<u32>| {
        let of_clients = (1..=3).map(|client| from_client(client, 1, call_to(&[0])));
        Vec::from_iter(
            [call_to(&[0])].into_iter().chain(of_clients).map(|call| objects.refusal(&call).is_some()),
        )
    };
    assert_eq!(refused(&objects), [true, true, true, false]);
    objects.mark_told(latest(&objects, Some(1)));
    assert_eq!(refused(&objects), [true, false, true, false]);
    objects.mark_told(latest(&objects, None));
    assert_eq!(refused(&objects), [false, false, true, false]);
    objects.settle_notice(OBJECT);
    assert_eq!(refused(&objects), [false; 4]);
}

#[test]
fn a_notice_takes_over_what_is_owed_and_only_reading_the_latest_settles_it() {
    let mut objects = live();
    objects.note_restart(&loss_of(0), Some(&[0]));
    let first = objects.notice(OBJECT).unwrap().id;
    objects.note_restart(&loss_of(2), Some(&[2]));
    objects.mark_told(UnreadNotice { object: OBJECT, client: None, id: first });
    assert_eq!(refused_ranks(&objects), [0, 2]);
    assert!(objects.refusal(&Submission { kind: CallKind::Retry, ..call_to(&[0]) }).is_none());

    objects.mark_told(latest(&objects, None));
    assert_eq!(refused_ranks(&objects), []);
    objects.note_restart(&loss_of(1), Some(&[1]));
    assert_eq!(refused_ranks(&objects), [1]);
}

#[test]
fn each_rank_gets_its_own_state_of_the_latest_snapshot() {
    let mut objects = live();
    for (sequence, base) in [(9, 90), (5, 50)] {
        let results = (0..3).map(|rank| (rank, base + rank as u32)).collect();
        objects.keep_snapshot(OBJECT, sequence, Snapshot::in_memory(CODEC, StateLayout::PerRank, results));
    }
    let payloads = |call: &Submission<u32>| call.parts.iter().map(|part| part.payload).collect::<Vec<_>>();
    let object = (OBJECT, &**objects.schema(OBJECT).unwrap());
    let restore = objects.snapshot(OBJECT).unwrap().restore_call(object, &[0, 2], 3, CallKind::Rebuild);
    assert_eq!(payloads(&objects.rebuild(OBJECT, &[0, 2], 3).unwrap()), [1, 1]);
    assert_eq!(payloads(&restore.unwrap()), [90, 92]);
}

#[test]
fn a_lost_object_needs_no_processes_and_no_drop() {
    let mut objects = live();
    objects.lose_all(&loss_of(1));
    assert!(!objects.need_processes() && objects.live().is_empty());
    assert_eq!(objects.refusal(&call_to(&[0])).unwrap().0.rank, Some(1));
    assert!(objects.remove(OBJECT, 3).is_none());
}

#[test]
fn a_closed_group_refuses_a_spawn_with_its_reason() {
    let mut objects = live();
    assert_eq!(objects.close("removed"), [OBJECT]);
    let build = objects.add(ObjectId(2), blueprint(), 3);
    assert_eq!(objects.refusal(&build).unwrap().0.message, "removed");
}
