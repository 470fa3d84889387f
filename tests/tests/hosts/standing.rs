//! A standing cluster, shared by several drivers.

use std::collections::HashSet;
use std::process::Command;
use std::time::Duration;

use rankwise::ErrorKind;
use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::probe::{Act, Facts};
use rankwise_tests::processes::{self, is_alive};
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::{assert_says, eventually};
use rustix::process::Signal;
use serde_json::Value;

use crate::{LOCAL_YAML, PUPPET, QUICKSTART, RANKWISE, assert_quickstart_ran, hosts_of};

/// The head is on the first host, and drivers run on the last, which is no node.
pub struct Standing {
    pub nodes: Vec<Program>,
    pub hosts: Hosts,
    last: usize,
}

impl Standing {
    pub fn new(count: usize, spare_hosts: usize) -> Self {
        let hosts = Hosts::new(count + spare_hosts);
        std::fs::create_dir(hosts.folder().join("private")).unwrap();
        let mut standing = Self { nodes: Vec::new(), hosts, last: count + spare_hosts - 1 };
        standing.nodes = (0..count).map(|host| standing.start_node(host)).collect();
        standing.await_nodes(count);
        standing
    }

    /// A node sees an empty folder in place of `private`.
    fn start_node(&self, host: usize) -> Program {
        let mut command = self.hosts.command_after(host, "mount -t tmpfs none private", RANKWISE);
        command.env("RANKWISE_LABELS", format!("number={host}"));
        Program::start(command.args(if host == 0 {
            &["head", "--listen", "h0:7600"][..]
        } else {
            &["join", "h0:7600"]
        }))
    }

    pub fn await_nodes(&self, count: usize) {
        self.nodes[0].await_output("listening on h0:7600");
        eventually("all nodes have joined", || self.status()["nodes"].as_array().unwrap().len() == count);
    }

    pub fn driver_command(&self, program: &str) -> Command {
        let mut command = self.hosts.command(self.last, program);
        command.env("RANKWISE_HEAD", "h0:7600");
        command
    }

    pub fn driver(&self) -> Program {
        Program::start(&mut self.driver_command(PUPPET))
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&run(self.driver_command(RANKWISE).args(["status", "--json"]))).unwrap()
    }
}

#[test]
#[ignore = "needs root"]
fn quickstart_runs_on_nodes_that_cannot_see_it_and_is_sent_once() {
    let standing = Standing::new(3, 1);
    std::fs::copy(QUICKSTART, standing.hosts.folder().join("private/quickstart")).unwrap();
    let copies = || {
        let cached = |host| {
            run(Command::new("find")
                .arg(standing.hosts.home(host).join(".cache"))
                .args(["-type", "f", "-printf", "%f %i\n"]))
        };
        [0, 1, 2].map(cached)
    };
    let quickstart =
        || Program::start(standing.driver_command("private/quickstart").arg(LOCAL_YAML)).finish();
    assert_quickstart_ran(quickstart());
    let first = copies();
    assert!(first.iter().all(|files| files.lines().count() == 1 && files.starts_with("quickstart ")));
    assert_quickstart_ran(quickstart());
    assert_eq!(copies(), first);
}

#[test]
#[ignore = "needs root"]
fn an_upload_that_hangs_on_the_disk_ends_and_delays_no_call_of_another_job() {
    let standing = Standing::new(1, 1);
    let mut earlier = standing.driver();
    earlier.bring_up(&yaml("device: CPU, ranks: 1", ""));
    // Opening a FIFO blocks, as a disk does that has hung.
    let cached = std::fs::read_dir(standing.hosts.home(0).join(".cache/rankwise/programs")).unwrap();
    let cached = cached.map(|entry| entry.unwrap().path()).next().unwrap();
    std::fs::rename(&cached, cached.with_extension("moved")).unwrap();
    run(Command::new("mkfifo").arg(&cached));

    let fault = standing.driver().fail(&Order::Start(yaml("device: CPU, ranks: 1", "placement_timeout: 3s")));
    assert_says!(fault.text, "node h0", "longer than `placement_timeout`");
    earlier.order(&Order::Act(Act::All(vec![])));
}

#[test]
#[ignore = "needs root"]
fn a_node_that_cannot_run_the_program_says_why() {
    let mut standing = Standing::new(1, 2);
    let mut node = standing.hosts.command_after(1, "mount -t tmpfs -o noexec none private", RANKWISE);
    standing.nodes.push(Program::start(node.args(["join", "h0:7600"]).env("RANKWISE_CACHE_DIR", "private")));
    standing.await_nodes(2);
    let mut driver = standing.driver();
    driver.order(&Order::Start(yaml("device: CPU, ranks: 2", "")));
    let fault = driver.fail(&Order::Spawn("default".into(), None));
    assert_eq!((fault.kind, fault.node.as_deref()), (ErrorKind::Spawn, Some("h1")));
    assert_says!(fault.text, "Permission denied", "noexec");
}

