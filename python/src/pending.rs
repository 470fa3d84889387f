//! Whatever Python waits for, on a thread or in an event loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rankwise::Error;
use rankwise_worker::client::waiter;

use crate::errors::raise;
use crate::fork::ParentOnly;
use crate::waiters::{Notifier, Waiter, Waiters};
use crate::waiting_call::act_for_context;

/// How often a waiting thread lets Python's signal handlers run.
const LOOK_FOR_SIGNALS: Duration = Duration::from_millis(50);

/// Becomes a Python value, on the thread that has waited.
pub type Output = Box<dyn for<'py> FnOnce(Python<'py>) -> PyResult<Bound<'py, PyAny>> + Send>;

pub fn output<T: for<'py> IntoPyObject<'py> + Send + 'static>(outcome: Result<T, Error>) -> Output {
    Box::new(|py| outcome.map_err(|error| raise(py, &error))?.into_bound_py_any(py))
}

/// It is polled without the GIL. Dropping it cancels its work.
pub trait Source: Send {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Output>;

    /// Waits until a call has room in its group's window.
    fn poll_admitted(&mut self, _: &Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    /// What a call's `result` waits for. For a stream that is its opening, which takes none of its outputs.
    fn poll_result(&mut self, cx: &mut Context<'_>) -> Poll<Output> {
        self.poll_next(cx)
    }

    /// Whether dropping it could take a moment.
    fn has_work(&self) -> bool {
        true
    }

    /// Lets the work go on, although nobody can ask for its outputs any more.
    fn detach(self: Box<Self>) {}
}

struct Once(Option<BoxFuture<'static, Output>>);

impl Source for Once {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Output> {
        let Some(future) = &mut self.0 else { return Poll::Pending };
        let output = ready!(future.poll_unpin(cx));
        self.0 = None;
        Poll::Ready(output)
    }
}

struct Shared {
    /// Absent once it is closed.
    source: Mutex<Option<Box<dyn Source>>>,
    waiters: Arc<Waiters>,
    goes_on_if_dropped: AtomicBool,
}

type Look<T> = fn(&mut dyn Source, &mut Context<'_>) -> Poll<T>;

impl Shared {
    /// `None` once it is closed.
    fn poll<T>(&self, waiter: Waiter, look: Look<T>) -> Poll<Option<T>> {
        self.waiters.add(waiter);
        let waker = Waker::from(self.waiters.clone());
        let mut slot = self.source.lock();
        let Some(source) = slot.as_deref_mut() else { return Poll::Ready(None) };
        // In a worker this may be inside a tokio task, whose budget nothing would renew.
        let mut looking = tokio::task::unconstrained(std::future::poll_fn(|cx| look(source, cx)));
        let polled = looking.poll_unpin(&mut Context::from_waker(&waker));
        if polled.is_ready() {
            // What one has found by looking has woken nobody, and others may wait for the same.
            self.waiters.wake_others();
        }
        polled.map(Some)
    }

    fn close(&self) {
        let source = self.source.lock().take();
        drop(source);
        self.waiters.wake_by_ref();
    }

    /// An exception from a signal's handler closes it.
    fn wait<T: Send>(&self, py: Python<'_>, look: Look<T>) -> PyResult<Option<T>> {
        let _acting = act_for_context(py);
        let _blocking = waiter::block();
        loop {
            let polled = py.detach(|| {
                let poll = || self.poll(Waiter::Thread(std::thread::current()), look);
                let polled = poll();
                if polled.is_ready() {
                    return polled;
                }
                std::thread::park_timeout(LOOK_FOR_SIGNALS);
                poll()
            });
            if let Poll::Ready(found) = polled {
                return Ok(found);
            }
            py.check_signals().inspect_err(|_| py.detach(|| self.close()))?;
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(source) = self.source.get_mut().take().filter(|_| *self.goes_on_if_dropped.get_mut()) {
            source.detach();
        }
    }
}

/// Gives each output to one of those who wait, and `None` to all once it is closed.
#[pyclass(frozen, module = "rankwise._native")]
pub struct Pending(ParentOnly<Shared>);

impl Pending {
    pub fn new(source: impl Source + 'static) -> Self {
        Self(ParentOnly::new(Shared {
            source: Mutex::new(Some(Box::new(source))),
            waiters: Arc::default(),
            goes_on_if_dropped: AtomicBool::new(false),
        }))
    }

    /// With one output.
    pub fn once(future: impl Future<Output = Output> + Send + 'static) -> Self {
        Self::new(Once(Some(future.boxed())))
    }
}

/// Its one output is an empty tuple.
pub fn done(work: impl Future<Output = Result<(), Error>> + Send + 'static) -> Pending {
    Pending::once(async { output(work.await) })
}

fn look(for_result: bool) -> Look<Output> {
    if for_result { |source, cx| source.poll_result(cx) } else { |source, cx| source.poll_next(cx) }
}

fn finish(py: Python<'_>, output: Option<Output>) -> PyResult<Bound<'_, PyAny>> {
    output.map_or_else(|| Ok(py.None().into_bound(py)), |output| output(py))
}

#[pymethods]
impl Pending {
    /// Blocks for the next output.
    #[pyo3(signature = (for_result = false))]
    pub fn next<'py>(&self, py: Python<'py>, for_result: bool) -> PyResult<Bound<'py, PyAny>> {
        finish(py, self.0.get(py)?.wait(py, look(for_result))?)
    }

    /// The next output, or else `...`, and then `token` is woken when it is worth another try.
    fn try_next<'py>(
        &self,
        py: Python<'py>,
        for_result: bool,
        notifier: &Notifier,
        token: u64,
    ) -> PyResult<Bound<'py, PyAny>> {
        let shared = self.0.get(py)?;
        let _acting = act_for_context(py);
        match py.detach(|| shared.poll(Waiter::Task(notifier.0.clone(), token), look(for_result))) {
            Poll::Ready(output) => finish(py, output),
            Poll::Pending => Ok(py.Ellipsis().into_bound(py)),
        }
    }

    /// Lets a call go on if this is dropped. Returns whether it has room in its group's window.
    fn leave_running(&self, py: Python<'_>) -> PyResult<bool> {
        let shared = self.0.get(py)?;
        shared.goes_on_if_dropped.store(true, Ordering::Relaxed);
        let has_room = |source: &mut Box<dyn Source>| {
            source.poll_admitted(&Context::from_waker(Waker::noop())).is_ready()
        };
        Ok(shared.source.lock().as_mut().is_none_or(has_room))
    }

    /// Blocks until a call has room in its group's window.
    fn wait_for_room(&self, py: Python<'_>) -> PyResult<()> {
        self.0.get(py)?.wait(py, |source, cx| source.poll_admitted(cx)).map(drop)
    }

    /// Cancels whatever is left of the work.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let shared = self.0.get(py)?;
        let is_spent =
            shared.source.try_lock().is_some_and(|source| !source.as_ref().is_some_and(|one| one.has_work()));
        if is_spent {
            shared.close();
        } else {
            py.detach(|| shared.close());
        }
        Ok(())
    }
}
