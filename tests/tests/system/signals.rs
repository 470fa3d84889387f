//! Whichever process a signal reaches, everything that a rank started gets the whole grace.

use std::time::Duration;

use rankwise::ErrorKind;
use rankwise_tests::probe::{Act, Facts};
use rankwise_tests::processes::{self, status_field};
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::saves::{self, OF_PROBE, OF_SCRIPT, assert_saved};
use rankwise_tests::{assert_says, cpu, eventually, start};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::{await_touch, clean, puppet, rankwise, touched};

/// A shell starts its background jobs with SIGQUIT ignored.
fn with_default_signals(program: &str) -> std::process::Command {
    let mut command = clean("env");
    command.args(["--default-signal", program]);
    command
}

fn saving_driver(keys: &str) -> (Program, Vec<Facts>, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let mut driver = Program::start(&mut with_default_signals(env!("CARGO_BIN_EXE_puppet")));
    let ranks = driver.bring_up(&yaml(&format!("device: CPU, ranks: 2{keys}"), "shutdown_grace: 1h"));
    saves::begin(&mut driver, folder.path(), 2);
    (driver, ranks, folder)
}

fn keeper_of(rank: &Facts) -> u32 {
    status_field(rank.agent, "PPid").unwrap() as u32
}

fn in_parallel<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| cases.into_iter().for_each(|case| _ = scope.spawn(|| test(case))));
}

#[test]
fn sigterm_to_every_process_in_either_order_lets_ranks_save() {
    in_parallel([true, false], |is_driver_first| {
        let (mut driver, _, folder) = saving_driver("");
        let (first, rest): (Vec<u32>, _) =
            driver.survivors().into_iter().partition(|&pid| (pid == driver.pid()) == is_driver_first);
        first.into_iter().for_each(|pid| processes::signal(pid, Signal::TERM));
        await_touch(&folder.path().join("called"), 2);
        rest.into_iter().for_each(|pid| processes::signal(pid, Signal::TERM));
        assert_eq!((driver.status().code(), driver.survivors()), (Some(143), vec![]));
        assert_saved(folder.path(), OF_PROBE, 2);
    });
}

#[test]
fn sigterm_to_one_process_stops_its_group_in_order_and_is_named() {
    type Target = fn(&Facts) -> u32;
    let targets: [(Target, &str); 3] = [
        (|rank| rank.pid, "because it got SIGTERM"),
        (|rank| rank.agent, "got SIGTERM"),
        (keeper_of, "got SIGTERM"),
    ];
    in_parallel(targets, |(target, words)| {
        let (mut driver, ranks, folder) = saving_driver("");
        processes::signal(target(&ranks[1]), Signal::TERM);
        driver.order(&Order::Join);
        let fault = driver.fail(&Order::Facts);
        assert_eq!(fault.kind, ErrorKind::WorkerLost);
        assert_says!(fault.text, "was stopped", words);
        assert_saved(folder.path(), OF_PROBE, 2);
    });
}

#[test]
fn a_signalled_rank_is_restarted_after_it_has_saved() {
    let (mut driver, ranks, folder) = saving_driver(", max_restarts: 1");
    processes::signal(ranks[1].pid, Signal::TERM);
    driver.order(&Order::Join);
    let fault = driver.fail(&Order::Facts);
    assert_eq!((fault.kind, fault.rank), (ErrorKind::Restarted, Some(1)));
    assert_saved(folder.path(), OF_PROBE, 2);
    assert_eq!(driver.get::<Vec<Facts>>(&Order::Facts)[0].restart_count, 1);
}

#[rankwise::test]
async fn a_signalled_replica_saves_while_the_others_serve() {
    let folder = tempfile::tempdir().unwrap();
    let config = yaml("device: CPU, ranks: 2, restart: replica, max_restarts: 1", "shutdown_grace: 1h");
    let cluster = rankwise::Cluster::start(rankwise::Config::from_yaml(&config).unwrap()).await.unwrap();
    let probe = rankwise_tests::probe::ProbeGroup::spawn(&cluster, None).await.unwrap();
    let before = probe.facts().await.unwrap();
    let save = Act::Sleep(Duration::from_secs(3)).then(Act::Touch(folder.path().join("saved")));
    probe.arrange(Some(save.on(0)), None).await.unwrap();
    processes::signal(before[0].pid, Signal::TERM);
    rankwise_tests::drills::until("the replica is back", async || {
        probe.facts().await.is_ok_and(|ranks| ranks[0].restart_count == 1 && ranks[1].pid == before[1].pid)
    })
    .await;
    assert!(touched(&folder.path().join("saved"), 1));
}

