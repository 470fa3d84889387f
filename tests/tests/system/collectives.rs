//! Collectives: their results, and the verdict when ranks disagree.

use std::time::Duration;

use rankwise::{Cluster, Config, Context, Device, Error, ErrorKind, GroupConfig, ReduceOp, worker};
use rankwise_tests::probe::{Act, ProbeGroup};
use rankwise_tests::puppet::{Order, yaml};
use rankwise_tests::{assert_says, cpu, processes, reference, start};

use crate::puppet;

#[rankwise::test]
async fn every_collective_matches_its_reference_on_one_to_seven_ranks() {
    for ranks in 1..=7 {
        let (_cluster, probe) = start(cpu(ranks, 0)).await;
        for (seed, len) in reference::cases(ranks) {
            probe.act(Act::Exercise(seed, len)).await.unwrap();
        }
    }
    reference::exercise(&Context::solo().comm(), 1, 5).unwrap();
}

#[rankwise::test]
async fn more_ranks_compare_over_a_tree_and_many_pass_their_data_on() {
    for ranks in [9, 67] {
        let (_cluster, probe) = start(cpu(ranks, 0)).await;
        probe.act(Act::Reduce(1)).await.unwrap();
        let lanes = |pid| processes::maps(pid).matches("rankwise-lane").count();
        let facts = probe.facts().await.unwrap();
        // Each has one to the driver.
        assert_eq!(facts.iter().map(|rank| lanes(rank.pid) - 1).sum::<usize>(), 2 * (ranks - 1));
        for (seed, len) in [(10, 0), (8, 1), (1, 70), (11, 20_000 / ranks * 7)] {
            probe.act(Act::Exercise(seed, len)).await.unwrap();
        }
        probe.act(Act::ShareValues(20_000)).await.unwrap();
        probe.act(Act::Reduce(30_000)).await.unwrap();
        assert!(facts[3..].iter().all(|rank| lanes(rank.pid) <= 2 + 2 * 7));

        let faults = [
            (
                0,
                Act::Barrier,
                format!("entered barrier as collective 1, where {} of the {ranks} ranks", ranks - 1),
            ),
            (1, Act::All(vec![]), "returned without joining collective 1".to_owned()),
            (ranks - 1, Act::Reduce(900_000), "entered all_reduce (Sum) of 900000 f32".to_owned()),
            (ranks - 2, Act::Fail, "the disk is full".to_owned()),
            (ranks - 3, Act::Kill, "SIGKILL".to_owned()),
        ];
        for (rank, instead, says) in faults {
            probe.act(Act::Reduce(3)).await.unwrap();
            let error = probe.act(Act::Reduce(3).except(rank, instead)).await.unwrap_err();
            assert_eq!(error.rank(), Some(rank), "{error}");
            assert_says!(error, &says);
        }
    }
}

#[rankwise::test]
async fn a_mismatch_names_the_odd_rank_and_the_next_call_works() {
    let (_cluster, probe) = start(cpu(4, 0)).await;
    let faults = [
        (Act::All(vec![]), "returned without joining collective 2, all_reduce (Sum) of 3 f32"),
        (Act::Barrier, "entered barrier as collective 2"),
        (Act::Reduce(900_000), "entered all_reduce (Sum) of 900000 f32 as collective 2"),
        (Act::ReduceIntegers(3), "of 3 i32 as collective 2, where ranks"),
    ];
    for (rank, (instead, says)) in faults.into_iter().enumerate() {
        let error = probe.act(Act::Barrier.then(Act::Reduce(3).except(rank, instead))).await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Collective, Some(rank)), "{error}");
        assert_says!(error, says);
        probe.act(Act::Reduce(100_000)).await.unwrap();
    }
    let deadlock = probe.act(Act::Barrier.except(3, Act::Receive(0))).await.unwrap_err();
    assert_eq!((deadlock.kind(), deadlock.rank()), (ErrorKind::Collective, Some(3)), "{deadlock}");
    let circle = Act::All((0..3).map(|rank| Act::Receive((rank + 1) % 3).on(rank)).collect());
    let deadlock = probe.act(circle).await.unwrap_err();
    assert_eq!((deadlock.kind(), deadlock.rank()), (ErrorKind::Collective, Some(2)), "{deadlock}");
    assert_says!(probe.act(Act::Barrier).on_rank(1).await.unwrap_err(), "this call runs on only some");
    probe.act(Act::Reduce(1)).await.unwrap();
}

