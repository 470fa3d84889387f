//! A call and a stream in terms of payloads. The public types add only their types to these, so that a user's crate
//! compiles little.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;
use rankwise_core::group::{Issuer, Items, UnreadNotice};
use rankwise_proto::error::{Error, Report};
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::{Name, WorkerSchema};
use rankwise_transport::payload::Payload;

use super::hooks::hooked_object;
use super::job::Job;
use super::sent_call::{Callee, SentCall, Source};
use super::spawn::{Spawn, SpawnGuard};
use crate::batch::arguments::Arguments;
use crate::call_options::{CallOptions, Label, Results};
use crate::client::{Proxy, ProxyCall};

/// One spawn's objects.
#[derive(Clone)]
pub(crate) enum Objects {
    /// In the driver that has made them.
    Own(Arc<Spawn>),
    /// In any other process.
    Proxy(Arc<Proxy>),
}

/// Whose function is called.
pub(crate) enum Receiver {
    Objects(Objects),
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
    fn send(self, options: CallOptions) -> Result<Sent, Error> {
        let Self { receiver, function, arguments } = self;
        match receiver {
            Receiver::Objects(Objects::Own(spawn)) => {
                let of_hook =
                    |object| Source { issuer: Issuer::Hook(object), is_from_hook: true, ..Source::default() };
                let source = hooked_object().map(of_hook).unwrap_or_default();
                SentCall::send(Callee { spawn, function }, arguments, options, source).map(Sent::Own)
            }
            Receiver::Objects(Objects::Proxy(proxy)) => {
                ProxyCall::send(&proxy, function, arguments, options).map(Sent::Proxied)
            }
            Receiver::FreeFunction { job, schema, role, arguments: definition } => {
                let mut object = SpawnGuard::new(&job, schema, &[&role], definition)?;
                let callee = Callee { spawn: object.spawn.clone(), function };
                let mut call = SentCall::send(callee, arguments, options, Source::default())?;
                object.let_calls_finish();
                call.free_function = Some(object);
                Ok(Sent::Own(call))
            }
        }
    }
}

/// A call that is in its group's order, or on its way to the driver.
pub(crate) enum Sent {
    Own(Box<SentCall>),
    Proxied(Box<ProxyCall>),
}

impl Sent {
    pub fn label(&self) -> Label {
        match self {
            Self::Own(call) => call.callee.label(),
            Self::Proxied(call) => call.label(),
        }
    }

    /// Of one that has been answered: its results in the order of the pieces, and the pieces' item counts if the
    /// arguments were sliced.
    pub fn answers(&mut self) -> (&mut Results, &mut Option<Vec<usize>>) {
        match self {
            Self::Own(call) => (&mut call.results, &mut call.item_counts),
            Self::Proxied(call) => (&mut call.results, &mut call.item_counts),
        }
    }

    /// See [`SentCall::take_stop`].
    pub fn take_stop(&mut self) -> Option<BoxFuture<'static, Result<(), Error>>> {
        if let Self::Own(call) = self { call.take_stop() } else { None }
    }

    fn abandon(&mut self) {
        match self {
            Self::Own(call) => call.abandon(),
            Self::Proxied(call) => call.abandon(),
        }
    }

    fn notice(&self) -> Option<UnreadNotice> {
        if let Self::Own(call) = self { call.notice } else { None }
    }

    /// Other ranks may still be busy, and the error must not wait for them.
    fn fail(&mut self, report: Report) -> BoxFuture<'static, Error> {
        self.abandon();
        let Self::Own(call) = self else { return std::future::ready(report.into()).boxed() };
        let (group, is_for_client) = (call.callee.group().clone(), call.is_for_client);
        async move {
            if is_for_client { group.explain_to_client(report).await } else { group.explain(report).await }
        }
        .boxed()
    }
}

#[derive(Default)]
enum Stage {
    Unsent(Unsent),
    Sent(Sent),
    /// Its error is being explained.
    Failing(BoxFuture<'static, Error>),
    #[default]
    Over,
}

/// It is sent at its first poll.
pub(crate) struct RawCall {
    pub options: CallOptions,
    stage: ManuallyDrop<Stage>,
    /// What a failure that was taken unread tells.
    pub(super) notice: Option<UnreadNotice>,
}

/// The compiler's own code for this would be compiled in a user's crate, at every edit.
impl Drop for RawCall {
    fn drop(&mut self) {
        *self.stage = Stage::Over;
    }
}

impl RawCall {
    pub fn new(receiver: Receiver, function: FunctionId, arguments: Arguments) -> Self {
        Self::at(Stage::Unsent(Unsent { receiver, function, arguments }))
    }

