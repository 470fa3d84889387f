//! Python drivers and workers on several hosts.

use std::path::{Path, PathBuf};
use std::process::Command;

use rankwise_tests::assert_says;
use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::puppet::Program;
use rankwise_tests::slurm::Slurm;

use crate::launchers::{launch, start_sshd};
use crate::standing::Standing;

const JOB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts/job.py");

/// The one on the `PATH`, which must have the package and numpy.
fn python() -> String {
    run(Command::new("python").args(["-c", "import sys, numpy, rankwise; print(sys.executable, end='')"]))
}

#[track_caller]
fn assert_job_ran((status, output): (Option<i32>, String)) {
    assert_eq!(status, Some(3), "{output}");
    assert_says!(output, "[default 1] built", "on ['h0', 'h1'] the sum is 499999500000", "rank 1 (node h1");
    assert_eq!(output.matches("main runs").count(), 1, "{output}");
}

#[test]
#[ignore = "needs root and the Python package"]
fn a_python_job_runs_by_variables_and_through_ssh() {
    let hosts = Hosts::new(4);
    let mut nodes = [1, 0].map(|host| Program::start(hosts.job_node(host, 2, python()).arg(JOB)));
    assert_job_ran(nodes[1].finish());
    assert_eq!(nodes[0].finish(), (Some(3), String::new()));
    assert!(nodes.iter().all(|node| node.survivors().is_empty()));

    let _servers = start_sshd(&hosts, 2);
    assert_job_ran(launch(&hosts, &["--hosts", "h0,h1", "--", &python(), JOB]).finish());
}

#[test]
#[ignore = "needs root, Slurm and the Python package"]
fn a_python_job_runs_under_srun() {
    let slurm = Slurm::start(2);
    assert_job_ran(Program::start(slurm.command("srun").args(["-N2", &python(), JOB])).finish());
}

#[test]
#[ignore = "needs root and the Python package"]
fn a_python_job_runs_on_a_standing_cluster_of_both_commands_whose_nodes_cannot_see_it() {
    let mut standing = Standing::new(1, 2);
    let command = Path::new(&python()).with_file_name("rankwise");
    let mut node = standing.hosts.command_after(1, "mount -t tmpfs none private", command);
    standing.nodes.push(Program::start(node.args(["join", "h0:7600"])));
    standing.await_nodes(2);
    std::fs::copy(JOB, standing.hosts.folder().join("private/job.py")).unwrap();
    let (status, output) = Program::start(standing.driver_command(&python()).arg("private/job.py")).finish();
    assert_says!(output, "raise ValueError(\"on purpose\")");
    assert_job_ran((status, output));
}

/// Debian's, with a copy of the package. Its version must not be that of the one on the `PATH`.
fn other_python(hosts: &Hosts) -> PathBuf {
    let folder = hosts.folder().join("other");
    run(Command::new("/usr/bin/python3").args(["-m", "venv", "--without-pip"]).arg(&folder));
    let copy = "import cloudpickle, glob, rankwise, shutil, sys\n\
                site, = glob.glob(sys.argv[1] + '/lib/*/site-packages')\n\
                for package in cloudpickle, rankwise: shutil.copytree(package.__path__[0], f'{site}/{package.__name__}')";
    run(Command::new(python()).args(["-c", copy]).arg(&folder));
    folder.join("bin/python")
}

#[test]
#[ignore = "needs root, the Python package, and Debian's Python of another version"]
fn a_node_with_another_python_is_refused_by_name() {
    let hosts = Hosts::new(2);
    let _first = Program::start(hosts.job_node(0, 2, python()).arg(JOB));
    let join = ["-c", "import rankwise; rankwise.init()"];
    let (status, output) = Program::start(hosts.job_node(1, 2, other_python(&hosts)).args(join)).finish();
    assert_eq!(status, Some(2), "{output}");
    assert_says!(output, "h1", "it runs Python 3.", "node 0 runs Python 3.", "install the same versions");
}
