//! A call, from the handle's method to its result.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::BoxFuture;
use rankwise_proto::error::Error;
use rankwise_proto::ids::FunctionId;
use rankwise_worker::client::waiter::block_on;
use rankwise_worker::invocation::to_completion;

use super::reading::ReplyReader;
use crate::batch::arguments::Arguments;
use crate::driver::raw_call::{RawCall, Receiver};

/// A call of a worker's function. It does nothing until it is awaited or started.
///
/// It takes its place in its device group's order at its first poll, and from then on proceeds unpolled.
/// Dropping it never stops some ranks and not others: once it has gone to the ranks they all finish it,
/// and [`Context::is_cancelled`](rankwise_worker::context::Context::is_cancelled) turns true.
///
/// ```
/// # async fn example(step: rankwise::Call<f32>, save: rankwise::Call<()>) -> Result<(), rankwise::Error> {
/// let saving = save.on_rank(0).start().await;
/// let loss = step.timeout(std::time::Duration::from_secs(60)).await?;
/// saving.await?;
/// # Ok(()) }
/// ```
#[must_use = "a call does nothing until it is awaited or started"]
pub struct Call<T>(Pending<T>);

impl<T> Call<T> {
    pub(crate) fn new(
        receiver: Receiver,
        function: FunctionId,
        arguments: Arguments,
        reader: ReplyReader<T>,
    ) -> Self {
        Self(Pending {
            raw: RawCall::new(receiver, function, arguments),
            reader: Some(reader),
            stopping: None,
        })
    }
}

impl<T: Send + 'static> Call<T> {
    /// Fails the call with [`ErrorKind::Timeout`](rankwise_proto::error::ErrorKind::Timeout) if it has no result this long
    /// after its first poll. The error says which ranks had answered.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.0.raw.options.timeout = Some(limit);
        self
    }

    /// Runs the call on this rank alone, as if it were a group of one.
    pub fn on_rank(mut self, rank: usize) -> Self {
        self.0.raw.options.rank = Some(rank);
        self
    }

    /// Calls `report(done, total)`, in items, as each chunk of a `balance` call ends. Any other call that has one
    /// result reports once, when it ends. It runs while the result is awaited.
    ///
    /// ```
    /// # async fn example(call: rankwise::Call<Vec<f32>>) -> Result<(), rankwise::Error> {
    /// let scores = call.progress(|done, total| eprint!("\r{done} of {total}")).await?;
    /// # Ok(()) }
    /// ```
    pub fn progress(mut self, report: impl FnMut(usize, usize) + Send + 'static) -> Self {
        self.0.raw.options.progress = Some(Box::new(report));
        self
    }

    /// Blocks this thread until the result is here. It is for code that is not `async`, such as a plain function of a
    /// worker's.
    ///
    /// # Errors
    /// As when it is awaited.
    pub fn wait(self) -> Result<T, Error> {
        self.0.wait()
    }

    /// Sends the call, waiting only for room in the queue, and returns a future for its result.
    pub async fn start(mut self) -> Pending<T> {
        let raw = &mut self.0.raw;
        std::future::poll_fn(move |cx| raw.poll_admitted(cx)).await;
        self.0
    }
}

impl<T: Send + 'static> Future for Call<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx)
    }
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = &self.0.raw.options;
        f.debug_struct("Call")
            .field("timeout", &options.timeout)
            .field("rank", &options.rank)
            .finish_non_exhaustive()
    }
}

/// The result of a call that was [started](Call::start). Dropping it cancels the call as dropping a [`Call`] does.
#[must_use = "dropping this cancels the call, and loses its result"]
pub struct Pending<T> {
    raw: RawCall,
    reader: Option<ReplyReader<T>>,
    /// A free function's result, which waits until its processes are gone.
    stopping: Option<BoxFuture<'static, Result<T, Error>>>,
}

impl<T: Send + 'static> Pending<T> {
    /// As [`Call::wait`].
    ///
    /// # Errors
    /// As when it is awaited.
    pub fn wait(self) -> Result<T, Error> {
        to_completion(self, block_on)
    }
}

impl<T: Send + 'static> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(stopping) = &mut self.stopping {
            return stopping.as_mut().poll(cx);
        }
        let mut call = ready!(self.raw.poll_answered(cx))?;
        let Some(reader) = self.reader.take() else { return Poll::Pending };
        let Some(stop) = call.take_stop() else { return Poll::Ready(reader.read(call)) };
        // Joined first, since a user's `collect` may fetch from those processes.
        let result = reader.read(call);
        self.stopping = Some(Box::pin(async move { stop.await.and(result) }));
        self.poll(cx)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
