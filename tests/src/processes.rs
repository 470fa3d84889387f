//! Looks at processes through /proc.

use std::fs;

use rustix::process::{Pid, Signal};

/// A number from /proc/PID/status, such as `VmHWM` in KiB.
pub fn status_field(pid: u32, name: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}

/// Whether the process exists, and is more than a zombie.
pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !status.contains("State:\tZ") && !status.contains("State:\tX"))
}

/// The live processes with `mark`, a `NAME=value`, in their environment.
pub fn marked(mark: &str) -> Vec<u32> {
    let pids = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let has_mark = |pid: &u32| {
        fs::read(format!("/proc/{pid}/environ"))
            .is_ok_and(|all| all.split(|&byte| byte == 0).any(|one| one == mark.as_bytes()))
    };
    pids.filter(has_mark).collect()
}

/// Signals a process that the test started. One that has gone already is no error.
pub fn signal(pid: u32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid.cast_signed()) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

/// What the process's descriptors lead to.
pub fn descriptors(pid: u32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten();
    entries.filter_map(|entry| Some(fs::read_link(entry.ok()?.path()).ok()?.display().to_string())).collect()
}

/// Whether a signal has stopped the process.
pub fn is_stopped(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|status| status.contains("State:\tT"))
}

/// The most memory that it has had.
pub fn peak_mib(pid: u32) -> f64 {
    status_field(pid, "VmHWM").unwrap() as f64 / 1024.0
}

/// The time that all threads of these processes have spent on a core.
pub fn cpu_time(pids: &[u32]) -> std::time::Duration {
    // The kernel adds to a running thread's time only now and then, and when that yields.
    std::thread::yield_now();
    let threads =
        pids.iter().flat_map(|pid| std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten());
    let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    stats.map(|stat| std::time::Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())).sum()
}

/// Its memory mappings, a line for each.
pub fn maps(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap()
}
