//! The processes below this one, found through /proc.

use std::fs;
use std::sync::LazyLock;

use rankwise_core::node::StopSignal;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus};

fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse::<i32>().ok().filter(|pid| *pid > 0)?)
}

/// The fields of `stat` after the name, which may hold anything: the state, the parent, and so on.
fn stat_field(pid: Pid, index: usize) -> Option<String> {
    let stat = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    stat.rsplit_once(')')?.1.split_whitespace().nth(index).map(str::to_owned)
}

pub fn is_stopped(pid: Pid) -> bool {
    // An agent pauses a rank for a moment to read its stack.
    let is_own = |tracer: Pid| fs::exists(format!("/proc/self/task/{tracer}")).unwrap_or(false);
    match stat_field(pid, 0).as_deref() {
        Some("t") => tracer(pid).is_some_and(|tracer| !is_own(tracer)),
        state => state == Some("T"),
    }
}

/// As `ps` shows it.
pub fn name(pid: Pid) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/comm")).ok()?).trim_end().to_owned())
}

fn status_field(pid: Pid, name: &str) -> Option<String> {
    let status = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
    Some(status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?.trim().to_owned())
}

/// The debugger that is attached to it.
pub fn tracer(pid: Pid) -> Option<Pid> {
    parse_pid(&status_field(pid, "TracerPid")?)
}

pub fn ignores(pid: Pid, signal: i32) -> bool {
    let ignored = status_field(pid, "SigIgn").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    ignored.is_some_and(|mask| mask.unbounded_shr(signal.cast_unsigned().wrapping_sub(1)) & 1 == 1)
}

pub fn threads(pid: Pid) -> Vec<Pid> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten();
    entries.filter_map(|entry| parse_pid(entry.ok()?.file_name().to_str()?)).collect()
}

/// In bytes.
pub fn resident_memory(pid: Pid) -> u64 {
    stat_field(pid, 21).and_then(|pages| pages.parse::<u64>().ok()).unwrap_or(0)
        * rustix::param::page_size() as u64
}

/// A way to find children: the kernel's own lists, or where it has none, one reading of every process.
pub struct ProcessTree(Option<Vec<(Pid, Pid)>>);

impl ProcessTree {
    pub fn look() -> Self {
        static HAS_LISTS: LazyLock<bool> =
            LazyLock::new(|| fs::exists("/proc/thread-self/children").unwrap_or(false));
        if *HAS_LISTS { Self(None) } else { Self::by_scanning() }
    }

    fn by_scanning() -> Self {
        let pids = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .filter_map(|entry| parse_pid(entry.ok()?.file_name().to_str()?));
        Self(Some(pids.filter_map(|pid| Some((parse_pid(&stat_field(pid, 1)?)?, pid))).collect()))
    }

    pub fn children(&self, parent: Pid) -> Vec<Pid> {
        if let Some(pairs) = &self.0 {
            return pairs.iter().filter(|(of, _)| *of == parent).map(|(_, child)| *child).collect();
        }
        let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        let lists: Vec<String> =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
        lists.iter().flat_map(|list| list.split_whitespace()).filter_map(parse_pid).collect()
    }

    pub fn with_descendants(&self, mut roots: Vec<Pid>) -> Vec<Pid> {
        let mut next = 0;
        while let Some(&pid) = roots.get(next) {
            roots.extend(self.children(pid));
            next += 1;
        }
        roots
    }

    /// Signals `roots` and all their descendants.
    pub fn signal(&self, roots: Vec<Pid>, stop: StopSignal) {
        for pid in self.with_descendants(roots) {
            signal(pid, if stop == StopSignal::Term { libc::SIGTERM } else { libc::SIGKILL });
        }
    }
}

/// A frozen process is thawed, so that it can act on the signal.
pub fn signal(pid: Pid, number: i32) {
    for signal in Signal::from_named_raw(number).into_iter().chain([Signal::CONT]) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// Reaps every child that has ended. Returns them, and whether any child is left.
pub fn reap() -> (Vec<(Pid, WaitStatus)>, bool) {
    let mut ended = Vec::new();
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            // It is paused for a look at its stack.
            Ok(Some((_, status))) if status.stopped() => {}
            Ok(Some(child)) => ended.push(child),
            Ok(None) => return (ended, true),
            Err(Errno::INTR) => {}
            Err(_) => return (ended, false),
        }
    }
}

/// From now on, orphans among this process's descendants become its children, not init's.
pub fn adopt_orphans() -> std::io::Result<()> {
    Ok(rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_looking_find_a_child() {
        let mut child =
            std::process::Command::new("cat").stdin(std::process::Stdio::piped()).spawn().unwrap();
        for family in [ProcessTree::look(), ProcessTree::by_scanning()] {
            assert!(family.children(rustix::process::getpid()).contains(&Pid::from_child(&child)));
        }
        drop(child.stdin.take());
        child.wait().unwrap();
    }
}
