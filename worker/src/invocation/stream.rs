//! Sends a function's stream to its caller: no faster than it is read, and to the same end on every rank.

use std::pin::pin;
use std::time::Duration;

use futures::{Stream, StreamExt};
use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_proto::messages::call::{CollectiveScope, ReplyKind, STREAM_WINDOW, item_cost};
use rankwise_transport::lane::CallFlags;
use rankwise_transport::payload::Payload;

use super::call::Invocation;
use crate::nccl;
use crate::value::ValueCodec;

/// A halted stream that has made no collective waits this long for each item that other ranks have begun.
const STRAGGLER_GRACE: Duration = Duration::from_secs(1);

struct StreamGuard<'a>(&'a CallFlags);

impl Drop for StreamGuard<'_> {
    fn drop(&mut self) {
        self.0.end_stream();
    }
}

impl Invocation {
    /// Whether other ranks run this call and could be waiting for this one.
    fn has_peers(&self) -> bool {
        let group = &self.context.0.identity().group;
        match self.context.0.collective_scope() {
            CollectiveScope::All => self.context.world_size() > 1,
            CollectiveScope::Replicas(axis) => {
                group.mesh.0.get(axis).is_some_and(|(_, size)| *size < group.world_size)
            }
            CollectiveScope::Few => false,
        }
    }

    /// Resolves when an item that is not ready is no longer worth waiting for.
    async fn given_up(&self, flags: &CallFlags) {
        let lane = &self.executor.lane;
        if lane.until(|| flags.is_cancelled(self.call.to_bits()).then_some(())).await.is_some()
            && self.has_peers()
        {
            tokio::time::sleep(STRAGGLER_GRACE).await;
            lane.until(|| (!self.executor.fabric.has_collectives(self.context.0.sequence())).then_some(()))
                .await;
        }
    }

    /// Sends the items of a `concurrent` function's stream. `open` takes each out of its `Result`, if it has one.
    ///
    /// # Errors
    /// With the first item that is an error, or cannot be sent.
    pub async fn stream<S: Stream, T>(
        &self,
        codec: ValueCodec<T>,
        stream: S,
        open: impl Fn(S::Item) -> Result<T, Failure>,
    ) -> Result<Payload, Failure> {
        self.send_items(codec, stream, open, true).await
    }

    /// As [`Self::stream`], for any other function.
    ///
    /// # Errors
    /// As there.
    pub fn stream_alone<S: Stream, T>(
        &self,
        codec: ValueCodec<T>,
        stream: S,
        open: impl Fn(S::Item) -> Result<T, Failure>,
    ) -> Result<Payload, Failure> {
        let sent = self.block_on(self.executor.lane.attend(self.send_items(codec, stream, open, false)));
        sent.map_err(|cause| Failure::new(ErrorKind::Method, format!("the stream cannot be sent: {cause}")))?
    }

    async fn send_items<S: Stream, T>(
        &self,
        codec: ValueCodec<T>,
        stream: S,
        open: impl Fn(S::Item) -> Result<T, Failure>,
        gives_way: bool,
    ) -> Result<Payload, Failure> {
        let lane = &self.executor.lane;
        let call = self.call;
        let flags = lane.memory.flags(call);
        let mut stream = pin!(stream);
        let _guard = StreamGuard(flags);
        let mut spent = 0_u64;
        let stopped = || Failure::new(ErrorKind::Stopped, "the stream was stopped before its end".to_owned());
        lane.send(ReplyKind::Opened(call), &Payload::default());
        for count in 1.. {
            let has_room = || spent.saturating_sub(flags.credit()) < STREAM_WINDOW && lane.flush();
            lane.until(|| (has_room() || flags.is_cancelled(call.to_bits())).then_some(()))
                .await
                .ok_or_else(stopped)?;
            let is_wanted = flags.announce(call.to_bits(), count);
            let is_owed = async || {
                self.has_peers() && lane.until(|| flags.stop_at()).await.is_some_and(|last| count <= last)
            };
            if !(is_wanted || is_owed().await) {
                break;
            }
            let item = tokio::select! {
                biased;
                item = stream.next() => item,
                () = self.given_up(flags) => break,
            };
            let Some(item) = item.map(&open).transpose()? else { return Ok(Payload::default()) };
            nccl::complete(call).map_err(Failure::passed_on)?;
            if is_wanted {
                let payload = self.answer(codec, item)?;
                spent += item_cost(payload.full_size());
                if self.answer {
                    lane.send(ReplyKind::Item(call), &payload);
                }
            }
            if gives_way {
                tokio::task::yield_now().await;
            }
        }
        Err(stopped())
    }
}
