//! Checkpoints on disk, and resuming from them.

use std::fs;
use std::path::Path;

use rankwise::{Cluster, ConfigBuilder, Device, ErrorKind, GroupConfig, testing};
use rankwise_tests::checkpoints::{committed, latest_hashes, latest_number, names};
use rankwise_tests::puppet::Program;
use rankwise_tests::states::{CounterGroup, ModelGroup, Rows, TableGroup};
use rankwise_tests::{assert_says, cpu, eventually, processes};
use rustix::process::Signal;

pub const CHECKPOINTER: &str = env!("CARGO_BIN_EXE_checkpointer");

struct Stateless;

#[rankwise::worker]
impl Stateless {
    fn new(_ctx: &rankwise::Context) -> Self {
        Self
    }

    #[function]
    fn ping(&self) {}
}

async fn start(config: ConfigBuilder, folder: &Path) -> Cluster {
    Cluster::start(config.checkpoint_dir(folder).build().unwrap()).await.unwrap()
}

fn list(folder: &Path) -> (Option<i32>, String) {
    Program::start(crate::rankwise(&["checkpoints"]).arg(folder)).finish()
}

#[rankwise::test]
async fn a_new_run_resumes_each_layout_and_cuts_a_sharded_state_for_its_own_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let rows = Rows::of(0..100_003, 7);
    let cluster = start(cpu(4, 0), folder.path()).await;
    let (table, model) =
        (TableGroup::spawn(&cluster).await.unwrap(), ModelGroup::spawn(&cluster, 9).await.unwrap());
    assert_eq!(cluster.resume::<String>().await.unwrap(), None);
    table.set(rows.clone()).await.unwrap();
    model.add(5).await.unwrap();
    cluster.checkpoint(&"the driver's".to_owned()).await.unwrap();
    cluster.shutdown().await.unwrap();

    for sizes in [vec![33_335, 33_334, 33_334], vec![20_001, 20_001, 20_001, 20_000, 20_000], vec![100_003]] {
        let cluster = start(cpu(sizes.len(), 0), folder.path()).await;
        let (model, table) =
            (ModelGroup::spawn(&cluster, 9).await.unwrap(), TableGroup::spawn(&cluster).await.unwrap());
        assert_eq!(cluster.resume::<String>().await.unwrap().unwrap(), "the driver's");
        assert!(table.rows().await.unwrap() == rows);
        assert_eq!(model.weights().await.unwrap(), vec![5; sizes.len()]);
        assert_eq!(table.sizes().await.unwrap(), sizes);
    }
}

#[rankwise::test]
async fn a_state_beyond_max_message_is_saved_and_comes_back_at_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = start(cpu(2, 1).max_message(4096), folder.path()).await;
    let counter = CounterGroup::spawn(&cluster, 1 << 20).await.unwrap();
    assert_eq!(counter.snapshot().await.unwrap_err().kind(), ErrorKind::TooLarge);
    counter.add(1).await.unwrap();
    cluster.checkpoint(&()).await.unwrap();
    counter.add(1).await.unwrap();
    testing::kill(&counter, 1).await.unwrap();
    assert!(counter.add(1).await.is_err());
    assert_eq!(counter.add(0).await.unwrap(), [1, 1001]);
}

