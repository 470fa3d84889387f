//! The command line. Exit statuses are chosen here.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rankwise_proto::error::ErrorKind;
use rankwise_proto::program::EntryPoint;

use super::output::print;
use super::{checkpoints, dashboard, doctor, launch, logs, plan, run, stack, standing, status};
use crate::boot;

/// Plans, starts and inspects Rankwise jobs
#[derive(Parser)]
#[command(name = "rankwise", version)]
enum Command {
    /// Show where each rank of a config would run, without starting or probing anything
    Plan(plan::Options),
    /// Run a script on many ranks, in place of torchrun
    Run(Box<run::Options>),
    /// Run one program as one job on several machines, over ssh
    Launch(launch::Options),
    /// Start a standing cluster, with this machine as its first node
    Head(standing::HeadOptions),
    /// Add this machine to a standing cluster
    Join(standing::JoinOptions),
    /// Show the running jobs: their nodes, their devices, and what each rank is doing
    Status(status::Options),
    /// Show where each rank is: equal stacks once, and the rarest first
    Stack(stack::Options),
    /// Show the output of a run's ranks, on this machine or on all nodes
    Logs(logs::Options),
    /// List the checkpoints in a folder, and check every file of each
    Checkpoints(checkpoints::Options),
    /// Check this machine's devices, libraries, limits and network
    Doctor(doctor::Options),
    /// Serve a read-only page and Prometheus metrics of the running jobs
    Dashboard(dashboard::Options),
    /// Print a shell's completions for this command
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line.
pub fn main() -> ExitCode {
    boot::assume_role(EntryPoint::Main);
    ExitCode::from(run_command(std::env::args_os().collect()))
}

/// Gives the exit status. The first of `args` is the command's name.
pub fn run_command(args: Vec<OsString>) -> u8 {
    let outcome = run::spell_out(args).and_then(|args| match Command::parse_from(args) {
        Command::Plan(options) => plan::run(&options).map(|()| 0),
        Command::Run(options) => run::run(*options),
        Command::Logs(options) => logs::run(&options).map(|()| 0),
        Command::Checkpoints(options) => checkpoints::run(&options),
        Command::Doctor(options) => doctor::run(options),
        Command::Dashboard(options) => dashboard::run(options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "rankwise", &mut script);
            print(|out| out.write_all(&script)).map(|()| 0)
        }
        Command::Launch(options) => launch::run(options),
        Command::Head(options) => standing::head(options),
        Command::Join(options) => standing::join(options),
        Command::Status(options) => status::run(options).map(|()| 0),
        Command::Stack(options) => stack::run(options).map(|()| 0),
    });
    outcome.map(|status| status as u8).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error}");
        if matches!(error.kind(), ErrorKind::Config | ErrorKind::Placement) { 2 } else { 1 }
    })
}