#[test]
fn other_signals_to_the_driver_or_the_launcher_give_the_whole_grace_too() {
    let signals = [Signal::USR1, Signal::USR2, Signal::QUIT];
    in_parallel(signals, |signal| {
        let (mut driver, _, folder) = saving_driver("");
        processes::signal(driver.pid(), signal);
        assert_eq!((driver.status().code(), driver.survivors()), (Some(128 + signal.as_raw()), vec![]));
        assert_saved(folder.path(), OF_PROBE, 2);
    });
    in_parallel(signals, |signal| {
        let folder = tempfile::tempdir().unwrap();
        let mut command = with_default_signals(env!("CARGO_BIN_EXE_rankwise-under-test"));
        command.args(["run", "--signals-to-handle", "SIGTERM"]);
        let mut launcher = Program::start(command.args(saves::wrapped_script(folder.path())));
        saves::await_ready(folder.path(), 1);
        processes::signal(launcher.pid(), signal);
        assert_eq!((launcher.status().code(), launcher.survivors()), (Some(128 + signal.as_raw()), vec![]));
        assert_saved(folder.path(), OF_SCRIPT, 1);
    });
}

#[test]
fn a_signal_that_main_handles_harms_no_other_process() {
    let mut driver = puppet(&[]);
    let before = driver.bring_up(&yaml("device: CPU, ranks: 2", ""));
    driver.order(&Order::HandleUsr1);
    driver.survivors().into_iter().for_each(|pid| processes::signal(pid, Signal::USR1));
    driver.answer::<()>().unwrap();
    driver.order(&Order::Act(Act::Sleep(Duration::from_millis(300))));
    assert_eq!(driver.get::<Vec<Facts>>(&Order::Facts)[1].pid, before[1].pid);
    assert_eq!(driver.dismiss().status().code(), Some(0));
}

#[test]
fn sigterm_to_every_process_of_a_script_lets_the_child_of_a_wrapper_save() {
    let folder = tempfile::tempdir().unwrap();
    let mut launcher = Program::start(
        rankwise(&["run", "--nproc-per-node", "2"]).args(saves::wrapped_script(folder.path())),
    );
    saves::await_ready(folder.path(), 2);
    launcher.survivors().into_iter().for_each(|pid| processes::signal(pid, Signal::TERM));
    assert_eq!((launcher.status().code(), launcher.survivors()), (Some(143), vec![]));
    assert_saved(folder.path(), OF_SCRIPT, 2);
}

#[rankwise::test]
async fn a_collective_in_drop_works_when_the_ranks_are_stopped_together() {
    let folder = tempfile::tempdir().unwrap();
    let (cluster, first) = start(cpu(3, 0)).await;
    let second = rankwise_tests::probe::ProbeGroup::spawn(&cluster, None).await.unwrap();
    for (probe, name) in [(&first, "stopped"), (&second, "shut down")] {
        // One rank's context is a message ahead, which must not be taken for part of the collective.
        probe.act_twice(Act::SendBulk(1, 1).on(0), Act::Barrier).await.unwrap();
        probe.arrange(Some(Act::Reduce(9).then(Act::Touch(folder.path().join(name)))), None).await.unwrap();
    }
    first.stop().await.unwrap();
    cluster.shutdown().await.unwrap();
    assert!(touched(&folder.path().join("stopped"), 3) && touched(&folder.path().join("shut down"), 3));
}

