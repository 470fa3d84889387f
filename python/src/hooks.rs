//! The Python functions that the extension calls. The package hands them over, so that imports run one way.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

static HOOKS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

/// `hooks` has each as an attribute.
#[pyfunction]
pub fn install(hooks: Bound<'_, PyAny>) {
    HOOKS.get_or_init(hooks.py(), || hooks.clone().unbind());
}

pub fn hook<'py>(name: &Bound<'py, PyString>) -> PyResult<Bound<'py, PyAny>> {
    let hooks = HOOKS.get(name.py()).ok_or_else(|| PyRuntimeError::new_err("import `rankwise` first"))?;
    hooks.bind(name.py()).getattr(name)
}
