//! The `rankwise` command. Exit statuses are chosen here.

mod launch;
mod plan;
mod standing;
mod status;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use rankwise_worker::error::error;

use crate::process::role::{self, Entry};
use crate::{Error, ErrorKind};

/// Plans, starts and inspects Rankwise jobs
#[derive(Parser)]
#[command(name = "rankwise", version)]
enum Command {
    /// Show where each rank of a config would run, without starting or probing anything
    Plan(plan::Options),
    /// Run one program as one job on several machines, over ssh
    Launch(launch::Options),
    /// Start a standing cluster, with this machine as its first node
    Head(standing::HeadOptions),
    /// Add this machine to a standing cluster
    Join(standing::JoinOptions),
    /// Show a standing cluster's nodes, devices and jobs
    Status(status::Options),
}

/// Runs the command line.
pub fn main() -> ExitCode {
    role::assume(Entry::Main);
    let outcome = match Command::parse() {
        Command::Plan(options) => plan::run(&options).map(|()| 0),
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
