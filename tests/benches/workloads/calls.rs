//! The workloads that other systems are timed on too. Inputs start in ordinary memory, within the timed stretch.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use rankwise::{Buffer, Cluster, ErrorKind};
use rankwise_tests::processes::{self, cpu_time, status_field};
use rustix::process::Signal;

use crate::subject::SubjectGroup;
use crate::{Part, cluster, floors, inside, median, micros, report, timings};

const MIB: usize = 1 << 20;

pub async fn spawn(cluster: &Cluster, ranks: usize) -> SubjectGroup {
    SubjectGroup::spawn_in(cluster, &format!("r{ranks}")).await.unwrap()
}

async fn echoes(group: &SubjectGroup, runs: usize) -> Vec<f64> {
    let expected = vec![7; group.world_size()];
    timings(runs, async || assert_eq!(group.echo(7).await.unwrap(), expected)).await
}

/// This process, the group's, and their agents.
async fn processes_of(group: &SubjectGroup) -> Vec<u32> {
    let ranks = group.pid().await.unwrap();
    let agents = ranks.iter().map(|&rank| status_field(rank, "PPid").unwrap() as u32);
    Vec::from_iter(BTreeSet::from_iter(agents.chain(ranks.iter().copied()).chain([std::process::id()])))
}

/// The microseconds of CPU time that a call takes in all processes together, with a pause after each.
async fn cost_of_echo(group: &SubjectGroup, runs: u32, pause: Duration) -> f64 {
    let pids = processes_of(group).await;
    let before = cpu_time(&pids);
    for _ in 0..runs {
        group.echo(7).await.unwrap();
        std::thread::sleep(pause);
    }
    micros((cpu_time(&pids) - before) / runs)
}

pub async fn start() {
    let cluster = cluster(&[4]).await;
    println!("{:?}", spawn(&cluster, 4).await.echo(7).await.unwrap());
}

fn cold_start() -> f64 {
    let (start, mut line) = (Instant::now(), String::new());
    let mut driver =
        inside(Command::new("/proc/self/exe"), Part::Start).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(driver.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let time = start.elapsed();
    assert!(driver.wait().unwrap().success() && line == "[7, 7, 7, 7]\n");
    micros(time) / 1e3
}

/// What is timed both within a machine and between two. It leaves the groups running.
pub async fn on_running_workers(cluster: &Cluster, prefix: &str) -> [SubjectGroup; 3] {
    let report = |workload: &str, value, unit| report(&format!("{prefix}{workload}"), value, unit);
    let (four, one) = (spawn(cluster, 4).await, spawn(cluster, 1).await);
    let calls = echoes(&one, 2000).await;
    report("call_p50", calls[calls.len() / 2], "us");
    report("call_p99", calls[calls.len() * 99 / 100], "us");
    report("call_cpu", cost_of_echo(&one, 5000, Duration::ZERO).await, "us");
    report("call_cpu_after_pause", cost_of_echo(&one, 500, Duration::from_millis(1)).await, "us");
    let pipeline = async || {
        assert!(
            try_join_all((0..1000).map(|_| one.echo(7))).await.unwrap().iter().all(|echo| echo[..] == [7])
        )
    };
    report("pipelined", 1e9 / median(timings(5, pipeline).await), "calls/s");
    report("fanout_4", median(echoes(&four, 1000).await), "us");
    report("fanout_4_cpu", cost_of_echo(&four, 1000, Duration::ZERO).await, "us");

    let mut rng = fastrand::Rng::with_seed(1);
    let batch: Vec<f32> = (0..MIB).map(|_| rng.f32()).collect();
    let doubled: Vec<f32> = batch.iter().map(|value| value * 2.0).collect();
    let (as_buffer, as_vec) = (
        async || four.double(Buffer::from_slice(&batch)).await.unwrap(),
        async || four.double_vec(batch.clone()).await.unwrap(),
    );
    assert!(as_buffer().await[..] == doubled && as_vec().await == doubled);
    report("slice_f32_4", median(timings(50, as_buffer).await), "us");
    report("slice_f32_4_vec", median(timings(50, as_vec).await), "us");

    // A call takes its arguments, so each run gets a batch of its own, made beforehand as the peers' is.
    let words: Vec<String> =
        (0..10_000).map(|index| format!("prompt number {index:05} of the batch")).collect();
    let mut batches = vec![words; 56];
    let mut lengths = async || four.lengths(batches.pop().unwrap()).await.unwrap();
    assert_eq!(lengths().await, [32; 10_000]);
    report("slice_strings_4", median(timings(50, lengths).await), "us");

    let mut bytes = vec![0; 64 * MIB];
    rng.fill(&mut bytes);
    for (size, runs) in [(1, 100), (64, 10)] {
        let bytes = &bytes[..size * MIB];
        let echo = async || one.echo_buffer(Buffer::from_slice(bytes)).await.unwrap();
        assert!(echo().await[0][..] == *bytes);
        report(&format!("echo_{size}mib"), median(timings(runs, echo).await), "us");
        let mut held = bytes.to_vec();
        let echo = async || held = one.echo_vec(std::mem::take(&mut held)).await.unwrap().remove(0);
        report(&format!("echo_{size}mib_vec"), median(timings(runs, echo).await), "us");
        assert!(held == bytes);
    }
    let sum = bytes.iter().step_by(4096).copied().map(u64::from).sum::<u64>();
    let broadcast = async || assert_eq!(four.touch(Buffer::from_slice(&bytes)).await.unwrap(), [sum; 4]);
    report("broadcast_64mib_4", median(timings(10, broadcast).await), "us");

    let start = Instant::now();
    let sixteen = spawn(cluster, 16).await;
    assert_eq!(sixteen.pid().await.unwrap().len(), 16);
    report("spawn_16", micros(start.elapsed()) / 1e3, "ms");
    report("fanout_16", median(echoes(&sixteen, 200).await), "us");
    report("fanout_16_cpu", cost_of_echo(&sixteen, 200, Duration::ZERO).await, "us");
    [one, four, sixteen]
}

fn pss_mib(pid: u32) -> f64 {
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    rollup
        .lines()
        .find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse::<f64>().ok())
        .unwrap()
        / 1024.0
}

