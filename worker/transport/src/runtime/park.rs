//! Waits for one of the framework's futures in blocking code, inside a runtime or outside.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use futures::FutureExt;
use futures::task::ArcWake;

struct Unpark(std::thread::Thread);

impl ArcWake for Unpark {
    fn wake_by_ref(this: &Arc<Self>) {
        this.0.unpark();
    }
}

thread_local! {
    static UNPARK: Waker = futures::task::waker(Arc::new(Unpark(std::thread::current())));
}

/// Blocks this thread until `work` has ended. The framework's own threads must be what wakes it.
pub fn block_thread_on(work: Pin<&mut dyn Future<Output = ()>>) {
    // Unconstrained, because inside a tokio task nothing would renew its budget.
    let mut work = tokio::task::unconstrained(work);
    let waker = UNPARK.try_with(Waker::clone);
    // A thread-local's own drop may call.
    let waker = waker.unwrap_or_else(|_| futures::task::waker(Arc::new(Unpark(std::thread::current()))));
    while work.poll_unpin(&mut Context::from_waker(&waker)).is_pending() {
        std::thread::park();
    }
}
