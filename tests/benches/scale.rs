//! How start-up, calls and the driver grow with the ranks, across hosts, and how long planning and
//! cleaning up take.
//!
//! It needs root, for the hosts. It prints one JSON line for each figure.

use std::process::Command;
use std::time::{Duration, Instant};

use rankwise_tests::eventually;
use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::probe::Act;
use rankwise_tests::processes::{self, is_alive, status_field};
use rankwise_tests::puppet::{Order, Program, yaml};
use rustix::process::Signal;

const RANKS_PER_HOST: usize = 8;
const RUNS: usize = 5;

fn report(workload: &str, mut values: Vec<f64>, unit: &str) {
    values.sort_by(f64::total_cmp);
    let value = (values[values.len() / 2] * 10.0).round() / 10.0;
    println!(
        "{}",
        serde_json::json!({"system": "rankwise", "workload": workload, "value": value, "unit": unit})
    );
}

fn across_hosts(ranks: usize) {
    let hosts = Hosts::new(ranks / RANKS_PER_HOST);
    let (mut starts, mut calls, mut memory, mut threads) = (vec![], vec![], vec![], vec![]);
    for _ in 0..RUNS {
        let start = Instant::now();
        let mut nodes = hosts.job(env!("CARGO_BIN_EXE_puppet"));
        let driver = &mut nodes[0];
        assert_eq!(driver.bring_up(&yaml(&format!("device: CPU, ranks: {ranks}"), "")).len(), ranks);
        starts.push(start.elapsed().as_secs_f64() * 1e3);
        calls.extend(
            driver.get::<Vec<Duration>>(&Order::Time(200)).iter().map(|time| time.as_secs_f64() * 1e6),
        );
        memory.extend(status_field(driver.pid(), "VmHWM").map(|peak| peak as f64 / 1024.0));
        threads.extend(status_field(driver.pid(), "Threads").map(|count| count as f64));
        driver.dismiss();
        assert!(nodes.iter_mut().all(|node| node.status().success()));
    }
    report(&format!("start_{ranks}"), starts, "ms");
    report(&format!("call_{ranks}"), calls, "us");
    report(&format!("driver_memory_{ranks}"), memory, "MiB");
    report(&format!("driver_threads_{ranks}"), threads, "threads");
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
    planning();
    cleaning_up("gone_after_shutdown", |driver, _| _ = driver.dismiss());
    cleaning_up("gone_after_driver_killed", |driver, _| driver.signal(Signal::KILL));
    cleaning_up("gone_after_agent_killed", |_, agent| processes::signal(agent, Signal::KILL));
    if rustix::process::geteuid().is_root() {
        [16, 64, 256].into_iter().for_each(across_hosts);
    } else {
        eprintln!("the figures across hosts need root, and were not measured");
    }
}