pub async fn run() {
    report("cold_start_4", median((0..9).map(|_| cold_start()).collect()), "ms");
    let cluster = cluster(&[1, 4, 16]).await;
    let [one, _, sixteen] = on_running_workers(&cluster, "").await;
    let pids = sixteen.pid().await.unwrap();
    report("worker_pss", median(pids.iter().copied().map(pss_mib).collect()), "MiB");
    let (before, idle) = (cpu_time(&pids), Duration::from_secs(10));
    tokio::time::sleep(idle).await;
    report("idle_16", 100.0 * (cpu_time(&pids) - before).div_duration_f64(idle), "% of a core");

    let bytes = vec![3_u8; 640 * MIB];
    for size in [64, 640] {
        let touch = async || {
            assert_eq!(
                one.touch(Buffer::from_slice(&bytes[..size * MIB])).await.unwrap(),
                [3 * 256 * size as u64]
            )
        };
        report(&format!("argument_{size}mib"), median(timings(5, touch).await), "us");
    }
    drop(bytes);

    let mut notices = Vec::new();
    one.stop().await.unwrap();
    for _ in 0..5 {
        let one = spawn(&cluster, 1).await;
        let (victim, pending) =
            (one.pid().await.unwrap()[0], one.sleep(Duration::from_secs(120)).start().await);
        tokio::time::sleep(Duration::from_millis(500)).await;
        let start = Instant::now();
        processes::signal(victim, Signal::KILL);
        assert_eq!(pending.await.unwrap_err().kind(), ErrorKind::WorkerLost);
        notices.push(micros(start.elapsed()) / 1e3);
    }
    report("notice_kill", median(notices), "ms");

    let trace = tempfile::NamedTempFile::new().unwrap();
    let traced =
        Cluster::start(rankwise_tests::cpu(1, 0).timeline(trace.path()).build().unwrap()).await.unwrap();
    report(
        "call_p50_timeline",
        median(echoes(&SubjectGroup::spawn(&traced).await.unwrap(), 2000).await),
        "us",
    );
}

/// Every thread and process that is started from here on inherits the one core.
pub async fn pinned() {
    let mut core = rustix::thread::CpuSet::new();
    core.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &core).unwrap();
    report("floor_socket_pinned", floors::socket().await, "us");
    let cluster = cluster(&[1]).await;
    report("call_p50_pinned", median(echoes(&spawn(&cluster, 1).await, 2000).await), "us");
}

async fn all_reduce(group: &SubjectGroup, prefix: &str) {
    let pids = processes_of(group).await;
    for (name, len, runs) in [("1", 1, 500), ("16mib", 4 * MIB, 20)] {
        let workload = format!("{prefix}allreduce_{name}_{}", group.world_size());
        report(&workload, micros(group.all_reduce(len, runs).await.unwrap()), "us");
        let before = cpu_time(&pids);
        group.all_reduce(len, 5 * runs).await.unwrap();
        report(&format!("{workload}_cpu"), micros((cpu_time(&pids) - before) / (5 * runs + 1)), "us");
    }
}

/// Half of the ranks are on each of two hosts.
pub async fn collectives_between_hosts() {
    let cluster = cluster(&[2, 4]).await;
    let costs = spawn(&cluster, 2).await.cost_of_barrier().await.unwrap();
    report("hosts_first_tls_cpu", micros(costs.into_iter().max().unwrap()) / 1e3, "ms");
    all_reduce(&spawn(&cluster, 4).await, "hosts_").await;
}

pub async fn collectives() {
    let cluster = cluster(&[2, 4]).await;
    for ranks in [2, 4] {
        let group = spawn(&cluster, ranks).await;
        all_reduce(&group, "").await;
        let verdict = async || assert_eq!(group.leave_out(1).await.unwrap_err().rank(), Some(1));
        report(&format!("verdict_{ranks}"), median(timings(5, verdict).await) / 1e3, "ms");
    }
}
