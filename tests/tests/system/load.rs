//! Load is never taken for death, and no queue grows without bound or starves.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rankwise::{Cluster, ErrorKind};
use rankwise_tests::drills::until;
use rankwise_tests::probe::Act;
use rankwise_tests::processes::status_field;
use rankwise_tests::puppet::{Order, yaml};
use rankwise_tests::server::ServerGroup;
use rankwise_tests::{PATIENCE, cpu, start};

use crate::{puppet, touched};

#[rankwise::test]
async fn steady_concurrent_calls_starve_no_exclusive_one() {
    let (cluster, probe) = start(cpu(4, 0)).await;
    let server = ServerGroup::spawn(&cluster).await.unwrap();
    let is_over = AtomicBool::new(false);
    let client = async |number: u64| {
        // Staggered, so that no rank falls idle by chance.
        tokio::time::sleep(Duration::from_millis(50 * number)).await;
        for _ in (0..200).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            server.nap(Duration::from_millis(400)).await.unwrap();
        }
    };
    let exclusive = async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let both = async { probe.snapshot().await.and(server.note("entry".into()).await) };
        let outcome = tokio::time::timeout(PATIENCE / 2, both).await;
        is_over.store(true, Ordering::Relaxed);
        outcome
    };
    let (_, outcome) = tokio::join!(futures::future::join_all((0..8).map(client)), exclusive);
    assert_eq!(outcome.unwrap().unwrap()[3], ["entry"]);
}

#[test]
fn a_remote_in_thousands_of_pieces_is_fetched_with_few_descriptors() {
    let limited = ["--nofile=256", env!("CARGO_BIN_EXE_puppet")];
    let mut driver = rankwise_tests::puppet::Program::start(crate::clean("prlimit").args(limited));
    driver.order(&Order::Start(yaml("device: CPU, ranks: 2", "")));
    driver.order(&Order::Store("default".into(), 6000));
    assert_eq!(driver.get::<usize>(&Order::Fetch), 6000);
}

#[rankwise::test]
async fn very_many_remotes_are_passed_and_freed_without_harm() {
    let (cluster, probe) = start(cpu(1, 0).liveness_timeout(Duration::from_secs(2))).await;
    let server = ServerGroup::spawn(&cluster).await.unwrap();
    let remotes = server.store_tallies(200_000).await.unwrap();
    assert_eq!(server.count_remotes(remotes).await.unwrap(), 200_000);
    until("all are freed", async || server.tallies().await.unwrap() == 0).await;
    assert!(status_field(probe.facts().await.unwrap()[0].pid, "Threads") < Some(10));
}

#[rankwise::test]
async fn dropping_a_million_remotes_takes_one_thread() {
    let (cluster, probe) = start(cpu(1, 0).liveness_timeout(Duration::from_secs(2))).await;
    let server = ServerGroup::spawn(&cluster).await.unwrap();
    let pid = probe.facts().await.unwrap()[0].pid;
    drop(futures::future::try_join_all((0..10).map(|_| server.store_tallies(100_000))).await.unwrap());
    until("all are freed", async || server.tallies().await.unwrap() == 0).await;
    assert!(status_field(pid, "Threads") < Some(10));
}

#[test]
fn a_million_chunks_are_made_as_they_are_needed() {
    let mut driver = puppet(&[]);
    driver.order(&Order::Start(yaml("device: CPU, ranks: 2", "")));
    driver.order(&Order::Balance(9000, PATIENCE));
    assert_eq!(driver.fail(&Order::Balance(1_000_000, Duration::from_millis(100))).kind, ErrorKind::Timeout);
    let peak = status_field(driver.pid(), "VmHWM").unwrap();
    assert!(peak < 200 << 10, "{peak} KiB");
}

#[test]
fn a_sender_waits_for_a_late_receiver() {
    let folder = tempfile::tempdir().unwrap();
    let [sent, go] = ["sent", "go"].map(|name| folder.path().join(name));
    let mut driver = puppet(&[]);
    driver.bring_up(&yaml("device: CPU, ranks: 2", "straggler_warning: 300ms"));
    let receive = Act::Await(go.clone()).then(Act::ReceiveBulk(0, 31));
    driver.order(&Order::Begin(Act::SendBulk(1, 31).then(Act::Touch(sent.clone())).except(1, receive)));
    driver.await_output("for its receiver to take what it has sent");
    assert!(!touched(&sent, 1));
    std::fs::write(go, "").unwrap();
    driver.order(&Order::Join);
}

#[rankwise::test]
async fn ranks_that_send_much_before_they_receive_do_not_block_each_other() {
    let cluster = Cluster::start(rankwise::Config::cpu(2)).await.unwrap();
    let probe = rankwise_tests::probe::ProbeGroup::spawn(&cluster, None).await.unwrap();
    let with = |other| Act::All(vec![Act::SendBulk(other, 10), Act::Barrier, Act::ReceiveBulk(other, 10)]);
    probe.act(with(1).except(1, with(0))).timeout(PATIENCE).await.unwrap();
}

#[rankwise::test]
async fn much_can_be_sent_in_one_call_and_received_in_the_next() {
    let cluster = Cluster::start(rankwise::Config::cpu(2)).await.unwrap();
    let probe = rankwise_tests::probe::ProbeGroup::spawn(&cluster, None).await.unwrap();
    for act in [Act::SendBulk(1, 10).on(0), Act::ReceiveBulk(0, 10).on(1)] {
        probe.act_twice(act, Act::All(vec![])).timeout(PATIENCE).await.unwrap();
    }
}
