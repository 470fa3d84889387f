//! The ways back for a group that is stale or hangs: `restore`, `restart`, `on_restart` and `hang_timeout`.

use std::sync::Arc;
use std::time::Duration;

use rankwise::{Cluster, Config, Device, ErrorKind, GroupConfig, Restart, testing};
use rankwise_tests::states::{CounterGroup, ModelGroup};
use rankwise_tests::{assert_says, cpu, eventually};

async fn start(group: GroupConfig) -> Cluster {
    Cluster::start(Config::builder().group(group).build().unwrap()).await.unwrap()
}

fn default_group(ranks: usize) -> GroupConfig {
    GroupConfig::new("default", Device::Cpu).ranks(ranks)
}

#[rankwise::test]
async fn restore_keeps_the_processes_and_restart_replaces_them_with_no_budget() {
    let cluster = start(default_group(2)).await;
    let (counter, neighbour) =
        futures::try_join!(CounterGroup::spawn(&cluster, 0), ModelGroup::spawn(&cluster, 9)).unwrap();
    assert_says!(counter.restore().await.unwrap_err(), "has no snapshot");
    counter.add(1).await.unwrap();
    counter.snapshot().await.unwrap();
    let pids = counter.pid().await.unwrap();

    counter.add(1).await.unwrap();
    counter.restore().await.unwrap();
    assert_eq!((counter.add(1).await.unwrap(), counter.pid().await.unwrap()), (vec![2, 1002], pids.clone()));

    counter.restart().await.unwrap();
    assert_eq!(counter.add(1).await.unwrap(), [2, 1002]);
    assert!(counter.pid().await.unwrap().iter().all(|pid| !pids.contains(pid)));
    assert_eq!(neighbour.add(0).await.unwrap_err().kind(), ErrorKind::Restarted);

    testing::kill(&counter, 1).await.unwrap();
    assert_eq!(counter.restore().await.unwrap_err().kind(), ErrorKind::WorkerLost);
    counter.restart().await.unwrap();
    assert_eq!(counter.add(0).await.unwrap(), [1, 1001]);
    counter.stop().await.unwrap();
    assert_eq!(counter.restart().await.unwrap_err().kind(), ErrorKind::Stopped);
}

#[rankwise::test]
async fn restart_ends_a_call_that_hangs() {
    let (cluster, folder) = (start(default_group(2)).await, tempfile::tempdir().unwrap());
    let model = ModelGroup::spawn(&cluster, 9).await.unwrap();
    let retried = model.hang_once(folder.path().join("hangs")).start().await;
    eventually("it hangs", || folder.path().join("hangs").exists());
    model.restart().await.unwrap();
    assert_eq!(retried.await.unwrap(), 1);
}

#[rankwise::test]
async fn a_hook_pushes_fresh_weights_before_a_retried_call_runs() {
    for restart in [Restart::Group, Restart::Replica] {
        let samplers = GroupConfig::new("sampler", Device::Cpu).ranks(2).max_restarts(1).restart(restart);
        let cluster = Cluster::start(cpu(1, 0).group(samplers).build().unwrap()).await.unwrap();
        let trainer = ModelGroup::spawn(&cluster, 9).await.unwrap();
        let sampler = ModelGroup::spawn_in(&cluster, "sampler", 9).await.unwrap();
        trainer.add(7).await.unwrap();
        let restarted = sampler.clone();
        sampler.on_restart(async move || futures::try_join!(trainer.share(), restarted.share()));
        testing::kill(&sampler, 1).await.unwrap();
        assert_eq!(sampler.weights().await.unwrap(), [7, 7]);
        assert_eq!(sampler.add(0).await.unwrap_err().kind(), ErrorKind::Restarted);
    }
}

#[rankwise::test]
async fn a_hook_that_fails_or_panics_fails_the_restart() {
    let cluster = Arc::new(start(default_group(1).max_restarts(2)).await);
    let model = ModelGroup::spawn(&cluster, 9).await.unwrap();
    let (same, mut runs) = (cluster.clone(), 0);
    model.on_restart(move || {
        runs += 1;
        assert!(runs > 1, "on purpose");
        let cluster = same.clone();
        async move { cluster.resize("default", 2).await }
    });
    testing::kill(&model, 0).await.unwrap();
    let lost = model.weights().await.unwrap_err();
    assert_says!(
        lost,
        "`on_restart` failed",
        "`resize` would wait for the `on_restart` hook",
        "`max_restarts` (2) is spent"
    );
    cluster.shutdown().await.unwrap();
}

#[rankwise::test]
async fn a_rank_that_hangs_is_named_and_counts_as_lost() {
    let folder = tempfile::tempdir().unwrap();
    for max_restarts in [0, 1] {
        let cluster =
            start(default_group(3).max_restarts(max_restarts).hang_timeout(Duration::from_secs(3))).await;
        let model = ModelGroup::spawn(&cluster, 9).await.unwrap();
        match model.hang_once(folder.path().join("hangs")).await {
            Ok(restart_count) => assert_eq!((restart_count, max_restarts), (1, 1)),
            Err(lost) => {
                assert_eq!((lost.kind(), lost.rank(), max_restarts), (ErrorKind::WorkerLost, Some(2), 0));
                assert_says!(
                    lost,
                    "`Model::hang_once` has run for longer than `hang_timeout` (3s)",
                    "held up in"
                );
                model.restart().await.unwrap();
                assert_eq!(model.weights().await.unwrap(), [0; 3]);
            }
        }
    }
}
