//! A call and a stream in terms of payloads. The public types add only their types to these, so that a user's crate
//! compiles little.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;
use rankwise_core::group::Items;
use rankwise_proto::error::Error;
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::{Name, WorkerSchema};
use rankwise_transport::payload::Payload;

use super::hooks::is_in_hook;
use super::job::Job;
use super::sent_call::{CallOptions, Callee, SentCall};
use super::spawn::{Spawn, SpawnGuard};
use crate::batch::arguments::Arguments;

/// Whose function is called.
pub(crate) enum Receiver {
    Object(Arc<Spawn>),
    /// Its object is made for this one call.
    FreeFunction {
        job: Arc<Job>,
        schema: Arc<WorkerSchema>,
        role: Name,
        /// Its constructor's.
        arguments: Arguments,
    },
}

struct Unsent {
    receiver: Receiver,
    function: FunctionId,
    arguments: Arguments,
}

impl Unsent {
    fn send(self, options: CallOptions) -> Result<Box<SentCall>, Error> {
        let Self { receiver, function, arguments } = self;
        match receiver {
            Receiver::Object(spawn) => SentCall::send(
                Callee { spawn, function },
                arguments,
                CallOptions { is_from_hook: is_in_hook(), ..options },
            ),
            Receiver::FreeFunction { job, schema, role, arguments: definition } => {
                let mut object = SpawnGuard::new(&job, schema, &[&role], definition)?;
                let mut call =
                    SentCall::send(Callee { spawn: object.spawn.clone(), function }, arguments, options)?;
                object.let_calls_finish();
                call.free_function = Some(object);
                Ok(call)
            }
        }
    }
}

#[derive(Default)]
enum Stage {
    Unsent(Unsent),
    Sent(Box<SentCall>),
    /// Its error is being explained.
    Failing(BoxFuture<'static, Error>),
    #[default]
    Over,
}

/// It is sent at its first poll.
pub(crate) struct RawCall {
    pub options: CallOptions,
    stage: ManuallyDrop<Stage>,
}

/// The compiler's own code for this would be compiled in a user's crate, at every edit.
impl Drop for RawCall {
    fn drop(&mut self) {
        *self.stage = Stage::Over;
    }
}

impl RawCall {
    pub fn new(receiver: Receiver, function: FunctionId, arguments: Arguments) -> Self {
        Self {
            options: CallOptions::default(),
            stage: ManuallyDrop::new(Stage::Unsent(Unsent { receiver, function, arguments })),
        }
    }

    /// Returns whether it has joined its group's order just now.
    pub fn send_if_unsent(&mut self) -> bool {
        if !matches!(*self.stage, Stage::Unsent(_)) {
            return false;
        }
        if let Stage::Unsent(unsent) = std::mem::take(&mut *self.stage) {
            *self.stage =
                match unsent.send(CallOptions { progress: self.options.progress.take(), ..self.options }) {
                    Ok(call) => Stage::Sent(call),
                    Err(error) => Stage::Failing(std::future::ready(error).boxed()),
                };
        }
        self.is_sent()
    }

    /// Whether it is in its group's order.
    pub fn is_sent(&self) -> bool {
        matches!(*self.stage, Stage::Sent(_))
    }

    /// See [`SentCall::leave_unread`].
    pub fn leave_unread(&mut self) {
        if let Stage::Sent(call) = &mut *self.stage {
            call.leave_unread();
        }
    }

    /// Waits until it has room in the window, or has failed.
    pub fn poll_admitted(&mut self, cx: &Context<'_>) -> Poll<()> {
        self.send_if_unsent();
        if let Stage::Sent(call) = &*self.stage { call.poll_admitted(cx) } else { Poll::Ready(()) }
    }

    /// Gives the call once it has its results, or once its stream is open.
    pub fn poll_answered(&mut self, cx: &mut Context<'_>) -> Poll<Result<Box<SentCall>, Error>> {
        if self.send_if_unsent() {
            // Calls that are awaited together should all be on their way before one of them polls for its reply.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let answered = match &mut *self.stage {
            Stage::Sent(call) => ready!(call.poll_answered(cx)),
            Stage::Failing(error) => return error.poll_unpin(cx).map(Err),
            Stage::Unsent(_) | Stage::Over => return Poll::Pending,
        };
        let Stage::Sent(mut call) = std::mem::take(&mut *self.stage) else { return Poll::Pending };
        let Err(report) = answered else { return Poll::Ready(Ok(call)) };
        // Other ranks may still be busy, and the error must not wait for them.
        call.abandon();
        *self.stage =
            Stage::Failing(async move { call.callee.group().clone().explain(*report).await }.boxed());
        self.poll_answered(cx)
    }
}

/// The items of a call whose stream is open.
pub(crate) struct RawStream {
    call: Box<SentCall>,
    unread: Items<Payload>,
    failure: Option<BoxFuture<'static, Error>>,
}

impl RawStream {
    pub fn new(call: Box<SentCall>) -> Self {
        Self { call, unread: Items::new(), failure: None }
    }

    pub fn callee(&self) -> &Callee {
        &self.call.callee
    }

    /// Ends the work. No further item comes.
    pub fn abandon(&mut self) {
        self.call.abandon();
        self.unread.clear();
    }

    /// The next item, with its rank. A failure is the last thing that it gives.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<(usize, Payload), Error>>> {
        if self.unread.is_empty()
            && let Err(report) = ready!(self.call.poll_items(cx, &mut self.unread))
        {
            let group = self.call.callee.group().clone();
            self.failure = Some(async move { group.explain(*report).await }.boxed());
        }
        if let Some(item) = self.unread.pop_front() {
            return Poll::Ready(Some(Ok(item)));
        }
        let failure = match &mut self.failure {
            Some(explaining) => Some(ready!(explaining.poll_unpin(cx))),
            None => None,
        };
        self.failure = None;
        self.call.free_function = None;
        Poll::Ready(failure.map(Err))
    }
}
