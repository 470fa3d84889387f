//! Why one rank has no result for one call.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Report, first_shown_by};

/// An error's text is cut here, so that one that prints a whole tensor still fits a header.
const MAX_MESSAGE: usize = 64 << 10;

/// One rank's failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// What kind of error the caller gets.
    pub kind: ErrorKind,
    /// What happened.
    pub message: String,
    /// The rank whose fault it is, where the one that failed only passes that on.
    pub origin: Option<Origin>,
    /// See [`Report::exception`].
    #[serde(with = "serde_bytes")]
    pub exception: Option<Box<[u8]>>,
}

/// The rank that a failure goes back to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// Absent for the group of the rank that failed.
    pub group: Option<String>,
    pub rank: usize,
    /// The function that failed there, if the rank that passes it on had called that.
    pub function: Option<String>,
}

impl Failure {
    /// A failure with `message`, cut to a sane length.
    pub fn new(kind: ErrorKind, mut message: String) -> Self {
        if message.len() > MAX_MESSAGE {
            message.truncate(message.floor_char_boundary(MAX_MESSAGE));
            message.push_str(" [cut]");
        }
        Self { kind, message, origin: None, exception: None }
    }

    /// For an error of the framework's that ends a function. It keeps its kind and its rank.
    pub fn passed_on(error: Error) -> Self {
        let Report { kind, message, group, rank, function, exception, .. } = error.into();
        Self {
            origin: rank.map(|rank| Origin { group, rank, function }),
            exception,
            ..Self::new(kind, message)
        }
    }

    /// For the error that a function returned, which `describe` puts into words.
    pub fn raised(describe: impl FnOnce() -> String) -> Self {
        let (text, inner) = first_shown_by(describe);
        Self::raised_around(text, inner)
    }

    /// For a user's error with this `text`. If it goes back to an error of the framework's, that decides the blame.
    pub fn raised_around(text: String, inner: Option<Error>) -> Self {
        let Some(inner) = inner.filter(|inner| inner.rank().is_some()) else {
            return Self::new(ErrorKind::Method, text);
        };
        let is_bare = text == inner.to_string();
        let passed_on = Self::passed_on(inner);
        let kind = match passed_on.kind {
            // These would say that the function did not run.
            ErrorKind::Restarted => ErrorKind::WorkerLost,
            ErrorKind::Argument | ErrorKind::TooLarge => ErrorKind::Method,
            kind => kind,
        };
        let Self { origin, exception, message, .. } = passed_on;
        Self { origin, exception, ..Self::new(kind, if is_bare { message } else { text }) }
    }

    /// For a payload with more references than a header holds.
    pub fn too_many_references(what: &str, count: usize) -> Self {
        let message = format!(
            "{what} {count} pieces of `Remote`s, which is more than one message carries; send fewer at once, or keep \
             more in each"
        );
        Self::new(ErrorKind::TooLarge, message)
    }

    /// For a payload that is beyond `max_message`.
    pub fn too_large(what: &str, size: u64, limit: u64) -> Self {
        let message = format!(
            "{what} {size} bytes, and the limit is {limit} bytes; send less at once, or raise \
             `max_message` under `rankwise` in the config (RANKWISE_MAX_MESSAGE)"
        );
        Self::new(ErrorKind::TooLarge, message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_of_ours_keeps_its_kind_and_rank_in_any_wrapping() {
        let lost = Error::from(Report::new(ErrorKind::WorkerLost, "died").in_group("g").on_rank(3));
        let origin = Some(Origin { group: Some("g".into()), rank: 3, function: None });
        let bare = Failure::raised(|| lost.to_string());
        assert_eq!(
            bare,
            Failure { origin: origin.clone(), ..Failure::new(ErrorKind::WorkerLost, "died".into()) }
        );
        let wrapped = Failure::raised(|| format!("loading: {:?}", Some(&lost)));
        assert_eq!((wrapped.kind, wrapped.origin), (ErrorKind::WorkerLost, origin));
        assert!(wrapped.message.starts_with("loading: "));
        assert_eq!(Failure::raised(|| "other".into()), Failure::new(ErrorKind::Method, "other".into()));
    }
}
