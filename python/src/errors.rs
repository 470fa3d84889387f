//! Turns the framework's errors into exceptions, and a worker's exceptions into failures.

use std::cell::Cell;

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyDict;
use rankwise_proto::encoding::{decode_message, encode_message};
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::failure::Failure;

use crate::hooks::hook;

thread_local! {
    /// The exception behind the text that [`describe`] gave last. Only text passes through the core.
    static DESCRIBED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// For an exception in code that the core has called. It becomes the cause of this thread's next [`raise`].
pub fn describe(exception: PyErr) -> String {
    let text = exception.to_string();
    DESCRIBED.set(Some(exception));
    text
}

/// Lets go of an exception whose text goes to another process.
pub fn forget_described() {
    DESCRIBED.take();
}

fn build(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    let mut report = Report::from(error.clone());
    let fields = PyDict::new(py);
    fields.set_item("exception", report.exception.take().as_deref())?;
    fields.set_item("report", encode_message(&report)?)?;
    fields.set_item("_message", &report.message)?;
    fields.set_item("rank", error.rank())?;
    fields.set_item("group", error.group())?;
    fields.set_item("function", error.function())?;
    fields.set_item("node", error.node())?;
    fields.set_item("pid", error.pid())?;
    fields.set_item("last_output", error.last_output())?;
    fields.set_item("log_file", error.log_file().map(std::path::Path::as_os_str))?;
    let arguments = (format!("{:?}", error.kind()), error.to_string());
    Ok(PyErr::from_value(hook(intern!(py, "error_from"))?.call(arguments, Some(&fields))?))
}

/// A `rankwise.Error`, unless what went wrong was an interruption, such as Ctrl-C while pickling.
pub fn raise(py: Python<'_>, error: &Error) -> PyErr {
    let cause = match DESCRIBED.take() {
        Some(interruption) if !interruption.is_instance_of::<PyException>(py) => return interruption,
        cause => cause,
    };
    let raised = build(py, error).unwrap_or_else(|trouble| trouble);
    if cause.is_some() {
        raised.set_cause(py, cause);
    }
    raised
}

/// For an exception that has ended a worker's function.
pub fn failure(py: Python<'_>, exception: PyErr) -> Failure {
    type Parts = (String, Option<PyBackedBytes>, Option<PyBackedBytes>);
    let parts = hook(intern!(py, "failure_from"))
        .and_then(|parts_of| parts_of.call1((exception.clone_ref(py).into_value(py),))?.extract::<Parts>());
    let Ok((text, pickled, report)) = parts else {
        return Failure::new(ErrorKind::Method, exception.to_string());
    };
    let inner = report.and_then(|report| decode_message::<Report>(&report).ok()).map(Error::from);
    Failure { exception: pickled.map(|bytes| Box::from(&*bytes)), ..Failure::raised_around(text, inner) }
}
