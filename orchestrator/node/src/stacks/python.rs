//! The stacks of a Python process, which py-spy reads from its memory without pausing it.

use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};
use rankwise_proto::messages::stack::{Frame, ThreadStack};
use rustix::process::Pid;

/// A stack that changes while it is read can be unreadable.
const TRIES: usize = 5;

/// Where a worker's coroutines run.
const EVENT_LOOP: &str = "rankwise-asyncio";

/// A library's thread whose innermost frame is one of these has nothing to do.
const IDLE: [(&str, &str); 3] =
    [("/threading.py", "wait"), ("/selectors.py", "select"), ("/futures/thread.py", "_worker")];

pub(super) fn read(pid: Pid) -> Result<Vec<ThreadStack>, String> {
    let config = Config { blocking: LockingStrategy::NonBlocking, ..Config::default() };
    let look = || PythonSpy::new(pid.as_raw_pid(), &config)?.get_stack_traces();
    let traces = (1..TRIES).fold(look(), |result, _| result.or_else(|_| look()));
    let traces = traces.map_err(|cause| format!("its Python cannot be read: {cause:#}"))?;
    let main_id = u64::from(pid.as_raw_pid().cast_unsigned());
    // Before Python 3.11 a thread's id is not known, and the main thread is the last.
    let main = traces
        .iter()
        .position(|trace| trace.os_thread_id == Some(main_id))
        .unwrap_or(traces.len().saturating_sub(1));
    let mut stacks: Vec<_> =
        traces.into_iter().enumerate().map(|(at, trace)| stack(trace, at == main)).collect();
    let is_busy_loop =
        |stack: &ThreadStack| stack.thread.as_deref() == Some(EVENT_LOOP) && !stack.frames.is_empty();
    if let Some(event_loop) = stacks.iter().position(is_busy_loop).filter(|_| stacks[main].frames.is_empty())
    {
        stacks[main].frames = std::mem::take(&mut stacks[event_loop].frames);
    }
    Ok(stacks)
}

/// Adds the stacks of a further process. If the first only waits for a child, that one's main thread counts instead.
pub(super) fn join(mut stacks: Vec<ThreadStack>, mut further: Vec<ThreadStack>) -> Vec<ThreadStack> {
    let is_in = |stack: &ThreadStack, depth, files: &[&str]| {
        let mut sources = stack.frames.iter().take(depth).flat_map(|frame| &frame.source);
        sources.any(|(file, _)| files.iter().any(|end| file.ends_with(end)))
    };
    let waits = ["/subprocess.py", "/multiprocessing/popen_fork.py", "/torch/multiprocessing/spawn.py"];
    if stacks.iter().any(|stack| stack.thread.is_none() && is_in(stack, 3, &waits)) {
        std::mem::swap(&mut stacks, &mut further);
    }
    further.retain(|stack| !is_in(stack, 1, &["/selectors.py"]));
    let rename = |stack: ThreadStack| {
        let thread = format!("{} of another process", stack.thread.as_deref().unwrap_or("MainThread"));
        ThreadStack { thread: Some(thread), ..stack }
    };
    stacks.extend(further.into_iter().map(rename));
    stacks
}

fn is_of_rankwise(frame: &py_spy::Frame) -> bool {
    frame
        .filename
        .rsplit_once('/')
        .is_some_and(|(folder, name)| folder.ends_with("/rankwise") && name.starts_with('_'))
}

fn stack(StackTrace { thread_name, mut frames, .. }: StackTrace, is_main: bool) -> ThreadStack {
    let is_in = |frame: &py_spy::Frame, (file, function): &(&str, &str)| {
        frame.filename.ends_with(file) && frame.name.ends_with(function)
    };
    let is_of_library =
        |frame: &py_spy::Frame| frame.filename.contains("/lib/python") || is_of_rankwise(frame);
    if !is_main
        && frames.iter().all(is_of_library)
        && frames.first().is_some_and(|frame| IDLE.iter().any(|idle| is_in(frame, idle)))
    {
        frames.clear();
    }
    // What leads up to the user's outermost frame is the same in every worker and every thread.
    if !is_main || frames.iter().any(is_of_rankwise) {
        let is_runtime =
            |file: &str| file.ends_with("/threading.py") || file.contains("/asyncio/") || file == "<string>";
        let outermost =
            frames.iter().rposition(|frame| !is_of_rankwise(frame) && !is_runtime(&frame.filename));
        frames.truncate(outermost.map_or(0, |at| at + 1));
    }
    let frame = |py_spy::Frame { name, filename, line, .. }| Frame {
        function: name,
        source: Some((filename, line.unsigned_abs())),
    };
    ThreadStack {
        thread: (!is_main).then(|| thread_name.unwrap_or_else(|| "unnamed".to_owned())),
        frames: frames.into_iter().map(frame).collect(),
    }
}
