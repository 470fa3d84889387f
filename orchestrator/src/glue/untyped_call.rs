//! A call whose caller decodes and joins the payloads itself.
#![allow(missing_docs)]

use std::io::Write;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::future::BoxFuture;
use rankwise_node::console::Console;
use rankwise_proto::error::{Error, ErrorKind};
use rankwise_transport::payload::{CodecError, Payload};
use rankwise_transport::runtime::DATA;

use crate::call_options::{CallOptions, Label, Progress};
use crate::driver::raw_call::{RawCall, RawStream, Sent};

/// As the methods of [`Call`](crate::Call) set them.
pub struct Options {
    pub timeout: Option<Duration>,
    pub rank: Option<usize>,
    pub progress: Option<Progress>,
}

/// Dropping it cancels the call.
pub struct UntypedCall {
    raw: RawCall,
    /// Absent outside the driver.
    console: Option<Console>,
}

impl UntypedCall {
    pub(super) fn send(
        mut raw: RawCall,
        Options { timeout, rank, progress }: Options,
        console: Option<Console>,
    ) -> Self {
        raw.options = CallOptions { progress, timeout, rank };
        raw.send_if_unsent();
        Self { raw, console }
    }

    /// The error for which it was not sent at all.
    pub fn refusal(&mut self) -> Option<Error> {
        if self.raw.is_sent() {
            return None;
        }
        match self.raw.poll_answered(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(answered) => answered.err(),
            Poll::Pending => None,
        }
    }

    /// Waits until it has room in its group's window, or has failed.
    pub fn poll_admitted(&mut self, cx: &Context<'_>) -> Poll<()> {
        self.raw.poll_admitted(cx)
    }

    /// Waits for all results, or for a stream until it is open.
    pub fn poll_answered(&mut self, cx: &mut Context<'_>) -> Poll<Result<Replies, Error>> {
        self.raw.poll_answered(cx).map_ok(Replies)
    }

    /// Lets it run to its end with nobody waiting. A failure becomes a warning.
    pub fn detach(mut self) {
        let Ok(data) = DATA.handle() else { return };
        self.raw.leave_unread();
        data.spawn(async move {
            if let Err(error) = std::future::poll_fn(|cx| self.raw.poll_answered(cx)).await
                && error.kind() != ErrorKind::Stopped
            {
                let warning = format!("a call failed, and nobody asked for its result: {error}");
                match &self.console {
                    Some(console) => console.warn(warning),
                    None => _ = writeln!(std::io::stderr(), "rankwise: warning: {warning}"),
                }
            }
        });
    }
}

/// A call that has been answered.
pub struct Replies(Sent);

impl Replies {
    /// Each with its rank, in the order of the parts.
    pub fn take_results(&mut self) -> impl Iterator<Item = (usize, Payload)> + use<> {
        std::mem::take(self.0.answers().0).into_iter()
    }

    /// Of each part, if the arguments were sliced.
    pub fn take_item_counts(&mut self) -> Option<Vec<usize>> {
        self.0.answers().1.take()
    }

    pub fn unreadable(&self, rank: usize, cause: &CodecError) -> Error {
        self.0.label().unreadable(rank, cause)
    }

    pub fn unjoinable(&self, cause: &dyn std::fmt::Display) -> Error {
        self.0.label().unjoinable(cause)
    }

    /// For a free function: what stops its processes.
    pub fn take_stop(&mut self) -> Option<BoxFuture<'static, Result<(), Error>>> {
        self.0.take_stop()
    }

    pub fn into_items(self) -> Items {
        Items(RawStream::new(self.0))
    }
}

/// An open stream. Dropping it ends the work.
pub struct Items(RawStream);

impl Items {
    /// A failure is the last thing that it gives.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Item, Error>>> {
        self.0.poll_next(cx).map_ok(|(rank, payload)| Item { rank, payload, label: self.0.label.clone() })
    }
}

pub struct Item {
    pub rank: usize,
    pub payload: Payload,
    label: Arc<Label>,
}

impl Item {
    pub fn unreadable(&self, cause: &CodecError) -> Error {
        self.label.unreadable(self.rank, cause)
    }
}
