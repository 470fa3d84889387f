//! Which context has which queue, and what becomes of it when a call or an object ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::CallId;
use rankwise_proto::messages::peer::Sequence;

use super::library::Library;
use super::pool;
use super::queue::Queue;
use super::tree::Tree;
use super::watchdog::WatchedQueue;
use crate::running_call::{self, RunningCall};

/// A queue, for as long as one sequence has it.
pub(super) struct Assigned {
    sequence: Sequence,
    pub queue: WatchedQueue,
    /// The call that must not reply before the queue's stream-ordered operations are confirmed.
    unconfirmed_in: Mutex<Option<CallId>>,
    /// Whether the user's code has been given the queue's failure.
    is_failure_seen: AtomicBool,
}

impl Assigned {
    /// Call it with every outcome that the user's code gets.
    pub fn note_outcome(&self, outcome: Result<(), Error>) -> Result<(), Error> {
        if outcome.is_err() && self.queue.has_failed() {
            self.is_failure_seen.store(true, Ordering::Relaxed);
        }
        outcome
    }

    /// Call it before each stream-ordered operation.
    pub fn note_unconfirmed(&self) {
        *self.unconfirmed_in.lock() = match self.sequence {
            Sequence::Call(call) => Some(call),
            Sequence::Object(_) => running_call::get().map(|running| running.call),
            Sequence::Drop(_) => None,
        };
    }

    fn synchronize(&self) -> Result<(), Error> {
        *self.unconfirmed_in.lock() = None;
        self.note_outcome(self.queue.synchronize())
    }
}

static ASSIGNED: Mutex<Vec<Arc<Assigned>>> = Mutex::new(Vec::new());

/// Kept for the next call, with their streams and threads.
static SPARE: Mutex<Vec<WatchedQueue>> = Mutex::new(Vec::new());

/// So that a process which never uses NCCL pays one load for each call.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// The queue of the tree's sequence on this GPU.
pub(super) fn get(library: &'static Library, tree: &Tree, device: usize) -> Result<Arc<Assigned>, Error> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    IS_USED.store(true, Ordering::Relaxed);
    let mut assigned = ASSIGNED.lock();
    let is_own = |one: &Assigned| one.sequence == tree.sequence && one.queue.device() == device;
    for other in assigned.iter().filter(|one| !is_own(one) && one.queue.has_open_batch()) {
        if other.sequence == tree.sequence {
            let problem = format!(
                "the stream is on GPU {device}, while stream-ordered operations on GPU {} have not been \
                 synchronized; use one GPU, or call `synchronize` first",
                other.queue.device()
            );
            return Err(error(ErrorKind::Argument, problem));
        }
        if !HAS_WARNED.swap(true, Ordering::Relaxed) {
            tree.fabric.warn(
                "uses NCCL in two calls or threads at once, which can deadlock, since NCCL needs one order on all \
                 ranks; use it from one at a time"
                    .to_owned(),
            );
        }
    }
    if let Some(own) = assigned.iter().find(|one| is_own(one)) {
        return Ok(own.clone());
    }
    // A context whose sequence is over must not be given a queue, for nobody would take it back.
    tree.fabric.check_own(tree.sequence)?;
    let spare = SPARE.lock().extract_if(.., |queue| queue.device() == device).next();
    let queue = match spare {
        Some(queue) => queue,
        None => {
            let queue = Queue::new(library, device);
            let queue = queue.map_err(|cause| tree.blame_self(&format!("failed in CUDA: {cause}")))?;
            WatchedQueue::start(queue)
                .map_err(|cause| tree.blame_self(&format!("cannot start NCCL's watchdog: {cause}")))?
        }
    };
    let own = Arc::new(Assigned {
        sequence: tree.sequence,
        queue,
        unconfirmed_in: Mutex::default(),
        is_failure_seen: false.into(),
    });
    assigned.push(own.clone());
    Ok(own)
}

fn assigned(is_chosen: impl Fn(&Assigned) -> bool) -> Vec<Arc<Assigned>> {
    if !IS_USED.load(Ordering::Relaxed) {
        return Vec::new();
    }
    ASSIGNED.lock().iter().filter(|one| is_chosen(one)).cloned().collect()
}

/// Waits until the sequence's stream-ordered operations are complete on all their ranks.
pub(crate) fn synchronize(sequence: Sequence) -> Result<(), Error> {
    let is_meant = |one: &Assigned| match (sequence, running_call::get()) {
        // What a call does with an object's context is the call's.
        (Sequence::Object(_), Some(RunningCall { call, .. })) => {
            one.sequence == Sequence::Call(call) || *one.unconfirmed_in.lock() == Some(call)
        }
        _ => one.sequence == sequence,
    };
    assigned(is_meant).iter().try_for_each(|own| own.synchronize())
}

/// Call it before a result leaves this rank. It synchronizes what the call has left in flight, in any context.
///
/// # Errors
/// With a failure that the user's code has not been given.
pub(crate) fn complete(call: CallId) -> Result<(), Error> {
    let is_owed = |one: &Assigned| {
        *one.unconfirmed_in.lock() == Some(call) && !one.is_failure_seen.load(Ordering::Relaxed)
    };
    assigned(is_owed).iter().try_for_each(|one| one.synchronize())
}

/// Call it once the sequence is over. It aborts what is still in flight, and frees an object's communicators.
pub(crate) fn release(sequence: Sequence) {
    if !IS_USED.load(Ordering::Relaxed) {
        return;
    }
    let ended: Vec<_> = ASSIGNED.lock().extract_if(.., |one| one.sequence == sequence).collect();
    for one in ended {
        if one.queue.has_open_batch() {
            one.queue.fail(error(
                ErrorKind::Collective,
                "its call or object ended with NCCL operations in flight",
            ));
        }
        // A thread of the user's may still have it.
        if let Some(Assigned { queue, .. }) = Arc::into_inner(one).filter(|one| !one.queue.has_failed()) {
            SPARE.lock().push(queue);
        }
    }
    if let Sequence::Object(object) | Sequence::Drop(object) = sequence {
        pool::discard(|key| key.owner == Some(object));
    }
}

/// Frees all communicators, before the process exits.
pub(crate) fn shut_down() {
    pool::discard(|_| true);
}
