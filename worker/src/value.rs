//! What can be an argument or a result, and how it is written and read.

use rankwise_transport::payload::{CodecError, Decoder, Encoder};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What can be an argument or a result.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot travel between the driver and a worker",
    label = "not an owned serde value",
    note = "arguments and results must be `Serialize + DeserializeOwned + Send + 'static`, or a result `impl Stream<Item = T>`"
)]
pub trait Value: Serialize + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + 'static> Value for T {}

/// How a `T` is written and read. The glue asks for `T: Value` only in [`codec`], so that a type which
/// cannot travel is reported once.
pub struct ValueCodec<T> {
    /// Appends a value.
    pub put: fn(&mut Encoder, &T) -> Result<(), CodecError>,
    /// See [`Encoder::deal_numbers`].
    pub deal_numbers: DealNumbers<T>,
    /// See [`Encoder::move_numbers`].
    pub move_numbers: fn(&mut Encoder, &mut T) -> bool,
    /// Reads the next value.
    pub take: fn(&mut Decoder) -> Result<T, CodecError>,
}

impl<T> Clone for ValueCodec<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for ValueCodec<T> {}

type DealNumbers<T> = fn(&T, &[usize], &mut [Encoder]) -> Option<Result<(), CodecError>>;

/// The codec of `T`.
pub fn codec<T: Value>() -> ValueCodec<T> {
    ValueCodec {
        put: Encoder::put,
        deal_numbers: |value, sizes, encoders| Encoder::deal_numbers(value, sizes, encoders),
        move_numbers: |encoder, value| encoder.move_numbers(value),
        take: |decoder| decoder.take(),
    }
}

/// The codec of a `T` that Python may have written.
pub fn python_codec<T: Value>() -> ValueCodec<T> {
    ValueCodec { take: |decoder| decoder.take_from_any_language(), ..codec() }
}
