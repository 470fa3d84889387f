//! A marked function and a worker's schema, checked by the same rules as Rust's.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyInt, PyString, PyTuple};
use rankwise::__private::embedded::{Column, Cut, Unsendable};
use rankwise::__private::{Arguments, Packer, Whole, codec};
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::{FunctionSchema, Language, SnapshotFunctions, Targets, WorkerSchema};
use rankwise_proto::signature::{self, Parameter};
use rankwise_proto::state::StateLayout;
use rankwise_rules::{CONCURRENT_CALLS, Collect, Declaration, Dispatch, Execute, Runners};
use rankwise_transport::payload::Payload;

use crate::batch::{is_batch, why_whole};
use crate::errors::describe;
use crate::format::{Format, Value};

/// What a function's signature says.
#[derive(FromPyObject)]
pub struct Signature {
    /// Of the parameters that take an argument by position.
    positional: Vec<String>,
    /// Of `*args`.
    variadic: Option<String>,
    /// How many of those have no default.
    required: usize,
    is_undecorated: bool,
    is_async: bool,
    is_stream: bool,
}

impl Signature {
    fn to_schema(&self, declaration: &Declaration, whole: &[String]) -> signature::FunctionSignature {
        let parameter = |(position, name): (usize, &String)| Parameter {
            name: name.clone().into(),
            type_name: None,
            has_default: position >= self.required,
        };
        signature::FunctionSignature {
            parameters: self.positional.iter().enumerate().map(parameter).collect(),
            is_open: self.variadic.is_some() || !self.is_undecorated,
            whole: whole.iter().cloned().map(Into::into).collect(),
            result: None,
            dispatch: declaration.dispatch().word().into(),
            collect: declaration.collect().word().into(),
            pickled_options: None,
        }
    }
}

/// The arguments of `rankwise.function`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Options<'py> {
    dispatch: Option<Bound<'py, PyAny>>,
    execute: Bound<'py, PyAny>,
    collect: Bound<'py, PyAny>,
    group: Option<String>,
    over: Option<String>,
    chunk: Option<Bound<'py, PyAny>>,
    concurrent: Bound<'py, PyAny>,
    skip_empty: bool,
    retry: bool,
    whole: Vec<String>,
}

fn mode<T: Copy>(
    option: &str,
    given: &Bound<'_, PyAny>,
    words: &[(&str, T)],
    custom: Option<T>,
) -> PyResult<T> {
    let word = given.cast::<PyString>().ok().map(ToString::to_string);
    let known = words.iter().find(|(known, _)| Some(*known) == word.as_deref()).map(|(_, mode)| *mode);
    known.or(custom.filter(|_| given.is_callable())).ok_or_else(|| {
        let choices = words.iter().map(|(word, _)| format!("\"{word}\"")).collect::<Vec<_>>().join(", ");
        let or_own = if custom.is_some() { ", or a function of yours" } else { "" };
        PyValueError::new_err(format!("`{option}` cannot be {given:?}; the choices are {choices}{or_own}"))
    })
}

fn count(option: &str, given: &Bound<'_, PyAny>) -> PyResult<usize> {
    let number = given.extract().ok().filter(|number| *number > 0 && given.is_exact_instance_of::<PyInt>());
    number.ok_or_else(|| {
        PyValueError::new_err(format!("`{option}` cannot be {given:?}; write a number above 0"))
    })
}

#[pyclass(frozen, module = "rankwise._native")]
pub struct Function {
    schema: FunctionSchema,
    pub declaration: Declaration,
    /// The option as it was given, which is the user's function where the mode is `Custom`.
    dispatch: Option<Py<PyAny>>,
    pub collect: Py<PyAny>,
    whole: Vec<String>,
    signature: Signature,
    /// Of its arguments.
    format: Format,
}

