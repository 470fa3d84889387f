//! Shows the ranks' output through Python's own `sys.stdout` and `sys.stderr`, on a thread of Python's.

use parking_lot::Mutex;
use pyo3::prelude::*;
use rankwise_node::console::{self, Console};
use rankwise_node::streams::Streams;
use rankwise_proto::messages::agent::OutputChannel;

/// An object with `is_terminal(name)` and `write(name, bytes)`.
struct PythonStreams(Py<PyAny>);

fn name_of(channel: OutputChannel) -> &'static str {
    match channel {
        OutputChannel::Stdout => "stdout",
        OutputChannel::Stderr => "stderr",
    }
}

impl Streams for PythonStreams {
    fn is_terminal(&self, channel: OutputChannel) -> bool {
        let ask = |py: Python<'_>| self.0.call_method1(py, "is_terminal", (name_of(channel),))?.is_truthy(py);
        Python::try_attach(|py| ask(py).unwrap_or(false)).unwrap_or(false)
    }

    fn write(&self, channel: OutputChannel, text: &[u8]) {
        Python::try_attach(|py| {
            if let Err(exception) = self.0.call_method1(py, "write", (name_of(channel), text)) {
                exception.write_unraisable(py, None);
            }
        });
    }
}

/// For one cluster.
#[pyclass(frozen, module = "rankwise._native")]
pub struct Printer {
    console: Mutex<Option<Console>>,
    printer: Mutex<Option<console::Printer>>,
}

impl Printer {
    pub fn take_console(&self) -> Option<Console> {
        self.console.lock().take()
    }
}

#[pymethods]
impl Printer {
    #[new]
    fn new() -> Self {
        let (console, printer) = Console::new();
        Self { console: Mutex::new(Some(console)), printer: Mutex::new(Some(printer)) }
    }

    /// Blocks until nothing is left of the cluster.
    fn run(&self, py: Python<'_>, streams: Py<PyAny>) {
        let streams = PythonStreams(streams);
        let Some(printer) = self.printer.lock().take() else { return };
        py.detach(|| printer.run(&streams));
    }
}
