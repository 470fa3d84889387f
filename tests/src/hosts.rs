//! Test hosts: network namespaces on a bridge of their own, with no way out and no DNS. They need root.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::processes;
use crate::puppet::Program;

/// The token that the hosts share.
pub const TOKEN: &str = "a-secret-that-must-never-be-shown";

/// Runs a command to its end, and returns what it printed.
///
/// # Panics
/// When it fails.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn ip(arguments: &str) -> String {
    run(Command::new("ip").args(arguments.split_whitespace()))
}

/// Some hosts, named `h0`, `h1` and so on. Dropping this ends whatever runs on them.
pub struct Hosts {
    prefix: String,
    count: usize,
    ipv6: bool,
    folder: tempfile::TempDir,
}

impl Hosts {
    /// Hosts with IPv4 addresses.
    pub fn new(count: usize) -> Self {
        Self::with(count, false)
    }

    /// Hosts with IPv6 addresses only.
    pub fn ipv6(count: usize) -> Self {
        Self::with(count, true)
    }

    fn with(count: usize, ipv6: bool) -> Self {
        let hosts = Self {
            prefix: format!("rw{:08x}", fastrand::u32(..)),
            count,
            ipv6,
            folder: tempfile::tempdir().unwrap(),
        };
        let switch = hosts.namespace(count);
        ip(&format!("netns add {switch}"));
        ip(&format!("-n {switch} link add hub up type bridge"));
        for host in 0..count {
            let (namespace, address) = (hosts.namespace(host), hosts.address(host));
            ip(&format!("netns add {namespace}"));
            ip(&format!("-n {namespace} link set lo up"));
            // A trap for whoever takes the first interface: every host has this same address on it.
            if !ipv6 {
                ip(&format!("-n {namespace} link add docker0 up type bridge"));
                ip(&format!("-n {namespace} address add 172.17.0.1/16 dev docker0"));
            }
            ip(&format!(
                "-n {switch} link add port{host} up master hub type veth peer name eth0 netns {namespace}"
            ));
            ip(&format!(
                "-n {namespace} address add {address}/{} dev eth0",
                if ipv6 {
                    "64 nodad"
                } else if count < 255 {
                    "24"
                } else {
                    "16"
                }
            ));
            ip(&format!("-n {namespace} link set eth0 up"));
            // Another trap, as on Debian: a host's own name is a loopback address.
            let line = |other| {
                format!(
                    "{} h{other}\n",
                    if other == host && !ipv6 { "127.0.1.1".to_owned() } else { hosts.address(other) }
                )
            };
            std::fs::create_dir(hosts.home(host)).unwrap();
            std::fs::write(
                hosts.home(host).join("hosts"),
                format!("127.0.0.1 localhost\n{}", (0..count).map(line).collect::<String>()),
            )
            .unwrap();
        }
        hosts
    }

    fn namespace(&self, host: usize) -> String {
        format!("{}-{host}", self.prefix)
    }

    /// The bytes that a host has received from the others so far.
    pub fn received_by(&self, host: usize) -> usize {
        self.network_count(host, "rx_bytes")
    }

    /// The bytes that it has sent to them.
    pub fn sent_by(&self, host: usize) -> usize {
        self.network_count(host, "tx_bytes")
    }

    fn network_count(&self, host: usize, name: &str) -> usize {
        run(self.command(host, "cat").arg(format!("/sys/class/net/eth0/statistics/{name}")))
            .trim()
            .parse()
            .unwrap()
    }

    /// A host's address.
    pub fn address(&self, host: usize) -> String {
        if self.ipv6 {
            format!("fd77::{}", host + 1)
        } else {
            format!("10.77.{}.{}", (host + 1) / 256, (host + 1) % 256)
        }
    }

    /// A folder for the test's own files.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// A host's home folder.
    pub fn home(&self, host: usize) -> PathBuf {
        self.folder().join(format!("h{host}"))
    }

    /// Moves this thread, and what it starts from now on, to the network of `host`.
    pub fn enter(&self, host: usize) {
        let namespace = std::fs::File::open(Path::new("/run/netns").join(self.namespace(host))).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    /// A command that runs `program` on `host`.
    pub fn command(&self, host: usize, program: impl AsRef<std::ffi::OsStr>) -> Command {
        self.command_after(host, "true", program)
    }

    /// As [`Self::command`], after some shell code, which may mount things for this program alone.
    pub fn command_after(&self, host: usize, prelude: &str, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let script = format!(
            "hostname h{host} && mount --bind \"$HOME/hosts\" /etc/hosts && {prelude} && exec \"$@\""
        );
        let mut command = Command::new("ip");
        command
            .args(["netns", "exec", &self.namespace(host), "unshare", "--uts", "sh", "-c", &script, "sh"])
            .arg(program);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", self.home(host));
        command.env("RANKWISE_TOKEN", TOKEN).env("RANKWISE_DEVICES", "gpu:2").current_dir(self.folder());
        command
    }

    /// A command that runs `program` on `host`, as that node of one job on `nnodes` hosts.
    pub fn job_node(&self, host: usize, nnodes: usize, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.command(host, program);
        command
            .env("RANKWISE_NNODES", nnodes.to_string())
            .env("RANKWISE_NODE_RANK", host.to_string())
            .env("RANKWISE_HEAD", "h0:7600");
        command
    }

    /// Starts one job on all hosts, the last first. Node 0 comes first in the result.
    pub fn job(&self, program: &str) -> Vec<Program> {
        let mut nodes: Vec<_> = (0..self.count)
            .rev()
            .map(|host| Program::start(&mut self.job_node(host, self.count, program)))
            .collect();
        nodes.reverse();
        nodes
    }

    /// Drops every packet to and from `host`, without a word to either side.
    pub fn cut_off(&self, host: usize) {
        self.filter(host, "drop");
    }

    /// Applies an nftables rule to what enters and leaves `host`.
    pub fn filter(&self, host: usize, rule: &str) {
        let chain =
            |hook, way| format!("chain {hook} {{ type filter hook {hook} priority 0; {way} eth0 {rule}; }}");
        run(self.command(host, "nft").arg(format!(
            "table inet cut {{ {}; {}; }}",
            chain("input", "iifname"),
            chain("output", "oifname")
        )));
    }

    /// Undoes [`Self::filter`].
    pub fn mend(&self, host: usize) {
        run(self.command(host, "nft").arg("delete table inet cut"));
    }

    /// Signals every process on `host`.
    pub fn signal_all(&self, host: usize, signal: Signal) {
        self.pids(host).into_iter().for_each(|pid| processes::signal(pid, signal));
    }

    /// The processes on `host`.
    pub fn pids(&self, host: usize) -> Vec<u32> {
        ip(&format!("netns pids {}", self.namespace(host))).lines().map(|pid| pid.parse().unwrap()).collect()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for host in 0..=self.count {
            let namespace = self.namespace(host);
            let listed = Command::new("ip")
                .args(["netns", "pids", &namespace])
                .output()
                .map(|output| output.stdout)
                .unwrap_or_default();
            String::from_utf8_lossy(&listed)
                .lines()
                .filter_map(|pid| pid.parse().ok())
                .for_each(|pid| processes::signal(pid, Signal::KILL));
            let _ = Command::new("ip").args(["netns", "delete", &namespace]).output();
        }
    }
}
