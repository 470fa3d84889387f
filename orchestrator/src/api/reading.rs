//! How a call's payloads become its typed result: the answers joined, or a stream of items.

use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_transport::payload::{CodecError, Decoder, Payload};
use rankwise_worker::value::ValueCodec;

use super::streaming::Streaming;
use crate::batch::collect::{Answers, Collected};
use crate::driver::raw_call::RawStream;
use crate::driver::sent_call::{Callee, SentCall};

type Read<T> = Box<dyn FnOnce(Box<SentCall>) -> Result<T, Error> + Send>;

/// Makes a `T` of a call that has been answered.
pub struct ReplyReader<T>(Read<T>);

impl<T> ReplyReader<T> {
    pub(super) fn read(self, call: Box<SentCall>) -> Result<T, Error> {
        self.0(call)
    }
}

pub(crate) fn unreadable(callee: &Callee, rank: usize, cause: &CodecError) -> Error {
    callee.error(Report::new(ErrorKind::Method, format!("the result cannot be read: {cause}")).on_rank(rank))
}

pub(crate) fn unjoinable(callee: &Callee, cause: &dyn std::fmt::Display) -> Error {
    callee.error(Report::new(ErrorKind::Method, format!("the results cannot be joined: {cause}")))
}

fn decode<R>(callee: &Callee, codec: ValueCodec<R>, rank: usize, payload: Payload) -> Result<R, Error> {
    (codec.take)(&mut Decoder::new(payload)).map_err(|cause| unreadable(callee, rank, &cause))
}

/// For a function with one result on each rank.
pub fn joined<R: 'static, T: 'static>(
    codec: ValueCodec<R>,
    collect: fn(Answers<R>) -> Collected<T>,
) -> ReplyReader<T> {
    ReplyReader(Box::new(move |mut call| {
        let mut values = Vec::with_capacity(call.results.len());
        for (rank, payload) in &mut call.results {
            values.push(decode(&call.callee, codec, *rank, std::mem::take(payload))?);
        }
        collect(Answers { values, sizes: call.item_counts.take() })
            .map_err(|cause| unjoinable(&call.callee, &cause))
    }))
}

fn streamed<R: 'static, T: 'static>(
    codec: ValueCodec<R>,
    with_rank: fn(usize, R) -> T,
) -> ReplyReader<Streaming<T>> {
    let read =
        move |callee: &Callee, rank, payload| Ok(with_rank(rank, decode(callee, codec, rank, payload)?));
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
