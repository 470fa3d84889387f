//! A config and a cluster.

use std::path::PathBuf;

use futures::FutureExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rankwise::__private::embedded;
use rankwise::__private::{Arguments, Packer};
use rankwise::Error;

use crate::call::{self, CallOptions};
use crate::errors::raise;
use crate::fork::{ParentOnly, refuse_if_forked};
use crate::format::{self, CODEC, Format, Value};
use crate::function::{Function, Given, Schema};
use crate::group::Group;
use crate::output::Printer;
use crate::pending::{Output, Pending, done, output};

/// `None` if there was no checkpoint.
fn resumed_state(resumed: Result<Option<embedded::DriverState>, Error>) -> Output {
    Box::new(|py| {
        let Some(state) = resumed.map_err(|error| raise(py, &error))? else {
            return Ok(py.None().into_bound(py));
        };
        format::decode(py, state.payload.clone()).map_err(|cause| raise(py, &state.unreadable(&cause)))
    })
}

#[pyclass(frozen, module = "rankwise._native")]
pub struct Config(rankwise::Config);

#[pymethods]
impl Config {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| rankwise::Config::load(path)).map(Self).map_err(|error| raise(py, &error))
    }

    #[staticmethod]
    fn parse(py: Python<'_>, text: &str) -> PyResult<Self> {
        rankwise::Config::from_yaml(text).map(Self).map_err(|error| raise(py, &error))
    }

    #[staticmethod]
    fn cpu(ranks: usize) -> Self {
        Self(rankwise::Config::cpu(ranks))
    }
}

/// Its drop waits for the ranks' output to be shown. That needs the GIL, which whoever drops this may hold.
struct DroppedAside(Option<rankwise::Cluster>);

impl Drop for DroppedAside {
    fn drop(&mut self) {
        let cluster = self.0.take();
        let _ = std::thread::Builder::new().name("rankwise-drop".to_owned()).spawn(move || drop(cluster));
    }
}

#[pyclass(frozen, module = "rankwise._native")]
pub struct Cluster(ParentOnly<DroppedAside>);

impl Cluster {
    fn get(&self, py: Python<'_>) -> PyResult<&rankwise::Cluster> {
        Ok(self.0.get(py)?.0.as_ref().expect("only the drop takes the cluster"))
    }
}

/// A constructor's arguments begin with the definition of what is to be built.
fn packer_after(definition: Py<PyAny>) -> Result<Packer, embedded::Unsendable> {
    Packer::default().put("definition", CODEC, &Value(definition))
}

#[pymethods]
impl Cluster {
    #[staticmethod]
    fn start(py: Python<'_>, config: &Config, printer: &Printer) -> PyResult<Pending> {
        refuse_if_forked(py)?;
        let console =
            printer.take_console().ok_or_else(|| PyValueError::new_err("the printer has a cluster"))?;
        let starting = embedded::start(config.0.clone(), console);
        let wrap = |cluster| Self(ParentOnly::new(DroppedAside(Some(cluster))));
        Ok(Pending::once(async move { output(starting.await.map(wrap)) }))
    }

    fn spawn(
        &self,
        declared: (PyRef<'_, Schema>, Py<PyAny>, PyRef<'_, Function>),
        own_roles: Vec<String>,
        role: Option<&str>,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
    ) -> PyResult<Pending> {
        let (py, (schema, definition, constructor)) = (args.py(), declared);
        let cluster = self.get(py)?;
        let packed =
            packer_after(definition).and_then(|packer| constructor.pack(packer, &Given(args, kwargs)));
        let own_roles: Vec<&str> = own_roles.iter().map(String::as_str).collect();
        let building =
            embedded::spawn(cluster, schema.0.clone(), &own_roles, role, Arguments::same(|| packed))
                .map_err(|error| raise(py, &error))?;
        Ok(Pending::once(async { output(building.await.map(Group::of)) }))
    }

    fn launch(
        &self,
        declared: (PyRef<'_, Schema>, Py<PyAny>, Bound<'_, Function>),
        role: String,
        args: &Bound<'_, PyTuple>,
        kwargs: &Bound<'_, PyDict>,
        options: Option<CallOptions>,
    ) -> PyResult<Pending> {
        let (schema, definition, function) = declared;
        let cluster = self.get(args.py())?;
        let packed = packer_after(definition).and_then(Packer::finish);
        let free_function = (schema.0.clone(), role, Arguments::same(|| packed));
        let arguments = Function::arguments(&function, &Given(args, kwargs));
        call::start(&function, options, |options| {
            embedded::launch(cluster, free_function, arguments, options)
        })
    }

    fn add_groups(&self, py: Python<'_>, text: String) -> PyResult<Pending> {
        Ok(done(embedded::add_groups(self.get(py)?, text)))
    }

    fn remove_group(&self, py: Python<'_>, name: String) -> PyResult<Pending> {
        Ok(done(embedded::remove_group(self.get(py)?, name)))
    }

    fn resize(&self, py: Python<'_>, group: String, ranks: usize) -> PyResult<Pending> {
        Ok(done(embedded::resize(self.get(py)?, group, ranks)))
    }

    fn publish(&self, py: Python<'_>, name: &str, group: &Group) -> PyResult<Pending> {
        Ok(done(embedded::publish(self.get(py)?, name, group.get(py)?)))
    }

    fn checkpoint(&self, state: &Bound<'_, PyAny>) -> PyResult<Pending> {
        Ok(done(embedded::checkpoint(self.get(state.py())?, Format::StoredPickle.encode(state))))
    }

    fn resume(&self, py: Python<'_>) -> PyResult<Pending> {
        let resuming = embedded::resume(self.get(py)?);
        Ok(Pending::once(resuming.map(resumed_state)))
    }

    fn is_preempted(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.get(py)?.is_preempted())
    }

    fn preempted(&self, py: Python<'_>) -> PyResult<Pending> {
        Ok(done(self.get(py)?.preempted().map(Ok)))
    }

    fn show_output(&self, py: Python<'_>) -> PyResult<Pending> {
        Ok(done(embedded::show_output(self.get(py)?)))
    }

    fn shutdown(&self, py: Python<'_>) -> PyResult<Pending> {
        Ok(done(self.get(py)?.shutdown()))
    }

    fn abort(&self, py: Python<'_>) -> PyResult<Pending> {
        Ok(done(embedded::abort(self.get(py)?)))
    }

    fn note_exception(&self, py: Python<'_>, text: String) -> PyResult<()> {
        self.get(py).map(|cluster| embedded::note_exception(cluster, text))
    }

    fn hurry(&self, py: Python<'_>) -> PyResult<()> {
        self.get(py).map(embedded::hurry)
    }
}