    pub(super) fn of_sent(call: Box<SentCall>) -> Self {
        Self::at(Stage::Sent(Sent::Own(call)))
    }

    fn at(stage: Stage) -> Self {
        Self { options: CallOptions::default(), stage: ManuallyDrop::new(stage), notice: None }
    }

    /// Returns whether it has been sent just now.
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

    pub fn is_sent(&self) -> bool {
        matches!(*self.stage, Stage::Sent(_))
    }

    /// See [`SentCall::leave_unread`].
    pub fn leave_unread(&mut self) {
        match &mut *self.stage {
            Stage::Sent(Sent::Own(call)) => call.leave_unread(),
            Stage::Sent(Sent::Proxied(call)) => call.leave_unread(),
            _ => {}
        }
    }

    /// Waits until it has room in the window, or has failed.
    pub fn poll_admitted(&mut self, cx: &Context<'_>) -> Poll<()> {
        self.send_if_unsent();
        match &*self.stage {
            Stage::Sent(Sent::Own(call)) => call.poll_admitted(cx),
            Stage::Sent(Sent::Proxied(call)) => call.poll_admitted(cx),
            _ => Poll::Ready(()),
        }
    }

    /// Gives the call once it has its results, or once its stream is open.
    pub fn poll_answered(&mut self, cx: &mut Context<'_>) -> Poll<Result<Sent, Error>> {
        if self.send_if_unsent() {
            // Calls that are awaited together should all be on their way before one of them polls for its reply.
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let answered = match &mut *self.stage {
            Stage::Sent(Sent::Own(call)) => ready!(call.poll_answered(cx)),
            Stage::Sent(Sent::Proxied(call)) => ready!(call.poll_answered(cx)),
            Stage::Failing(error) => return error.poll_unpin(cx).map(Err),
            Stage::Unsent(_) | Stage::Over => return Poll::Pending,
        };
        let Stage::Sent(mut call) = std::mem::take(&mut *self.stage) else { return Poll::Pending };
        let Err(report) = answered else { return Poll::Ready(Ok(call)) };
        self.notice = call.notice();
        let explaining = call.fail(*report);
        // A free function's processes are needed for the explanation.
        *self.stage = Stage::Failing(explaining.inspect(move |_| drop(call)).boxed());
        self.poll_answered(cx)
    }
}

/// The items of a call whose stream is open.
pub(crate) struct RawStream {
    call: Sent,
    pub label: Arc<Label>,
    unread: Items<Payload>,
    failure: Option<BoxFuture<'static, Error>>,
}

impl RawStream {
    pub fn new(call: Sent) -> Self {
        Self { label: Arc::new(call.label()), call, unread: Items::new(), failure: None }
    }

    /// What a failure that was taken unread tells.
    pub(super) fn notice(&self) -> Option<UnreadNotice> {
        self.call.notice()
    }

    /// See [`SentCall::holds_up_others`].
    pub(super) fn holds_up_others(&self) -> bool {
        matches!(&self.call, Sent::Own(call) if call.holds_up_others())
    }

    /// Ends the work. No further item comes.
    pub fn abandon(&mut self) {
        self.call.abandon();
        self.unread.clear();
    }

    /// The next item, with its rank. A failure is the last thing that it gives.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<(usize, Payload), Error>>> {
        if self.unread.is_empty() {
            let taken = match &mut self.call {
                Sent::Own(call) => ready!(call.poll_items(cx, &mut self.unread)),
                Sent::Proxied(call) => ready!(call.poll_item(cx)).map(|item| self.unread.extend(item)),
            };
            if let Err(report) = taken {
                self.failure = Some(self.call.fail(*report));
            }
        }
        if let Some(item) = self.unread.pop_front() {
            return Poll::Ready(Some(Ok(item)));
        }
        let failure = match &mut self.failure {
            Some(explaining) => Some(ready!(explaining.poll_unpin(cx))),
            None => None,
        };
        self.failure = None;
        if let Sent::Own(call) = &mut self.call {
            call.free_function = None;
        }
        Poll::Ready(failure.map(Err))
    }
}
