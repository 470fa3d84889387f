//! Runs the simulator. Its last line sums up, and it exits with 1 on a violation or a panic.

use std::process::ExitCode;

use clap::Parser;
use rankwise_sim::Section;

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
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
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
