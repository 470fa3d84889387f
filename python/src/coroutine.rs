//! A coroutine or a stream that runs on the worker's event loop, as the main thread sees it.

use std::task::{Context, Poll, ready};

use pyo3::intern;
use pyo3::prelude::*;
use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_transport::payload::{CodecError, Payload};
use rankwise_worker::value::ValueCodec;
use tokio::sync::mpsc;

use crate::errors::{failure, forget_described};
use crate::format::Format;

/// A result or an item, encoded as soon as it is made, before any other task can change it.
pub struct Encoded(Result<Payload, CodecError>);

impl Encoded {
    /// There is no `format` if the caller does not want this rank's answer.
    pub fn of(value: Bound<'_, PyAny>, format: Option<Format>) -> Self {
        let encoded = format.map_or_else(|| Ok(Payload::default()), |format| format.encode(&value));
        forget_described();
        Self(encoded)
    }
}

pub const ENCODED: ValueCodec<Encoded> = ValueCodec {
    put: |encoder, encoded| encoded.0.as_ref().map(|payload| encoder.append(payload)).map_err(Clone::clone),
    deal_numbers: |_, _, _| None,
    move_numbers: |_, _| false,
    take: |_| Err(CodecError::new("it is only ever written")),
};

/// How a task tells of its items or its result, and then of its end.
#[pyclass(frozen, module = "rankwise._native")]
pub struct Reporter {
    /// `None` is the end.
    reports: mpsc::UnboundedSender<Option<Result<Encoded, Failure>>>,
    format: Option<Format>,
}

#[pymethods]
impl Reporter {
    fn value(&self, value: Bound<'_, PyAny>) {
        let _ = self.reports.send(Some(Ok(Encoded::of(value, self.format))));
    }

    fn failure(&self, exception: Bound<'_, PyAny>) {
        let _ = self.reports.send(Some(Err(failure(exception.py(), PyErr::from_value(exception)))));
    }

    fn end(&self) {
        let _ = self.reports.send(None);
    }
}

/// Dropping it cancels the task.
pub struct Task {
    /// It has `ask_for_item()` and `cancel()`.
    handle: Py<PyAny>,
    reports: mpsc::UnboundedReceiver<Option<Result<Encoded, Failure>>>,
    has_asked: bool,
    has_ended: bool,
}

impl Task {
    /// `start` gets the reporter, and gives the task's handle.
    pub fn start(
        format: Option<Format>,
        start: impl FnOnce(Reporter) -> PyResult<Py<PyAny>>,
    ) -> PyResult<Self> {
        let (sender, reports) = mpsc::unbounded_channel();
        let handle = start(Reporter { reports: sender, format })?;
        Ok(Self { handle, reports, has_asked: false, has_ended: false })
    }

    fn poll_report(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Encoded, Failure>>> {
        let report = if self.has_ended { None } else { ready!(self.reports.poll_recv(cx)).flatten() };
        self.has_ended = report.is_none();
        Poll::Ready(report)
    }

    /// A stream makes an item only when it is asked for one.
    pub fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Encoded, Failure>>> {
        if !std::mem::replace(&mut self.has_asked, true) {
            Python::attach(|py| {
                self.handle
                    .call_method0(py, intern!(py, "ask_for_item"))
                    .map(drop)
                    .map_err(|cause| failure(py, cause))
            })?;
        }
        let item = ready!(self.poll_report(cx));
        self.has_asked = false;
        Poll::Ready(item)
    }

    /// A coroutine's result.
    pub async fn result(mut self) -> Result<Encoded, Failure> {
        let result = std::future::poll_fn(|cx| self.poll_report(cx)).await;
        self.has_ended = true;
        result.unwrap_or_else(|| {
            Err(Failure::new(ErrorKind::Method, "its task ended with no result".to_owned()))
        })
    }

    fn cancel(&self) {
        if !self.has_ended {
            // It fails only if the loop is closed, and then the task is gone.
            let _ = Python::attach(|py| self.handle.call_method0(py, intern!(py, "cancel")).map(drop));
        }
    }

    /// Ends a stream, and waits for its `finally` blocks, so that they never run beside the next exclusive call.
    pub async fn close(mut self) {
        self.cancel();
        while std::future::poll_fn(|cx| self.poll_report(cx)).await.is_some() {}
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.cancel();
    }
}
