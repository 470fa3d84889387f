//! Times calls, bulk data, collectives and serving through the public API, and checks every result.
//!
//! It prints one JSON line for each figure. Each part runs in a fresh process, since each is a driver.

mod calls;
mod floors;
mod hosts;
mod launchers;
mod python;
mod ratios;
mod remotes;
mod serving;
mod subject;
mod tls;
mod workers;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use clap::{Parser, ValueEnum};
use rankwise::{Cluster, Config, Device, GroupConfig};
use rankwise_tests::hosts::Hosts;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// A bare socket and a bare copy
    Floors,
    /// Starting, calling, bulk data and a kill, on one machine
    Calls,
    /// One call and a bare socket, with everything on one core
    Pinned,
    Collectives,
    /// A Python worker beside a Rust one. It needs the package and numpy
    Python,
    /// Streams and `balance`
    Serving,
    /// `Remote`, and numbers inside a struct
    Remotes,
    /// Calls from workers
    Workers,
    /// Calls and collectives between hosts, beside bare TLS, and Gloo if `python` has PyTorch. It needs root
    Hosts,
    /// `serving`, `remotes` and `workers` between hosts. It needs root
    HostsServing,
    /// `rankwise run`, beside torchrun if that is on the path. It needs root, to keep torchrun off the network
    Launch,
    /// From the loss of a node to the next step, under both launchers. It needs root and PyTorch
    Elastic,
    /// Starts four workers, for `calls` to time
    #[value(hide = true)]
    Start,
    /// The two ends of bare TLS, for `hosts`
    #[value(hide = true)]
    Tls,
    #[value(hide = true)]
    TlsEcho,
}

#[derive(Parser)]
struct Options {
    /// The parts to run [default: all]
    parts: Vec<Part>,
    /// A file of other systems' JSON lines, to print ratios against
    #[arg(long)]
    peers: Option<PathBuf>,
    /// Run the one part in this process
    #[arg(long, hide = true)]
    inside: bool,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Serialize, Deserialize)]
struct Figure {
    system: String,
    workload: String,
    value: f64,
    unit: String,
}

fn report(workload: &str, value: f64, unit: &str) {
    let system =
        ["floor", "torchrun"].into_iter().find(|other| workload.starts_with(other)).unwrap_or("rankwise");
    let figure = Figure {
        system: system.into(),
        workload: workload.into(),
        value: (value * 100.0).round() / 100.0,
        unit: unit.into(),
    };
    println!("{}", serde_json::json!(figure));
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Sorted microseconds for `runs` runs, after a tenth as many to warm up.
async fn timings<T>(runs: usize, mut run: impl AsyncFnMut() -> T) -> Vec<f64> {
    let mut times = Vec::new();
    for _ in 0..runs + (runs / 10).max(2) {
        let start = Instant::now();
        drop(std::hint::black_box(run().await));
        times.push(micros(start.elapsed()));
    }
    let mut times = times.split_off(times.len() - runs);
    times.sort_by(f64::total_cmp);
    times
}

/// A CPU group for each of `sizes`, with a role like `r4`. Between hosts, none is on the driver's.
async fn cluster(sizes: &[usize]) -> Cluster {
    let is_far = std::env::var_os("RANKWISE_NNODES").is_some();
    let group = |ranks: &usize| {
        let group = GroupConfig::new(format!("r{ranks}"), Device::Cpu).ranks(*ranks);
        if is_far { group.label("side", "far") } else { group }
    };
    Cluster::start(
        sizes.iter().map(group).fold(Config::builder(), rankwise::ConfigBuilder::group).build().unwrap(),
    )
    .await
    .unwrap()
}

fn inside(mut command: Command, part: Part) -> Command {
    command.args([&format!("{part:?}").to_lowercase(), "--inside"]);
    command
}

fn lines_of(part: Part) -> anyhow::Result<Vec<String>> {
    let own = std::env::current_exe()?;
    if !matches!(part, Part::Hosts | Part::HostsServing | Part::Launch | Part::Elastic) {
        let mut child = inside(Command::new(own), part).stdout(Stdio::piped()).spawn()?;
        let lines = child
            .stdout
            .take()
            .into_iter()
            .flat_map(|output| BufReader::new(output).lines().map_while(Result::ok));
        let lines = lines.inspect(|line| println!("{line}")).collect();
        anyhow::ensure!(child.wait()?.success(), "the part {part:?} failed");
        return Ok(lines);
    }
    if !rustix::process::geteuid().is_root() {
        eprintln!("the part {part:?} needs root, and was not measured");
        return Ok(Vec::new());
    }
    if part == Part::Elastic {
        launchers::elastic();
        return Ok(Vec::new());
    }
    if part == Part::Launch {
        let hosts = Hosts::new(1);
        anyhow::ensure!(
            inside(hosts.command(0, own), part).env("PATH", std::env::var("PATH")?).status()?.success(),
            "a launch failed"
        );
        return Ok(Vec::new());
    }
    if part == Part::Hosts {
        hosts::bare_tls(&own)?;
        hosts::run_part(&own, 2, "calls")?;
        hosts::run_part(&own, 3, "collectives")?;
        hosts::gloo()?;
    } else {
        for (count, name) in [(3, "serving"), (3, "remotes"), (2, "workers")] {
            hosts::run_part(&own, count, name)?;
        }
    }
    Ok(Vec::new())
}

#[rankwise::main]
async fn main() -> anyhow::Result<()> {
    let Options { mut parts, peers, inside, .. } = Options::parse();
    let is_far = std::env::var_os("RANKWISE_NNODES").is_some();
    let prefix = if is_far { "hosts_" } else { "" };
    match (&parts[..], inside) {
        ([Part::Tls], true) => tls::run().await,
        ([Part::TlsEcho], true) => tls::echo().await,
        ([Part::Collectives], true) if is_far => calls::collectives_between_hosts().await,
        ([Part::Remotes], true) => remotes::run(prefix).await,
        ([Part::Floors], true) => floors::run().await,
        ([Part::Start], true) => calls::start().await,
        ([Part::Calls], true) if is_far => {
            drop(calls::on_running_workers(&cluster(&[1, 4, 16]).await, "hosts_").await)
        }
        ([Part::Calls], true) => calls::run().await,
        ([Part::Launch], true) => launchers::launch().await,
        ([Part::Pinned], true) => calls::pinned().await,
        ([Part::Collectives], true) => calls::collectives().await,
        ([Part::Python], true) => python::run().await,
        ([Part::Serving], true) => serving::run(prefix).await,
        ([Part::Workers], true) => workers::run(prefix).await,
        _ => {
            let peers = peers.map(std::fs::read_to_string).transpose()?;
            if parts.is_empty() {
                let is_shown =
                    |part: &&Part| part.to_possible_value().is_some_and(|value| !value.is_hide_set());
                parts.extend(Part::value_variants().iter().filter(is_shown));
            }
            let lines = parts.into_iter().map(lines_of).collect::<anyhow::Result<Vec<_>>>()?.concat();
            peers.map_or(Ok(()), |peers| ratios::print(&lines.join("\n"), &peers))?;
        }
    }
    Ok(())
}
