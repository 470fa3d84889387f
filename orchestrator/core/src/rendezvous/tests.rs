use std::sync::LazyLock;

use rankwise_proto::messages::head::Share;

use super::*;

#[allow(clippy::disallowed_methods, reason = "an `Instant` can be made in no other way")]
static START: LazyLock<Instant> = LazyLock::new(Instant::now);

fn at(seconds: u64) -> Instant {
    *START + Duration::from_secs(seconds)
}

/// Each letter is a node. `h` is the head's.
fn members(names: &str) -> Vec<Member> {
    let member = |name: char| Member {
        id: NodeId(name as u64),
        name: name.to_string(),
        node_rank: if name == 'h' { 0 } else { name as usize - 'a' as usize + 1 },
        share: Share { processes: Some(1), role: String::new(), address: None },
    };
    names.chars().map(member).collect()
}

fn settings(min_nodes: usize, max_nodes: usize, max_restarts: usize) -> RendezvousSettings {
    let [join_timeout, last_call] = [600, 30].map(Duration::from_secs);
    RendezvousSettings { min_nodes, max_nodes, is_static: false, join_timeout, last_call, max_restarts }
}

fn gather(rendezvous: &mut Rendezvous, seconds: u64, names: &str) -> String {
    match rendezvous.gather(at(seconds), &members(names)) {
        Gathering::Start(nodes) => nodes.into_iter().map(|node| node.name).collect(),
        Gathering::Wait(_, end) => format!("wait until {}", (end - at(0)).as_secs()),
        Gathering::GiveUp(words) => words,
    }
}

#[test]
fn it_starts_with_the_most_at_once_and_with_fewer_after_the_last_call() {
    let mut job = Rendezvous::new(settings(2, 4, 0));
    let steps =
        [(0, "h"), (5, "hb"), (20, "hba"), (35, "hba")].map(|(time, names)| gather(&mut job, time, names));
    assert_eq!(steps, ["wait until 600", "wait until 35", "wait until 35", "abh"]);
    assert_eq!(gather(&mut Rendezvous::new(settings(1, 2, 0)), 0, "cbh"), "ch");
}

#[test]
fn an_elastic_job_goes_on_at_once_without_a_lost_node_even_with_no_restart_left() {
    let mut job = Rendezvous::new(settings(2, 3, 1));
    for _ in 0..2 {
        assert_eq!(gather(&mut job, 0, "hab"), "abh");
        assert_eq!(job.on_failure(at(0), &members("ha")), Some(Duration::ZERO));
        assert_eq!((gather(&mut job, 0, "ha"), job.restarts()), ("ah".to_owned(), 1));
        assert_eq!(job.newcomer(&members("hab")).unwrap().name, "b");
    }
    assert_eq!(job.on_failure(at(0), &members("ha")), None);
}

#[test]
fn a_fixed_job_waits_for_a_replacement_while_restarts_remain() {
    let mut job = Rendezvous::new(RendezvousSettings { is_static: true, ..settings(3, 3, 2) });
    assert_eq!(gather(&mut job, 0, "bah"), "hab");
    assert!(job.on_failure(at(9), &members("hb")).is_some());
    assert_eq!([gather(&mut job, 9, "hb"), gather(&mut job, 50, "hba")], ["wait until 609", "hab"]);
    assert!(job.on_failure(at(60), &members("ha")).is_some());
    assert_eq!(
        [gather(&mut job, 60, "ha"), gather(&mut job, 660, "ha")],
        ["wait until 660", "gave up after 10m, waiting for node 2 of 3 to join"]
    );
    assert_eq!(job.on_failure(at(700), &members("ha")), None);
}

#[test]
fn a_spare_changes_nothing_until_a_node_is_lost_and_no_job_outlives_the_heads_node() {
    let mut job = Rendezvous::new(settings(2, 2, 9));
    assert_eq!(gather(&mut job, 0, "hc"), "ch");
    assert_eq!((job.newcomer(&members("hcab")), gather(&mut job, 0, "hcab")), (None, "ch".to_owned()));
    assert_eq!(gather(&mut job, 0, "hab"), "ah");
    assert_eq!(job.on_failure(at(0), &members("ab")), None);
}

#[test]
fn each_role_numbers_its_own_ranks() {
    assert_eq!(role_ranks(&["a", "a", "b", "a"]), [(0, 3), (1, 3), (0, 1), (2, 3)]);
}
