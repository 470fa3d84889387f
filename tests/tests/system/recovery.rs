//! Restarts, snapshots, and who is told what.

use rankwise::{Device, ErrorKind, GroupConfig, testing};
use rankwise_tests::probe::{Act, ProbeGroup};
use rankwise_tests::{assert_says, cpu, start};

use crate::await_touch;

fn first_life(act: Act) -> Act {
    Act::InLife(0, Box::new(act))
}

#[rankwise::test]
async fn a_restart_brings_back_the_snapshot_behind_the_same_handles() {
    let (cluster, probe) = start(cpu(3, 1).group(GroupConfig::new("other", Device::Cpu))).await;
    let other = ProbeGroup::spawn_in(&cluster, "other", None).await.unwrap();
    let before = probe.facts().await.unwrap();
    other.note(9, None).await.unwrap();
    probe.note(1, None).await.unwrap();
    probe.note(2, None).on_rank(1).await.unwrap();
    probe.snapshot().await.unwrap();
    probe.note(3, None).await.unwrap();
    probe.arrange(None, Some(Act::Fail.on(2))).await.unwrap();
    assert_eq!(probe.snapshot().await.unwrap_err().rank(), Some(2));

    let lost = probe.note(4, Some(Act::Kill.on(1))).await.unwrap_err();
    assert_eq!((lost.kind(), lost.rank()), (ErrorKind::WorkerLost, Some(1)));
    assert_eq!(probe.log().await.unwrap(), [vec![1], vec![1, 2], vec![1]]);
    for (old, new) in before.iter().zip(probe.facts().await.unwrap()) {
        assert_eq!((new.rank, new.restart_count), (old.rank, 1));
        assert!(new.pid != old.pid && new.env["MASTER_PORT"] != old.env["MASTER_PORT"]);
    }
    assert_eq!(other.log().await.unwrap(), [[9]]);

    let spent = probe.act(Act::Exit(5).on(0)).await.unwrap_err();
    for error in [spent, probe.log().await.unwrap_err(), probe.act_again(Act::Hang).await.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::WorkerLost);
        assert_says!(error, "exited with status 5", "`max_restarts` (1) is spent");
    }
}

#[rankwise::test]
async fn each_spawns_first_other_call_is_told_whatever_was_retried() {
    let (cluster, first) = start(cpu(2, 3)).await;
    let second = ProbeGroup::spawn(&cluster, None).await.unwrap();
    assert_eq!(first.act_again(first_life(Act::Kill.on(1))).await.unwrap(), 1);
    for probe in [&first, &second] {
        assert_eq!(probe.act_again(Act::All(vec![])).await.unwrap(), 1);
        // News that is dropped unread is still owed.
        drop(probe.note(1, None).start().await);
        let told = probe.note(2, None).await.unwrap_err();
        assert_eq!((told.kind(), told.rank()), (ErrorKind::Restarted, Some(1)));
        assert_says!(told, "did not run", "SIGKILL");
        probe.note(3, None).await.unwrap();
        assert_eq!(probe.log().await.unwrap(), [[3], [3]]);
    }
}

#[rankwise::test]
async fn a_rank_that_dies_while_idle_is_not_restarted_in_silence() {
    let folder = tempfile::tempdir().unwrap();
    let rebuilt = folder.path().join("rebuilt");
    let cluster = rankwise::Cluster::start(cpu(2, 1).build().unwrap()).await.unwrap();
    let probe = ProbeGroup::spawn(&cluster, Some(Act::InLife(1, Box::new(Act::Touch(rebuilt.clone())))))
        .await
        .unwrap();
    testing::kill(&probe, 0).await.unwrap();
    await_touch(&rebuilt, 2);
    assert_eq!(probe.snapshot().await.unwrap_err().kind(), ErrorKind::Restarted);
    assert_eq!(probe.note(1, None).await.unwrap(), [1, 1]);
}

#[rankwise::test]
async fn calls_behind_the_lost_one_fail_without_running_unless_they_may_be_retried() {
    let (_cluster, probe) = start(cpu(1, 1)).await;
    let running = probe.act(Act::Hang).start().await;
    let (behind, again) =
        (probe.note(1, None).start().await, probe.act_again(Act::All(vec![])).start().await);
    testing::kill(&probe, 0).await.unwrap();
    assert_eq!(running.await.unwrap_err().kind(), ErrorKind::WorkerLost);
    assert_eq!(behind.await.unwrap_err().kind(), ErrorKind::Restarted);
    assert_eq!(again.await.unwrap(), 1);
    assert_eq!(probe.log().await.unwrap(), [[0_u64; 0]]);
}

#[rankwise::test]
async fn a_constructor_that_fails_in_a_restart_spends_the_budget() {
    let cluster = rankwise::Cluster::start(cpu(1, 1).build().unwrap()).await.unwrap();
    let probe = ProbeGroup::spawn(&cluster, Some(Act::InLife(1, Box::new(Act::Fail)))).await.unwrap();
    assert_says!(
        probe.act_again(Act::Kill).await.unwrap_err(),
        "`Probe::new` during a restart: saving failed",
        "is spent"
    );
}

#[rankwise::test]
async fn stopping_during_a_restart_leaves_nothing_waiting() {
    let cluster =
        rankwise::Cluster::start(cpu(2, 5).shutdown_grace(std::time::Duration::ZERO).build().unwrap())
            .await
            .unwrap();
    let probe = ProbeGroup::spawn(&cluster, Some(Act::InLife(1, Box::new(Act::Hang)))).await.unwrap();
    probe.act(Act::Kill.on(0)).await.unwrap_err();
    let (waiting, stopped) = tokio::join!(probe.log(), probe.stop());
    assert_eq!((waiting.unwrap_err().kind(), stopped.is_ok()), (ErrorKind::Stopped, true));
}

#[test]
fn a_short_run_of_the_chaos_program_finds_nothing() {
    let mut chaos = crate::clean(env!("CARGO_BIN_EXE_chaos"));
    let (status, output) =
        rankwise_tests::puppet::Program::start(chaos.args(["--faults", "12", "--liveness-ms", "2000"]))
            .finish();
    assert_eq!(status, Some(0));
    assert_says!(output, "and nothing wrong or left");
}

#[rankwise::test]
async fn no_call_runs_while_the_news_of_a_restart_lies_unread() {
    let (_cluster, probe) = start(cpu(1, 1)).await;
    let unread = probe.act(Act::Kill).start().await;
    assert_eq!(probe.act_again(Act::All(vec![])).await.unwrap(), 1);
    assert_eq!(probe.note(1, None).await.unwrap_err().kind(), ErrorKind::Restarted);
    assert_eq!(unread.await.unwrap_err().kind(), ErrorKind::WorkerLost);
}
