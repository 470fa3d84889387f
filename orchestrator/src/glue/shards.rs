//! A sharded state in a rank: its items are counted on the way out, and cut and joined on the way back.

use std::ops::Range;

use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_transport::payload::Payload;
use rankwise_worker::invocation::Invocation;
use rankwise_worker::value::{self, ValueCodec};

use crate::batch::columns::cut_exactly;
use crate::batch::split::{Split, SplitError};

/// What `Split` does with a `T`. The glue asks for that trait only in [`shards`], so that its lack is reported once.
pub struct Shards<T> {
    item_count: fn(&T) -> Result<Option<usize>, SplitError>,
    cut: fn(T, &[usize]) -> Result<Vec<T>, SplitError>,
    join: fn(Vec<T>) -> Result<T, SplitError>,
}

/// Those of `T`.
pub fn shards<T: Split>() -> Shards<T> {
    Shards {
        item_count: T::item_count,
        cut: |state, sizes| cut_exactly("state", state, sizes),
        join: T::join,
    }
}

fn unfit(cause: SplitError) -> Failure {
    Failure::new(ErrorKind::Method, format!("the sharded state cannot be cut or joined: {cause}"))
}

impl<T> Shards<T> {
    /// Encodes what the `#[snapshot]` has returned.
    ///
    /// # Errors
    /// When it contradicts itself, or cannot be sent.
    pub fn give(&self, call: &Invocation, codec: ValueCodec<T>, state: T) -> Result<Payload, Failure> {
        let item_count = (self.item_count)(&state).map_err(unfit)?.unwrap_or(0);
        call.shard(item_count, call.answer(codec, state)?)
    }

    /// The argument of the `#[restore]`: this rank's items of the shards that it was sent.
    ///
    /// # Errors
    /// When they are no `T`s, or do not fit together.
    pub fn take(&self, call: &mut Invocation, codec: ValueCodec<T>) -> Result<T, Failure> {
        let wanted: Range<usize> = call.argument(value::codec(), "state")?;
        let (mut parts, mut empty, mut passed) = (Vec::new(), None, 0_usize);
        while !call.arguments().is_at_end() {
            let count: usize = call.argument(value::codec(), "state")?;
            let mut part = call.argument(codec, "state")?;
            let [start, end] = [wanted.start, wanted.end].map(|at| at.saturating_sub(passed).min(count));
            passed = passed.saturating_add(count);
            if end - start < count {
                part = (self.cut)(part, &[start, end - start, count - end]).map_err(unfit)?.swap_remove(1);
            }
            if start < end { parts.push(part) } else { empty = Some(part) }
        }
        match (parts.len(), empty) {
            (0, Some(empty)) => Ok(empty),
            (1, _) => Ok(parts.swap_remove(0)),
            _ => (self.join)(parts).map_err(unfit),
        }
    }
}
