//! Python values in payloads, for either language.

use pyo3::prelude::*;
use rankwise_transport::payload::{CodecError, Decoder, Encoder, Payload, Untyped};
use rankwise_worker::value::ValueCodec;

use crate::errors::describe;
use crate::{msgpack, pickle};

/// An argument or a result.
pub struct Value(pub Py<PyAny>);

/// How a value is written. Reading needs none, since every value says which it has.
#[derive(Clone, Copy)]
pub enum Format {
    Pickle,
    /// For a checkpoint.
    StoredPickle,
    /// For a reader that may be Rust.
    MessagePack,
}

pub const CODEC: ValueCodec<Value> = ValueCodec {
    put: |encoder, value| Python::attach(|py| Format::Pickle.put(encoder, value.0.bind(py))),
    deal_numbers: |_, _, _| None,
    move_numbers: |_, _| false,
    take: |decoder| Python::attach(|py| take(py, decoder).map(|value| Value(value.unbind()))),
};

fn refusal(exception: PyErr) -> CodecError {
    CodecError::new(describe(exception))
}

impl Format {
    pub fn for_rust_if(is_for_rust: bool) -> Self {
        if is_for_rust { Self::MessagePack } else { Self::Pickle }
    }

    pub fn codec(self) -> ValueCodec<Value> {
        match self {
            Self::Pickle => CODEC,
            Self::StoredPickle => ValueCodec {
                put: |encoder, value| Python::attach(|py| Self::StoredPickle.put(encoder, value.0.bind(py))),
                ..CODEC
            },
            Self::MessagePack => ValueCodec {
                put: |encoder, value| Python::attach(|py| Self::MessagePack.put(encoder, value.0.bind(py))),
                ..CODEC
            },
        }
    }

    pub fn put(self, encoder: &mut Encoder, value: &Bound<'_, PyAny>) -> Result<(), CodecError> {
        match self {
            Self::Pickle | Self::StoredPickle => {
                let is_stored = matches!(self, Self::StoredPickle);
                encoder.put_pickle(|into| pickle::write(value, is_stored, into).map_err(refusal))
            }
            Self::MessagePack => encoder.put_from_python(|| msgpack::from_python(value).map_err(refusal)),
        }
    }

    /// A payload of one value.
    pub fn encode(self, value: &Bound<'_, PyAny>) -> Result<Payload, CodecError> {
        let mut encoder = Encoder::default();
        self.put(&mut encoder, value).map(|()| encoder.finish())
    }
}

pub fn take<'py>(py: Python<'py>, decoder: &mut Decoder) -> Result<Bound<'py, PyAny>, CodecError> {
    decoder.take_untyped(|untyped| {
        let value = match untyped {
            Untyped::Pickle(bytes) => pickle::read(py, bytes),
            Untyped::MessagePack(value) => msgpack::to_python(py, &value),
            Untyped::Numbers(numbers) => msgpack::list_of(py, numbers.values()),
        };
        value.map_err(refusal)
    })
}

pub fn decode(py: Python<'_>, payload: Payload) -> Result<Bound<'_, PyAny>, CodecError> {
    take(py, &mut Decoder::new(payload))
}
