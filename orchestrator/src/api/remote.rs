//! References to values that stay on the workers that made them.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rankwise_proto::encoding::{decode_message, encode_message};
use rankwise_proto::error::Error;
use rankwise_proto::ids::RemoteId;
use rankwise_transport::payload::{Decoder, Numbers, Payload, attachments, stubs};
use rankwise_transport::runtime::block_thread_on;
use rankwise_worker::invocation::to_completion;
use rankwise_worker::remote::{AnyVec, Piece, RemoteHandle, Stored, fetch, fetch_numbers, unreadable};
use rankwise_worker::value::Value;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use crate::batch::split::{Split, SplitError, check_sizes, ranges};
use crate::batch::stored::StoredBatch;

/// A reference to a value that stays on the worker that made it.
///
/// The driver holds and passes on only the reference. A reference to a batch is cut and joined like the batch, so
/// each rank fetches just its own items, straight from their owners. The value is freed when the last reference to
/// it goes, wherever that is, or when its owner's process ends.
///
/// ```
/// use rankwise::{Error, Remote};
///
/// #[derive(Default)]
/// struct Stage;
///
/// #[rankwise::worker]
/// impl Stage {
///     #[function(collect = "flatten")]
///     fn make(&self) -> Remote<Vec<f32>> {
///         Remote::new(vec![1.0; 1000])
///     }
///
///     #[function(dispatch = "slice", collect = "sum")]
///     fn add(&self, rows: Remote<Vec<f32>>) -> Result<f32, Error> {
///         Ok(rows.fetch().wait()?.iter().sum())
///     }
/// }
///
/// async fn total(first: &StageGroup, second: &StageGroup) -> Result<f32, Error> {
///     second.add(first.make().await?).await
/// }
/// # fn main() {}
/// ```
pub struct Remote<T> {
    /// At least one, so that even an empty part has a value to take its shape from.
    pub(crate) pieces: Vec<Piece>,
    value: PhantomData<fn() -> T>,
}

struct Single<T>(Mutex<T>);

impl<T: Value> Stored for Single<T> {
    fn encode(&self, _: Option<Range<usize>>) -> Result<Payload, String> {
        Payload::of(&*self.0.lock()).map_err(|cause| cause.to_string())
    }
}

impl<T> Remote<T> {
    pub(crate) fn of(pieces: Vec<Piece>) -> Self {
        Self { pieces, value: PhantomData }
    }
}

impl<T: Value> Remote<T> {
    /// Keeps any value in this process. It cannot be cut, so where a `Split` type is sliced, mark it `#[whole]`.
    pub fn whole(value: T) -> Self {
        Self::of(vec![Piece { handle: RemoteHandle::store(Single(Mutex::new(value))), items: None }])
    }

    /// Copies a value that is in one piece, such as one from [`Remote::whole`], into this process.
    pub fn fetch_whole(&self) -> Fetch<T> {
        let several = || SplitError::new("it is in several pieces; use `fetch`");
        self.gather(move |parts, _| <[T; 1]>::try_from(parts).map(|[whole]| whole).map_err(|_| several()))
    }

    /// `join` is also told whether Python took the value for a batch.
    fn gather(&self, join: impl FnOnce(Vec<T>, bool) -> Result<T, SplitError> + Send + 'static) -> Fetch<T> {
        let trouble = |cause: &dyn fmt::Display| Error::from(*unreadable(cause));
        let fetched = fetch(self.pieces.clone());
        let is_batch = self.pieces.iter().any(|piece| piece.items.is_some());
        let value = async move {
            let payloads = fetched.await.map_err(|report| Error::from(*report))?;
            let mut decoders: Vec<_> = payloads.into_iter().map(Decoder::new).collect();
            let is_python_batch = is_batch && decoders.iter().any(Decoder::is_at_value_from_python);
            let parts = decoders.iter_mut().map(Decoder::take_from_any_language);
            let parts = parts.collect::<Result<_, _>>().map_err(|cause| trouble(&cause))?;
            join(parts, is_python_batch).map_err(|cause| trouble(&cause))
        };
        Fetch(value.boxed())
    }
}

impl<T: Value + Split> Remote<T> {
    /// Keeps a batch in this process. One that has no item count is kept as by [`Remote::whole`].
    pub fn new(batch: T) -> Self {
        match batch.item_count() {
            Ok(Some(len)) => Self::of(vec![Piece {
                handle: RemoteHandle::store(StoredBatch::new(batch, len)),
                items: Some(0..len),
            }]),
            _ => Self::whole(batch),
        }
    }

    /// Copies the items that this refers to into this process. A [`Buffer`](rankwise_worker::buffer::Buffer) in one piece on this
    /// machine is shared instead.
    pub fn fetch(&self) -> Fetch<T> {
        if Numbers::are::<T>()
            && let Ok(empty) = T::join(Vec::new())
        {
            let decode =
                |decoder: &mut Decoder| Ok(Box::new(decoder.take_from_any_language::<T>()?) as AnyVec);
            let fetched = fetch_numbers(self.pieces.clone(), Box::new(empty), decode);
            let typed =
                |values: AnyVec| *values.downcast().expect("it should have the type that it was given");
            return Fetch(
                fetched.map(move |fetched| fetched.map(typed).map_err(|report| Error::from(*report))).boxed(),
            );
        }
        self.gather(|parts, is_python_batch| {
            if is_python_batch && parts.iter().any(T::__has_whole_field) {
                return Err(SplitError::new(
                    "Python made it, and cuts a `#[whole]` field too; send that apart",
                ));
            }
            T::join(parts)
        })
    }
}

