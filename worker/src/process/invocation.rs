//! One call on one rank, as the macros' glue sees it.

use std::rc::Rc;
use std::sync::Arc;

use super::Outlet;
use crate::codec::{Decoder, Encoder, Payload};
use crate::comm::fabric::Fabric;
use crate::context::Context;
use crate::error::ErrorKind;
use crate::failure::Failure;
use crate::ids::{CallId, FunctionId};
use crate::registry::Wire;

/// What the main thread runs calls with.
pub(super) struct Executor {
    pub outlet: Arc<Outlet>,
    pub fabric: Arc<Fabric>,
    pub runtime: tokio::runtime::Handle,
    pub local: tokio::task::LocalSet,
}

impl Executor {
    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(self.local.run_until(work))
    }
}

/// One call on one rank.
pub struct Invocation {
    pub(super) call: CallId,
    pub(super) context: Context,
    pub(super) arguments: Decoder,
    pub(super) executor: Rc<Executor>,
    pub(super) answer: bool,
}

impl Invocation {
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
        self.executor.block_on(function)
    }

    /// Encodes the result, if the caller wants this rank's.
    ///
    /// # Errors
    /// When it would not arrive unchanged, or is too large.
    pub fn answer<T>(&self, wire: Wire<T>, result: T) -> Result<Payload, Failure> {
        let mut encoder = Encoder::default();
        if self.answer {
            let refused =
                |error| Failure::new(ErrorKind::Method, format!("the result cannot be sent: {error}"));
            (wire.put)(&mut encoder, &result).map_err(refused)?;
        }
        let (payload, limit) = (encoder.finish(), self.context.identity().group.max_message);
        if payload.size() <= limit {
            Ok(payload)
        } else {
            Err(Failure::too_large("the result takes", payload.size(), limit))
        }
    }

    /// For a function id that the type does not have.
    pub fn unknown(&self, function: FunctionId) -> Failure {
        Failure::new(ErrorKind::Argument, format!("the worker has no function number {}", function.0))
    }
}
