//! Python values that stay on the worker that made them.
//!
//! A value is encoded when it is stored. So it is freed, and fetched whole, without the GIL. Only to cut it takes Python.

use std::ops::Range;
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwise::__private::embedded::{pieces_of, remote_in, remote_of, stub_of};
use rankwise::{Error, ErrorKind, Split};
use rankwise_proto::error::error;
use rankwise_transport::payload::Payload;
use rankwise_worker::remote::{Piece, RemoteHandle, Stored, fetch};

use crate::errors::{forget_described, raise};
use crate::fork::ParentOnly;
use crate::format::{Format, Value, decode};
use crate::pending::{Output, Pending};

/// Readers of one batch come together, so it stays decoded for this long after the last.
const KEPT_DECODED: Duration = Duration::from_secs(1);

struct CutRequest {
    whole: Payload,
    format: Format,
    /// Before, of and after the part that is wanted.
    sizes: [usize; 3],
    reply: mpsc::Sender<Result<Payload, String>>,
}

static CUTS: LazyLock<(mpsc::Sender<CutRequest>, Mutex<mpsc::Receiver<CutRequest>>)> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::channel();
    (sender, Mutex::new(receiver))
});

struct EncodedValue {
    whole: Payload,
    format: Format,
    item_count: usize,
}

impl Stored for EncodedValue {
    fn encode(&self, items: Option<Range<usize>>) -> Result<Payload, String> {
        let Some(items) = items.filter(|items| *items != (0..self.item_count)) else {
            return Ok(self.whole.clone());
        };
        let after = self.item_count.checked_sub(items.end).filter(|_| items.start <= items.end);
        let sizes = [items.start, items.len(), after.ok_or("it has no such items")?];
        let (reply, part) = mpsc::channel();
        let _ = CUTS.0.send(CutRequest { whole: self.whole.clone(), format: self.format, sizes, reply });
        part.recv().map_err(|_| "the thread that cuts it has ended")?
    }
}

fn cut(
    py: Python<'_>,
    request: &CutRequest,
    last: &mut Option<(Payload, Py<PyAny>)>,
) -> Result<Payload, String> {
    let batch = match last.take().filter(|(whole, _)| whole.is_same(&request.whole)) {
        Some((_, batch)) => batch,
        None => decode(py, request.whole.clone()).map_err(|cause| cause.to_string())?.unbind(),
    };
    *last = Some((request.whole.clone(), batch.clone_ref(py)));
    let parts = Value(batch).cut(&request.sizes).map_err(|cause| cause.to_string())?;
    let part = parts.get(1).ok_or("it was cut into too few parts")?;
    request.format.encode(part.0.bind(py)).map_err(|cause| cause.to_string())
}

/// Cuts stored batches for those who fetch a part, for ever. A thread of Python's runs it.
#[pyfunction]
pub fn serve_cuts(py: Python<'_>) {
    let mut last = None;
    loop {
        let limit = if last.is_some() { KEPT_DECODED } else { Duration::MAX };
        match py.detach(|| CUTS.1.lock().recv_timeout(limit)) {
            Ok(request) => _ = request.reply.send(cut(py, &request, &mut last)),
            Err(_) => last = None,
        }
        forget_described();
    }
}

#[pyclass(frozen, module = "rankwise._native")]
pub struct Remote(ParentOnly<rankwise::Remote<Value>>);

impl Remote {
    fn of(remote: rankwise::Remote<Value>) -> Self {
        Self(ParentOnly::new(remote))
    }
}

fn value_error(cause: impl ToString) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

fn decoded(fetched: Result<Vec<Payload>, Error>) -> Output {
    Box::new(|py| {
        let payloads = fetched.map_err(|error| raise(py, &error))?;
        let unreadable =
            |cause| raise(py, &error(ErrorKind::Method, format!("a `Remote` cannot be read: {cause}")));
        let values = payloads.into_iter().map(|payload| decode(py, payload).map_err(unreadable));
        values.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
    })
}

#[pymethods]
impl Remote {
    /// `item_count` is absent for a value that is no batch.
    #[new]
    fn new(value: &Bound<'_, PyAny>, item_count: Option<usize>, is_for_rust: bool) -> PyResult<Self> {
        let format = Format::for_rust_if(is_for_rust);
        let refuse = |problem: String| raise(value.py(), &error(ErrorKind::Argument, problem));
        let whole = format
            .encode(value)
            .map_err(|cause| refuse(format!("the value cannot be kept in a `Remote`: {cause}")))?;
        if whole.handles().next().is_some() {
            return Err(refuse("a `Remote` cannot hold another; return the two side by side".to_owned()));
        }
        let handle = RemoteHandle::store(EncodedValue { whole, format, item_count: item_count.unwrap_or(0) });
        Ok(Self::of(remote_of(Piece { handle, items: item_count.map(|count| 0..count) })))
    }

    /// Its one output is the list of its pieces' values.
    fn fetch(&self, py: Python<'_>) -> PyResult<Pending> {
        let fetching = fetch(pieces_of(self.0.get(py)?).to_vec());
        Ok(Pending::once(async { decoded(fetching.await.map_err(|report| Error::from(*report))) }))
    }

    fn item_count(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        Ok(self.0.get(py)?.item_count().ok().flatten())
    }

    fn cut(&self, py: Python<'_>, sizes: Vec<usize>) -> PyResult<Vec<Self>> {
        Ok(self.0.get(py)?.clone().cut(&sizes).map_err(value_error)?.into_iter().map(Self::of).collect())
    }

    #[staticmethod]
    fn join(py: Python<'_>, parts: Vec<PyRef<'_, Self>>) -> PyResult<Self> {
        let parts = parts.iter().map(|part| part.0.get(py).cloned()).collect::<PyResult<_>>()?;
        Split::join(parts).map(Self::of).map_err(value_error)
    }

    /// What stands for it in the argument or result that this thread is writing.
    fn to_reference(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        stub_of(self.0.get(py)?).map_err(value_error)
    }

    #[staticmethod]
    fn from_reference(reference: &[u8]) -> PyResult<Self> {
        remote_in(reference).map(Self::of).map_err(value_error)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("{:?}", self.0.get(py)?))
    }
}
