//! Tells the core which of a rank's calls a thread or task is in, which only Python's context variable knows.

use pyo3::intern;
use pyo3::prelude::*;
use rankwise_worker::client::own_job;
use rankwise_worker::client::waiter::{self, Restore};

use crate::context::Context;
use crate::hooks::hook;

/// Until the guard is dropped, the calls that this thread makes or waits for are those of its context's call.
pub fn act_for_context(py: Python<'_>) -> Option<Restore> {
    own_job()?;
    let context = hook(intern!(py, "get_context")).and_then(|get| get.call0()).ok()?;
    Some(waiter::act_for(&context.cast::<Context>().ok()?.get().0))
}

/// Says that the rank's concurrent functions run on this thread.
#[pyfunction]
pub fn share_thread() {
    waiter::share_thread();
}
