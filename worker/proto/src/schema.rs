//! What a worker is called, and how each of its functions is to be called.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::ids::FunctionId;
use crate::signature::FunctionSignature;
pub use crate::signature::Name;
use crate::state::StateLayout;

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

    /// Those that a handle has. The `#[snapshot]` and the `#[restore]` come after them.
    pub fn callable_functions(&self) -> &[FunctionSchema] {
        let count = self.snapshot_functions.map_or(usize::MAX, |functions| functions.snapshot.0.into());
        self.functions.get(..count).unwrap_or(&self.functions)
    }

    /// For each function that a caller has `declared`, this worker's of the same name.
    ///
    /// # Errors
    /// With a message that names the first that is missing here, or differs.
    pub fn match_functions(&self, declared: &Self) -> Result<Vec<FunctionId>, String> {
        let own = self.callable_functions();
        let find = |wanted: &FunctionSchema| {
            let name = &wanted.name;
            let Some(at) = own.iter().position(|one| one.bare_name() == wanted.bare_name()) else {
                let names: Vec<&str> = own.iter().map(FunctionSchema::bare_name).collect();
                return Err(format!(
                    "`{name}` is declared here, and the job's `{}` has only {names:?}",
                    self.name
                ));
            };
            match wanted.mismatch(&own[at]) {
                Some(problem) => Err(format!("`{name}` is not declared as in the job: {problem}")),
                None => Ok(FunctionId(at as u16)),
            }
        };
        declared.callable_functions().iter().map(find).collect()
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

impl Targets {
    /// Whether one rank or replica runs it.
    pub fn is_alone(self) -> bool {
        matches!(self, Self::FirstRuns | Self::AnyRuns)
    }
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
    pub signature: FunctionSignature,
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
            signature: FunctionSignature::OPEN,
        }
    }

    /// Without the worker's.
    pub fn bare_name(&self) -> &str {
        self.name.rsplit([':', '.']).next().unwrap_or_default()
    }

    /// Why a caller that declares this cannot call `real`.
    fn mismatch(&self, real: &Self) -> Option<String> {
        let (own, other) = (&self.signature, &real.signature);
        let options = [
            ("dispatch", own.dispatch == other.dispatch),
            ("chunk", !matches!(self.targets, Targets::Chunks(_)) || self.targets == real.targets),
            ("execute", self.targets.is_alone() == real.targets.is_alone()),
            ("collect", own.collect == other.collect),
            ("execute", self.targets == real.targets),
            ("over", self.over == real.over),
            ("retry", self.retry == real.retry),
            ("skip_empty", self.skip_empty == real.skip_empty),
            ("concurrent", self.concurrent == real.concurrent),
        ];
        match options.into_iter().find(|(_, is_equal)| !is_equal) {
            _ if self.is_stream != real.is_stream => Some("only one of the two is a stream".to_owned()),
            Some((option, _)) => Some(format!("its `{option}` differs")),
            None => own.mismatch(other),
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

#[cfg(test)]
mod tests {
    use super::*;

    fn worker(functions: &[FunctionSchema]) -> WorkerSchema {
        WorkerSchema {
            module: "m".into(),
            name: "W".into(),
            occurrence: 0,
            language: Language::Rust,
            functions: functions.to_vec().into(),
            snapshot_functions: None,
        }
    }

    #[test]
    fn a_caller_may_declare_some_of_the_functions_in_any_order() {
        let real = worker(&["W.a", "W.b", "W.c"].map(FunctionSchema::plain));
        let matched = |declared: &[FunctionSchema]| real.match_functions(&worker(declared));
        assert_eq!(
            matched(&["V::c", "V::a"].map(FunctionSchema::plain)),
            Ok(vec![FunctionId(2), FunctionId(0)])
        );
        assert_eq!(
            matched(&[FunctionSchema::plain("V::d")]).unwrap_err(),
            r#"`V::d` is declared here, and the job's `W` has only ["a", "b", "c"]"#
        );
        assert_eq!(
            matched(&[FunctionSchema { targets: Targets::AnyRuns, ..FunctionSchema::plain("V::b") }])
                .unwrap_err(),
            "`V::b` is not declared as in the job: its `execute` differs"
        );
    }
}
