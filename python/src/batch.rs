//! Lets the core cut and join Python values, as it does Rust's. Python knows only how each type is handled.

use pyo3::call::PyCallArgs;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use rankwise::__private::embedded::{Averageable, Collected};
use rankwise::{Split, SplitError};

use crate::errors::describe;
use crate::format::Value;
use crate::hooks::hook;

fn ask<'py, T: FromPyObjectOwned<'py>>(
    name: &Bound<'py, PyString>,
    arguments: impl PyCallArgs<'py>,
) -> Collected<T> {
    let answer = || hook(name)?.call1(arguments)?.extract().map_err(Into::into);
    answer().map_err(|exception: PyErr| {
        // The package's own complaints need no name of a type before them.
        let own =
            hook(intern!(name.py(), "BatchError")).is_ok_and(|own| exception.is_instance(name.py(), &own));
        SplitError::new(if own { exception.value(name.py()).to_string() } else { describe(exception) })
    })
}

/// Whether `dispatch="slice"` cuts it.
pub fn is_batch(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    hook(intern!(value.py(), "is_batch"))?.call1((value,))?.is_truthy()
}

/// Why a value that looks like a batch is none.
pub fn why_whole(value: &Bound<'_, PyAny>) -> Option<String> {
    ask(intern!(value.py(), "why_whole"), (value,)).ok()?
}

pub fn sum(py: Python<'_>, values: Vec<Value>) -> Collected<Value> {
    ask(intern!(py, "add_up"), (values.into_iter().map(|value| value.0).collect::<Vec<_>>(),)).map(Value)
}

impl Split for Value {
    fn item_count(&self) -> Result<Option<usize>, SplitError> {
        Python::attach(|py| ask(intern!(py, "item_count"), (&self.0,)))
    }

    fn cut(self, sizes: &[usize]) -> Result<Vec<Self>, SplitError> {
        let parts: Vec<Py<PyAny>> = Python::attach(|py| ask(intern!(py, "cut"), (self.0, sizes)))?;
        Ok(parts.into_iter().map(Self).collect())
    }

    fn join(parts: Vec<Self>) -> Result<Self, SplitError> {
        let parts: Vec<Py<PyAny>> = parts.into_iter().map(|part| part.0).collect();
        Python::attach(|py| ask(intern!(py, "join"), (parts,))).map(Self)
    }
}

impl Averageable for Value {
    fn average(values: &[&Self], weights: &[f64]) -> Collected<Self> {
        let values: Vec<&Py<PyAny>> = values.iter().map(|value| &value.0).collect();
        Python::attach(|py| ask(intern!(py, "average"), (values, weights))).map(Self)
    }
}
