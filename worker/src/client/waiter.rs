//! Which of a rank's running calls a thread makes a call for, or waits for one in.
//!
//! The driver cancels a call with its parent, and follows the waits in its search for circles.

use std::cell::Cell;
use std::pin::Pin;

use rankwise_proto::ids::CallId;
use rankwise_transport::runtime::block_thread_on;

use crate::context::Context;
use crate::running_call;

#[derive(Clone, Copy, Default)]
struct ThreadState {
    /// For a thread that runs a function's code in the main thread's place.
    call: Option<CallId>,
    is_blocking: bool,
    /// Whether the rank's concurrent functions run on it, although it is not the main thread.
    is_shared: bool,
}

thread_local! {
    static THREAD: Cell<ThreadState> = const { Cell::new(ThreadState { call: None, is_blocking: false, is_shared: false }) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Waiter {
    pub call: CallId,
    pub blocks_rank: bool,
}

/// `None` on a thread of the user's own, and outside a worker.
pub(super) fn current() -> Option<Waiter> {
    let ThreadState { call, is_blocking, is_shared } = THREAD.get();
    match running_call::get() {
        Some(running) => Some(Waiter { call: running.call, blocks_rank: is_blocking }),
        None => call.map(|call| Waiter { call, blocks_rank: is_blocking && is_shared }),
    }
}

/// Puts the thread back as it was.
#[must_use]
pub struct Restore(ThreadState);

impl Drop for Restore {
    fn drop(&mut self) {
        THREAD.set(self.0);
    }
}

/// Until the guard is dropped, this thread acts for the call of `context`.
pub fn act_for(context: &Context) -> Restore {
    Restore(THREAD.replace(ThreadState { call: context.0.call(), ..THREAD.get() }))
}

/// Until the guard is dropped, nothing else runs on this thread while it waits.
pub fn block() -> Restore {
    Restore(THREAD.replace(ThreadState { is_blocking: true, ..THREAD.get() }))
}

/// Says that the rank's concurrent functions run on this thread.
pub fn share_thread() {
    THREAD.set(ThreadState { is_shared: true, ..THREAD.get() });
}

/// Blocks this thread until one of the framework's futures has ended.
pub fn block_on(work: Pin<&mut dyn Future<Output = ()>>) {
    let _blocking = block();
    block_thread_on(work);
}
