//! Calls that one node forwards to others, as in a group on hundreds of nodes.

use rankwise::ErrorKind;
use rankwise_tests::assert_says;
use rankwise_tests::drills::{self, Drill};
use rankwise_tests::hosts::Hosts;
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::{Order, Program, yaml};
use rustix::process::Signal;

use crate::{PUPPET, hosts_of};

/// The first of the other nodes that has ranks forwards to the rest.
fn job(hosts: &Hosts) -> Vec<Program> {
    let mut nodes = hosts.job(PUPPET);
    nodes[0].order(&Order::LimitRelays(1));
    nodes
}

#[test]
#[ignore = "needs root"]
fn buffers_streams_remotes_and_replicas_work_through_another_node() {
    let hosts = Hosts::new(3);
    let mut nodes = job(&hosts);
    nodes[0].order(&Order::Start(drills::CONFIG.into()));
    for drill in [Drill::Buffers, Drill::Streams, Drill::Remotes, Drill::Replicas] {
        nodes[0].order(&Order::Drill(drill));
    }
}

#[test]
#[ignore = "needs root"]
fn a_broadcast_leaves_the_driver_once_and_the_loss_of_the_node_that_forwards_names_that_node() {
    let hosts = Hosts::new(4);
    let mut nodes = job(&hosts);
    let driver = &mut nodes[0];
    assert_eq!(hosts_of(&driver.bring_up(&yaml("device: CPU, ranks: 4", ""))), ["h0", "h1", "h2", "h3"]);
    let before = hosts.sent_by(0);
    driver.order(&Order::Act(Act::Await("x".repeat(4 << 20).into()).on(99)));
    assert!((4 << 20..5 << 20).contains(&(hosts.sent_by(0) - before)));

    driver.order(&Order::Begin(Act::Hang));
    hosts.signal_all(1, Signal::KILL);
    let fault = driver.fail(&Order::Join);
    assert_eq!((fault.kind, fault.rank), (ErrorKind::WorkerLost, Some(1)), "{}", fault.text);
}

#[test]
#[ignore = "needs root"]
fn replicas_behind_a_lost_node_come_back_on_a_relay_of_their_own_as_one_restart() {
    let hosts = Hosts::new(4);
    let mut nodes = job(&hosts);
    let driver = &mut nodes[0];
    let before = driver
        .bring_up(&yaml("device: CPU, ranks: 4, restart: replica, max_restarts: 1", "liveness_timeout: 2s"));
    hosts.signal_all(1, Signal::STOP);
    driver.await_output("is out of reach: its calls went through node h1, whose agent answered no heartbeat");
    for rank in 1..4 {
        driver.await_output(&format!("its replica, rank {rank}, is being restarted (1 of 1 restarts)"));
    }
    assert_eq!(driver.fail(&Order::Facts).kind, ErrorKind::Restarted);
    driver.order(&Order::Act(Act::Reduce(3)));
    let after: Vec<rankwise_tests::probe::Facts> = driver.get(&Order::Facts);
    assert_eq!(
        Vec::from_iter(before.iter().zip(&after).map(|(old, new)| old.pid == new.pid)),
        [true, false, false, false]
    );
}

#[test]
#[ignore = "needs root and nftables"]
fn a_cut_between_two_nodes_names_both_and_the_replica_comes_back_on_a_relay_of_its_own() {
    let hosts = Hosts::new(3);
    let mut nodes = job(&hosts);
    let driver = &mut nodes[0];
    driver
        .bring_up(&yaml("device: CPU, ranks: 3, restart: replica, max_restarts: 1", "liveness_timeout: 2s"));
    hosts.filter(2, &format!("ip saddr {} drop", hosts.address(1)));
    let fault = driver.fail(&Order::Facts);
    assert_eq!((fault.kind, fault.rank), (ErrorKind::WorkerLost, Some(2)));
    assert_says!(fault.text, "the stream of calls from node h1 to node h2 ended");
    driver.order(&Order::Act(Act::All(vec![])));
}

#[test]
#[ignore = "needs root and nftables"]
fn a_group_starts_where_only_the_driver_reaches_every_node() {
    let hosts = Hosts::new(3);
    hosts.filter(2, &format!("ip saddr {} drop", hosts.address(1)));
    let mut nodes = job(&hosts);
    let facts = nodes[0].bring_up(&yaml("device: CPU, ranks: 3", "liveness_timeout: 2s"));
    assert_eq!(hosts_of(&facts), ["h0", "h1", "h2"]);
}