#[rankwise::test]
async fn after_a_loss_the_healthy_group_goes_back_too_even_before_the_first_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let cluster =
        start(cpu(2, 0).group(GroupConfig::new("sampler", Device::Cpu).max_restarts(2)), folder.path()).await;
    let trainer = CounterGroup::spawn(&cluster, 0).await.unwrap();
    let sampler = ModelGroup::spawn_in(&cluster, "sampler", 9).await.unwrap();
    assert_eq!(cluster.resume::<u64>().await.unwrap(), None);
    for saved in [None, Some(10_u64)] {
        if let Some(step) = saved {
            futures::try_join!(trainer.add(step), sampler.add(step),).unwrap();
            cluster.checkpoint(&step).await.unwrap();
        }
        futures::try_join!(trainer.add(7), sampler.add(7)).unwrap();
        // Nobody has been told of this loss, and it may not even be known yet.
        testing::kill(&sampler, 0).await.unwrap();
        assert_eq!(cluster.resume().await.unwrap(), saved);
        let step = saved.unwrap_or(0);
        assert_eq!(
            futures::try_join!(trainer.add(0), sampler.add(0)).unwrap(),
            (vec![step, 1000 + step], vec![step])
        );
    }
    testing::kill(&trainer, 0).await.unwrap();
    assert_eq!(cluster.resume::<u64>().await.unwrap_err().kind(), ErrorKind::WorkerLost);
}

#[rankwise::test]
async fn a_damaged_checkpoint_is_passed_over_and_with_none_whole_there_is_no_fresh_start() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = start(cpu(2, 0).keep_checkpoints(6), folder.path()).await;
    let counter = CounterGroup::spawn(&cluster, 100).await.unwrap();
    for step in 1..=6_u64 {
        counter.add(1).await.unwrap();
        cluster.checkpoint(&step).await.unwrap();
    }
    assert_eq!(list(folder.path()).0, Some(0));
    let flip = |file: &Path| {
        let mut bytes = fs::read(file).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(file, bytes).unwrap();
    };
    let cut = |file: &Path| fs::write(file, "RANK").unwrap();
    let remove = |file: &Path| fs::remove_file(file).unwrap();
    let damage = [
        ("0.1.state", flip as fn(&Path)),
        ("0.0.state", cut),
        ("0.1.state", remove),
        ("manifest.json", flip),
        ("manifest.json", remove),
        ("driver.state", flip),
    ];
    for (whole, (file, harm)) in (0..6_u64).rev().zip(damage) {
        harm(&committed(folder.path())[whole as usize].join(file));
        if whole > 0 {
            assert_eq!(cluster.resume().await.unwrap(), Some(whole));
            assert_eq!(counter.add(0).await.unwrap(), [whole, 1000 + whole]);
        }
    }
    let refusal = cluster.resume::<u64>().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Checkpoint);
    let (status, listed) = list(folder.path());
    assert_eq!(status, Some(1));
    for said in [refusal.to_string(), listed] {
        assert_says!(
            said,
            "rankwise-000006",
            "0.1.state does not have its hash",
            "0.0.state has 4 bytes",
            "manifest.json is missing"
        );
    }
}

#[rankwise::test]
async fn a_program_that_does_not_fit_is_told_what_differs() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = start(cpu(2, 0), folder.path()).await;
    futures::try_join!(CounterGroup::spawn(&cluster, 0), TableGroup::spawn(&cluster)).unwrap();
    cluster.checkpoint(&1_u64).await.unwrap();
    assert_says!(
        cluster.resume::<String>().await.unwrap_err(),
        "the driver's state",
        "the type that was saved"
    );
    cluster.shutdown().await.unwrap();

    let cluster = start(cpu(3, 0), folder.path()).await;
    futures::try_join!(CounterGroup::spawn(&cluster, 0), ModelGroup::spawn(&cluster, 9)).unwrap();
    let refusal = cluster.resume::<u64>().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Checkpoint);
    assert_says!(
        refusal,
        "`Counter` has one state for each of 2 ranks",
        "program has a `Model`",
        "checkpoint has a `Table`"
    );

    let manifest = committed(folder.path())[0].join("manifest.json");
    fs::write(manifest, r#"{"format": 2, "anything": []}"#).unwrap();
    assert_says!(cluster.resume::<u64>().await.unwrap_err(), "format 2", "upgrade");
}

