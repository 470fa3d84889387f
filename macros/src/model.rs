//! What the macros understood. One model yields both the handle and the dispatch table.

use proc_macro2::Span;
use rankwise_rules::{Collect, Declaration, Dispatch, Execute};
use syn::{Attribute, Ident, LitStr, Path, Type};

/// An option's value, and the token to blame for it.
pub struct Chosen<T> {
    pub value: T,
    pub span: Span,
}

/// A mode, with the user's function if it is `Custom`.
pub struct Mode<T> {
    pub kind: T,
    pub function: Option<Path>,
}

/// The options of one `#[function(…)]`, as written.
#[derive(Default)]
pub struct Options {
    pub group: Option<LitStr>,
    pub over: Option<LitStr>,
    pub dispatch: Option<Chosen<Mode<Dispatch>>>,
    pub execute: Option<Chosen<Mode<Execute>>>,
    pub collect: Option<Chosen<Mode<Collect>>>,
    pub output: Option<Chosen<Type>>,
    pub skip_empty: Option<Span>,
    pub retry: Option<Span>,
    pub chunk: Option<Chosen<usize>>,
    /// With its limit.
    pub concurrent: Option<Chosen<usize>>,
}

impl Options {
    pub fn dispatch_function(&self) -> Option<&Path> {
        self.dispatch.as_ref()?.value.function.as_ref()
    }

    pub fn collect_function(&self) -> Option<&Path> {
        self.collect.as_ref()?.value.function.as_ref()
    }
}

pub struct Argument {
    pub name: Ident,
    pub ty: Type,
    pub whole: Option<Span>,
}

/// A returned `impl Stream`.
pub struct Stream {
    pub span: Span,
    pub has_fallible_items: bool,
}

/// A signature, as far as a call across processes is concerned.
pub struct Signature {
    pub name: Ident,
    pub takes_self: bool,
    pub changes_self: bool,
    /// Its `&Context` parameter.
    pub context: Option<Span>,
    pub is_async: bool,
    pub arguments: Vec<Argument>,
    /// The return type, or that of the items of a stream, less any `Result`.
    pub value: Type,
    pub fallible: bool,
    pub stream: Option<Stream>,
    pub docs: Vec<Attribute>,
    pub cfgs: Vec<Attribute>,
}

pub struct Function {
    pub signature: Signature,
    pub options: Options,
    pub is_python: bool,
}

impl Function {
    pub fn declaration(&self) -> Declaration {
        let Self { signature, options, is_python } = self;
        Declaration {
            dispatch: options.dispatch.as_ref().map(|chosen| chosen.value.kind),
            execute: options.execute.as_ref().map(|chosen| chosen.value.kind).unwrap_or_default(),
            collect: options.collect.as_ref().map(|chosen| chosen.value.kind).unwrap_or_default(),
            has_over: options.over.is_some(),
            has_chunk: options.chunk.is_some(),
            is_concurrent: options.concurrent.is_some(),
            skip_empty: options.skip_empty.is_some(),
            retry: options.retry.is_some(),
            // Whether a Python method is shows at the spawn.
            is_async: signature.is_async || *is_python,
            is_stream: signature.stream.is_some(),
        }
    }
}

/// The option of `#[snapshot(…)]`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Layout {
    #[default]
    PerRank,
    Replicated,
    Sharded,
}

pub struct SnapshotPair {
    pub layout: Layout,
    pub snapshot: Signature,
    pub restore: Signature,
}

/// From `python = "module.Class"`.
pub struct PythonClass {
    pub module: String,
    pub name: String,
    pub span: Span,
}

/// The options of one `#[worker(…)]`.
#[derive(Default)]
pub struct WorkerOptions {
    pub roles: Vec<LitStr>,
    pub python: Option<PythonClass>,
}

/// What a rank builds.
pub enum Implementation {
    Rust(Box<Type>),
    Python(PythonClass),
}

pub struct Worker {
    pub name: Ident,
    pub implementation: Implementation,
    /// Empty when the impl block names none, and the struct may.
    pub roles: Vec<LitStr>,
    pub constructor: Option<Signature>,
    pub functions: Vec<Function>,
    pub snapshot_pair: Option<SnapshotPair>,
}

impl Worker {
    /// In the order of their ids, each with whether it is concurrent.
    pub fn signatures(&self) -> impl Iterator<Item = (&Signature, bool)> {
        let functions = self.functions.iter().map(|one| (&one.signature, one.options.concurrent.is_some()));
        functions.chain(
            self.snapshot_pair.iter().flat_map(|pair| [(&pair.snapshot, false), (&pair.restore, false)]),
        )
    }
}
