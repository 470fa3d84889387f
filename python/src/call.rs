//! A call that has been sent: its progress, and then its results or its items.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rankwise::__private::collect;
use rankwise::__private::embedded::{self, Item, Items, Options, Replies};
use rankwise::{Error, SplitError};
use rankwise_rules::Collect;

use crate::batch::sum;
use crate::errors::raise;
use crate::function::Function;
use crate::pending::{Output, Pending, Source, output};
use crate::pickle::{Value, decode};

/// What `options(…)` was given.
#[derive(FromPyObject)]
pub struct CallOptions {
    timeout: Option<f64>,
    on_rank: Option<usize>,
    has_progress: bool,
}

/// How many items were done, and of how many, oldest first.
type Progress = Arc<Mutex<VecDeque<(usize, usize)>>>;

/// Its outputs are any number of `(done, total)`, and then [`Answers`].
struct OneResult {
    call: embedded::Call,
    progress: Option<Progress>,
    /// Held back until all progress has been given.
    answered: Option<Result<Replies, Error>>,
    is_over: bool,
}

impl Source for OneResult {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Output> {
        let next_progress = |progress: &Option<Progress>| progress.as_ref()?.lock().pop_front();
        let mut progress = next_progress(&self.progress);
        if progress.is_none() && !self.is_over {
            if let Poll::Ready(answered) = self.call.poll_answered(cx) {
                self.answered = Some(answered);
                self.is_over = true;
            }
            progress = next_progress(&self.progress);
        }
        if let Some(progress) = progress {
            return Poll::Ready(output(Ok(progress)));
        }
        let Some(answered) = self.answered.take() else { return Poll::Pending };
        Poll::Ready(output(answered.map(|replies| Answers(Mutex::new(replies)))))
    }

    fn poll_admitted(&mut self, cx: &Context<'_>) -> Poll<()> {
        self.call.poll_admitted(cx)
    }

    fn detach(self: Box<Self>) {
        if !self.is_over {
            self.call.detach();
        }
    }
}

/// Its outputs are `True` once it is open, each `(rank, item)`, and then `None`.
enum Stream {
    Opening(embedded::Call),
    Open(Items),
}

fn decoded(item: Item) -> Output {
    Box::new(move |py| {
        let value = decode(py, item.payload.clone()).map_err(|cause| raise(py, &item.unreadable(&cause)))?;
        (item.rank, value).into_bound_py_any(py)
    })
}

impl Source for Stream {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Output> {
        Poll::Ready(match self {
            Self::Opening(call) => {
                let opened = ready!(call.poll_answered(cx));
                output(opened.map(|replies| *self = Self::Open(replies.into_items())).map(|()| true))
            }
            Self::Open(items) => match ready!(items.poll_next(cx)).transpose() {
                Ok(Some(item)) => decoded(item),
                end => output(end.map(|_| None::<bool>)),
            },
        })
    }

    fn poll_admitted(&mut self, cx: &Context<'_>) -> Poll<()> {
        if let Self::Opening(call) = self { call.poll_admitted(cx) } else { Poll::Ready(()) }
    }
}

/// Sends a call of `function`, with `send`. Arguments that cannot be sent raise here.
pub fn start(
    function: &Bound<'_, Function>,
    options: Option<CallOptions>,
    send: impl FnOnce(Options) -> embedded::Call,
) -> PyResult<Pending> {
    let CallOptions { timeout, on_rank, has_progress } =
        options.unwrap_or(CallOptions { timeout: None, on_rank: None, has_progress: false });
    let progress = has_progress.then(Progress::default);
    let mut call = send(Options {
        // Infinity is no limit.
        timeout: timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        rank: on_rank,
        progress: progress
            .clone()
            .map(|queue| Box::new(move |done, total| queue.lock().push_back((done, total))) as _),
    });
    if let Some(refusal) = call.refusal() {
        return Err(raise(function.py(), &refusal));
    }
    Ok(if function.get().declaration.is_stream {
        Pending::new(Stream::Opening(call))
    } else {
        Pending::new(OneResult { call, progress, answered: None, is_over: false })
    })
}

/// The ranks' results, still encoded. One thread gets it.
#[pyclass(frozen, module = "rankwise._native")]
pub struct Answers(Mutex<Replies>);

#[pymethods]
impl Answers {
    /// Decodes them, and joins them as the function's `collect` says.
    fn join(&self, py: Python<'_>, function: &Function) -> PyResult<Py<PyAny>> {
        let mut replies = self.0.lock();
        let mut values = Vec::new();
        for (rank, payload) in replies.take_results() {
            let value = decode(py, payload).map_err(|cause| raise(py, &replies.unreadable(rank, &cause)))?;
            values.push(Value(value.unbind()));
        }
        let answers = embedded::Answers { values, sizes: replies.take_item_counts() };
        let listed = |values: Vec<Value>| values.into_iter().map(|value| value.0).collect::<Vec<_>>();
        let joined: Result<Value, SplitError> = match function.declaration.collect() {
            Collect::None => return listed(answers.values).into_py_any(py),
            Collect::Custom => return function.collect.call1(py, (listed(answers.values),)),
            Collect::First => collect::first(answers),
            Collect::Flatten => collect::flatten(answers),
            Collect::Mean => collect::mean(answers),
            Collect::Sum => sum(py, answers.values),
        };
        joined.map(|value| value.0).map_err(|cause| raise(py, &replies.unjoinable(&cause)))
    }

    /// For a free function: what stops its processes.
    fn take_stop(&self) -> Option<Pending> {
        self.0.lock().take_stop().map(|stop| Pending::once(async { output(stop.await) }))
    }
}
