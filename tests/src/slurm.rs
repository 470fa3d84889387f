//! A real Slurm on test hosts. It needs root, munge and Slurm.

use std::process::Command;

use crate::eventually;
use crate::hosts::{Hosts, run};
use crate::puppet::Program;

/// The controller is on the last host, and the others are its nodes.
pub struct Slurm {
    daemons: Vec<Program>,
    nodes: usize,
    /// After the daemons, which are ended first.
    pub hosts: Hosts,
}

impl Slurm {
    /// Returns when all nodes are idle.
    pub fn start(nodes: usize) -> Self {
        let mut slurm = Self { daemons: Vec::new(), nodes, hosts: Hosts::new(nodes + 1) };
        let hosts = &slurm.hosts;
        let folder = hosts.folder().display().to_string();
        let listed: String = (0..nodes)
            .map(|host| format!("NodeName=h{host} NodeAddr={} CPUs=1\n", hosts.address(host)))
            .collect();
        let config = format!(
            "ClusterName=test\nSlurmctldHost=h{nodes}({})\nSlurmUser=root\nAuthInfo=socket={folder}/munge\nMpiDefault=none\n\
             ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nSlurmdParameters=config_overrides\nReturnToService=2\n\
             StateSaveLocation={folder}/state\nSlurmdSpoolDir={folder}/spool-%n\nSlurmctldPidFile={folder}/ctld.pid\n\
             SlurmdPidFile={folder}/%n.pid\nSchedulerParameters=batch_sched_delay=0,bf_interval=1,sched_interval=1\n{listed}\
             PartitionName=all Nodes=ALL Default=YES\n",
            hosts.address(nodes)
        );
        std::fs::write(hosts.folder().join("slurm.conf"), config).unwrap();
        // Naming a version keeps slurmd from looking for cgroups, which nothing here uses.
        std::fs::write(hosts.folder().join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        run(Command::new("/usr/sbin/mungekey").arg(format!("--keyfile={folder}/munge.key")));
        let files = ["socket=/munge", "key-file=/munge.key", "pid-file=/munge.pid", "seed-file=/munge.seed"];
        let files = files.map(|file| format!("--{}", file.replace('=', &format!("={folder}"))));
        let mut daemons =
            vec![Program::start(slurm.command("munged").args(["--foreground", "--force"]).args(files))];
        eventually("munge listens", || hosts.folder().join("munge").exists());
        daemons.push(Program::start(slurm.command("slurmctld").arg("-D")));
        daemons.extend((0..nodes).map(|host| Program::start(slurm.command_on(host, "slurmd").arg("-D"))));
        slurm.daemons = daemons;
        slurm.await_idle();
        slurm
    }

    fn command_on(&self, host: usize, program: &str) -> Command {
        let mut command = self.hosts.command(host, program);
        command.env("SLURM_CONF", self.hosts.folder().join("slurm.conf"));
        command
    }

    /// A command that runs beside the controller.
    pub fn command(&self, program: &str) -> Command {
        self.command_on(self.nodes, program)
    }

    /// Waits until no job is left on any node.
    pub fn await_idle(&self) {
        let idle =
            || self.command("sinfo").args(["-h", "-t", "idle", "-o", "%D %t"]).output().unwrap().stdout;
        eventually("all nodes are idle", || idle() == format!("{} idle\n", self.nodes).as_bytes());
    }

    /// Runs `scancel` on the one job of this cluster.
    pub fn cancel(&self, flags: &[&str]) {
        let job = run(self.command("squeue").args(["-h", "-o", "%i"]));
        run(self.command("scancel").args(flags).arg(job.trim()));
    }
}
