//! `rankwise._native`: Rankwise's Rust core, as the Python package calls it. `_native.pyi` has its types.
//!
//! Only threads that Python started touch a Python object, and none of them holds the GIL while it waits.

mod batch;
mod call;
mod cluster;
mod comm;
mod context;
mod coroutine;
mod errors;
mod fork;
mod format;
mod function;
mod group;
mod hooks;
mod memory;
mod msgpack;
mod object;
mod on_restart;
mod output;
mod pending;
mod pickle;
mod process;
mod remote;
mod scalars;
mod waiters;
mod waiting_call;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::cluster::{Cluster, Config};
    #[pymodule_export]
    use crate::comm::Comm;
    #[pymodule_export]
    use crate::context::Context;
    #[pymodule_export]
    use crate::coroutine::Reporter;
    #[pymodule_export]
    use crate::function::{Function, Schema};
    #[pymodule_export]
    use crate::group::Group;
    #[pymodule_export]
    use crate::hooks::install;
    #[pymodule_export]
    use crate::memory::Memory;
    #[pymodule_export]
    use crate::output::Printer;
    #[pymodule_export]
    use crate::pending::Pending;
    #[pymodule_export]
    use crate::process::{release, run_command, run_daemon, serve, serve_unless_node_0, set_interpreter};
    #[pymodule_export]
    use crate::remote::{Remote, serve_cuts};
    #[pymodule_export]
    use crate::waiters::Notifier;
    #[pymodule_export]
    use crate::waiting_call::share_thread;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