#[pymethods]
impl Function {
    #[new]
    fn new(name: String, options: &Bound<'_, PyAny>, signature: Signature) -> PyResult<Self> {
        let options: Options<'_> = options.extract()?;
        let chunk = options.chunk.as_ref().map(|chunk| count("chunk", chunk)).transpose()?;
        let concurrent = match options.concurrent.cast::<PyBool>() {
            Ok(switch) => switch.is_true().then_some(CONCURRENT_CALLS),
            Err(_) => Some(count("concurrent", &options.concurrent)?),
        };
        let dispatch = |given| mode("dispatch", given, &Dispatch::WORDS, Some(Dispatch::Custom));
        let declaration = Declaration {
            dispatch: options.dispatch.as_ref().map(dispatch).transpose()?,
            execute: mode("execute", &options.execute, &Execute::WORDS, None)?,
            collect: mode("collect", &options.collect, &Collect::WORDS, Some(Collect::Custom))?,
            has_over: options.over.is_some(),
            has_chunk: chunk.is_some(),
            is_concurrent: concurrent.is_some(),
            skip_empty: options.skip_empty,
            retry: options.retry,
            is_async: signature.is_async,
            is_stream: signature.is_stream,
        };
        if let Some((_, mistake)) = declaration.mistake() {
            return Err(PyValueError::new_err(mistake));
        }
        let schema = FunctionSchema {
            name: name.into(),
            role: options.group.map(Into::into),
            targets: match declaration.runners() {
                Runners::All => Targets::All,
                Runners::FirstAnswers => Targets::FirstAnswers,
                Runners::FirstRuns => Targets::FirstRuns,
                Runners::AnyRuns => Targets::AnyRuns,
                Runners::Chunks => Targets::Chunks(chunk),
            },
            over: options.over.map(Into::into),
            retry: options.retry,
            skip_empty: options.skip_empty,
            concurrent,
            is_stream: signature.is_stream,
            signature: signature.to_schema(&declaration, &options.whole),
        };
        let (dispatch, collect) = (options.dispatch.map(Bound::unbind), options.collect.unbind());
        Ok(Self {
            schema,
            declaration,
            dispatch,
            collect,
            whole: options.whole,
            signature,
            format: Format::Pickle,
        })
    }

    /// Only to call one that the job has declared, and so checked. Each mode is a word or a function.
    #[staticmethod]
    fn described(
        modes: (Bound<'_, PyAny>, Bound<'_, PyAny>),
        positional: Vec<String>,
        whole: Vec<String>,
        is_stream: bool,
        is_rust: bool,
    ) -> PyResult<Self> {
        let (dispatch, collect) = modes;
        let declaration = Declaration {
            dispatch: Some(mode("dispatch", &dispatch, &Dispatch::WORDS, Some(Dispatch::Custom))?),
            collect: mode("collect", &collect, &Collect::WORDS, Some(Collect::Custom))?,
            is_stream,
            ..Declaration::default()
        };
        let signature = Signature {
            positional,
            variadic: None,
            required: 0,
            is_undecorated: false,
            is_async: false,
            is_stream,
        };
        Ok(Self {
            schema: FunctionSchema::plain(""),
            declaration,
            dispatch: Some(dispatch.unbind()),
            collect: collect.unbind(),
            whole,
            signature,
            format: Format::for_rust_if(is_rust),
        })
    }

    #[getter]
    fn is_stream(&self) -> bool {
        self.declaration.is_stream
    }

    /// Whether it cuts its arguments.
    #[getter]
    fn cuts(&self) -> bool {
        self.declaration.dispatch().cuts()
    }

    /// Whether the caller gets each rank's result or items apart.
    #[getter]
    fn keeps_ranks_apart(&self) -> bool {
        self.declaration.collect() == Collect::None
    }
}

/// What a call was given. The names of its keywords travel first, if it has any, and their values last.
pub struct Given<'a, 'py>(pub &'a Bound<'py, PyTuple>, pub &'a Bound<'py, PyDict>);

impl<'py> Given<'_, 'py> {
    fn keywords(&self) -> Result<Vec<String>, Unsendable> {
        let names = self.1.iter().map(|(name, _)| name.extract()).collect::<PyResult<_>>();
        names.map_err(|exception| Unsendable(format!("a keyword cannot be sent: {}", describe(exception))))
    }

    fn values(&self) -> impl Iterator<Item = Bound<'py, PyAny>> {
        self.0.iter().chain(self.1.iter().map(|(_, value)| value))
    }
}

