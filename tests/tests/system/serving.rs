//! Streams, concurrent calls, `any`, `balance`, replicas and `Remote`.

use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use rankwise::{Cluster, ConfigBuilder, Device, ErrorKind, GroupConfig, Restart};
use rankwise_tests::drills::Drill;
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::server::ServerGroup;
use rankwise_tests::{assert_says, cpu};

use crate::drill;

async fn serve(config: ConfigBuilder) -> (Cluster, ServerGroup) {
    let cluster = Cluster::start(config.build().unwrap()).await.unwrap();
    let server = ServerGroup::spawn(&cluster).await.unwrap();
    (cluster, server)
}

#[rankwise::test]
async fn streams_keep_pace_with_their_reader_and_end_together() {
    drill(Drill::Streams).await;
}

#[rankwise::test]
async fn remotes_are_cut_fetched_and_freed() {
    drill(Drill::Remotes).await;
}

#[rankwise::test]
async fn a_lost_replica_comes_back_while_the_others_serve() {
    drill(Drill::Replicas).await;
}

#[rankwise::test]
async fn concurrent_calls_keep_their_limit_and_pass_an_exclusive_one() {
    let (_cluster, server) = serve(cpu(2, 0)).await;
    let waits = [server.wait().start().await, server.wait().start().await, server.wait().start().await];
    let exclusive = server.note("alone".into()).start().await;
    let mut released = Vec::new();
    while released.iter().sum::<usize>() < 3 {
        released.push(server.release().await.unwrap()[0]);
    }
    assert!(released.iter().all(|&count| count <= 2), "{released:?}");
    futures::future::try_join_all(waits).await.unwrap();
    assert_eq!(exclusive.await.unwrap(), [["waited", "waited", "waited", "alone"]; 2]);

    assert_eq!(server.act_concurrently(Act::Panic.on(1)).await.unwrap_err().kind(), ErrorKind::Panic);
    let engine = server.act_concurrently(Act::AwaitCancel).start().await;
    server.act_concurrently(Act::Reduce(3)).await.unwrap();
    assert_eq!(server.weigh(rankwise::Buffer::build(65 << 20, |_| ())).await.unwrap(), [65 << 20; 2]);
    server.stop().await.unwrap();
    engine.await.unwrap();
}

#[rankwise::test]
async fn one_function_cannot_take_every_place_in_flight() {
    let (_cluster, server) = serve(cpu(5, 0)).await;
    let mut streams = Vec::new();
    while let Some(started) = futures::FutureExt::now_or_never(server.stall().start()) {
        streams.push(started);
    }
    assert_eq!((streams.len(), server.release().await.unwrap()), (5 * 1024, vec![0; 5]));
}

#[rankwise::test]
async fn a_replica_that_dies_after_its_part_fails_the_spawn_and_the_snapshot() {
    let group = GroupConfig::new("default", Device::Cpu).ranks(2).max_restarts(2).restart(Restart::Replica);
    let (cluster, probe) = rankwise_tests::start(rankwise::Config::builder().group(group)).await;
    let folder = tempfile::tempdir().unwrap();
    // Rank 1 answers, and dies in the call after, while rank 0 is held up.
    let held = |name: &str| Act::Await(folder.path().join(name)).on(0);
    let strike = async |name: &str| {
        probe
            .act_again(Act::InLife(usize::from(name == "built"), Box::new(Act::Kill)))
            .on_rank(1)
            .await
            .unwrap();
        std::fs::write(folder.path().join(name), "").unwrap();
    };
    probe.arrange(None, Some(held("saved"))).await.unwrap();
    assert_eq!(
        tokio::join!(biased; probe.snapshot(), strike("saved")).0.unwrap_err().kind(),
        ErrorKind::WorkerLost
    );
    let spawning = rankwise_tests::probe::ProbeGroup::spawn(&cluster, Some(held("built")));
    assert_eq!(tokio::join!(biased; spawning, strike("built")).0.unwrap_err().kind(), ErrorKind::Spawn);
}

#[test]
fn a_call_that_waits_for_running_ones_names_them() {
    let mut driver = crate::puppet(&[]);
    driver.bring_up(&yaml("device: CPU, ranks: 1", "straggler_warning: 50ms"));
    driver.order(&Order::OpenStream);
    driver.order(&Order::Begin(Act::Barrier));
    driver.await_output("for `Server::stall` to end on rank 0");
    assert_says!(driver.output(), "in `Probe::act`: the call has waited");
}

