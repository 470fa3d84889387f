//! What a worker is called, and how each of its functions is to be called. It says nothing of any language's types.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::ids::FunctionId;
use crate::state::StateLayout;

/// Borrowed where the macros wrote it, so that a schema can be a constant and a call copies no text.
pub type Name = Cow<'static, str>;

/// What a worker is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Language {
    Rust,
    Python,
}

impl std::fmt::Display for Language {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

/// A worker type, as both the driver and the ranks know it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerSchema {
    /// The module that defines it.
    pub module: Name,
    /// The struct's or free function's name.
    pub name: Name,
    /// Which of that module's workers of that name it is. Only the bodies of functions can hold several.
    pub occurrence: usize,
    pub language: Language,
    /// By [`FunctionId`].
    pub functions: Cow<'static, [FunctionSchema]>,
    pub snapshot_functions: Option<SnapshotFunctions>,
}

impl WorkerSchema {
    pub fn function(&self, id: FunctionId) -> Option<&FunctionSchema> {
        self.functions.get(usize::from(id.0))
    }

    /// As errors show it.
    pub fn function_name(&self, id: FunctionId) -> Name {
        self.function(id).map(|function| function.name.clone()).unwrap_or_default()
    }

    pub fn constructor_name(&self) -> Name {
        match self.language {
            Language::Rust => format!("{}::new", self.name).into(),
            Language::Python => format!("{}.__init__", self.name).into(),
        }
    }

    pub fn drop_name(&self) -> Name {
        match self.language {
            Language::Rust => format!("{}::drop", self.name).into(),
            Language::Python => format!("{}.__del__", self.name).into(),
        }
    }
}

/// A worker's `#[snapshot]` and `#[restore]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotFunctions {
    pub snapshot: FunctionId,
    pub restore: FunctionId,
    pub layout: StateLayout,
}

/// Which ranks run a function, and whose results travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Targets {
    /// All run and answer.
    All,
    /// All run, and the first answers.
    FirstAnswers,
    /// The first runs.
    FirstRuns,
    /// The least busy rank or replica runs.
    AnyRuns,
    /// Idle ranks take chunks, of this many items if that is given.
    Chunks(Option<usize>),
}

/// One function, with the options of its `#[function]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FunctionSchema {
    /// As `Worker::function`, or `Worker.function` in Python.
    pub name: Name,
    /// Absent for the worker's first role.
    pub role: Option<Name>,
    /// From `dispatch`, `execute` and `collect`.
    pub targets: Targets,
    pub over: Option<Name>,
    pub retry: bool,
    pub skip_empty: bool,
    /// How many of its calls a rank may run at once, if it is `concurrent`.
    pub concurrent: Option<usize>,
    pub is_stream: bool,
}

impl FunctionSchema {
    /// A function with no options.
    pub const fn plain(name: &'static str) -> Self {
        Self {
            name: Cow::Borrowed(name),
            role: None,
            targets: Targets::All,
            over: None,
            retry: false,
            skip_empty: false,
            concurrent: None,
            is_stream: false,
        }
    }
}

/// What a Rust trait expects of a Python class. It is the first argument of the class's constructor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClassDeclaration {
    pub module: Name,
    pub name: Name,
    pub constructor_parameters: Vec<Name>,
    /// By [`FunctionId`]. One that `#[cfg]` has left out is absent.
    pub methods: Vec<Option<MethodDeclaration>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MethodDeclaration {
    pub name: Name,
    pub parameters: Vec<Name>,
    pub is_stream: bool,
    pub is_concurrent: bool,
    /// Only Python reads such a result, so that it can be a pickle.
    pub gives_snapshot: bool,
}
