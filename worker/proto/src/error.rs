//! The one error type that users see.

use std::cell::RefCell;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What went wrong, in the terms of what a caller can do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The config, a `RANKWISE_` variable or the program's set-up is wrong.
    Config,
    /// The groups do not fit on the nodes, or did not get them in time.
    Placement,
    /// A process could not start, or a constructor failed.
    Spawn,
    /// The arguments could not be split or sent unchanged. The function did not run.
    Argument,
    /// The function returned an error, or a result that could not be sent or joined.
    Method,
    /// The function panicked. Its worker lives on.
    Panic,
    /// A rank died, froze or was cut off. The call may have run, in part or whole.
    WorkerLost,
    /// The group lost its state and was restarted. This call did not run.
    Restarted,
    /// The call's time ran out. Ranks that have it still finish it.
    Timeout,
    /// The ranks did not all enter the same collective.
    Collective,
    /// An argument or result is larger than `max_message`.
    TooLarge,
    /// A peer did not prove the token.
    Auth,
    /// The objects were stopped, or the cluster was shut down.
    Stopped,
    /// The head or a node could not be reached, or runs another version.
    Network,
    /// A checkpoint cannot be written or read, or does not fit the program.
    Checkpoint,
    /// Calls wait for each other in a circle, and this one was failed to break it. Ranks that have it still finish it.
    Deadlock,
}

/// Where a rank's process runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankLocation {
    /// The node's name.
    pub node: String,
    /// The process id on that node, once it has started.
    pub pid: Option<u32>,
    /// The file on that node with the rank's whole output.
    #[serde(with = "crate::encoding::any_path")]
    pub log: Option<PathBuf>,
}

/// The fields of an [`Error`], open to the framework.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// See [`Error::kind`].
    pub kind: ErrorKind,
    /// What happened, without the fields below.
    pub message: String,
    /// See [`Error::group`].
    pub group: Option<String>,
    /// See [`Error::rank`].
    pub rank: Option<usize>,
    /// See [`Error::function`].
    pub function: Option<String>,
    /// The process of `rank`.
    pub place: Option<RankLocation>,
    /// Further facts and advice, a line each.
    pub notes: Vec<String>,
    /// See [`Error::last_output`].
    pub output: Vec<String>,
    /// The exception of a Python worker, pickled.
    #[serde(with = "serde_bytes")]
    pub exception: Option<Box<[u8]>>,
}

impl Report {
    /// A report that blames no rank yet.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self {
            kind,
            message,
            group: None,
            rank: None,
            function: None,
            place: None,
            notes: vec![],
            output: vec![],
            exception: None,
        }
    }

    /// Names the device group.
    pub fn in_group(self, group: &str) -> Self {
        Self { group: Some(group.to_owned()), ..self }
    }

    /// Names the rank to blame.
    pub fn on_rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// Names the function.
    pub fn in_function(self, function: impl fmt::Display) -> Self {
        Self { function: Some(function.to_string()), ..self }
    }

    /// Adds a line of detail or advice.
    pub fn note(mut self, note: impl Into<String>) -> Self {
        self.notes.push(note.into());
        self
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = self.place.as_ref().map_or(String::new(), |place| match place.pid {
            Some(pid) => format!(" (node {}, pid {pid})", place.node),
            None => format!(" (node {})", place.node),
        });
        let subject: Vec<String> = [
            self.group.as_ref().map(|group| format!("group `{group}`")),
            self.rank.map(|rank| format!("rank {rank}{place}")),
            self.function.as_ref().map(|function| format!("in `{function}`")),
        ]
        .into_iter()
        .flatten()
        .collect();
        if !subject.is_empty() {
            write!(f, "{}: ", subject.join(", "))?;
        }
        f.write_str(&self.message)?;
        for note in &self.notes {
            write!(f, "\n  {note}")?;
        }
        if !self.output.is_empty() {
            f.write_str("\n  last output:")?;
            for line in &self.output {
                write!(f, "\n    | {line}")?;
            }
        }
        match self.place.as_ref().and_then(|place| place.log.as_ref()) {
            Some(log) => write!(f, "\n  whole output: {}", log.display()),
            None => Ok(()),
        }
    }
}

