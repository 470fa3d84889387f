//! One job on many machines: by variables, over ssh and under Slurm.

use std::process::Command;

use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::slurm::Slurm;
use rankwise_tests::{assert_says, eventually};
use rustix::process::Signal;

use crate::{LOCAL_YAML, PUPPET, QUICKSTART, RANKWISE, assert_quickstart_ran};

#[test]
#[ignore = "needs root"]
fn quickstart_runs_by_variables() {
    let hosts = Hosts::new(3);
    let mut nodes = [2, 0, 1].map(|host| Program::start(hosts.job_node(host, 3, QUICKSTART).arg(LOCAL_YAML)));
    assert_quickstart_ran(nodes[1].finish());
    assert!(nodes.iter_mut().all(|node| node.status().success() && node.survivors().is_empty()));
    assert!((0..3).all(|host| hosts.home(host).join(".local/state/rankwise/runs").exists()));
}

#[test]
#[ignore = "needs root"]
fn the_other_nodes_exit_with_node_zeros_status() {
    let hosts = Hosts::new(2);
    for (order, status) in [(Order::Exit(7), 7), (Order::Panic, 101)] {
        let mut nodes = hosts.job(PUPPET);
        nodes[0].bring_up(&yaml("device: CPU, ranks: 2", ""));
        nodes[0].send(&order);
        assert!(
            nodes.iter_mut().all(|node| node.status().code() == Some(status) && node.survivors().is_empty())
        );
    }
}

