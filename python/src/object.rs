//! A Python object in a rank, behind the interface that the macros give a Rust one.

use std::borrow::Cow;
use std::rc::Rc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyString, PyTuple};
use rankwise::__private::shards;
use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::{Language, WorkerSchema};
use rankwise_proto::state::StateLayout;
use rankwise_transport::payload::{Decoder, Payload};
use rankwise_worker::invocation::Invocation;
use rankwise_worker::registry::{Constructor, Object, Started};

use crate::context::Context;
use crate::coroutine::{ENCODED, Encoded, Task};
use crate::errors::{failure, forget_described};
use crate::fork::is_forked;
use crate::format::{self, CODEC, Format, Value};
use crate::hooks::hook;

/// Any class can be built, since its definition comes with its constructor's arguments.
pub fn find_type(schema: &WorkerSchema) -> Result<(Cow<'static, WorkerSchema>, Constructor), Failure> {
    Ok((Cow::Owned(schema.clone()), construct))
}

/// For what the user's code has given. A child that it has forked ends here, and does not answer calls too.
fn returned<T>(py: Python<'_>, outcome: PyResult<T>) -> Result<T, Failure> {
    if is_forked() {
        let exception = outcome.as_ref().err().map(|exception| exception.value(py));
        let _ = hook(intern!(py, "end_forked_child")).and_then(|end| end.call1((exception,)));
    }
    outcome.map_err(|exception| failure(py, exception))
}

type Arguments<'py> = (Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>);

/// `name_of` names the parameter at a position. Among pickles, the names of the keywords may come first.
fn arguments<'py>(
    py: Python<'py>,
    decoder: &mut Decoder,
    are_pickles: bool,
    name_of: impl Fn(usize) -> Option<String>,
) -> Result<Arguments<'py>, Failure> {
    let unreadable = |what: &str, cause| {
        forget_described();
        Failure::new(ErrorKind::Argument, format!("{what} cannot be read: {cause}"))
    };
    let has_keywords = are_pickles && !decoder.is_at_end() && !decoder.is_at_pickle();
    let keywords: Vec<String> = if has_keywords {
        decoder.take().map_err(|cause| unreadable("the keywords", cause))?
    } else {
        Vec::new()
    };
    let mut values = Vec::new();
    let mut first_unreadable = None;
    for _ in 0..decoder.values_left() {
        let value = format::take(py, decoder).unwrap_or_else(|cause| {
            first_unreadable.get_or_insert((values.len(), cause));
            py.None().into_bound(py)
        });
        values.push(value);
    }
    let by_keyword = values.split_off(values.len().saturating_sub(keywords.len()));
    if let Some((position, cause)) = first_unreadable {
        let name = position
            .checked_sub(values.len())
            .map_or_else(|| name_of(position), |at| keywords.get(at).cloned());
        return Err(unreadable(
            &name.map_or("an argument".to_owned(), |name| format!("argument `{name}`")),
            cause,
        ));
    }
    let pack = || {
        let kwargs = has_keywords.then(|| keywords.iter().zip(by_keyword).into_py_dict(py)).transpose()?;
        Ok((PyTuple::new(py, values)?, kwargs))
    };
    pack().map_err(|exception| failure(py, exception))
}

/// Its attribute, whether it is a stream, and whether Rust reads its result.
#[derive(FromPyObject)]
struct Function(Py<PyString>, bool, bool);

/// The package's `Instance`.
struct Instance {
    instance: Py<PyAny>,
    functions: Vec<Function>,
    has_python_driver: bool,
    /// What has those attributes. Absent while it is being built.
    object: Option<Py<PyAny>>,
}

fn construct(call: &mut Invocation) -> Result<Box<dyn Object>, Failure> {
    let has_python_driver = call.arguments().is_at_pickle();
    let definition = call.argument(CODEC, "definition")?;
    Python::attach(|py| {
        let context = Context(call.context().clone());
        let prepared =
            hook(intern!(py, "Instance")).and_then(|prepare| prepare.call1((definition.0, context)));
        let instance = returned(py, prepared)?;
        let functions = returned(py, instance.getattr("functions").and_then(|listed| listed.extract()))?;
        let mut built = Instance { instance: instance.unbind(), functions, has_python_driver, object: None };
        let given = built.arguments(py, None, call)?;
        built.object = Some(returned(py, built.instance.call_method1(py, "build", given))?);
        Ok(Box::new(built) as Box<dyn Object>)
    })
}

/// What calling a function has given.
enum Begun {
    Answered(Payload),
    /// It runs on the main thread, in this context.
    Generator(Py<PyAny>, Py<Context>, Option<Format>),
    Coroutine(Task),
    Stream(Task),
}

