//! Data that crosses between hosts.

use rankwise::ErrorKind;
use rankwise_tests::drills::{self, Drill};
use rankwise_tests::hosts::Hosts;
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::reference;

use crate::{PUPPET, hosts_of};

#[test]
#[ignore = "needs root"]
fn every_collective_matches_its_reference_across_three_hosts() {
    let hosts = Hosts::new(3);
    let mut nodes = hosts.job(PUPPET);
    let driver = &mut nodes[0];
    let groups: Vec<_> = (1..=7)
        .map(|ranks| format!("g{ranks}: {{device: CPU, ranks: {ranks}, workers: g{ranks}}}"))
        .collect();
    driver.order(&Order::Start(format!("device_groups: {{{}}}", groups.join(", "))));
    for ranks in 1..=7 {
        let facts = driver.spawn(&format!("g{ranks}"));
        assert_eq!(std::collections::HashSet::<&str>::from_iter(hosts_of(&facts)).len(), ranks.min(3));
        reference::cases(ranks)
            .into_iter()
            .for_each(|(seed, len)| driver.order(&Order::Act(Act::Exercise(seed, len))));
    }
    driver.order(&Order::Act(Act::Reduce(3_000_000)));
    let fault = driver.fail(&Order::Act(Act::Reduce(3).except(6, Act::All(vec![]))));
    assert_eq!((fault.kind, fault.rank), (ErrorKind::Collective, Some(6)));

    driver.order(&Order::Begin(Act::Across("g7".into(), "g3".into())));
    driver.order(&Order::Turn(2));
    driver.order(&Order::Act(Act::Across("g7".into(), "g3".into())));
    driver.order(&Order::Join);
}

#[test]
#[ignore = "needs root"]
fn buffers_streams_remotes_and_replicas_work_across_hosts() {
    let hosts = Hosts::new(3);
    let mut nodes = hosts.job(PUPPET);
    nodes[0].order(&Order::Start(drills::CONFIG.into()));
    for drill in [Drill::Buffers, Drill::Streams, Drill::Remotes, Drill::Replicas] {
        nodes[0].order(&Order::Drill(drill));
    }
}

#[test]
#[ignore = "needs root"]
fn a_broadcast_crosses_to_a_node_once() {
    let hosts = Hosts::new(2);
    let mut nodes = hosts.job(PUPPET);
    nodes[0].bring_up("device_groups: {g: {device: CPU, ranks: 8, workers: default}}");
    nodes[0].order(&Order::Act(Act::Await("x".repeat(4 << 20).into()).on(99)));
    nodes[0].order(&Order::Drill(Drill::WholeArgument));
    let received = hosts.received_by(1);
    assert!((8 << 20..10 << 20).contains(&received), "{received}");
}

#[test]
#[ignore = "needs root"]
fn a_broadcast_to_replicas_crosses_to_each_node_once_also_after_a_restart() {
    let hosts = Hosts::new(3);
    let mut nodes = vec![Program::start(&mut hosts.job_node(0, 3, PUPPET))];
    nodes.extend(
        [1, 2].map(|host| Program::start(hosts.job_node(host, 3, PUPPET).env("RANKWISE_LABELS", "side=far"))),
    );
    let driver = &mut nodes[0];
    driver.bring_up(&yaml(
        "device: CPU, ranks: 16, labels: {side: far}, restart: replica, max_restarts: 1",
        "",
    ));
    for is_restarted in [false, true] {
        if is_restarted {
            assert_eq!(driver.fail(&Order::Act(Act::Kill.on(3))).rank, Some(3));
            driver.order(&Order::Act(Act::Barrier));
        }
        let before = [1, 2].map(|host| hosts.received_by(host));
        driver.order(&Order::Act(Act::Await("x".repeat(4 << 20).into()).on(99)));
        let received = [1, 2].map(|host| hosts.received_by(host) - before[host - 1]);
        assert!(received.iter().all(|bytes| (4 << 20..5 << 20).contains(bytes)), "{received:?}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_large_all_reduce_keeps_the_ranks_order_and_enters_a_node_at_most_twice() {
    let hosts = Hosts::new(3);
    let mut nodes = hosts.job(PUPPET);
    let facts = nodes[0].bring_up(&yaml("device: CPU, ranks: 9", ""));
    assert_eq!(hosts_of(&facts), ["h0", "h0", "h0", "h1", "h1", "h1", "h2", "h2", "h2"]);
    nodes[0].order(&Order::Act(Act::ReduceInOrder(1_500_001)));
    let before = hosts.received_by(1);
    nodes[0].order(&Order::Act(Act::Reduce(1 << 20)));
    assert!((8 << 20..9 << 20).contains(&(hosts.received_by(1) - before)));
    let fault = nodes[0].fail(&Order::Act(Act::Reduce(1 << 20).except(4, Act::Reduce(1))));
    assert_eq!((fault.kind, fault.rank), (ErrorKind::Collective, Some(4)));
}

#[test]
#[ignore = "needs root and nftables"]
fn a_group_is_released_when_the_group_that_it_talks_to_is_cut_off() {
    let hosts = Hosts::new(2);
    let mut nodes = hosts.job(PUPPET);
    let driver = &mut nodes[0];
    driver.bring_up("rankwise: {liveness_timeout: 2s}\ndevice_groups: {near: {device: GPU, ranks: [0], workers: default}, far: {device: GPU, ranks: [2], workers: far}}");
    let met = hosts.folder().join("met");
    let meet = |then: Act| Act::Within("default".into(), "far".into(), Box::new(then));
    driver.spawn("far");
    driver.order(&Order::Begin(meet(Act::Touch(met.clone()).then(Act::Hang))));
    driver.order(&Order::Turn(0));
    driver.send(&Order::Act(meet(Act::All(vec![]))));
    rankwise_tests::eventually("the groups have met", || met.with_extension("0").exists());
    hosts.cut_off(1);
    rankwise_tests::assert_says!(
        driver.answer::<()>().unwrap_err().text,
        "group `far`, rank 0 (node h1",
        "was lost with node h1"
    );
}