pub fn start_sshd(hosts: &Hosts, count: usize) -> Vec<Program> {
    let key = hosts.folder().join("key");
    run(Command::new("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(&key));
    let start = |host| {
        let options = [
            format!("HostKey={}", key.display()),
            format!("AuthorizedKeysFile={}.pub", key.display()),
            format!("SetEnv=HOME={}", hosts.home(host).display()),
        ];
        let mut sshd =
            hosts.command_after(host, "mount -t tmpfs none /run && mkdir -m 755 /run/sshd", "/usr/sbin/sshd");
        sshd.args(["-D", "-e", "-f", "/dev/null", "-oStrictModes=no", "-oPidFile=none"])
            .args(options.map(|option| format!("-o{option}")));
        let sshd = Program::start(&mut sshd);
        sshd.await_output("Server listening");
        sshd
    };
    (0..count).map(start).collect()
}

pub fn launch(hosts: &Hosts, flags: &[&str]) -> Program {
    Program::start(&mut launch_command(hosts, flags))
}

fn launch_command(hosts: &Hosts, flags: &[&str]) -> Command {
    let mut command = hosts.command(3, RANKWISE);
    let options =
        ["IdentityFile=key", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"];
    command.arg("launch").args(options.into_iter().flat_map(|option| ["-o", option])).args(flags);
    command
}

#[test]
#[ignore = "needs root and OpenSSH"]
fn quickstart_runs_through_ssh_and_ends_with_its_launcher() {
    let hosts = Hosts::new(4);
    let _servers = start_sshd(&hosts, 3);
    let config = "it's a $(config).yaml";
    std::fs::copy(LOCAL_YAML, hosts.folder().join(config)).unwrap();
    std::fs::write(hosts.folder().join("hostfile"), "h0 slots=8\r\n# a comment\r\nh[1-2]\r\n").unwrap();
    assert_quickstart_ran(launch(&hosts, &["--hostfile", "hostfile", "--", QUICKSTART, config]).finish());
    assert!((0..3).all(|host| hosts.home(host).join(".local/state/rankwise/runs").exists()));

    let (status, output) = launch(&hosts, &["--hosts", "h0,h1", "--", "/no/such/program"]).finish();
    assert_eq!(status, Some(1));
    assert_says!(output, "/no/such/program: no such program", "could not be started on h");

    // Reading its config from a pipe that nobody writes keeps `main` waiting.
    run(Command::new("mkfifo").arg(hosts.folder().join("pipe")));
    for (signal, status) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let mut launcher =
            launch(&hosts, &["--hosts", "h0,h1", "--env", "OF_THE_JOB=1", "--", QUICKSTART, "pipe"]);
        let job = || {
            rankwise_tests::processes::marked("OF_THE_JOB=1")
                .into_iter()
                .filter(|pid| [hosts.pids(0), hosts.pids(1)].concat().contains(pid))
        };
        let is_agent = |pid: &u32| {
            std::fs::read(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|title| title.starts_with(b"rankwise::agent"))
        };
        eventually("both nodes run", || job().filter(is_agent).count() == 2);
        launcher.signal(signal);
        assert_eq!(launcher.status().code(), status);
        eventually("the job has ended", || job().count() == 0);
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn quickstart_runs_under_srun_and_from_the_sbatch_script() {
    let slurm = Slurm::start(2);
    assert_quickstart_ran(
        Program::start(slurm.command("srun").args(["-N2", QUICKSTART, LOCAL_YAML])).finish(),
    );
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../config/job.sbatch");
    let status = Program::start(slurm.command("sbatch").args([
        "--wait",
        "-o",
        "batch.out",
        script,
        QUICKSTART,
        LOCAL_YAML,
    ]))
    .status();
    assert_quickstart_ran((
        status.code(),
        std::fs::read_to_string(slurm.hosts.folder().join("batch.out")).unwrap(),
    ));
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_heterogeneous_job_runs() {
    let slurm = Slurm::start(3);
    let components =
        ["-N1", "-w", "h2", QUICKSTART, LOCAL_YAML, ":", "-N2", "-w", "h0,h1", QUICKSTART, LOCAL_YAML];
    assert_quickstart_ran(Program::start(slurm.command("srun").args(components)).finish());
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_batch_script_that_a_step_submits_runs_by_itself() {
    let slurm = Slurm::start(2);
    let submit = format!(
        "[ $SLURM_NODEID = 0 ] || for nodes in 1 2; do sbatch -N$nodes -n$nodes -o $nodes.out --wrap '{QUICKSTART} {LOCAL_YAML}'; done"
    );
    run(slurm.command("srun").args(["-N2", "sh", "-c", &submit]));
    for file in ["1.out", "2.out"] {
        let output = || std::fs::read_to_string(slurm.hosts.folder().join(file)).unwrap_or_default();
        eventually("the batch script has run", || output().contains("mean reward: 17"));
    }
}

#[test]
#[ignore = "needs root and OpenSSH"]
fn a_host_that_is_listed_again_or_with_slots_is_one_node() {
    let hosts = Hosts::new(4);
    let _servers = start_sshd(&hosts, 2);
    std::fs::write(hosts.folder().join("hostfile"), "h0\nh0\nh1:2\nroot@h1\n").unwrap();
    let tell = "echo $(hostname) $RANKWISE_NODE_RANK of $RANKWISE_NNODES; sleep 2";
    let (status, output) = launch(&hosts, &["--hostfile", "hostfile", "--", "sh", "-c", tell]).finish();
    let mut lines: Vec<&str> = output.lines().collect();
    lines.sort_unstable();
    assert_eq!((status, lines), (Some(0), vec!["h0 0 of 2", "h1 1 of 2"]));
}

#[test]
#[ignore = "needs root, OpenSSH and nftables"]
fn a_launcher_that_is_cut_off_from_node_zero_ends() {
    let hosts = Hosts::new(4);
    let _servers = start_sshd(&hosts, 1);
    let mut command = launch_command(&hosts, &["--hosts", "h0", "--", "sh", "-c", "echo running; sleep 600"]);
    let mut launcher = Program::start(command.env("RANKWISE_LIVENESS_TIMEOUT", "2s"));
    launcher.await_output("running");
    hosts.cut_off(0);
    let (status, output) = launcher.finish();
    assert_eq!(status, Some(1));
    assert_says!(output, "the connection to h0 (node 0) was lost");
}

#[test]
#[ignore = "needs root"]
fn nodes_that_share_a_log_dir_have_a_folder_each() {
    let hosts = Hosts::new(2);
    let flags =
        ["run", "--nnodes", "2", "--master-addr", "h0", "--tee", "3", "--log-dir", "logs", "--node-rank"];
    let script = ["--no-python", "sh", "-c", "echo rank $RANK"];
    let start = |host: usize| {
        Program::start(hosts.command(host, RANKWISE).args(flags).arg(host.to_string()).args(script))
    };
    assert!([0, 1].map(start).iter_mut().all(|node| node.status().success()));
    let read =
        |run: std::fs::DirEntry| std::fs::read_to_string(run.path().join("attempt_0/0/stdout.log")).unwrap();
    let mut logs: Vec<String> = hosts.folder().join("logs").read_dir().unwrap().flatten().map(read).collect();
    logs.sort();
    assert_eq!(logs, ["rank 0\n", "rank 1\n"]);
}
