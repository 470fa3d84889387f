//! The stacks of a compiled program, without the frames that are the same wherever it is stuck.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use framehop::{CacheNative, FrameAddress, MayAllocateDuringUnwind, Unwinder, UnwinderNative};
use proc_maps::MapRange;
use rankwise_proto::messages::stack::{Frame, ThreadStack};
use rustix::process::Pid;

use super::image::Images;
use super::trace::{self, Sample};
use crate::os::tree;

/// Each thread that is stuck in the kernel is waited for, and other ranks have yet to be read.
const OTHER_THREADS_TIMEOUT: Duration = Duration::from_secs(5);

/// It bounds the walk of a damaged stack.
const DEEPEST: usize = 4096;

/// Crates whose names begin so carry a worker's code, and are not the user's.
const RUNTIME: [&str; 17] = [
    "alloc::",
    "core::",
    "futures",
    "mio",
    "parking_lot",
    "rankwise::",
    "rankwise-0",
    "rankwise-transport",
    "rankwise-worker",
    "rankwise_core::",
    "rankwise_proto::",
    "rankwise_transport::",
    "rankwise_worker::",
    "rustix",
    "std::",
    "tokio-1",
    "tokio::",
];

/// Further out than this, a worker's main thread has only the way from `main` to it.
const MAIN_LOOP: &str = "rankwise_worker::serve::main_loop::";

pub(super) fn read(pid: Pid, memory: &File, images: &mut Images) -> io::Result<Vec<ThreadStack>> {
    let mut walker = Walker {
        pid,
        memory,
        mappings: proc_maps::get_process_maps(pid.as_raw_pid())?,
        images,
        unwinder: UnwinderNative::new(),
        cache: CacheNative::new(),
        added: HashSet::new(),
    };
    let (program, began) = (tree::name(pid).unwrap_or_default(), Instant::now());
    let mut threads = vec![(program.clone(), walker.frames_of(pid)?)];
    let others = tree::threads(pid).into_iter().filter(|&thread| thread != pid);
    for thread in others.take_while(|_| began.elapsed() < OTHER_THREADS_TIMEOUT) {
        if let Some(name) =
            tree::name(thread).filter(|name| *name == program || !name.starts_with("rankwise-"))
            && let Ok(frames) = walker.frames_of(thread)
        {
            threads.push((name, frames));
        }
    }
    // Under a test harness, the process's first thread only waits for the worker's main thread.
    let serves =
        |(_, frames): &(String, Vec<Frame>)| frames.iter().any(|frame| frame.function.starts_with(MAIN_LOOP));
    if let Some(main @ 1..) = threads.iter().position(serves) {
        threads[0] = threads.remove(main);
    }
    let stack =
        |(at, (name, frames))| ThreadStack { thread: (at > 0).then_some(name), frames: essentials(frames) };
    Ok(threads.into_iter().enumerate().map(stack).collect())
}

struct Walker<'a> {
    pid: Pid,
    memory: &'a File,
    mappings: Vec<MapRange>,
    images: &'a mut Images,
    unwinder: UnwinderNative<Rc<[u8]>, MayAllocateDuringUnwind>,
    cache: CacheNative<MayAllocateDuringUnwind>,
    /// The starts of the mappings that the unwinder has.
    added: HashSet<usize>,
}

impl Walker<'_> {
    fn frames_of(&mut self, thread: Pid) -> io::Result<Vec<Frame>> {
        if let Some(sample) = trace::sample(thread, self.memory)? {
            return Ok(self.walk(sample));
        }
        let place = std::fs::read_to_string(format!("/proc/{thread}/wchan"))?;
        Ok(vec![Frame {
            function: format!("the kernel, which does not come back from `{place}`"),
            source: None,
        }])
    }

    fn walk(&mut self, sample: Sample) -> Vec<Frame> {
        let (mut address, mut registers) =
            (FrameAddress::from_instruction_pointer(sample.instruction), sample.registers);
        let mut frames = Vec::new();
        while frames.len() < DEEPEST {
            let unknown = || vec![Frame { function: "unknown code".to_owned(), source: None }];
            frames.extend(self.frames_at(address.address_for_lookup()).unwrap_or_else(unknown));
            let mut read = |at| sample.word_at(at).ok_or(());
            let caller = self.unwinder.unwind_frame(address, &mut registers, &mut self.cache, &mut read);
            let Some(caller) = caller.ok().flatten().and_then(FrameAddress::from_return_address) else {
                break;
            };
            address = caller;
        }
        frames
    }

    /// A program maps gigabytes of libraries, so each is loaded only when a stack leads into it.
    fn frames_at(&mut self, address: u64) -> Option<Vec<Frame>> {
        let has_it = |mapping: &&MapRange| {
            (mapping.start()..mapping.start() + mapping.size()).contains(&(address as usize))
        };
        let mapping = self.mappings.iter().find(has_it).filter(|mapping| mapping.is_exec())?;
        let image = self.images.of(self.pid, self.memory, mapping)?;
        let own = image.own_address(mapping, address)?;
        if self.added.insert(mapping.start()) {
            self.unwinder.add_module(image.module(mapping, address.wrapping_sub(own)));
        }
        Some(image.frames(own))
    }
}

fn is_of_runtime(Frame { function, source }: &Frame) -> bool {
    let is_named = |name: &str| RUNTIME.iter().any(|prefix| name.starts_with(prefix));
    // An inlined function may have no path in its name.
    let is_its_file = |(file, _): &(String, u32)| {
        let of_workspace = env!("CARGO_MANIFEST_DIR")
            .strip_suffix("orchestrator/node")
            .and_then(|root| file.strip_prefix(root));
        let of_registry = file.split_once("/registry/src/").and_then(|(_, rest)| rest.split('/').nth(1));
        file.starts_with("/rustc/")
            || of_workspace
                .is_some_and(|file| file.starts_with("worker/") || file.starts_with("orchestrator/"))
            || of_registry.is_some_and(is_named)
    };
    let is_glue = function.contains("<impl rankwise_worker::registry::");
    is_glue || is_named(function.trim_start_matches(['<', '&'])) || source.as_ref().is_some_and(is_its_file)
}

/// The user's frames, and what the innermost of them has called. Ranks in one barrier differ in the rest.
fn essentials(mut frames: Vec<Frame>) -> Vec<Frame> {
    if !frames.iter().any(is_of_runtime) {
        return frames;
    }
    if let Some(main_loop) = frames.iter().position(|frame| frame.function.starts_with(MAIN_LOOP)) {
        frames.truncate(main_loop);
    }
    let is_users = |frame: &Frame| {
        let is_rust = frame.function.contains("::")
            || frame.source.as_ref().is_some_and(|(file, _)| file.ends_with(".rs"));
        is_rust && !is_of_runtime(frame)
    };
    let Some(innermost) = frames.iter().position(is_users) else { return Vec::new() };
    let called =
        innermost.checked_sub(1).map(|at| Frame { function: frames[at].function.clone(), source: None });
    called.into_iter().chain(frames.iter().filter(|frame| is_users(frame)).cloned()).collect()
}
