//! Signals as a notice of preemption.

use std::path::Path;

use rankwise_tests::checkpoints::latest_number;
use rankwise_tests::puppet::Program;
use rankwise_tests::{assert_says, eventually, processes};
use rustix::process::Signal;

use crate::checkpoints::{CHECKPOINTER, last_after};

/// With its processes: the driver, the keeper, the agent and three ranks.
fn running(command: &mut std::process::Command) -> (Program, Vec<u32>) {
    let job = Program::start(command);
    job.await_output("saved");
    let mut processes = job.survivors();
    processes.sort_unstable();
    assert_eq!(processes.len(), 6);
    (job, processes)
}

fn checkpointer(folder: &Path) -> std::process::Command {
    let mut command = crate::clean(CHECKPOINTER);
    command.arg(folder);
    command
}

#[test]
fn a_signal_to_any_process_or_to_all_lets_the_job_save_and_exit() {
    for signal in [Signal::TERM, Signal::USR1] {
        for targets in [0..1, 1..2, 2..3, 3..4, 5..6, 0..6] {
            let folder = tempfile::tempdir().unwrap();
            let (mut job, processes) = running(&mut checkpointer(folder.path()));
            processes[targets].iter().for_each(|&pid| processes::signal(pid, signal));
            let (status, output) = job.finish();
            assert_eq!(status, Some(0), "{output}");
            assert_eq!(output.matches("a notice of preemption").count(), 1, "{output}");
            assert!(!output.contains("warning"), "{output}");
            assert_eq!(last_after(&output, "saved"), Some(latest_number(folder.path())));
            assert_eq!(job.survivors(), [0; 0]);
        }
    }
}

#[test]
fn a_job_that_pays_no_heed_is_shut_down_after_the_grace() {
    for (target, signal, status) in [(0, Signal::TERM, 143), (4, Signal::USR1, 138)] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = checkpointer(folder.path());
        let (mut job, processes) = running(command.arg("heedless").env("RANKWISE_PREEMPTION_GRACE", "300ms"));
        processes::signal(processes[target], signal);
        let (ended, output) = job.finish();
        assert_eq!(ended, Some(status), "{output}");
        assert_says!(output, "`preemption_grace` is over");
        eventually("no process is left", || job.survivors().is_empty());
    }
}

#[test]
fn ctrl_c_is_no_notice() {
    let folder = tempfile::tempdir().unwrap();
    let (mut job, _) = running(&mut checkpointer(folder.path()));
    job.signal(Signal::INT);
    assert_eq!(job.finish().0, Some(130));
}