#[test]
#[ignore = "needs root"]
fn a_busy_cluster_says_who_waits_for_whom_and_a_dead_drivers_share_is_released() {
    let standing = Standing::new(2, 1);
    let [mut first, mut second] = [standing.driver(), standing.driver()];
    let held = first.bring_up(&format!(
        "ray_exp_name: first\n{}",
        yaml("device: GPU, ranks: 2, labels: {number: 1}", "")
    ));
    assert_eq!(hosts_of(&held), ["h1", "h1"]);
    assert_says!(
        second.fail(&Order::Start(yaml("device: GPU, ranks: 5", ""))).text,
        "needs 5 GPUs, and can have 4 on 2 nodes"
    );
    let impatient = second.fail(&Order::Start(yaml("device: GPU, ranks: 3", "placement_timeout: 100ms")));
    assert_says!(impatient.text, "waiting for resources held by `first (pid ");

    second.send(&Order::Start(yaml("device: GPU, ranks: 4", "")));
    second.await_output("rankwise: waiting for resources held by `first");
    assert_says!(
        run(standing.driver_command(RANKWISE).arg("status")),
        "h1    10.77.0.2  -        GPU 0,1",
        "default (2 on h1)",
        "waiting for resources"
    );
    assert_says!(standing.status()["nodes"][1]["devices"][0]["job"], "first (pid ");

    first.order(&Order::Begin(Act::Hang));
    first.signal(Signal::KILL);
    second.answer::<()>().unwrap();
    assert!(
        held.iter().all(|rank| !is_alive(rank.pid)),
        "the devices are handed on only when they are empty"
    );
}

#[test]
#[ignore = "needs root"]
fn after_a_restart_of_the_head_old_work_ends_and_nodes_rejoin() {
    let mut standing = Standing::new(3, 1);
    let mut old = standing.driver();
    let ranks = old.bring_up(&yaml("device: GPU, ranks: 6", ""));
    old.order(&Order::Begin(Act::Hang));
    processes::signal(standing.nodes[0].pid(), Signal::KILL);
    standing.nodes[0].status();
    assert_eq!(old.fail(&Order::Join).kind, ErrorKind::WorkerLost);
    let _killed = std::mem::replace(&mut standing.nodes[0], Program::start(&mut Command::new("true")));
    standing.nodes[0] = standing.start_node(0);
    standing.await_nodes(3);
    assert!(ranks[2..].iter().all(|rank| !is_alive(rank.pid)), "a node rejoins only when it is empty");
    assert_eq!(standing.driver().bring_up(&yaml("device: GPU, ranks: 6", "")).len(), 6);
    assert!(ranks[..2].iter().all(|rank| !is_alive(rank.pid)));
    assert_eq!(old.fail(&Order::Spawn("default".into(), None)).kind, ErrorKind::Spawn);
}

#[test]
#[ignore = "needs root"]
fn two_drivers_compete_200_times_with_random_kills() {
    let standing = Standing::new(2, 1);
    // Every rank that has answered and not yet died, with its device.
    let seen = std::sync::Mutex::new(Vec::<(u32, String)>::new());
    let compete = |seed: u64| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..200 {
            let mut driver = standing.driver();
            let config = yaml(&format!("device: GPU, ranks: {}", rng.usize(1..=4)), "");
            [Order::Start(config), Order::Spawn("default".into(), None), Order::Facts]
                .iter()
                .for_each(|order| driver.send(order));
            if rng.u8(..4) == 0 {
                std::thread::sleep(Duration::from_millis(rng.u64(..250)));
                driver.signal(Signal::KILL);
                continue;
            }
            (0..2).for_each(|_| driver.answer::<()>().unwrap());
            let ranks: Vec<Facts> = driver.answer().unwrap();
            let mut seen = seen.lock().unwrap();
            seen.extend(ranks.iter().map(|rank| {
                (rank.pid, format!("{} {}", rank.env["HOME"], rank.env["CUDA_VISIBLE_DEVICES"]))
            }));
            seen.retain(|(pid, _)| is_alive(*pid));
            assert_eq!(
                seen.iter().map(|(_, device)| device).collect::<HashSet<_>>().len(),
                seen.len(),
                "{seen:?}"
            );
            drop(seen);
            if rng.bool() {
                driver.order(&Order::OnDrop(Act::Sleep(Duration::from_millis(50))));
                driver.signal(Signal::KILL);
            } else {
                assert!(driver.dismiss().status().success());
            }
        }
    };
    std::thread::scope(|scope| {
        [1, 2].map(|seed| scope.spawn(move || compete(seed))).map(|thread| thread.join().unwrap())
    });
    eventually("everything is released", || standing.status()["jobs"].as_array().unwrap().is_empty());
}