#[test]
fn a_save_that_is_cut_short_is_said_whoever_is_gone() {
    type End = fn(&mut Program, &Facts);
    let ends: [(End, &str); 3] = [
        (|driver, _| _ = driver.dismiss(), "rank 1 did not finish within 2s"),
        (|driver, _| processes::signal(driver.pid(), Signal::KILL), "rank 1 on node"),
        (|_, rank| processes::signal(rank.agent, Signal::KILL), "is ending the ranks that had not finished"),
    ];
    in_parallel(ends, |(end, words)| {
        let folder = tempfile::tempdir().unwrap();
        let mut driver = puppet(&[]);
        let ranks = driver.bring_up(&yaml("device: CPU, ranks: 2", "shutdown_grace: 2s"));
        driver.order(&Order::Act(Act::Daemonize(folder.path().join("daemon")).on(1)));
        end(&mut driver, &ranks[0]);
        driver.await_output(words);
        eventually("only the driver is left", || driver.survivors().iter().all(|pid| *pid == driver.pid()));
    });
}

#[test]
fn a_daemon_stays_its_own_rank_s_when_the_ranks_end_together() {
    in_parallel([0, 1], |owner| {
        let folder = tempfile::tempdir().unwrap();
        let [daemon, dropping, go] = ["daemon", "dropping", "go"].map(|name| folder.path().join(name));
        let mut driver = puppet(&[]);
        let ranks =
            driver.bring_up(&yaml("device: CPU, ranks: 2", "shutdown_grace: 5s, liveness_timeout: 1h"));
        driver.order(&Order::Act(Act::Daemonize(daemon).on(owner)));
        driver.order(&Order::OnDrop(Act::Touch(dropping.clone()).then(Act::Await(go.clone()))));
        // A rank exits only on its agent's word. This call holds the drop back until that has come.
        driver.order(&Order::Begin(Act::AwaitCancel));
        driver.send(&Order::Exit(0));
        await_touch(&dropping, 2);
        processes::signal(ranks[0].agent, Signal::STOP);
        std::fs::write(go, "").unwrap();
        eventually("the ranks have ended", || !ranks.iter().any(|rank| processes::is_alive(rank.pid)));
        processes::signal(ranks[0].agent, Signal::CONT);
        driver.await_output(&format!("rank {owner} did not finish within 5s"));
    });
}

#[test]
fn a_keeper_that_was_stopped_does_not_outlive_its_job() {
    in_parallel([false, true], |is_killed| {
        let mut driver = puppet(&[]);
        let keeper = keeper_of(&driver.bring_up(&yaml("device: CPU, ranks: 1", ""))[0]);
        processes::signal(keeper, Signal::STOP);
        eventually("the keeper has stopped", || processes::is_stopped(keeper));
        if is_killed {
            driver.signal(Signal::KILL);
        }
        let status = driver.dismiss().status();
        assert!(is_killed || (status.success() && !processes::is_alive(keeper)));
        eventually("nothing is left", || driver.survivors().is_empty());
    });
}

#[rankwise::test]
async fn a_keeper_that_was_stopped_does_not_outlive_its_cluster() {
    let (cluster, probe) = start(cpu(1, 0)).await;
    let keeper = keeper_of(&probe.facts().await.unwrap()[0]);
    processes::signal(keeper, Signal::STOP);
    eventually("the keeper has stopped", || processes::is_stopped(keeper));
    cluster.shutdown().await.unwrap();
    assert!(!processes::is_alive(keeper));
}

#[test]
fn a_crash_in_the_save_after_a_signal_is_said() {
    in_parallel(["", ", restart: replica, max_restarts: 1"], |keys| {
        let mut driver = puppet(&[]);
        let ranks = driver.bring_up(&yaml(&format!("device: CPU, ranks: 2{keys}"), "shutdown_grace: 1h"));
        driver.order(&Order::OnDrop(Act::Kill.on(1)));
        processes::signal(ranks[1].pid, Signal::TERM);
        driver.await_output("was killed by SIGKILL\n  it was being stopped for a signal");
    });
}

#[test]
fn a_child_below_a_wrapper_gets_one_sigterm() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let child = format!(
        "trap \"echo >> {path}/signals; n=10\" TERM; touch {path}/ready.0; n=6000; while [ $((n-=1)) -gt 0 ]; do sleep 0.1; done"
    );
    std::fs::write(folder.path().join("child"), child).unwrap();
    let mut driver = puppet(&[]);
    driver.bring_up(&yaml("device: CPU, ranks: 1", "shutdown_grace: 1h"));
    driver.order(&Order::Act(Act::Shell(format!("trap 'sleep 0.3; exit' TERM; sh {path}/child & wait"))));
    saves::await_ready(folder.path(), 1);
    driver.dismiss().finish();
    assert_eq!(std::fs::read_to_string(folder.path().join("signals")).unwrap(), "\n");
}

