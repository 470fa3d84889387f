//! Checkpoints and preemption with several nodes, and with a disk of the test's own.

use std::path::Path;

use rankwise_tests::checkpoints::{committed, latest_hashes, latest_number, names};
use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::puppet::Program;
use rankwise_tests::slurm::Slurm;
use rankwise_tests::{assert_says, eventually};
use rustix::process::Signal;

const CHECKPOINTER: &str = env!("CARGO_BIN_EXE_checkpointer");
const TRAIN: &str = env!("CARGO_BIN_EXE_train-under-test");

/// Node 1 runs `prelude` first.
fn two_nodes(hosts: &Hosts, folder: &Path, prelude: &str) -> [Program; 2] {
    [(0, "true"), (1, prelude)].map(|(host, prelude)| {
        let as_node = hosts.job_node(host, 2, CHECKPOINTER);
        let variables = as_node.get_envs().filter_map(|(name, value)| Some((name, value?)));
        Program::start(hosts.command_after(host, prelude, CHECKPOINTER).envs(variables).arg(folder))
    })
}

#[test]
#[ignore = "needs root"]
fn a_notice_on_a_further_node_ends_all_nodes_well() {
    let hosts = Hosts::new(2);
    let mut nodes = two_nodes(&hosts, &hosts.folder().join("saved"), "true");
    nodes[0].await_output("saved");
    hosts.signal_all(1, Signal::TERM);
    for node in &mut nodes {
        let (status, output) = node.finish();
        assert!(status == Some(0) && !output.contains("warning"), "{status:?}: {output}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_folder_that_a_node_does_not_see_is_refused_before_any_state_is_written() {
    let hosts = Hosts::new(2);
    let folder = hosts.folder().join("saved");
    std::fs::create_dir(&folder).unwrap();
    let [mut driver, _node] = two_nodes(&hosts, &folder, &format!("mount -t tmpfs own {}", folder.display()));
    let (status, output) = driver.finish();
    assert_eq!(status, Some(1));
    assert_says!(output, "does not see it", "shared file system");
    assert_eq!(names(&folder), ["rankwise.lock"]);
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_leaves_the_checkpoints_before_whole() {
    let hosts = Hosts::new(1);
    let folder = hosts.folder().join("saved");
    std::fs::create_dir(&folder).unwrap();
    // Two checkpoints of 2 MiB fit, and a third does not.
    let script = format!(
        "mount -t tmpfs -o size=5m small $0; {CHECKPOINTER} $0; {CHECKPOINTER} $0; {} checkpoints $0",
        crate::RANKWISE
    );
    let (status, output) = Program::start(hosts.command(0, "sh").args(["-c", &script]).arg(&folder)).finish();
    assert_eq!(status, Some(0), "{output}");
    assert_says!(
        output,
        "No space left on device",
        "resumed 2",
        "rankwise-000001  whole",
        "rankwise-000002  whole"
    );
    assert!(!output.contains("saved 3") && !output.contains("unfinished"), "{output}");
}

#[test]
#[ignore = "needs root and Slurm"]
fn train_is_signalled_requeued_and_resumed_and_ends_with_the_same_weights() {
    let slurm = Slurm::start(2);
    let [disturbed, undisturbed, log, steps] =
        ["disturbed", "undisturbed", "log", "steps"].map(|name| slurm.hosts.folder().join(name));
    // The first run cannot end by itself, however late the signal comes. The second is told where to.
    std::fs::write(&steps, u64::MAX.to_string()).unwrap();
    let program =
        format!("exec {TRAIN} --checkpoints {} --steps $(cat {})", disturbed.display(), steps.display());
    let mut sbatch = slurm.command("sbatch");
    sbatch
        .args(["--parsable", "--output"])
        .arg(&log)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../config/job.sbatch"));
    let job = run(sbatch.args(["/bin/sh", "-c", &program]));
    eventually("it has trained", || !committed(&disturbed).is_empty());
    run(slurm.command("scontrol").args(["requeuehold", job.trim()]));
    slurm.await_idle();

    let said = || std::fs::read_to_string(&log).unwrap();
    let saved = saved_step(&said());
    std::fs::write(&steps, (saved + 30).to_string()).unwrap();
    let number = latest_number(&disturbed);
    // Slurm would wait for two minutes. Its nodes refuse a job in the second in which they have ended it.
    run(slurm.command("scontrol").args(["update", &format!("JobId={}", job.trim()), "StartTime=now+3"]));
    run(slurm.command("scontrol").args(["release", job.trim()]));
    eventually("it ends", || said().contains("final loss"));
    assert_says!(said(), &format!("resuming from step {saved}\n"));
    assert!(latest_number(&disturbed) > number);

    let mut alone = slurm.hosts.command(0, TRAIN);
    run(alone.arg("--checkpoints").arg(&undisturbed).arg(format!("--steps={}", saved + 30)));
    assert_eq!(latest_hashes(&disturbed), latest_hashes(&undisturbed));
}

fn saved_step(output: &str) -> u64 {
    let step =
        output.lines().find_map(|line| line.strip_prefix("preempted, and saved at step ")?.parse().ok());
    step.unwrap_or_else(|| panic!("it did not save:\n{output}"))
}