impl Instance {
    /// Of a function, or of the constructor.
    fn arguments<'py>(
        &self,
        py: Python<'py>,
        id: Option<u16>,
        call: &mut Invocation,
    ) -> Result<Arguments<'py>, Failure> {
        let name_of = |position| {
            self.instance.call_method1(py, "parameter_name", (id, position)).ok()?.extract(py).ok()
        };
        let are_pickles =
            call.client_language().map_or(self.has_python_driver, |own| own == Language::Python);
        arguments(py, call.arguments(), are_pickles, name_of)
    }

    fn begin(
        &self,
        function: FunctionId,
        call: &mut Invocation,
        is_concurrent: bool,
    ) -> Result<Begun, Failure> {
        let known = self.object.as_ref().zip(self.functions.get(usize::from(function.0)));
        let (object, &Function(ref name, is_stream, is_for_rust)) =
            known.ok_or_else(|| call.unknown(function))?;
        let is_for_rust = call.client_language().map_or(is_for_rust, |own| own == Language::Rust);
        let format = if call.is_saving() { Format::StoredPickle } else { Format::for_rust_if(is_for_rust) };
        let sharded = call.snapshot_functions().filter(|functions| functions.layout == StateLayout::Sharded);
        let gives_shard = sharded.is_some_and(|functions| functions.snapshot == function);
        let wanted = call.is_answer_wanted().then_some(format);
        Python::attach(|py| {
            let (args, kwargs) = if sharded.is_some_and(|functions| functions.restore == function) {
                let share = shards::<Value>().take(call, CODEC).inspect_err(|_| forget_described())?;
                (returned(py, PyTuple::new(py, [share.0]))?, None)
            } else {
                self.arguments(py, Some(function.0), call)?
            };
            let instance = self.instance.bind(py);
            let run = || {
                let context = Py::new(py, Context(call.context().clone()))?;
                hook(intern!(py, "set_context"))?.call1((&context,))?;
                let mut result = object.bind(py).call_method(name, args, kwargs.as_ref())?;
                if gives_shard {
                    hook(intern!(py, "check_shard"))?.call1((&result,))?;
                }
                if is_stream {
                    result = hook(intern!(py, "as_generator"))?.call1((result,))?;
                }
                let needs_loop = is_concurrent
                    || result.get_type().is(&hook(intern!(py, "CoroutineType"))?)
                    || is_stream && result.hasattr(intern!(py, "__anext__"))?;
                Ok((result, context, needs_loop))
            };
            let (result, context, needs_loop) = returned(py, run())?;
            if needs_loop {
                let start = |reporter| {
                    let arguments = (result, is_stream, context, reporter);
                    instance.call_method1(intern!(py, "start_task"), arguments).map(Bound::unbind)
                };
                let task = returned(py, Task::start(wanted, start))?;
                return Ok(if is_stream { Begun::Stream(task) } else { Begun::Coroutine(task) });
            }
            if is_stream {
                return Ok(Begun::Generator(result.unbind(), context, wanted));
            }
            let (codec, result) = (format.codec(), Value(result.unbind()));
            let answer =
                if gives_shard { shards().give(call, codec, result) } else { call.answer(codec, result) };
            answer.map(Begun::Answered).inspect_err(|_| forget_described())
        })
    }

    fn send_items(
        &self,
        generator: Py<PyAny>,
        context: Py<Context>,
        wanted: Option<Format>,
        call: &Invocation,
    ) -> Result<Payload, Failure> {
        let next = || {
            Python::attach(|py| {
                let step = self.instance.call_method1(py, intern!(py, "advance"), (&generator, &context));
                let item = returned(py, step.and_then(|step| step.extract::<Option<(Py<PyAny>,)>>(py)));
                let encoded = |(item,): (Py<PyAny>,)| Encoded::of(item.into_bound(py), wanted);
                item.map(|item| item.map(encoded)).transpose()
            })
        };
        let sent = call.stream_alone(ENCODED, futures::stream::iter(std::iter::from_fn(next)), |item| item);
        Python::attach(|py| {
            let closed = self.instance.call_method1(py, "close_generator", (generator, context));
            sent.and_then(|payload| returned(py, closed).map(|_| payload))
        })
    }
}

impl Object for Instance {
    fn invoke(&mut self, function: FunctionId, call: &mut Invocation) -> Result<Payload, Failure> {
        match self.begin(function, call, false)? {
            Begun::Answered(payload) => Ok(payload),
            Begun::Generator(generator, context, wanted) => self.send_items(generator, context, wanted, call),
            Begun::Coroutine(task) => call.answer(ENCODED, call.block_on(task.result())?),
            Begun::Stream(mut task) => {
                let sent =
                    call.stream_alone(ENCODED, futures::stream::poll_fn(|cx| task.poll_item(cx)), |item| {
                        item
                    });
                call.block_on(task.close());
                sent
            }
        }
    }

    fn start(self: Rc<Self>, function: FunctionId, mut call: Invocation) -> Started {
        Box::pin(async move {
            match self.begin(function, &mut call, true)? {
                Begun::Coroutine(task) => call.answer(ENCODED, task.result().await?),
                Begun::Stream(mut task) => {
                    let sent = call
                        .stream(ENCODED, futures::stream::poll_fn(|cx| task.poll_item(cx)), |item| item)
                        .await;
                    task.close().await;
                    sent
                }
                Begun::Answered(_) | Begun::Generator(..) => {
                    unreachable!("concurrent calls run on the event loop")
                }
            }
        })
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        Python::attach(|py| {
            // In a list, so that the package can let go of it in the object's own context.
            let last_reference = Vec::from_iter(self.object.take());
            if let Err(exception) = self.instance.call_method1(py, "drop", (last_reference,)) {
                exception.write_unraisable(py, None);
            }
        });
    }
}