/// Two ranks that run `code` in a shell, with `$0` as a folder. It returns when both have made `ready.RANK` there.
fn ready_scripts(code: &str, grace: &str) -> (Program, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let mut command = with_default_signals(env!("CARGO_BIN_EXE_rankwise-under-test"));
    command.args(["run", "--nproc-per-node", "2", "--no-python", "sh", "-c", code]).arg(folder.path());
    let launcher = Program::start(command.env("RANKWISE_SHUTDOWN_GRACE", grace));
    saves::await_ready(folder.path(), 2);
    (launcher, folder)
}

const IDLE: &str = "touch $0/ready.$RANK; for _ in $(seq 600); do sleep 1 & wait; done";

#[test]
fn scripts_that_fail_around_a_signal_are_named() {
    let saving = "trap 'touch $0/saving.$RANK; sleep 2; exit 0' TERM";
    let cases = [
        (format!("trap 'exit $((RANK * 7))' TERM; {IDLE}"), "1h", "rank 1 (node", false),
        (format!("(trap '' TERM; {IDLE}) & wait"), "1s", "ranks 0-1 did not finish", false),
        (
            format!(
                "{saving}; [ $RANK = 0 ] || {{ touch $0/ready.1; until [ -e $0/ready.0 ]; do sleep 0.1; done; exit 7; }}; {IDLE}"
            ),
            "1h",
            "exited with status 7",
            true,
        ),
    ];
    in_parallel(cases, |(code, grace, words, fails_first)| {
        let (mut launcher, folder) = ready_scripts(&code, grace);
        eventually("rank 0 saves", || !fails_first || folder.path().join("saving.0").exists());
        processes::signal(launcher.pid(), Signal::TERM);
        assert_says!(launcher.finish().1, words);
    });
}

#[test]
fn one_ctrl_c_after_another_signal_does_not_skip_the_grace() {
    let code = format!("trap 'touch $0/saving.$RANK; sleep 3; touch $0/saved.$RANK; exit' TERM; {IDLE}");
    let (mut launcher, saved) = ready_scripts(&code, "1h");
    let (mut driver, _, folder) = saving_driver("");
    for program in [&launcher, &driver] {
        processes::signal(program.pid(), Signal::TERM);
    }
    eventually("they have begun", || {
        saved.path().join("saving.0").exists() && folder.path().join("called.0").exists()
    });
    for program in [&launcher, &driver] {
        processes::signal(program.pid(), Signal::INT);
    }
    assert_eq!([launcher.status().code(), driver.status().code()], [Some(143); 2]);
    assert_saved(saved.path(), &["saved"], 2);
    assert_saved(folder.path(), OF_PROBE, 2);
}

#[test]
fn a_console_that_nobody_reads_does_not_cost_the_save() {
    let folder = tempfile::tempdir().unwrap();
    let code = "trap 'yes | head -c 3000000; touch $0/saved.0; exit' TERM; ".to_owned() + IDLE;
    let mut command = rankwise(&["run", "--no-python", "sh", "-c", &code]);
    command.arg(folder.path()).env("RANKWISE_SHUTDOWN_GRACE", "12s");
    let launcher = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
    saves::await_ready(folder.path(), 1);
    processes::signal(launcher.id(), Signal::TERM);
    eventually("the rank has saved", || folder.path().join("saved.0").exists());
    assert_eq!(launcher.wait_with_output().unwrap().status.code(), Some(143));
}

#[test]
fn a_signal_that_cancelled_a_call_is_said_although_the_program_ends_well() {
    let (mut driver, ranks, _folder) = saving_driver("");
    processes::signal(ranks[1].pid, Signal::TERM);
    driver.order(&Order::Join);
    assert_says!(driver.dismiss().finish().1, "because it got SIGTERM");
}