#[rankwise::test]
async fn a_folder_is_one_live_jobs_and_keeps_the_users_files() {
    let folder = tempfile::tempdir().unwrap();
    let unset = Cluster::start(cpu(1, 0).build().unwrap()).await.unwrap().checkpoint(&0).await.unwrap_err();
    assert!(unset.kind() == ErrorKind::Config && unset.to_string().contains("`checkpoint_dir`"));
    fs::create_dir(folder.path().join("checkpoint-1")).unwrap();
    fs::write(folder.path().join("rankwise-notes.partial"), "").unwrap();
    let (first, second) = (start(cpu(1, 0), folder.path()).await, start(cpu(1, 0), folder.path()).await);
    for step in 1..=5 {
        first.checkpoint(&step).await.unwrap();
        if step == 2 {
            fs::write(folder.path().join("rankwise-000002/scores.csv"), "").unwrap();
        }
    }
    assert_says!(
        second.checkpoint(&9).await.unwrap_err(),
        "is using it",
        &format!("pid {}", std::process::id())
    );
    let kept = [
        "checkpoint-1",
        "rankwise-000002",
        "rankwise-000004",
        "rankwise-000005",
        "rankwise-notes.partial",
        "rankwise.lock",
    ];
    assert_eq!(names(folder.path()), kept);
    first.shutdown().await.unwrap();
    assert_eq!(second.resume().await.unwrap(), Some(5));
}

#[rankwise::test]
async fn a_checkpoint_of_format_1_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let kept = concat!(env!("CARGO_MANIFEST_DIR"), "/checkpoints/rust-format-1/rankwise-000001");
    std::os::unix::fs::symlink(kept, folder.path().join("rankwise-000001")).unwrap();
    let cluster = start(cpu(2, 0), folder.path()).await;
    let counter = CounterGroup::spawn(&cluster, 40_000).await.unwrap();
    let (model, table) =
        futures::try_join!(ModelGroup::spawn(&cluster, 9), TableGroup::spawn(&cluster)).unwrap();
    assert_eq!(cluster.resume().await.unwrap(), Some(vec![0.5_f32, 7.0]));
    let states = futures::try_join!(counter.add(0), model.add(0), table.rows()).unwrap();
    assert_eq!(states, (vec![3, 1003], vec![4, 4], Rows::of(0..5, 6)));
}

/// The number after the last `word` that a program has printed.
pub fn last_after(output: &str, word: &str) -> Option<u64> {
    output.lines().rev().find_map(|line| line.strip_prefix(word)?.trim().parse().ok())
}

#[test]
fn two_hundred_kills_of_a_whole_job_tear_and_lose_no_checkpoint() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(16));
    let (mut saved, mut inside) = (0, 0);
    for _ in 0..200 {
        let mut job = Program::start(crate::clean(CHECKPOINTER).arg(folder.path()));
        job.await_output("resumed");
        let processes = job.survivors();
        let resumed = last_after(&job.output(), "resumed").unwrap();
        assert!(
            resumed == saved || resumed == saved + 1,
            "step {saved} was saved, and it resumed from {resumed}"
        );
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..40_000)));
        job.signal(Signal::KILL);
        processes.into_iter().for_each(|pid| processes::signal(pid, Signal::KILL));
        let (_, output) = job.finish();
        assert!(!output.contains("damaged"), "{output}");
        saved = last_after(&output, "saved").unwrap_or(resumed);
        inside += usize::from(names(folder.path()).iter().any(|name| name.ends_with(".partial")));
    }
    assert!(inside > 100, "only {inside} kills fell inside a checkpoint");
    assert_eq!(list(folder.path()).0, Some(0));
}

