//! The worker types of this executable, and the interface through which their glue is run.
#![allow(unsafe_code)] // `linkme` places the list in a linker section.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::codec::{CodecError, Decoder, Encoder, Payload};
use crate::context::Context;
use crate::error::ErrorKind;
use crate::failure::Failure;
use crate::ids::FunctionId;

/// Runs a worker type's `new`.
pub type Constructor = fn(&mut Invocation<'_>) -> Result<Box<dyn Object>, Failure>;

/// One worker type.
pub struct WorkerType {
    /// The struct's or free function's name.
    pub name: &'static str,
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

    pub(crate) fn constructor(self) -> Option<Constructor> {
        RANKWISE_WORKER_TYPES.get(self.0).map(|worker| worker.construct)
    }
}

/// A user's object, as the macros present it.
pub trait Object: 'static {
    /// Decodes the arguments, runs the function and encodes its result.
    ///
    /// # Errors
    /// When any of the three fails.
    fn invoke(&mut self, function: FunctionId, call: &mut Invocation<'_>) -> Result<Payload, Failure>;
}

/// What can be an argument or a result.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot travel between the driver and a worker",
    label = "not an owned serde value",
    note = "arguments and results must be `Serialize + DeserializeOwned + Send + 'static`"
)]
pub trait Value: Serialize + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + 'static> Value for T {}

/// How a `T` is written and read. The glue asks for `T: Value` only in [`wire`], so that a type which
/// cannot travel is reported once.
pub struct Wire<T> {
    /// Appends a value.
    pub put: fn(&mut Encoder, &T) -> Result<(), CodecError>,
    /// Reads the next value.
    pub take: fn(&mut Decoder<'_>) -> Result<T, CodecError>,
}

/// The wire form of `T`.
pub fn wire<T: Value>() -> Wire<T> {
    Wire { put: Encoder::put, take: |decoder| decoder.take() }
}

/// One call on one rank.
pub struct Invocation<'a> {
    pub(crate) context: Context,
    pub(crate) arguments: Decoder<'a>,
    pub(crate) runtime: &'a tokio::runtime::Runtime,
    pub(crate) answer: bool,
}

impl Invocation<'_> {
    /// The call's context.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The next argument.
    ///
    /// # Errors
    /// When its `Deserialize` refuses what its `Serialize` wrote.
    pub fn argument<T>(&mut self, wire: Wire<T>, name: &str) -> Result<T, Failure> {
        let unreadable =
            |error| Failure::new(ErrorKind::Argument, format!("argument `{name}` cannot be read: {error}"));
        (wire.take)(&mut self.arguments).map_err(unreadable)
    }

    /// Runs an `async` function to its end, on this thread.
    pub fn block_on<T>(&self, function: impl Future<Output = T>) -> T {
        tokio::task::LocalSet::new().block_on(self.runtime, function)
    }

    /// Encodes the result, if the caller wants this rank's.
    ///
    /// # Errors
    /// When it would not arrive unchanged.
    pub fn answer<T>(&self, wire: Wire<T>, result: T) -> Result<Payload, Failure> {
        let mut encoder = Encoder::default();
        if self.answer {
            let refused =
                |error| Failure::new(ErrorKind::Method, format!("the result cannot be sent: {error}"));
            (wire.put)(&mut encoder, &result).map_err(refused)?;
        }
        Ok(encoder.finish())
    }

    /// For a function id that the type does not have.
    pub fn unknown(&self, function: FunctionId) -> Failure {
        Failure::new(ErrorKind::Argument, format!("the worker has no function number {}", function.0))
    }
}
