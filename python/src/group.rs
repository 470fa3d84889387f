//! One spawn's objects, in the driver or through a handle that has travelled.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rankwise::__private::embedded;
use rankwise::{Error, testing};
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::{FunctionSchema, Language};

use crate::call::{self, CallOptions};
use crate::errors::raise;
use crate::fork::{ParentOnly, refuse_if_forked};
use crate::function::{Function, Given};
use crate::on_restart::HookRuns;
use crate::pending::{Pending, done, output};
use crate::waiting_call::act_for_context;

/// A function, as the job has declared it.
#[derive(IntoPyObject)]
struct Description {
    name: String,
    attribute: String,
    parameters: Vec<String>,
    whole: Vec<String>,
    dispatch: String,
    collect: String,
    pickled_options: Option<Vec<u8>>,
    is_stream: bool,
    is_rust: bool,
}

impl Description {
    fn of(function: &FunctionSchema, language: Language) -> Self {
        let signature = &function.signature;
        Self {
            name: function.name.to_string(),
            attribute: function.bare_name().to_owned(),
            parameters: signature.parameters.iter().map(|parameter| parameter.name.to_string()).collect(),
            whole: signature.whole.iter().map(ToString::to_string).collect(),
            dispatch: signature.dispatch.to_string(),
            collect: signature.collect.to_string(),
            pickled_options: signature.pickled_options.as_deref().map(<[u8]>::to_vec),
            is_stream: function.is_stream,
            is_rust: language == Language::Rust,
        }
    }
}

#[pyclass(frozen, module = "rankwise._native")]
pub struct Group(ParentOnly<rankwise::Group>);

impl Group {
    pub fn of(group: rankwise::Group) -> Self {
        Self(ParentOnly::new(group))
    }

    pub fn get(&self, py: Python<'_>) -> PyResult<&rankwise::Group> {
        self.0.get(py)
    }

    fn begin<F>(&self, py: Python<'_>, work: impl FnOnce(rankwise::Group) -> F) -> PyResult<Pending>
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        Ok(done(work(self.get(py)?.clone())))
    }
}

#[pymethods]
impl Group {
    /// Its one output is the group.
    #[staticmethod]
    fn attach(py: Python<'_>, name: &str) -> PyResult<Pending> {
        refuse_if_forked(py)?;
        let attaching = embedded::attach(name);
        Ok(Pending::once(async { output(attaching.await.map(Self::of)) }))
    }

    /// What stands for it in a value.
    fn to_stub(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        embedded::handle_stub(self.get(py)?).map_err(PyValueError::new_err)
    }

    #[staticmethod]
    fn from_stub(py: Python<'_>, stub: &[u8]) -> PyResult<Self> {
        refuse_if_forked(py)?;
        embedded::group_in(stub).map(Self::of).map_err(PyValueError::new_err)
    }

    #[getter]
    fn worker_name(&self, py: Python<'_>) -> PyResult<String> {
        self.get(py).map(embedded::worker_name)
    }

    #[getter]
    fn world_size(&self, py: Python<'_>) -> PyResult<usize> {
        let group = self.get(py)?;
        Ok(py.detach(|| group.world_size()))
    }

    /// By position. It may wait for the driver.
    fn functions(&self, py: Python<'_>) -> PyResult<Vec<Description>> {
        let group = self.get(py)?;
        let schema = py.detach(|| embedded::schema_of(group)).map_err(|error| raise(py, &error))?;
        Ok(schema
            .callable_functions()
            .iter()
            .map(|function| Description::of(function, schema.language))
            .collect())
    }

    /// `id` is the position of `function` in the schema.
    fn call(
        &self,
        id: u16,
        function: &Bound<'_, Function>,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
        options: Option<CallOptions>,
    ) -> PyResult<Pending> {
        let (py, group) = (args.py(), self.get(args.py())?);
        // Without the GIL, which a thread that a resize waits for may need. The call itself reports any failure.
        if !embedded::is_described(group) {
            let _ = py.detach(|| embedded::schema_of(group));
        }
        let _acting = act_for_context(py);
        let arguments = Function::arguments(function, &Given(args, kwargs));
        call::start(function, options, |options| embedded::call(group, FunctionId(id), arguments, options))
    }

    fn stop(&self, py: Python<'_>) -> PyResult<Pending> {
        self.begin(py, |group| async move { group.stop().await })
    }

    fn snapshot(&self, py: Python<'_>) -> PyResult<Pending> {
        self.begin(py, |group| async move { group.snapshot().await })
    }

    fn restore(&self, py: Python<'_>) -> PyResult<Pending> {
        self.begin(py, |group| async move { group.restore().await })
    }

    fn restart(&self, py: Python<'_>) -> PyResult<Pending> {
        self.begin(py, |group| async move { group.restart().await })
    }

    /// Its outputs are the runs of a new `on_restart` hook.
    fn hook_runs(&self, py: Python<'_>) -> PyResult<Pending> {
        let runs = embedded::hook_runs(self.get(py)?).map_err(|error| raise(py, &error))?;
        Ok(Pending::new(HookRuns(runs)))
    }

    fn kill(&self, py: Python<'_>, rank: usize) -> PyResult<Pending> {
        self.begin(py, |group| async move { testing::kill(&group, rank).await })
    }

    fn freeze(&self, py: Python<'_>, rank: usize) -> PyResult<Pending> {
        self.begin(py, |group| async move { testing::freeze(&group, rank).await })
    }

    fn thaw(&self, py: Python<'_>, rank: usize) -> PyResult<Pending> {
        self.begin(py, |group| async move { testing::thaw(&group, rank).await })
    }
}
