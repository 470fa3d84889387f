//! How a call's payloads become its typed result: the answers joined, or a stream of items.

use rankwise_proto::error::Error;
use rankwise_transport::payload::Decoder;
use rankwise_worker::value::ValueCodec;

use super::streaming::Streaming;
use crate::batch::collect::{Answers, Collected};
use crate::call_options::Label;
use crate::driver::raw_call::{RawStream, Sent};

type Read<T> = Box<dyn FnOnce(Sent) -> Result<T, Error> + Send>;

/// Makes a `T` of a call that has been answered.
pub struct ReplyReader<T>(Read<T>);

impl<T> ReplyReader<T> {
    pub(super) fn read(self, call: Sent) -> Result<T, Error> {
        self.0(call)
    }
}

/// For a function with one result on each rank.
pub fn joined<R: 'static, T: 'static>(
    codec: ValueCodec<R>,
    collect: fn(Answers<R>) -> Collected<T>,
) -> ReplyReader<T> {
    ReplyReader(Box::new(move |mut call| {
        let (results, item_counts) = call.answers();
        let (mut values, sizes) = (Vec::with_capacity(results.len()), item_counts.take());
        for (rank, payload) in results {
            let rank = *rank;
            match (codec.take)(&mut Decoder::new(std::mem::take(payload))) {
                Ok(value) => values.push(value),
                Err(cause) => return Err(call.label().unreadable(rank, &cause)),
            }
        }
        collect(Answers { values, sizes }).map_err(|cause| call.label().unjoinable(&cause))
    }))
}

fn streamed<R: 'static, T: 'static>(
    codec: ValueCodec<R>,
    with_rank: fn(usize, R) -> T,
) -> ReplyReader<Streaming<T>> {
    let read = move |label: &Label, rank, payload| match (codec.take)(&mut Decoder::new(payload)) {
        Ok(item) => Ok(with_rank(rank, item)),
        Err(cause) => Err(label.unreadable(rank, &cause)),
    };
    ReplyReader(Box::new(move |call| Ok(Streaming::new(RawStream::new(call), Box::new(read)))))
}

/// For a stream that one rank answers.
pub fn items<R: 'static>(codec: ValueCodec<R>) -> ReplyReader<Streaming<R>> {
    streamed(codec, |_, item| item)
}

/// For a stream that several ranks answer.
pub fn ranked_items<R: 'static>(codec: ValueCodec<R>) -> ReplyReader<Streaming<(usize, R)>> {
    streamed(codec, |rank, item| (rank, item))
}