#[test]
fn rl_loop_ends_with_the_same_weights_after_kills_in_each_group_and_of_the_driver() {
    let (disturbed, undisturbed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let start = |folder: &Path, rounds: u64| {
        let mut command = crate::clean(env!("CARGO_BIN_EXE_rl-loop-under-test"));
        Program::start(command.arg("--checkpoints").arg(folder).arg(format!("--rounds={rounds}")))
    };
    let await_checkpoints = |count| {
        let goal = latest_number(disturbed.path()) + count;
        eventually("it goes on", || latest_number(disturbed.path()) >= goal);
    };
    let mut run = start(disturbed.path(), u64::MAX);
    for (kills, worker) in ["sampler-1", "trainer-0", "trainer-1", "sampler-0"].into_iter().enumerate() {
        await_checkpoints(1);
        let ranks = processes::marked(&format!("WORKER_NAME={worker}"));
        let victim = run.survivors().into_iter().find(|pid| ranks.contains(pid)).unwrap();
        processes::signal(victim, Signal::KILL);
        eventually("it resumes", || run.output().matches("is being restarted").count() > kills);
        await_checkpoints(2);
    }
    run.signal(Signal::KILL);
    run.finish();

    let rounds = 5 * latest_number(disturbed.path()) + 7;
    for (folder, is_resumed) in [(disturbed.path(), true), (undisturbed.path(), false)] {
        let (status, output) = start(folder, rounds).finish();
        assert_eq!((status, output.contains("resuming")), (Some(0), is_resumed), "{output}");
    }
    assert_eq!(latest_hashes(disturbed.path()), latest_hashes(undisturbed.path()));
}

#[rankwise::test]
async fn a_checkpoint_that_a_restart_cannot_read_is_passed_over_and_costs_no_further_restart() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = start(cpu(2, 2), folder.path()).await;
    let counter = CounterGroup::spawn(&cluster, 0).await.unwrap();
    let model = ModelGroup::spawn(&cluster, 9).await.unwrap();
    for step in 1..=2_u64 {
        futures::try_join!(counter.add(1), model.add(1)).unwrap();
        cluster.checkpoint(&step).await.unwrap();
    }
    fs::write(committed(folder.path())[1].join("0.1.state"), "").unwrap();
    for _ in 0..2 {
        testing::kill(&counter, 0).await.unwrap();
        assert_eq!(cluster.resume().await.unwrap(), Some(1_u64));
        assert_eq!(futures::try_join!(counter.add(0), model.add(0)).unwrap(), (vec![1, 1001], vec![1, 1]));
    }
}

#[rankwise::test]
async fn resume_fails_while_a_group_with_no_state_has_no_restart_left() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = start(cpu(1, 0).group(GroupConfig::new("reward", Device::Cpu)), folder.path()).await;
    let reward = StatelessGroup::spawn_in(&cluster, "reward").await.unwrap();
    cluster.checkpoint(&1_u64).await.unwrap();
    testing::kill(&reward, 0).await.unwrap();
    assert!(reward.ping().await.is_err());
    let refusal = cluster.resume::<u64>().await.unwrap_err();
    assert_eq!((refusal.kind(), refusal.group()), (ErrorKind::WorkerLost, Some("reward")));
    reward.restart().await.unwrap();
    assert_eq!(cluster.resume().await.unwrap(), Some(1_u64));
}

#[rankwise::test]
async fn neither_an_emptied_folder_nor_a_checkpoint_named_as_the_folder_is_a_fresh_start() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = start(cpu(1, 0), folder.path()).await;
    cluster.checkpoint(&1_u64).await.unwrap();
    let checkpoint = committed(folder.path()).remove(0);
    let mistaken = start(cpu(1, 0), &checkpoint).await;
    assert_says!(mistaken.resume::<u64>().await.unwrap_err(), "is itself a checkpoint");
    assert_says!(list(&checkpoint).1, "whole");
    fs::remove_dir_all(checkpoint).unwrap();
    assert_says!(cluster.resume::<u64>().await.unwrap_err(), "it is gone");
    // A number is never used twice, since a rank may still be writing under it.
    cluster.checkpoint(&2_u64).await.unwrap();
    assert_eq!(latest_number(folder.path()), 2);

    fs::remove_dir_all(folder.path()).unwrap();
    let other = start(cpu(1, 0), folder.path()).await;
    other.checkpoint(&99_u64).await.unwrap();
    assert_says!(cluster.resume::<u64>().await.unwrap_err(), "is using it");
}
