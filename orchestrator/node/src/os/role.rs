//! How one executable becomes a driver, a keeper, an agent or a worker.
//!
//! The role is the process's first argument, its name. Unlike a variable, that is not inherited, so a
//! program that a worker starts is a program of its own. Instructions follow on the standard input.
//!
//! Python finds its environment from that argument, so there the role is in the code that it is told to run.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::program::{EntryPoint, Interpreter};
use rankwise_proto::version::Version;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Keeper,
    Agent,
    Worker,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Keeper => "rankwise::keeper",
            Self::Agent => "rankwise::agent",
            Self::Worker => "rankwise::worker",
        }
    }

    /// Takes a keeper or an agent, and all below it, off the terminal, so that none is stopped for reading or writing
    /// there.
    ///
    /// `setsid` would do that too, but Linux may schedule each session as a group. That undoes the user's `nice`, and
    /// on shared cores it doubles the time of a call to many ranks.
    #[allow(unsafe_code)]
    pub fn leave_terminal(self) {
        if self != Self::Worker
            && let Ok(terminal) = File::open("/dev/tty")
        {
            // SAFETY: this request takes no argument.
            unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
        }
    }

    pub fn of_this_process() -> Option<Self> {
        Self::named(std::env::args_os().next()?.to_str()?.split(' ').next()?)
    }

    pub fn named(name: &str) -> Option<Self> {
        [Self::Keeper, Self::Agent, Self::Worker].into_iter().find(|role| role.name() == name)
    }
}

static ENTRY: OnceLock<EntryPoint> = OnceLock::new();

/// Works even after the file is rebuilt or deleted.
pub const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// The Python that this process runs in.
pub fn own_interpreter() -> Option<&'static Interpreter> {
    ENTRY.get()?.interpreter()
}

/// What runs `entry` on this machine, unless that is a program from elsewhere.
pub fn executable_of(entry: &EntryPoint) -> &Path {
    entry.interpreter().map_or(Path::new(OWN_EXECUTABLE), |interpreter| Path::new(&interpreter.executable))
}

/// The file name of this executable or script, for titles and messages.
pub fn program_name() -> String {
    let path = match own_interpreter() {
        Some(interpreter) => interpreter.args.first().map(PathBuf::from),
        None => std::env::current_exe().ok(),
    };
    let path = path.unwrap_or_default();
    path.file_name().unwrap_or(OsStr::new("rankwise")).to_string_lossy().into_owned()
}

pub fn own_entry() -> Result<&'static EntryPoint, Error> {
    let fix = "this program cannot start workers, because it never called `rankwise::init()`; mark `main` with \
               `#[rankwise::main]` or a test with `#[rankwise::test]`, or call `rankwise::init()` first in `main`";
    ENTRY.get().ok_or_else(|| error(ErrorKind::Config, fix))
}

fn python_command(python: &Path, role: Role, label: &str) -> Command {
    let mut command = Command::new(python);
    // `-X` takes any text, and `ps` shows it.
    command.args(["-X", &format!("{} {label}", role.name())]);
    command
}

/// Also gives the socket on which the process expects its instructions.
fn with_socket(mut command: Command) -> io::Result<(Command, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    // Ctrl-C then reaches only the process that the user started.
    command.process_group(0);
    // The harness's own chatter goes nowhere. A worker gets its real output with its instructions.
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
    Ok((command, ours))
}

/// As [`role_command`], for a worker in `python`. That is the interpreter of a Python `driver`, or else has a copy of
/// the package.
pub fn python_worker_command(
    driver: Option<&Interpreter>,
    python: &Path,
    label: &str,
) -> io::Result<(Command, UnixStream)> {
    let mut command = python_command(python, Role::Worker, label);
    let version = driver.map_or("", |driver| &driver.version);
    let same = driver.filter(|driver| python == driver.executable);
    let folder = same.and_then(|driver| Path::new(&driver.package).parent());
    command.args(["-u", "-c", include_str!("boot_worker.py"), version]);
    command.arg(Version::ours().to_string()).arg(folder.unwrap_or(Path::new("")));
    with_socket(command)
}

/// A command for `role`, and the socket on which it expects its instructions. In Python, it is a keeper or an agent.
pub fn role_command(
    entry: &EntryPoint,
    executable: &Path,
    role: Role,
    label: &str,
) -> io::Result<(Command, UnixStream)> {
    if let Some(driver) = entry.interpreter() {
        // These need only the extension, and start sooner without the rest.
        let code =
            "import sys; sys.path.insert(0, sys.argv[1]); import _native; _native.run_daemon(*sys.argv[1:])";
        let mut command = python_command(executable, role, label);
        command
            .args(["-P", "-S", "-c", code])
            .arg(&driver.package)
            .arg(executable)
            .arg(role.name())
            .arg(program_name());
        return with_socket(command);
    }
    let mut command = Command::new(executable);
    command.arg0(format!("{} {label}", role.name()));
    if let EntryPoint::Test(name) = entry {
        command.args([name, "--exact", "--include-ignored", "--nocapture", "--quiet", "--test-threads=1"]);
    }
    with_socket(command)
}

/// True the first time.
pub fn set_own_entry(entry: EntryPoint) -> bool {
    ENTRY.set(entry).is_ok()
}
