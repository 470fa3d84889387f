//! Reads the stacks of ranks from outside their processes, so that it needs no help from a rank that is stuck.

mod image;
mod native;
mod python;
mod trace;

use std::fs::{self, File};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rankwise_proto::messages::stack::{Frame, Stack, ThreadStack};
use rustix::process::Pid;

use self::image::Images;
use crate::os::tree::{self, ProcessTree};

const MOST_THREADS: usize = 16;

/// A script may have dozens that load its data.
const MOST_PYTHONS: usize = 4;

/// Of a deeper stack, half as many are kept at each end.
const MOST_FRAMES: usize = 64;

/// These start a script and wait for it, so their own stack says nothing.
const WRAPPERS: [&str; 6] = ["bash", "busybox", "dash", "sh", "timeout", "zsh"];

/// What a rank runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum RankKind {
    RustWorker,
    PythonWorker,
    Script,
}

/// Keeps the programs that it has loaded, since ranks share them.
#[derive(Default)]
pub(crate) struct StackReader {
    images: Images,
}

impl StackReader {
    /// It blocks. The errors name no process, so that those of many ranks are said once.
    pub fn read(&mut self, rank: Pid, kind: RankKind) -> Vec<Stack> {
        let read = AssertUnwindSafe(|| match kind {
            RankKind::RustWorker => self.read_native(rank),
            RankKind::PythonWorker => read_python(rank),
            RankKind::Script => self.read_script(rank),
        });
        let mut stacks =
            match catch_unwind(read).unwrap_or_else(|_| Err("reading it has panicked".to_owned())) {
                Ok(stacks) => stacks,
                Err(why) => return vec![Stack::Unreadable(why)],
            };
        stacks.retain(|stack| stack.thread.is_none() || !stack.frames.is_empty());
        stacks.sort_by_key(|stack| stack.thread.is_some());
        stacks.truncate(MOST_THREADS);
        stacks.iter_mut().for_each(|stack| shorten(&mut stack.frames));
        stacks.into_iter().map(Stack::Read).collect()
    }

    fn read_native(&mut self, pid: Pid) -> Result<Vec<ThreadStack>, String> {
        native::read(pid, &open_memory(pid)?, &mut self.images).map_err(|cause| explain(pid, &cause))
    }

    /// Its Pythons, or if it has none, its first process that is no wrapper.
    fn read_script(&mut self, rank: Pid) -> Result<Vec<ThreadStack>, String> {
        let family = ProcessTree::look().with_descendants(vec![rank]);
        let names: Vec<_> = family.into_iter().map(|pid| (pid, executable_name(pid))).collect();
        let mut pythons = names.iter().filter(|(_, name)| name.starts_with("python")).take(MOST_PYTHONS);
        let Some((first, _)) = pythons.next() else {
            let program =
                names.iter().find(|(_, name)| !name.is_empty() && !WRAPPERS.contains(&name.as_str()));
            return self.read_native(program.map_or(rank, |(pid, _)| *pid));
        };
        let others = pythons.filter_map(|(pid, _)| read_python(*pid).ok());
        Ok(others.fold(read_python(*first)?, python::join))
    }
}

fn open_memory(pid: Pid) -> Result<File, String> {
    File::open(format!("/proc/{pid}/mem")).map_err(|cause| explain(pid, &cause))
}

fn read_python(pid: Pid) -> Result<Vec<ThreadStack>, String> {
    open_memory(pid).and_then(|_| python::read(pid))
}

fn shorten(frames: &mut Vec<Frame>) {
    if frames.len() > MOST_FRAMES {
        let gap = Frame { function: format!("… {} more frames", frames.len() - MOST_FRAMES), source: None };
        frames.splice(MOST_FRAMES / 2..frames.len() - MOST_FRAMES / 2, [gap]);
    }
}

fn executable_name(pid: Pid) -> String {
    let path = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Says which of the system's rules forbids the look, if one does.
fn explain(pid: Pid, cause: &io::Error) -> String {
    if cause.kind() != io::ErrorKind::PermissionDenied {
        return cause.to_string();
    }
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let why = match (tree::tracer(pid), scope.trim()) {
        (Some(tracer), _) => format!("process {tracer} is debugging it; detach that"),
        (_, scope @ ("2" | "3")) => format!("`kernel.yama.ptrace_scope` is {scope}; it must be 0 or 1"),
        _ => "it has changed its user or made itself not dumpable, or a security policy denies `ptrace`; \
              give the node CAP_SYS_PTRACE"
            .to_owned(),
    };
    format!("the system forbids a look into its process: {why}")
}