#[rankwise::test]
async fn any_goes_to_a_rank_that_is_free() {
    let (_cluster, server) = serve(cpu(3, 0)).await;
    let busy = [
        server.anywhere(Some(Act::AwaitCancel)).start().await,
        server.anywhere(Some(Act::AwaitCancel)).start().await,
    ];
    assert_eq!(futures::future::try_join_all((0..20).map(|_| server.anywhere(None))).await.unwrap(), [2; 20]);
    drop(busy);
    server.tallies().await.unwrap();
    let (mut open, mut ranks) = (Vec::new(), Vec::new());
    for _ in 0..6 {
        open.push(server.stall().await.unwrap());
        ranks.push(open.last_mut().unwrap().next().await.unwrap().unwrap());
    }
    ranks.sort_unstable();
    assert_eq!(ranks, [0, 0, 1, 1, 2, 2]);
}

#[rankwise::test]
async fn balance_keeps_the_order_and_gives_a_stuck_ranks_share_to_the_others() {
    let ((_cluster, server), folder) = (serve(cpu(3, 0)).await, tempfile::tempdir().unwrap());
    let (go, reports) = (folder.path().join("go"), Arc::new(Mutex::new(Vec::new())));
    let (noted, file) = (reports.clone(), go.clone());
    // The first chunk ends only after nearly all others have.
    let shared = server.share_out((0..500).collect(), (0, Act::Await(go))).progress(move |done, total| {
        noted.lock().unwrap().push((done, total));
        if done > 480 {
            std::fs::write(&file, "").unwrap();
        }
    });
    let shared = shared.await.unwrap();
    assert!(shared.iter().map(|(item, _)| *item).eq(0..500));
    assert!(shared.iter().filter(|(_, rank)| *rank == shared[0].1).count() < 30);
    assert!(reports.lock().unwrap().is_sorted() && reports.lock().unwrap().last() == Some(&(500, 500)));

    assert_eq!(server.chunk_sizes((0..10).collect(), None).await.unwrap(), [4, 4, 2]);
    assert_eq!(server.chunk_sizes(Vec::new(), None).await.unwrap(), [0]);
    let failed = server
        .chunk_sizes((0..400).collect(), Some(Act::AwaitCancel.except(1, Act::Fail)))
        .await
        .unwrap_err();
    assert_eq!((failed.kind(), failed.rank()), (ErrorKind::Method, Some(1)));
}

#[rankwise::test]
async fn a_dead_ranks_chunks_run_again_only_with_retry() {
    for scope in [Restart::Group, Restart::Replica] {
        let group = GroupConfig::new("default", Device::Cpu).ranks(3).max_restarts(5).restart(scope);
        let (_cluster, server) = serve(rankwise::Config::builder().group(group)).await;
        let lost = server
            .chunk_sizes((0..400).collect(), Some(Act::AwaitCancel.except(1, Act::Kill)))
            .await
            .unwrap_err();
        assert_eq!((lost.kind(), lost.rank()), (ErrorKind::WorkerLost, Some(1)));
        let fatal = Act::All(vec![Act::InLife(0, Box::new(Act::Kill)), Act::InLife(1, Box::new(Act::Kill))]);
        let shared = server.share_out((0..300).collect(), (77, fatal)).await.unwrap();
        assert!(shared.into_iter().map(|(item, _)| item).eq(0..300));
    }
}

#[rankwise::function(execute = "first")]
fn letters(word: String) -> impl rankwise::Stream<Item = char> {
    futures::stream::iter(word.chars().collect::<Vec<_>>())
}

#[rankwise::test]
async fn a_free_function_lives_as_long_as_its_stream() {
    let cluster = Cluster::start(rankwise::Config::cpu(2)).await.unwrap();
    let word = "é".repeat(5000);
    assert_eq!(
        letters::launch(&cluster, word.clone()).await.unwrap().try_collect::<String>().await.unwrap(),
        word
    );
}

#[test]
fn the_reward_of_rl_loop_rises() {
    let (status, output) =
        Program::start(&mut crate::clean(env!("CARGO_BIN_EXE_rl-loop-under-test"))).finish();
    let rewards: Vec<f64> =
        output.lines().filter_map(|line| line.split("mean reward ").nth(1)?.parse().ok()).collect();
    assert!(status == Some(0) && rewards[0] < 40.0 && rewards[rewards.len() - 1] > 120.0, "{output}");
}
