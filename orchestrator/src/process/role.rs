//! How one executable becomes a driver, a keeper, an agent or a worker.
//!
//! The role is the process's first argument, its name. Unlike a variable, that is not inherited, so a
//! program that a worker starts is a program of its own. Instructions follow on the standard input.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use rankwise_worker::error::error;
use rankwise_worker::handover;
use rankwise_worker::lane::LaneEnd;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Keeper,
    Agent,
    Worker,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Keeper => "rankwise::keeper",
            Self::Agent => "rankwise::agent",
            Self::Worker => "rankwise::worker",
        }
    }

    fn of_this_process() -> Option<Self> {
        let title = std::env::args_os().next()?.into_string().ok()?;
        [Self::Keeper, Self::Agent, Self::Worker]
            .into_iter()
            .find(|role| title.split(' ').next() == Some(role.name()))
    }
}

/// How to reach `init` in an executable.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Entry {
    Main,
    /// Through the test harness, by running the test of this name.
    Test(String),
}

static ENTRY: OnceLock<Entry> = OnceLock::new();

/// Works even after the file is rebuilt or deleted.
pub(crate) const OWN_EXECUTABLE: &str = "/proc/self/exe";

impl Entry {
    pub fn own() -> Result<&'static Self, Error> {
        let fix = "this program cannot start workers, because it never called `rankwise::init()`; mark `main` with \
                   `#[rankwise::main]` or a test with `#[rankwise::test]`, or call `rankwise::init()` first in `main`";
        ENTRY.get().ok_or_else(|| error(ErrorKind::Config, fix))
    }

    /// A command for `role`, and the socket on which it expects its instructions.
    pub fn command(&self, executable: &Path, role: Role, label: &str) -> io::Result<(Command, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(executable);
        // A process group of its own keeps the terminal's Ctrl-C for the driver, which ends the rest in order.
        command.arg0(format!("{} {label}", role.name())).process_group(0);
        // The harness's own chatter goes nowhere. A worker gets its real output with its instructions.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        if let Self::Test(name) = self {
            command.args([
                name,
                "--exact",
                "--include-ignored",
                "--nocapture",
                "--quiet",
                "--test-threads=1",
            ]);
        }
        Ok((command, ours))
    }
}

/// The file name of this executable, for titles and messages.
pub(crate) fn program_name() -> String {
    let path = std::env::current_exe().unwrap_or_else(|_| PathBuf::from("rankwise"));
    path.file_name().unwrap_or(OsStr::new("rankwise")).to_string_lossy().into_owned()
}

/// The instructions, their descriptors, and the socket to the parent.
fn instructions<T: DeserializeOwned>() -> io::Result<(T, Vec<OwnedFd>, UnixStream)> {
    let parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let (message, descriptors) = handover::receive(&parent)?;
    Ok((message, descriptors, parent))
}

fn play(role: Role) -> io::Result<i32> {
    // Started through /proc/self/exe, the process would be listed as `exe`.
    let _ = std::ffi::CString::new(program_name()).map(|name| rustix::thread::set_name(&name));
    match role {
        Role::Keeper => instructions().and_then(|(spec, _, parent)| super::keeper::keep(&spec, Some(parent))),
        Role::Agent => instructions().and_then(|(spec, _, keeper)| crate::agent::run(spec, keeper)),
        Role::Worker => {
            let (identity, descriptors, agent) = instructions()?;
            let mut descriptors = descriptors.into_iter();
            let lane = LaneEnd::from_descriptors(&mut descriptors)?;
            io::stdout().flush()?;
            descriptors.try_for_each(rustix::stdio::dup2_stdout)?;
            rankwise_worker::process::serve(identity, lane, agent).map(|()| 0)
        }
    }
}

/// Returns only in a process that the user started. True the first time.
pub(crate) fn assume(entry: Entry) -> bool {
    let is_first = ENTRY.set(entry).is_ok();
    let Some(role) = Role::of_this_process() else { return is_first };
    std::process::exit(play(role).unwrap_or_else(|cause| {
        // A parent that went away has its own reasons, and has given them.
        if !matches!(
            cause.kind(),
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe
        ) {
            let _ = writeln!(io::stderr(), "{}: {cause}", role.name());
        }
        1
    }))
}