#[rankwise::test]
async fn the_first_error_is_never_buried_under_its_echoes() {
    let (_cluster, probe) = start(cpu(4, 0)).await;
    for round in 0..50 {
        let (act, kind) =
            if round % 2 == 0 { (Act::Fail, ErrorKind::Method) } else { (Act::Panic, ErrorKind::Panic) };
        let error = probe.act(Act::Reduce(3).except(2, act)).await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (kind, Some(2)), "{error}");
    }
}

#[rankwise::test]
async fn a_rank_that_dies_in_a_collective_is_the_cause_and_the_restart_has_a_communicator() {
    let (_cluster, probe) = start(cpu(3, 3)).await;
    for rank in 0..3 {
        let error =
            probe.act(Act::Barrier.then(Act::Reduce(500_000).except(rank, Act::Kill))).await.unwrap_err();
        assert_eq!((error.kind(), error.rank()), (ErrorKind::WorkerLost, Some(rank)), "{error}");
        probe.act(Act::Reduce(500_000)).await.unwrap();
    }
}

#[test]
fn a_slow_rank_is_waited_for_and_named() {
    for ranks in [3, 9] {
        let (mut driver, folder) = (puppet(&[]), tempfile::tempdir().unwrap());
        let go = folder.path().join("go");
        driver.bring_up(&yaml(&format!("device: CPU, ranks: {ranks}"), "straggler_warning: 100ms"));
        driver.order(&Order::Begin(Act::Await(go.clone()).on(2).then(Act::Reduce(3))));
        driver.await_output("for rank 2 of group `default` in collective 1, all_reduce");
        if ranks == 9 {
            driver.await_output("for rank 0 of group `default`, which waits too, in collective 1");
        }
        std::fs::write(go, "").unwrap();
        driver.order(&Order::Join);
    }
}

const TWO_GROUPS: &str = "rankwise: {straggler_warning: 100ms}\ndevice_groups:
  train: {device: GPU, ranks: 2, workers: [default, critic]}
  sample: {device: GPU, ranks: 2, workers: sampler, colocate_with: train, max_restarts: 1}";

#[test]
fn two_groups_meet_and_an_idle_one_is_named() {
    let mut driver = puppet(&[("RANKWISE_DEVICES", "gpu:2")]);
    let across = |second: &str| Act::Across("default".into(), second.into());
    let on_both = |driver: &mut rankwise_tests::puppet::Program, act: Act| {
        for turn in 0..2 {
            driver.order(&Order::Turn(turn));
            driver.order(&Order::Begin(act.clone()));
        }
    };
    driver.bring_up(TWO_GROUPS);
    driver.order(&Order::Begin(across("sampler")));
    driver.await_output("of group `sample`, which was not called to join it");
    driver.spawn("sampler");
    driver.order(&Order::Act(across("sampler")));
    driver.order(&Order::Join);

    assert_eq!(driver.fail(&Order::Act(Act::Kill.on(1))).kind, ErrorKind::WorkerLost);
    on_both(&mut driver, across("sampler"));
    driver.order(&Order::Join);

    on_both(&mut driver, Act::Nccl(Some(("default".into(), "sampler".into()))));
    assert_says!(
        driver.fail(&Order::Join).text,
        "rank 0 of group `train` and rank 0 of group `sample` both use GPU 0"
    );
    driver.order(&Order::Turn(0));
    assert_says!(driver.fail(&Order::Act(across("critic"))).text, "are both in group `train`");
    assert_says!(driver.fail(&Order::Act(across("nobody"))).text, "no device group has the role `nobody`");
}

#[test]
fn without_a_gpu_or_nccl_the_error_says_what_is_missing() {
    let mut driver = puppet(&[("RANKWISE_NCCL_LIBRARY", "/nowhere/libnccl.so.2")]);
    driver.bring_up(&yaml("device: CPU, ranks: 1", ""));
    assert_says!(
        driver.fail(&Order::Act(Act::Nccl(None))).text,
        "this rank has no GPU",
        "/nowhere/libnccl.so.2, which cannot be loaded"
    );
}

