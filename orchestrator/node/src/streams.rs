//! Where a console writes.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};

use rankwise_proto::messages::agent::OutputChannel;

/// A standard output and a standard error.
pub trait Streams {
    /// Whether a line can be drawn again there.
    fn is_terminal(&self, channel: OutputChannel) -> bool;

    /// It may block.
    fn write(&self, channel: OutputChannel, text: &[u8]);
}

/// Those of this process.
pub(crate) struct OwnStreams {
    is_test: bool,
    has_lost_output: Cell<bool>,
}

impl OwnStreams {
    pub fn new(is_test: bool) -> Self {
        Self { is_test, has_lost_output: Cell::new(false) }
    }
}

impl Streams for OwnStreams {
    fn is_terminal(&self, channel: OutputChannel) -> bool {
        !self.is_test
            && match channel {
                OutputChannel::Stdout => io::stdout().is_terminal(),
                OutputChannel::Stderr => io::stderr().is_terminal(),
            }
    }

    /// Only the `print!` macros are captured by the test harness, but they panic when the reader has gone.
    fn write(&self, channel: OutputChannel, text: &[u8]) {
        match (channel, self.is_test) {
            (OutputChannel::Stdout, true) => print!("{}", String::from_utf8_lossy(text)),
            (OutputChannel::Stderr, true) => eprint!("{}", String::from_utf8_lossy(text)),
            (OutputChannel::Stdout, false) => {
                // A reader that has gone, like `head`, wants no more.
                if let Err(cause) = io::stdout().write_all(text).and_then(|()| io::stdout().flush())
                    && cause.kind() != io::ErrorKind::BrokenPipe
                    && !self.has_lost_output.replace(true)
                {
                    let _ = writeln!(
                        io::stderr(),
                        "rankwise: warning: the ranks' output cannot be shown: {cause}"
                    );
                }
            }
            (OutputChannel::Stderr, false) => _ = io::stderr().write_all(text),
        }
    }
}