impl<T: Split> Split for Remote<T> {
    fn item_count(&self) -> Result<Option<usize>, SplitError> {
        let count: Option<usize> = self.pieces.iter().map(|piece| piece.items.as_ref().map(Range::len)).sum();
        count.map(Some).ok_or_else(|| {
            SplitError::new("it cannot be cut: its value is no batch, or was kept by `Remote::whole`")
        })
    }

    fn cut(self, sizes: &[usize]) -> Result<Vec<Self>, SplitError> {
        check_sizes(self.item_count()?.unwrap_or(0), sizes)?;
        let lengths: Vec<usize> = self.pieces.iter().flat_map(|piece| &piece.items).map(Range::len).collect();
        let part = |wanted: Range<usize>| {
            let overlap = |(piece, at): (&Piece, Range<usize>)| {
                let (start, end, first) =
                    (wanted.start.max(at.start), wanted.end.min(at.end), piece.items.as_ref()?.start);
                (start < end).then(|| Piece {
                    handle: piece.handle.clone(),
                    items: Some(start - at.start + first..end - at.start + first),
                })
            };
            let pieces: Vec<Piece> = self.pieces.iter().zip(ranges(&lengths)).filter_map(overlap).collect();
            let nothing = || {
                self.pieces
                    .iter()
                    .take(1)
                    .map(|piece| Piece { handle: piece.handle.clone(), items: Some(0..0) })
                    .collect()
            };
            Self::of(if pieces.is_empty() { nothing() } else { pieces })
        };
        Ok(ranges(sizes).map(part).collect())
    }

    fn join(parts: Vec<Self>) -> Result<Self, SplitError> {
        let pieces: Vec<Piece> = parts.into_iter().flat_map(|part| part.pieces).collect();
        if pieces.is_empty() {
            Err(SplitError::new("there are no parts to join"))
        } else {
            Ok(Self::of(pieces))
        }
    }
}

impl<T> Clone for Remote<T> {
    fn clone(&self) -> Self {
        Self::of(self.pieces.clone())
    }
}

impl<T> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.pieces).finish()
    }
}

const ONLY_IN_CALLS: &str = "a `Remote` can travel only in an argument or a result";

/// Takes their handles along with the value that is being written.
pub(crate) fn stub_of(pieces: &[Piece]) -> Result<Vec<u8>, String> {
    if !pieces.iter().all(|piece| attachments::attach_handle(piece.handle.id(), piece.handle.clone())) {
        return Err(ONLY_IN_CALLS.to_owned());
    }
    let listed: Vec<_> = pieces.iter().map(|piece| (piece.handle.id(), &piece.items)).collect();
    Ok([&stubs::REMOTE[..], &encode_message(&listed).map_err(|cause| cause.to_string())?].concat())
}

/// Finds their handles beside the value that is being read.
pub(crate) fn pieces_in(stub: &[u8]) -> Result<Vec<Piece>, &'static str> {
    let listed = stub.strip_prefix(&stubs::REMOTE).and_then(|listed| decode_message(listed).ok());
    let listed: Vec<(RemoteId, Option<Range<usize>>)> = listed.ok_or("it is no `Remote`")?;
    let piece = |(id, items)| Some(Piece { handle: attachments::handle(id)?.downcast().ok()?, items });
    let pieces: Option<Vec<Piece>> = listed.into_iter().map(piece).collect();
    pieces.filter(|pieces| !pieces.is_empty()).ok_or(ONLY_IN_CALLS)
}

impl<T> Serialize for Remote<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&stub_of(&self.pieces).map_err(ser::Error::custom)?)
    }
}

impl<'de, T> Deserialize<'de> for Remote<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(StubReader).map(Self::of)
    }
}

struct StubReader;

impl de::Visitor<'_> for StubReader {
    type Value = Vec<Piece>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a `Remote`, which travels only in an argument or a result")
    }

    fn visit_bytes<E: de::Error>(self, stub: &[u8]) -> Result<Vec<Piece>, E> {
        pieces_in(stub).map_err(E::custom)
    }
}

/// A [`Remote`]'s value on its way. Await it, or block on it with [`Fetch::wait`].
///
/// It fails with [`ErrorKind::WorkerLost`](rankwise_proto::error::ErrorKind::WorkerLost) if an owner is gone.
#[must_use = "nothing is fetched until this is awaited, or `wait` is called"]
pub struct Fetch<T>(BoxFuture<'static, Result<T, Error>>);

impl<T> Fetch<T> {
    /// Blocks this thread until the value is here.
    ///
    /// # Errors
    /// When an owner is gone, or cannot send its part.
    pub fn wait(self) -> Result<T, Error> {
        to_completion(self, block_thread_on)
    }
}

impl<T> Future for Fetch<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_unpin(cx)
    }
}

impl<T> fmt::Debug for Fetch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetch").finish_non_exhaustive()
    }
}
