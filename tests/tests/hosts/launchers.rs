//! One job on many machines: by variables, over ssh and under Slurm.

use std::process::Command;

use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::puppet::{Order, Program, yaml};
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

fn start_sshd(hosts: &Hosts, count: usize) -> Vec<Program> {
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

fn launch(hosts: &Hosts, flags: &[&str]) -> Program {
    let mut command = hosts.command(3, RANKWISE);
    let options =
        ["IdentityFile=key", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"];
    Program::start(
        command.arg("launch").args(options.into_iter().flat_map(|option| ["-o", option])).args(flags),
    )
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
    let hosts = Hosts::new(3);
    let folder = hosts.folder().display();
    let nodes: String =
        (0..2).map(|host| format!("NodeName=h{host} NodeAddr={} CPUs=1\n", hosts.address(host))).collect();
    let config = format!(
        "ClusterName=test\nSlurmctldHost=h2({})\nSlurmUser=root\nAuthInfo=socket={folder}/munge\nMpiDefault=none\n\
         ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nSlurmdParameters=config_overrides\nReturnToService=2\n\
         StateSaveLocation={folder}/state\nSlurmdSpoolDir={folder}/spool-%n\nSlurmctldPidFile={folder}/ctld.pid\n\
         SlurmdPidFile={folder}/%n.pid\nSchedulerParameters=batch_sched_delay=0\n{nodes}PartitionName=all Nodes=ALL Default=YES\n",
        hosts.address(2)
    );
    std::fs::write(hosts.folder().join("slurm.conf"), config).unwrap();
    // Naming a version keeps slurmd from looking for cgroups, which nothing here uses.
    std::fs::write(hosts.folder().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
    run(Command::new("/usr/sbin/mungekey").arg(format!("--keyfile={folder}/munge.key")));
    let slurm = |host, program: &str| {
        let mut command = hosts.command(host, program);
        command.env("SLURM_CONF", hosts.folder().join("slurm.conf"));
        command
    };
    let files = ["socket=/munge", "key-file=/munge.key", "pid-file=/munge.pid", "seed-file=/munge.seed"];
    let _munge = Program::start(
        slurm(2, "munged")
            .args(["--foreground", "--force"])
            .args(files.map(|file| format!("--{}", file.replace('=', &format!("={folder}"))))),
    );
    eventually("munge listens", || hosts.folder().join("munge").exists());
    let _daemons = [(2, "slurmctld"), (0, "slurmd"), (1, "slurmd")]
        .map(|(host, daemon)| Program::start(slurm(host, daemon).arg("-D")));
    let idle = || {
        slurm(2, "sinfo").args(["-h", "-t", "idle", "-o", "%D %t"]).output().unwrap().stdout == b"2 idle\n"
    };
    eventually("both nodes are idle", idle);

    assert_quickstart_ran(Program::start(slurm(2, "srun").args(["-N2", QUICKSTART, LOCAL_YAML])).finish());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../config/job.sbatch");
    let status = Program::start(slurm(2, "sbatch").args([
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
        std::fs::read_to_string(hosts.folder().join("batch.out")).unwrap(),
    ));
}
