//! What a Python process can be: a driver, a node, a keeper, an agent, a worker or the command.

use std::ffi::OsString;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rankwise::__private::embedded;
use rankwise_node::os::role::{Role, set_own_entry};
use rankwise_proto::program::{EntryPoint, Interpreter};
use rankwise_proto::version::Version;

use crate::errors::raise;
use crate::fork::refuse_if_forked;
use crate::object::find_type;

/// The package's version and its protocol's, in words. A worker's must be the driver's.
#[pyfunction]
pub fn release() -> String {
    Version::ours().to_string()
}

/// Says how to start further processes. Only the first time counts, and that returns true.
#[pyfunction]
pub fn set_interpreter(py: Python<'_>, package: OsString, executable: OsString, args: Vec<OsString>) -> bool {
    let version = py.version_info();
    set_own_entry(EntryPoint::Python(Box::new(Interpreter {
        executable,
        version: format!("{}.{}", version.major, version.minor),
        package,
        args: args.iter().map(|arg| arg.to_string_lossy().into_owned()).collect(),
    })))
}

/// Is a keeper or an agent, and never returns.
#[pyfunction]
pub fn run_daemon(
    py: Python<'_>,
    package: OsString,
    executable: OsString,
    role: &str,
    program: OsString,
) -> PyResult<()> {
    let role = Role::named(role).ok_or_else(|| PyValueError::new_err(format!("there is no role {role}")))?;
    set_interpreter(py, package, executable, vec![program]);
    std::process::exit(py.detach(|| embedded::serve_as(role, find_type)))
}

/// Is a worker until it is told to stop, and gives the exit status.
#[pyfunction]
pub fn serve(py: Python<'_>) -> PyResult<i32> {
    refuse_if_forked(py)?;
    Ok(py.detach(|| embedded::serve_as(Role::Worker, find_type)))
}

/// On a further node of one job on many machines, serves node 0 to its end, and gives its status.
#[pyfunction]
pub fn serve_unless_node_0(py: Python<'_>) -> PyResult<Option<i32>> {
    refuse_if_forked(py)?;
    py.detach(embedded::serve_unless_node_0).map_err(|error| raise(py, &error))
}

/// Is the `rankwise` command, and gives its exit status.
#[pyfunction]
pub fn run_command(py: Python<'_>, args: Vec<OsString>) -> u8 {
    py.detach(|| embedded::run_command(args))
}
