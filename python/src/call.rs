//! A call that has been sent: its progress, and then its results or its items.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyList;
use rankwise::__private::collect;
use rankwise::__private::embedded::{self, Answers, Item, Items, Options, Replies};
use rankwise::Error;
use rankwise_rules::Collect;

use crate::batch::sum;
use crate::errors::raise;
use crate::format::{Value, decode};
use crate::function::Function;
use crate::pending::{Output, Pending, Source, output};

/// What `options(…)` was given.
#[derive(FromPyObject)]
pub struct CallOptions {
    timeout: Option<f64>,
    on_rank: Option<usize>,
    has_progress: bool,
}

/// How many items were done, and of how many, oldest first.
type Progress = Arc<Mutex<VecDeque<(usize, usize)>>>;

/// Its outputs are any number of `(done, total)`, and then `[result]`.
struct OneResult {
    call: embedded::Call,
    /// Absent once the call has ended.
    function: Option<Py<Function>>,
    progress: Option<Progress>,
    /// Held back until all progress has been given.
    ending: Option<Output>,
}

impl Source for OneResult {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Output> {
        let next_progress = |progress: &Option<Progress>| progress.as_ref()?.lock().pop_front();
        let mut progress = next_progress(&self.progress);
        if progress.is_none() && self.function.is_some() {
            if let Poll::Ready(answered) = self.call.poll_answered(cx) {
                self.ending = self.function.take().map(|function| match answered {
                    Ok(replies) => joined(replies, function),
                    Err(error) => output::<bool>(Err(error)),
                });
            }
            progress = next_progress(&self.progress);
        }
        progress
            .map(|progress| output(Ok(progress)))
            .or_else(|| self.ending.take())
            .map_or(Poll::Pending, Poll::Ready)
    }

    fn has_work(&self) -> bool {
        self.function.is_some()
    }

    fn poll_admitted(&mut self, cx: &Context<'_>) -> Poll<()> {
        self.call.poll_admitted(cx)
    }

    fn detach(self: Box<Self>) {
        if self.has_work() {
            self.call.detach();
        }
    }
}

/// Its result is `True`. Its outputs are each `(rank, item)`, and then `None`.
enum Stream {
    Opening(embedded::Call),
    Open(Items),
    Failed(Error),
}

impl Stream {
    fn poll_open(&mut self, cx: &mut Context<'_>) -> Poll<Result<&mut Items, Error>> {
        if let Self::Opening(call) = self {
            *self = ready!(call.poll_answered(cx))
                .map_or_else(Self::Failed, |replies| Self::Open(replies.into_items()));
        }
        match self {
            Self::Opening(_) => Poll::Pending,
            Self::Open(items) => Poll::Ready(Ok(items)),
            Self::Failed(error) => Poll::Ready(Err(error.clone())),
        }
    }
}

fn decoded(item: Item) -> Output {
    Box::new(move |py| {
        let value = decode(py, item.payload.clone()).map_err(|cause| raise(py, &item.unreadable(&cause)))?;
        (item.rank, value).into_bound_py_any(py)
    })
}

impl Source for Stream {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Output> {
        let item = match ready!(self.poll_open(cx)) {
            Ok(items) => ready!(items.poll_next(cx)).transpose(),
            Err(error) => Err(error),
        };
        Poll::Ready(match item {
            Ok(Some(item)) => decoded(item),
            end => output(end.map(|_| None::<bool>)),
        })
    }

    fn poll_result(&mut self, cx: &mut Context<'_>) -> Poll<Output> {
        self.poll_open(cx).map(|opened| output(opened.map(|_| true)))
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
        Pending::new(OneResult { call, function: Some(function.clone().unbind()), progress, ending: None })
    })
}

/// Decodes the ranks' results, and joins them as the function's `collect` says.
fn join(py: Python<'_>, replies: &mut Replies, function: &Function) -> PyResult<Py<PyAny>> {
    let mut values = Vec::new();
    for (rank, payload) in replies.take_results() {
        let value = decode(py, payload).map_err(|cause| raise(py, &replies.unreadable(rank, &cause)))?;
        values.push(Value(value.unbind()));
    }
    let answers = Answers { values, sizes: replies.take_item_counts() };
    let listed = |values: Vec<Value>| PyList::new(py, values.into_iter().map(|value| value.0));
    let joined = match function.declaration.collect() {
        Collect::None => return listed(answers.values)?.into_py_any(py),
        Collect::Custom => return function.collect.call1(py, (listed(answers.values)?,)),
        Collect::First => collect::first(answers),
        Collect::Flatten => collect::flatten(answers),
        Collect::Mean => collect::mean(answers),
        Collect::Sum => sum(py, answers.values),
    };
    joined.map(|value| value.0).map_err(|cause| raise(py, &replies.unjoinable(&cause)))
}

fn joined(mut replies: Replies, function: Py<Function>) -> Output {
    Box::new(move |py| {
        let result = join(py, &mut replies, function.get());
        // After the join, since the user's `collect` may fetch from a free function's processes.
        if let Some(stop) = replies.take_stop() {
            Pending::once(async { output(stop.await) }).next(py, false)?;
        }
        PyList::new(py, [result?]).map(Bound::into_any)
    })
}