impl Function {
    /// Of the argument at `position` among a call's values.
    fn name_of(
        &self,
        position: usize,
        positional_count: usize,
        keywords: &[String],
    ) -> std::borrow::Cow<'_, str> {
        let Signature { positional, variadic, .. } = &self.signature;
        match (position.checked_sub(positional_count), positional.get(position)) {
            (Some(keyword), _) => keywords[keyword].clone().into(),
            (None, Some(name)) => name.into(),
            (None, None) => {
                format!("{}[{}]", variadic.as_deref().unwrap_or("args"), position - positional.len()).into()
            }
        }
    }

    /// Appends all arguments, whole.
    pub fn pack(&self, mut packer: Packer, given: &Given<'_, '_>) -> Result<Payload, Unsendable> {
        let keywords = given.keywords()?;
        if !keywords.is_empty() {
            packer = packer.put("keywords", codec(), &keywords)?;
        }
        for (position, value) in given.values().enumerate() {
            packer = packer.put(
                &self.name_of(position, given.0.len(), &keywords),
                self.format.codec(),
                &Value(value.unbind()),
            )?;
        }
        packer.finish()
    }

    fn columns(&self, given: &Given<'_, '_>) -> Result<Vec<Box<dyn Column>>, Unsendable> {
        let keywords = given.keywords()?;
        let mut columns = Vec::new();
        if !keywords.is_empty() {
            columns.push(Whole.column("keywords", codec(), keywords.clone()));
        }
        for (position, value) in given.values().enumerate() {
            let name = self.name_of(position, given.0.len(), &keywords).into_owned();
            let is_cut =
                !self.whole.contains(&name) && is_batch(&value).map_err(describe).map_err(Unsendable)?;
            let value = Value(value.unbind());
            columns.push(if is_cut {
                Cut.column(name, self.format.codec(), value)
            } else {
                Whole.column(name, self.format.codec(), value)
            });
        }
        if columns.iter().all(|column| column.is_whole()) {
            let reason = given.values().enumerate().find_map(|(position, value)| {
                Some(format!(
                    "in `{}`, {}",
                    self.name_of(position, given.0.len(), &keywords),
                    why_whole(&value)?
                ))
            });
            let fix =
                reason.as_deref().unwrap_or("pass a list, an array or a tensor, or use `dispatch=\"all\"`");
            return Err(Unsendable(format!("there is no argument to cut; {fix}")));
        }
        Ok(columns)
    }

    fn pack_for_rank(&self, ranks: usize, rank: usize, given: &Given<'_, '_>) -> Result<Payload, Unsendable> {
        let py = given.0.py();
        let dealt = || {
            let arguments = (ranks, rank).into_pyobject(py)?.add(given.0)?.cast_into::<PyTuple>()?;
            self.dispatch.as_ref().into_pyobject(py)?.call(arguments, Some(given.1))
        };
        let dealt = dealt()
            .map_err(|cause| Unsendable(format!("its `dispatch` function raised {}", describe(cause))))?;
        let (args, kwargs) = dealt
            .extract::<(Vec<Bound<'_, PyAny>>, Bound<'_, PyDict>)>()
            .and_then(|(args, kwargs)| Ok((PyTuple::new(py, args)?, kwargs)))
            .map_err(|_| Unsendable("its `dispatch` function must return `(args, kwargs)`".to_owned()))?;
        self.pack(Packer::default(), &Given(&args, &kwargs))
    }

    /// They are encoded on the thread that sends the call.
    pub fn arguments(this: &Bound<'_, Self>, given: &Given<'_, '_>) -> Arguments {
        let function = this.get();
        match function.declaration.dispatch() {
            Dispatch::All => {
                let packed = function.pack(Packer::default(), given);
                Arguments::same(|| packed)
            }
            Dispatch::Slice | Dispatch::Balance => match function.columns(given) {
                Ok(columns) => Arguments::of_columns(columns, "name one in `whole=[…]`"),
                Err(problem) => Arguments::same(|| Err(problem)),
            },
            Dispatch::Custom => {
                let (this, args, kwargs) =
                    (this.clone().unbind(), given.0.clone().unbind(), given.1.clone().unbind());
                Arguments::each(Box::new(move |ranks, rank| {
                    Python::attach(|py| {
                        this.get().pack_for_rank(ranks, rank, &Given(args.bind(py), kwargs.bind(py)))
                    })
                }))
            }
        }
    }
}

/// A class or a free function, as the core knows it.
#[pyclass(frozen, module = "rankwise._native")]
pub struct Schema(pub WorkerSchema);

#[pymethods]
impl Schema {
    /// With a `layout`, the last two functions are the snapshot and the restore. Each comes with its pickled options.
    #[new]
    fn new(
        module: String,
        name: String,
        functions: Vec<(PyRef<'_, Function>, Option<Vec<u8>>)>,
        layout: Option<&str>,
    ) -> PyResult<Self> {
        let count = u16::try_from(functions.len())?;
        let layout = layout.map(|layout| match layout {
            "replicated" => StateLayout::Replicated,
            "sharded" => StateLayout::Sharded,
            _ => StateLayout::PerRank,
        });
        let schema_of = |(function, pickled): (PyRef<'_, Function>, Option<Vec<u8>>)| {
            let mut schema = function.schema.clone();
            schema.signature.pickled_options = pickled.map(Vec::into_boxed_slice);
            schema
        };
        Ok(Self(WorkerSchema {
            module: module.into(),
            name: name.into(),
            occurrence: 0,
            language: Language::Python,
            functions: functions.into_iter().map(schema_of).collect(),
            snapshot_functions: count.checked_sub(2).zip(layout).map(|(id, layout)| SnapshotFunctions {
                snapshot: FunctionId(id),
                restore: FunctionId(id + 1),
                layout,
            }),
        }))
    }
}
