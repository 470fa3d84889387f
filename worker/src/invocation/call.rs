//! One call on one rank, as the macros' glue sees it.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;

use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::{CallId, FunctionId};
use rankwise_proto::messages::call::{ClientNeeds, EXPORT_SIZE, MAX_REFERENCES_SIZE};
use rankwise_proto::schema::{Language, SnapshotFunctions};
use rankwise_transport::payload::{CodecError, Decoder, Encoder, Payload, shards};

use super::worker_lane::WorkerLane;
use crate::context::Context;
use crate::peers::Fabric;
use crate::remote::bulk;
use crate::value::ValueCodec;

/// What the main thread runs calls with.
pub(crate) struct Executor {
    pub lane: Arc<WorkerLane>,
    pub fabric: Arc<Fabric>,
    pub runtime: tokio::runtime::Handle,
    pub local: tokio::task::LocalSet,
}

impl Executor {
    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        to_completion(work, |work| self.run(work))
    }

    fn run(&self, work: Pin<&mut dyn Future<Output = ()>>) {
        self.runtime.block_on(self.local.run_until(work));
    }
}

/// Has `run`, which is not generic, poll `work` to its end. So a user's crate compiles no runtime for its futures.
///
/// # Panics
/// If `run` returns before that.
pub fn to_completion<T>(
    work: impl Future<Output = T>,
    run: impl FnOnce(Pin<&mut dyn Future<Output = ()>>),
) -> T {
    let mut work = pin!(work);
    let mut output = None;
    run(pin!(std::future::poll_fn(|cx| work.as_mut().poll(cx).map(|value| output = Some(value)))));
    output.expect("the future should have been run to its end")
}

/// One call on one rank.
pub struct Invocation {
    pub(crate) call: CallId,
    pub(crate) context: Context,
    pub(crate) arguments: Decoder,
    pub(crate) executor: Rc<Executor>,
    pub(crate) answer: bool,
    pub(crate) client: Option<ClientNeeds>,
    pub(crate) is_saving: bool,
    pub(crate) snapshot_functions: Option<SnapshotFunctions>,
}

fn unreadable(name: &str, cause: &CodecError) -> Failure {
    Failure::new(ErrorKind::Argument, format!("argument `{name}` cannot be read: {cause}"))
}

fn unsendable(cause: CodecError) -> Failure {
    Failure::new(ErrorKind::Method, format!("the result cannot be sent: {cause}"))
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
    pub fn argument<T>(&mut self, codec: ValueCodec<T>, name: &str) -> Result<T, Failure> {
        (codec.take)(&mut self.arguments).map_err(|cause| unreadable(name, &cause))
    }

    /// For a caller that does not know beforehand how many arguments there are.
    pub fn arguments(&mut self) -> &mut Decoder {
        &mut self.arguments
    }

    /// Whether the caller wants this rank's result.
    pub fn is_answer_wanted(&self) -> bool {
        self.answer
    }

    /// What has encoded the arguments and will read the result, unless that is the driver.
    pub fn client_language(&self) -> Option<Language> {
        self.client.map(|client| client.language)
    }

    /// Whether the result goes into a checkpoint, for another run of the program to read.
    pub fn is_saving(&self) -> bool {
        self.is_saving
    }

    /// Of the object that is called.
    pub fn snapshot_functions(&self) -> Option<SnapshotFunctions> {
        self.snapshot_functions
    }

    /// Runs an `async` function to its end, on this thread.
    pub fn block_on<T>(&self, function: impl Future<Output = T>) -> T {
        self.executor.block_on(function)
    }

    /// Encodes the result, if the caller wants this rank's.
    ///
    /// # Errors
    /// When it would not arrive unchanged, or is too large.
    pub fn answer<T>(&self, codec: ValueCodec<T>, mut result: T) -> Result<Payload, Failure> {
        let mut encoder = Encoder::default();
        let is_moved = self.is_saving && (codec.move_numbers)(&mut encoder, &mut result);
        if self.answer && !is_moved {
            (codec.put)(&mut encoder, &result).map_err(unsendable)?;
        }
        self.finish(encoder)
    }

    /// Makes a shard of the answer of a sharded `#[snapshot]`.
    ///
    /// # Errors
    /// When it would be too large to be given back.
    pub fn shard(&self, item_count: usize, answer: Payload) -> Result<Payload, Failure> {
        let shard = shards::shard(item_count, answer);
        self.check_size(shard.size() + shards::RANGE_SIZE).map(|()| shard)
    }

    fn finish(&self, encoder: Encoder) -> Result<Payload, Failure> {
        let payload = encoder.finish();
        let references = payload.handles().count();
        if references as u64 * EXPORT_SIZE > MAX_REFERENCES_SIZE {
            return Err(Failure::too_many_references("the result has", references));
        }
        self.check_size(payload.size())?;
        let is_fetched = self.client.is_some_and(|client| client.fetches_bulk);
        Ok(if is_fetched { bulk::keep_if_large(payload) } else { payload })
    }

    fn check_size(&self, size: u64) -> Result<(), Failure> {
        let limit = self.context.0.identity().group.max_message;
        if size <= limit || self.is_saving {
            Ok(())
        } else {
            Err(Failure::too_large("the result takes", size, limit))
        }
    }

    /// For a function id that the type does not have.
    pub fn unknown(&self, function: FunctionId) -> Failure {
        Failure::new(ErrorKind::Argument, format!("the worker has no function number {}", function.0))
    }
}
