//! The `rankwise` command. Exit statuses are chosen here.

mod dashboard;
mod doctor;
mod launch;
mod logs;
mod overview;
mod plan;
mod run;
mod standing;
mod status;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rankwise_worker::error::error;

use crate::process::role::{self, Entry};
use crate::{Error, ErrorKind};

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
    /// Show the output of a run's ranks on this machine
    Logs(logs::Options),
    /// Check this machine's devices, libraries, limits and network
    Doctor(doctor::Options),
    /// Serve a read-only page and Prometheus metrics of the running jobs
    Dashboard(dashboard::Options),
    /// Print a shell's completions for this command
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line.
pub fn main() -> ExitCode {
    role::assume(Entry::Main);
    let outcome = match Command::parse() {
        Command::Plan(options) => plan::run(&options).map(|()| 0),
        Command::Run(options) => run::run(*options),
        Command::Logs(options) => logs::run(&options).map(|()| 0),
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
    };
    ExitCode::from(outcome.map(|status| status as u8).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error}");
        if matches!(error.kind(), ErrorKind::Config | ErrorKind::Placement) { 2 } else { 1 }
    }))
}

fn system(cause: io::Error) -> Error {
    error(ErrorKind::Spawn, cause.to_string())
}

/// A reader that stops early, like `head`, is no error.
fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(system(cause)),
        _ => Ok(()),
    }
}

fn print_json(value: &impl serde::Serialize) -> Result<(), Error> {
    print(|out| serde_json::to_writer(&mut *out, value).map_err(io::Error::from).and_then(|()| writeln!(out)))
}
