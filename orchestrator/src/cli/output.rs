//! How the commands print, and report a failure of the system.

use std::io::{self, Write};

use rankwise_proto::error::{Error, ErrorKind, error};

pub(super) fn system(cause: io::Error) -> Error {
    error(ErrorKind::Spawn, rankwise_transport::limits::explained(&cause))
}

pub(super) fn warn(text: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "rankwise: warning: {text}");
}

/// A reader that stops early, like `head`, is no error.
pub(super) fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(system(cause)),
        _ => Ok(()),
    }
}

pub(super) fn print_json(value: &impl serde::Serialize) -> Result<(), Error> {
    print(|out| serde_json::to_writer(&mut *out, value).map_err(io::Error::from).and_then(|()| writeln!(out)))
}
