//! Changing a group's size behind the same handles.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rankwise::{Cluster, Config, Device, ErrorKind, GroupConfig, Restart};
use rankwise_tests::states::{CounterGroup, ModelGroup, Rows, TableGroup};
use rankwise_tests::{PATIENCE, assert_says, cpu};

async fn start(group: GroupConfig) -> Cluster {
    Cluster::start(Config::builder().group(group).build().unwrap()).await.unwrap()
}

fn default_group(ranks: usize, restart: Restart) -> GroupConfig {
    GroupConfig::new("default", Device::Cpu).ranks(ranks).restart(restart)
}

#[rankwise::test]
async fn a_sharded_state_goes_from_4_ranks_to_3_and_to_5_and_so_does_its_snapshot() {
    for restart in [Restart::Group, Restart::Replica] {
        let cluster = start(default_group(4, restart)).await;
        let table = TableGroup::spawn(&cluster).await.unwrap();
        table.set(Rows::of(0..2, 1)).await.unwrap();
        table.snapshot().await.unwrap();
        let rows = Rows::of(0..50_001, 2);
        table.set(rows.clone()).await.unwrap();
        for sizes in [vec![16_667; 3], vec![10_001, 10_000, 10_000, 10_000, 10_000]] {
            cluster.resize("default", sizes.len()).await.unwrap();
            assert_eq!((table.world_size(), table.sizes().await.unwrap()), (sizes.len(), sizes));
            assert!(table.rows().await.unwrap() == rows);
        }
        table.restart().await.unwrap();
        assert_eq!(
            (table.rows().await.unwrap(), table.sizes().await.unwrap()),
            (Rows::of(0..2, 1), vec![1, 1, 0, 0, 0])
        );
    }
}

/// Goes from 2 ranks to 4 to 1 under calls of every kind, none of which may fail.
async fn resize_under_load(restart: Restart) {
    let cluster = start(default_group(2, restart)).await;
    let model = ModelGroup::spawn(&cluster, 9).await.unwrap();
    model.add(7).await.unwrap();
    let (is_over, servers, began) = (AtomicBool::new(false), Mutex::new(BTreeSet::new()), Instant::now());
    let client = async |kind| {
        let (numbers, doubled): (Vec<u64>, Vec<u64>) = (0..60).map(|number| (number, 2 * number)).unzip();
        while !is_over.load(Ordering::Relaxed) {
            assert!(began.elapsed() < PATIENCE);
            match kind {
                0 => assert_eq!(model.double(numbers.clone()).await.unwrap(), doubled),
                1 => assert_eq!(model.double_balanced(numbers.clone()).await.unwrap(), doubled),
                _ => {
                    let (rank, weight) = model.serve().await.unwrap();
                    assert_eq!(weight, 7);
                    servers.lock().unwrap().insert(rank);
                }
            }
        }
    };
    let resizes = async {
        for ranks in [4, 1] {
            cluster.resize("default", ranks).await.unwrap();
            assert_eq!(model.weights().await.unwrap(), vec![7; ranks]);
            while servers.lock().unwrap().len() < 4 {
                model.serve().await.unwrap();
            }
        }
        is_over.store(true, Ordering::Relaxed);
    };
    let runtime = tokio::runtime::Handle::current();
    std::thread::scope(|scope| {
        // On threads, so that calls are being cut at the moment when the size changes.
        for kind in 0..6 {
            let runtime = &runtime;
            scope.spawn(move || runtime.block_on(client(kind)));
        }
        scope.spawn(|| runtime.block_on(resizes));
    });
}

#[rankwise::test]
async fn replicas_come_and_go_under_load_with_no_failed_request() {
    resize_under_load(Restart::Replica).await;
}

#[rankwise::test]
async fn a_group_restarts_at_new_sizes_under_load_with_no_failed_request() {
    resize_under_load(Restart::Group).await;
}

#[rankwise::test]
async fn added_replicas_get_weights_from_a_hook_across_groups() {
    let samplers = GroupConfig::new("sampler", Device::Cpu)
        .ranks(2)
        .mesh([("dp", 1), ("tp", 2)])
        .restart(Restart::Replica);
    let cluster = Cluster::start(cpu(1, 0).group(samplers).build().unwrap()).await.unwrap();
    let trainer = ModelGroup::spawn(&cluster, 9).await.unwrap();
    let sampler = ModelGroup::spawn_in(&cluster, "sampler", 9).await.unwrap();
    assert_says!(cluster.resize("sampler", 3).await.unwrap_err(), "2 ranks for each step along `dp`");
    let (giver, taker) = (trainer.clone(), sampler.clone());
    sampler.on_restart(async move || futures::try_join!(giver.share(), taker.share()));
    for (ranks, weight) in [(6, 1), (2, 1), (4, 3)] {
        trainer.add(1).await.unwrap();
        cluster.resize("sampler", ranks).await.unwrap();
        assert_eq!(sampler.add(0).await.unwrap(), vec![weight; ranks]);
    }
}

#[rankwise::test]
async fn a_resize_that_cannot_be_done_changes_nothing() {
    for restart in [Restart::Group, Restart::Replica] {
        let cluster = start(default_group(2, restart).memory_per_rank(1 << 20)).await;
        let model = ModelGroup::spawn(&cluster, 3).await.unwrap();
        model.add(7).await.unwrap();
        assert_says!(
            cluster.resize("default", 4).await.unwrap_err(),
            "there is no room for this rank",
            "keeps its 2 ranks"
        );
        assert_eq!(cluster.resize("default", 1 << 20).await.unwrap_err().kind(), ErrorKind::Placement);
        for (group, ranks) in [("default", 0), ("other", 1)] {
            assert_eq!(cluster.resize(group, ranks).await.unwrap_err().kind(), ErrorKind::Config);
        }
        let counter = CounterGroup::spawn(&cluster, 0).await.unwrap();
        assert_says!(
            cluster.resize("default", 3).await.unwrap_err(),
            "`Counter` has one state for each of 2 ranks"
        );
        assert_eq!(futures::try_join!(model.add(0), counter.add(0)).unwrap(), (vec![7, 7], vec![0, 1000]));

        futures::try_join!(model.stop(), counter.stop()).unwrap();
        cluster.resize("default", 3).await.unwrap();
        assert_eq!(CounterGroup::spawn(&cluster, 0).await.unwrap().add(0).await.unwrap(), [0, 1000, 2000]);
    }
}
