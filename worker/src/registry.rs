//! The worker types of this executable, and the interface through which their glue is run.
#![allow(unsafe_code)] // `linkme` places the list in a linker section.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::codec::{CodecError, Decoder, Encoder, Payload};
use crate::failure::Failure;
use crate::ids::FunctionId;
use crate::process::Invocation;

/// Runs a worker type's `new`.
pub type Constructor = fn(&mut Invocation) -> Result<Box<dyn Object>, Failure>;

/// One worker type.
pub struct WorkerType {
    /// The struct's or free function's name.
    pub name: &'static str,
    /// As `Worker::new`.
    pub constructor_name: &'static str,
    /// As `Worker::drop`.
    pub drop_name: &'static str,
    /// As `Worker::function`, by id.
    pub function_names: &'static [&'static str],
    /// Builds it.
    pub construct: Constructor,
}

/// Every worker type that was linked in.
#[linkme::distributed_slice]
pub static RANKWISE_WORKER_TYPES: [WorkerType];

/// A worker type's position in the list, which is the same in every process of one executable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerKind(usize);

impl WorkerKind {
    /// The position of `worker`, which the macros have put in the list.
    pub fn of(worker: &'static WorkerType) -> Option<Self> {
        RANKWISE_WORKER_TYPES.iter().position(|listed| std::ptr::eq(listed, worker)).map(Self)
    }

    pub(crate) fn worker(self) -> Option<&'static WorkerType> {
        RANKWISE_WORKER_TYPES.get(self.0)
    }
}

/// A `concurrent` function that is running.
pub type Started = futures::future::LocalBoxFuture<'static, Result<Payload, Failure>>;

/// A user's object, as the macros present it.
pub trait Object: 'static {
    /// Decodes the arguments, runs the function and encodes its result.
    ///
    /// # Errors
    /// When any of the three fails.
    fn invoke(&mut self, function: FunctionId, call: &mut Invocation) -> Result<Payload, Failure>;

    /// The same for a `concurrent` function.
    fn start(self: std::rc::Rc<Self>, function: FunctionId, call: Invocation) -> Started;
}

/// What can be an argument or a result.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot travel between the driver and a worker",
    label = "not an owned serde value",
    note = "arguments and results must be `Serialize + DeserializeOwned + Send + 'static`, or a result `impl Stream<Item = T>`"
)]
pub trait Value: Serialize + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + 'static> Value for T {}

/// How a `T` is written and read. The glue asks for `T: Value` only in [`wire`], so that a type which
/// cannot travel is reported once.
pub struct Wire<T> {
    /// Appends a value.
    pub put: fn(&mut Encoder, &T) -> Result<(), CodecError>,
    /// See [`Encoder::deal_numbers`].
    pub deal_numbers: DealNumbers<T>,
    /// Reads the next value.
    pub take: fn(&mut Decoder) -> Result<T, CodecError>,
}

type DealNumbers<T> = fn(&T, &[usize], &mut [Encoder]) -> Option<Result<(), CodecError>>;

/// The wire form of `T`.
pub fn wire<T: Value>() -> Wire<T> {
    Wire { put: Encoder::put, deal_numbers: Encoder::deal_numbers, take: |decoder| decoder.take() }
}

impl<T> Clone for Wire<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Wire<T> {}
