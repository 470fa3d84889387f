//! The runs of an `on_restart` hook, for the Python thread that takes them.

use std::task::{Context, Poll};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise::__private::embedded;
use tokio::sync::mpsc;

use crate::pending::{Output, Source, output};

/// Gives `None` once the objects are stopped.
pub struct HookRuns(pub mpsc::UnboundedReceiver<embedded::HookRun>);

impl Source for HookRuns {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Output> {
        self.0.poll_recv(cx).map(|run| output(Ok(run.map(|run| HookRun(Mutex::new(Some(run)))))))
    }
}

#[pyclass(frozen, module = "rankwise._native")]
pub struct HookRun(Mutex<Option<embedded::HookRun>>);

#[pymethods]
impl HookRun {
    /// See [`embedded::HookRun::begin`].
    fn begin(&self) -> bool {
        self.0.lock().as_ref().is_some_and(embedded::HookRun::begin)
    }

    fn end(&self, problem: Option<String>) {
        if let Some(run) = self.0.lock().take() {
            run.end(problem.map_or(Ok(()), Err));
        }
    }
}
