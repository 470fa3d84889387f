//! Runs the simulator. Its last line sums up, and it exits with 1 on a violation or a panic.

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use rankwise_proto::resources::{MAX_RANKS, Restart};
use rankwise_sim::{Counts, Section};

/// Drives Rankwise's decisions through seeded faults on a simulated clock, and checks its promises.
#[derive(Parser)]
struct Arguments {
    /// Run episodes until this many faults have hit something.
    #[arg(long, default_value_t = 100_000)]
    faults: u64,
    /// The same seed gives the same run.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Replay one episode, by the seed that its failure gave, and print every event.
    #[arg(long, value_name = "SEED", conflicts_with_all = ["faults", "seed"])]
    episode: Option<u64>,
    /// Take one job of this many ranks through start, calls, a lost node and a restart, and count what each takes.
    #[arg(long, conflicts_with_all = ["faults", "seed", "episode"], value_parser = clap::value_parser!(u32).range(1..=MAX_RANKS as i64))]
    ranks: Option<u32>,
    /// Each rank is a replica, which restarts by itself.
    #[arg(long, requires = "ranks")]
    replicas: bool,
}

fn count_at_scale(ranks: usize, restart: Restart) {
    println!(
        "{:18}{:>12}{:>18}{:>12}{:>12}{:>8}",
        "phase", "messages", "of the driver's", "work", "most peers", "ms"
    );
    let mut start = Instant::now();
    rankwise_sim::run_at_scale(
        ranks,
        restart,
        |phase, Counts { messages, driver_messages, work, most_peers }| {
            let millis = std::mem::replace(&mut start, Instant::now()).elapsed().as_millis();
            println!("{phase:18}{messages:>12}{driver_messages:>18}{work:>12}{most_peers:>12}{millis:>8}");
        },
    );
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Some(ranks) = arguments.ranks {
        count_at_scale(ranks as usize, if arguments.replicas { Restart::Replica } else { Restart::Group });
        return ExitCode::SUCCESS;
    }
    let outcome = match arguments.episode {
        Some(seed) => rankwise_sim::replay(seed),
        None => rankwise_sim::run(arguments.faults, arguments.seed),
    };
    match outcome {
        Ok(tally) => {
            println!("faults by phase: {}", tally.list(Section::Phase));
            println!("calls by kind: {}", tally.list(Section::Call));
            println!("resizes: {}", tally.list(Section::Resize));
            println!("clients' calls: {}", tally.list(Section::Client));
            println!("circles: {}", tally.list(Section::Circle));
            println!("reached: {}", tally.list(Section::Reached));
            println!("ok: {tally}");
            ExitCode::SUCCESS
        }
        Err(failure) => {
            println!("{failure}");
            ExitCode::FAILURE
        }
    }
}