/// A failure, traced to its first cause.
///
/// `Debug` prints the same report as `Display`, so returning it from `main` reads well.
///
/// ```
/// # use rankwise_proto::error::{Error, ErrorKind};
/// fn needs_a_rollback(error: &Error) -> bool {
///     matches!(error.kind(), ErrorKind::WorkerLost | ErrorKind::Restarted)
/// }
/// ```
#[derive(Clone)]
pub struct Error(Arc<Report>);

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank to blame, if one is.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// The name of the device group concerned.
    pub fn group(&self) -> Option<&str> {
        self.0.group.as_deref()
    }

    /// The function that was called, as `Worker::function`. If that passes on the error of its own call, the one that
    /// failed first.
    pub fn function(&self) -> Option<&str> {
        self.0.function.as_deref()
    }

    /// The name of the blamed rank's node.
    pub fn node(&self) -> Option<&str> {
        self.0.place.as_ref().map(|place| place.node.as_str())
    }

    /// The blamed rank's process id on its node.
    pub fn pid(&self) -> Option<u32> {
        self.0.place.as_ref()?.pid
    }

    /// The last lines that the blamed rank printed.
    pub fn last_output(&self) -> &[String] {
        &self.0.output
    }

    /// The file, on the blamed rank's node, that has its whole output.
    pub fn log_file(&self) -> Option<&Path> {
        self.0.place.as_ref()?.log.as_deref()
    }
}

impl From<Report> for Error {
    fn from(report: Report) -> Self {
        Self(Arc::new(report))
    }
}

impl From<Error> for Report {
    fn from(error: Error) -> Self {
        Arc::unwrap_or_clone(error.0)
    }
}

thread_local! {
    /// Within [`first_shown_by`], the first error that has been formatted. Absent outside it.
    static SHOWN: RefCell<Option<Option<Error>>> = const { RefCell::new(None) };
}

/// The text that `describe` makes, and the first [`Error`] that it formats.
///
/// That finds ours inside any error of a user's, which a downcast does not: anyhow hides the type when it is boxed.
pub fn first_shown_by(describe: impl FnOnce() -> String) -> (String, Option<Error>) {
    SHOWN.set(Some(None));
    (describe(), SHOWN.take().flatten())
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let _ = SHOWN.try_with(|shown| {
            if let Some(first @ None) = &mut *shown.borrow_mut() {
                *first = Some(self.clone());
            }
        });
        self.0.fmt(f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// An error that has only a kind and a message.
pub fn error(kind: ErrorKind, message: impl Into<String>) -> Error {
    Report::new(kind, message).into()
}

/// Writes ascending numbers after their noun, with runs shortened: `ranks 0-3, 7`.
pub fn list_of(noun: &str, numbers: impl IntoIterator<Item = usize>) -> String {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == number => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let texts: Vec<String> = runs
        .iter()
        .map(|&(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") })
        .collect();
    match runs[..] {
        [] => format!("no {noun}"),
        [(first, last)] if first == last => format!("{noun} {first}"),
        _ => format!("{noun}s {}", texts.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_shorten_runs() {
        assert_eq!(list_of("rank", []), "no rank");
        assert_eq!(list_of("rank", [4]), "rank 4");
        assert_eq!(list_of("rank", [0, 1, 2, 3, 7, 9, 10]), "ranks 0-3, 7, 9-10");
    }

    #[test]
    fn a_report_reads_the_same_as_debug_and_display() {
        let mut report = Report::new(ErrorKind::WorkerLost, "exited with status 3")
            .in_group("g")
            .on_rank(2)
            .in_function("A::b");
        report.place = Some(RankLocation { node: "n1".into(), pid: Some(7), log: Some("/r/g.2.log".into()) });
        report.output = vec!["bye".into()];
        let error = Error::from(report);
        let expected = "group `g`, rank 2 (node n1, pid 7), in `A::b`: exited with status 3\n  \
                        last output:\n    | bye\n  whole output: /r/g.2.log";
        assert_eq!(error.to_string(), expected);
        assert_eq!(format!("{error:?}"), expected);
    }
}
