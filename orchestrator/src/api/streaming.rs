//! The items of a function that returns a stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::Stream;
use rankwise_proto::error::Error;
use rankwise_transport::payload::Payload;
use rankwise_worker::client::waiter::block_on;
use rankwise_worker::invocation::to_completion;

use crate::call_options::Label;
use crate::driver::raw_call::RawStream;

/// Decodes one rank's item.
type ReadItem<T> = Box<dyn Fn(&Label, usize, Payload) -> Result<T, Error> + Send>;

/// A worker's stream, as its items come. Where several ranks answer, `T` is `(rank, item)`.
///
/// A slow reader slows the producer, and dropping it ends the work. A failure comes after the items before it, and
/// is the last thing that the stream gives.
///
/// ```
/// #[derive(Default)]
/// struct Counter;
///
/// #[rankwise::worker]
/// impl Counter {
///     #[function(execute = "any")]
///     fn count(&self, end: u64) -> impl rankwise::Stream<Item = u64> {
///         futures::stream::iter(0..end)
///     }
/// }
///
/// async fn show(counter: &CounterGroup) -> Result<(), rankwise::Error> {
///     let mut numbers = counter.count(10).await?;
///     while let Some(number) = numbers.next().await {
///         println!("{}", number?);
///     }
///     Ok(())
/// }
/// # fn main() {}
/// ```
#[must_use = "dropping a stream cancels it"]
pub struct Streaming<T> {
    raw: RawStream,
    read: ReadItem<T>,
}

impl<T> Streaming<T> {
    pub(super) fn new(raw: RawStream, read: ReadItem<T>) -> Self {
        Self { raw, read }
    }

    /// The next item, or `None` after the last. No item is lost if this future is dropped.
    #[allow(clippy::should_implement_trait)]
    pub fn next(&mut self) -> impl Future<Output = Option<Result<T, Error>>> + Send + Unpin {
        futures::StreamExt::next(self)
    }

    /// As [`Self::next`], for code that is not `async`: it blocks this thread.
    pub fn wait_next(&mut self) -> Option<Result<T, Error>> {
        to_completion(self.next(), block_on)
    }
}

impl<T> Stream for Streaming<T> {
    type Item = Result<T, Error>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { raw, read } = self.get_mut();
        let Some((rank, payload)) = ready!(raw.poll_next(cx)?) else { return Poll::Ready(None) };
        let item = read(&raw.label, rank, payload);
        if item.is_err() {
            raw.abandon();
        }
        Poll::Ready(Some(item))
    }
}

impl<T> fmt::Debug for Streaming<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streaming").finish_non_exhaustive()
    }
}
