//! What a call is given and gives, whether the driver makes it or a client.

use std::time::Duration;

use rankwise_core::group::PerRank;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::schema::Name;
use rankwise_transport::payload::{CodecError, Payload};

/// Gets the items that are done, and their total.
pub type Progress = Box<dyn FnMut(usize, usize) + Send>;

#[derive(Default)]
pub(crate) struct CallOptions {
    pub progress: Option<Progress>,
    pub timeout: Option<Duration>,
    pub rank: Option<usize>,
}

/// Each with its rank.
pub(crate) type Results = PerRank<(usize, Payload)>;

/// What a call's errors name.
pub(crate) struct Label {
    pub group: String,
    pub function: Name,
}

impl Label {
    /// Names its function in `report`, and its group unless another's rank is to blame.
    pub fn error(&self, report: Report) -> Error {
        let group = report.group.clone().unwrap_or_else(|| self.group.clone());
        report.in_group(&group).in_function(&self.function).into()
    }

    pub fn unreadable(&self, rank: usize, cause: &CodecError) -> Error {
        self.error(
            Report::new(ErrorKind::Method, format!("the result cannot be read: {cause}")).on_rank(rank),
        )
    }

    pub fn unjoinable(&self, cause: &dyn std::fmt::Display) -> Error {
        self.error(Report::new(ErrorKind::Method, format!("the results cannot be joined: {cause}")))
    }
}