struct Grid {
    /// Sums on the object's own context, while calls have collectives of their own.
    background: Option<std::thread::JoinHandle<Result<u32, Error>>>,
}

#[worker]
impl Grid {
    fn new(ctx: &Context) -> Self {
        let comm = ctx.comm();
        let sum = move || (0..200).map(|_| comm.all_gather(&[1]).map(|ones| ones.iter().sum::<u32>())).sum();
        Self { background: Some(std::thread::spawn(sum)) }
    }

    #[function(dispatch = "slice")]
    fn total(ctx: &Context, items: Vec<u32>) -> Result<u32, Error> {
        let mut total = [items.iter().sum()];
        ctx.comm().all_reduce(&mut total, ReduceOp::Sum).map(|()| total[0])
    }

    /// Each item, and what the ranks that got it together say of themselves.
    #[function(over = "dp", collect = "flatten")]
    fn shard(ctx: &Context, items: Vec<usize>) -> Result<Vec<(usize, Vec<usize>)>, Error> {
        let own = [ctx.rank(), ctx.coordinate("tp").unwrap(), items.len()];
        let line = ctx.comm().axis("tp").all_gather(&own)?;
        Ok(items.into_iter().map(|item| (item, line.clone())).collect())
    }

    #[function]
    fn along(ctx: &Context, axis: String) -> Result<Vec<usize>, Error> {
        ctx.comm().axis(&axis).all_gather(&[ctx.rank()])
    }

    #[function]
    fn join(&mut self) -> Result<u32, Error> {
        self.background.take().unwrap().join().unwrap()
    }
}

#[rankwise::test]
async fn a_mesh_gives_lines_and_parts_and_ranks_without_items_still_join() {
    let group = GroupConfig::new("default", Device::Cpu).ranks(4).mesh([("dp", 2), ("tp", 2)]);
    let cluster = Cluster::start(Config::builder().group(group).build().unwrap()).await.unwrap();
    let grid = GridGroup::spawn(&cluster).await.unwrap();
    assert_eq!(grid.total(vec![3, 4]).await.unwrap(), [7; 4]);
    let (first, second) = (vec![0, 0, 2, 1, 1, 2], vec![2, 0, 1, 3, 1, 1]);
    assert_eq!(grid.shard(vec![7, 8, 9]).await.unwrap(), [(7, first.clone()), (8, first), (9, second)]);
    assert_eq!(grid.along("dp".into()).await.unwrap(), [[0, 2], [1, 3], [0, 2], [1, 3]]);
    assert_says!(grid.along("pp".into()).await.unwrap_err(), "no axis `pp`", "`dp`, `tp`");
    assert_eq!(grid.join().await.unwrap(), [800; 4]);
}

#[rankwise::test]
async fn a_timeout_leaves_no_rank_behind_in_a_collective() {
    let cluster = Cluster::start(Config::cpu(3)).await.unwrap();
    let probe = ProbeGroup::spawn(&cluster, Some(Act::Reduce(10))).await.unwrap();
    let late = probe.act(Act::AwaitCancel.on(1).then(Act::Reduce(3))).timeout(Duration::from_millis(50));
    assert_eq!(late.await.unwrap_err().kind(), ErrorKind::Timeout);
    probe.act(Act::Reduce(4)).await.unwrap();
}

#[test]
fn train_reaches_one_loss_on_any_number_of_ranks_and_after_a_kill() {
    let train = |flags: &[&str]| {
        let mut command = crate::clean(env!("CARGO_BIN_EXE_train-under-test"));
        let (status, output) =
            rankwise_tests::puppet::Program::start(command.args(["--steps", "25"]).args(flags)).finish();
        assert_eq!(status, Some(0));
        assert_eq!(output.contains("resuming from step 10"), flags.contains(&"--kill-at"));
        output.split("final loss ").nth(1).unwrap().split(',').next().unwrap().parse::<f64>().unwrap()
    };
    let [one, two, four] = ["1", "2", "4"].map(|ranks| train(&["--ranks", ranks]));
    assert!(one < 1.5 && (one - two).abs() < 1e-4 && (one - four).abs() < 1e-4, "{one} {two} {four}");
    assert_eq!(train(&["--ranks", "4", "--kill-at", "13"]), four);
}
