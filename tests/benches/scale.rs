//! How start-up, calls and the driver grow with the ranks, across hosts, and how long planning and
//! cleaning up take.
//!
//! It needs root, for the hosts. It prints one JSON line for each figure. Name parts to run only those.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::time::{Duration, Instant};

use rankwise::ErrorKind;
use rankwise_tests::eventually;
use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::probe::{Act, Facts};
use rankwise_tests::processes::{self, cpu_time, is_alive, peak_mib, status_field};
use rankwise_tests::puppet::{Order, Program, yaml};
use rustix::process::Signal;

const RUNS: usize = 5;

fn report(workload: &str, mut values: Vec<f64>, unit: &str) {
    values.sort_by(f64::total_cmp);
    let value = (values[values.len() / 2] * 10.0).round() / 10.0;
    println!(
        "{}",
        serde_json::json!({"system": "rankwise", "workload": workload, "value": value, "unit": unit})
    );
}

/// In milliseconds.
fn time(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

/// The figures of several runs, by name and unit.
#[derive(Default)]
struct Figures(BTreeMap<(&'static str, &'static str), Vec<f64>>);

impl Figures {
    fn add(&mut self, name: &'static str, unit: &'static str, values: impl IntoIterator<Item = f64>) {
        self.0.entry((name, unit)).or_default().extend(values);
    }

    /// Times calls and collectives on the driver's ranks, and then kills one.
    fn exercise(&mut self, driver: &mut Program, ranks: usize) {
        let calls = driver.get::<Vec<Duration>>(&Order::Time(if ranks > 256 { 20 } else { 200 }));
        self.add("call", "us", calls.iter().map(|time| time.as_secs_f64() * 1e6));
        self.add("first_allreduce", "ms", [time(|| driver.order(&Order::Act(Act::Reduce(1))))]);
        self.add("later_allreduce", "ms", (0..3).map(|_| time(|| driver.order(&Order::Act(Act::Reduce(1))))));
        self.add("driver_memory", "MiB", [peak_mib(driver.pid())]);
        self.add(
            "driver_threads",
            "threads",
            status_field(driver.pid(), "Threads").map(|count| count as f64),
        );
        let victim = ranks * 3 / 4;
        let kill = || {
            let fault = driver.fail(&Order::Act(Act::Reduce(1).except(victim, Act::Kill)));
            assert_eq!((fault.kind, fault.rank), (ErrorKind::WorkerLost, Some(victim)), "{}", fault.text);
        };
        self.add("killed_rank_named", "ms", [time(kill)]);
    }

    fn report(self, suffix: &str) {
        self.0
            .into_iter()
            .for_each(|((name, unit), values)| report(&format!("{name}_{suffix}"), values, unit));
    }
}

fn bring_up(driver: &mut Program, ranks: usize) -> Vec<Facts> {
    let facts = driver.bring_up(&yaml(&format!("device: CPU, ranks: {ranks}"), ""));
    assert_eq!(facts.len(), ranks);
    facts
}

fn across_hosts(ranks: usize, host_count: usize, runs: usize) {
    let (hosts, mut figures) = (Hosts::new(host_count), Figures::default());
    for _ in 0..runs {
        let start = Instant::now();
        let mut nodes = hosts.job(env!("CARGO_BIN_EXE_puppet"));
        let agents = BTreeSet::from_iter(bring_up(&mut nodes[0], ranks).iter().map(|rank| rank.agent));
        figures.add("start", "ms", [start.elapsed().as_secs_f64() * 1e3]);
        assert_eq!(agents.len(), host_count);
        figures.exercise(&mut nodes[0], ranks);
        nodes[0].dismiss();
        assert!(nodes.iter_mut().all(|node| node.status().success()));
    }
    figures.report(&format!("{ranks}_on_{host_count}"));
}

fn on_one_node(ranks: usize) {
    let mut figures = Figures::default();
    for _ in 0..3 {
        let start = Instant::now();
        let mut driver = Program::start(&mut Command::new(env!("CARGO_BIN_EXE_puppet")));
        let agent = bring_up(&mut driver, ranks)[0].agent;
        figures.add("start", "ms", [start.elapsed().as_secs_f64() * 1e3]);
        figures.add("agent_cpu", "ms", [cpu_time(&[agent]).as_secs_f64() * 1e3]);
        figures.exercise(&mut driver, ranks);
        driver.dismiss();
    }
    figures.report(&format!("{ranks}_on_1"));
}

fn planning() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "device_groups: {nproc_per_node: 8, g: {device: GPU, ranks: 100000, workers: g}}")
        .unwrap();
    let plan = |_| {
        let start = Instant::now();
        let table = run(Command::new(env!("CARGO_BIN_EXE_rankwise-under-test")).arg("plan").arg(file.path()));
        assert_eq!(table.lines().count(), 100_001);
        start.elapsed().as_secs_f64() * 1e3
    };
    report("plan_100000", (0..RUNS).map(plan).collect(), "ms");
}

/// From the blow until 16 ranks are gone, all of which block in `Drop`. The grace is the default 5 s.
fn cleaning_up(name: &str, strike: impl Fn(&mut Program, u32)) {
    let mut driver = Program::start(&mut Command::new(env!("CARGO_BIN_EXE_puppet")));
    let ranks = driver.bring_up(&yaml("device: CPU, ranks: 16", ""));
    driver.order(&Order::OnDrop(Act::Hang));
    let start = Instant::now();
    strike(&mut driver, ranks[0].agent);
    eventually("the ranks are gone", || !ranks.iter().any(|rank| is_alive(rank.pid)));
    report(name, vec![start.elapsed().as_secs_f64() * 1e3], "ms");
}

fn main() {
    let named = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    let is_wanted = |part: &str| named.is_empty() || named.iter().any(|name| name == part);
    if is_wanted("plan") {
        planning();
    }
    if is_wanted("cleanup") {
        cleaning_up("gone_after_shutdown", |driver, _| _ = driver.dismiss());
        cleaning_up("gone_after_driver_killed", |driver, _| driver.signal(Signal::KILL));
        cleaning_up("gone_after_agent_killed", |_, agent| processes::signal(agent, Signal::KILL));
    }
    if is_wanted("node") {
        [100, 300, 1000].into_iter().for_each(on_one_node);
    }
    if !rustix::process::geteuid().is_root() {
        return eprintln!("the figures across hosts need root, and were not measured");
    }
    if is_wanted("hosts") {
        [(16, 2), (256, 32), (1024, 32)].into_iter().for_each(|(ranks, hosts)| across_hosts(ranks, hosts, 3));
    }
    // So many that some forward calls to others.
    if is_wanted("forwarding") {
        across_hosts(300, 300, 1);
    }
}
