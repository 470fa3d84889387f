//! A PyTorch job on three hosts that loses one and takes it again, under any launcher.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::PATIENCE;
use crate::hosts::Hosts;
use crate::puppet::Program;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/elastic.py");

/// The job, while it runs.
pub struct ElasticJob<'a> {
    nodes: Vec<Program>,
    launcher: &'a [&'a str],
    hosts: Hosts,
}

impl<'a> ElasticJob<'a> {
    /// Returns after its first step.
    pub fn start(launcher: &'a [&'a str]) -> Self {
        let mut job = Self { nodes: Vec::new(), launcher, hosts: Hosts::new(3) };
        job.nodes = (0..3).map(|host| job.node(host)).collect();
        job.await_step(3);
        job
    }

    fn node(&self, host: usize) -> Program {
        let mut command = self.hosts.command(host, self.launcher[0]);
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("GLOO_SOCKET_IFNAME", "eth0")
            .env("OMP_NUM_THREADS", "1");
        let flags = "--nnodes 2:3 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint h0";
        Program::start(command.args(&self.launcher[1..]).args(flags.split(' ')).arg(SCRIPT))
    }

    fn await_step(&self, ranks: usize) {
        let (began, known) = (Instant::now(), self.nodes[0].output().len());
        while !self.nodes[0].output()[known..].contains(&format!("a step on {ranks} ranks")) {
            // On a busy machine PyTorch takes long to start.
            assert!(began.elapsed() < 5 * PATIENCE, "no step on {ranks} ranks");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Kills everything on the last host. Gives the time until the next step.
    pub fn lose_node(&mut self) -> Duration {
        let began = Instant::now();
        self.hosts.signal_all(2, Signal::KILL);
        self.await_step(2);
        began.elapsed()
    }

    /// Starts the last host's launcher again, and waits for a step with it.
    pub fn regain_node(&mut self) {
        self.nodes[2] = self.node(2);
        self.await_step(3);
    }

    /// Has it end. Gives each node's status and output.
    pub fn finish(mut self) -> Vec<(Option<i32>, String)> {
        std::fs::write(self.hosts.folder().join("stop"), "").unwrap();
        self.nodes.iter_mut().map(Program::finish).collect()
    }
}
