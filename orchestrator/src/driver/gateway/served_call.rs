//! One call of a client's, from its message to its last event.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use futures::FutureExt;
use parking_lot::Mutex;
use rankwise_core::group::UnreadNotice;
use rankwise_core::plan::Division;
use rankwise_proto::error::{Error, ErrorKind, Report, list_of};
use rankwise_proto::ids::CallId;
use rankwise_proto::messages::call::{STREAM_WINDOW, item_cost};
use rankwise_proto::messages::gateway::{CallEvent, Layout, Submit};
use rankwise_transport::payload::Payload;
use tokio::time::Sleep;

use super::prefetch::{Prefetching, prefetch};
use crate::batch::arguments::{Arguments, Encoded};
use crate::call_options::{CallOptions, Progress};
use crate::driver::raw_call::{RawCall, RawStream};
use crate::driver::sent_call::{Callee, SentCall, Source};

/// A program's stream that holds up other calls is ended once its reader has taken nothing for this long.
const LONGEST_STALL: Duration = Duration::from_secs(3);

/// The items that were done, and their total, oldest first.
type ProgressQueue = Arc<Mutex<Vec<(usize, usize)>>>;

struct Unsubmitted {
    arguments: Encoded,
    options: CallOptions,
    source: Source,
    prefetching: Option<Prefetching>,
    /// Of its timeout, once it has had to wait.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Unsubmitted {
    /// Resolves if its time runs out.
    fn poll_timed_out(&mut self, cx: &mut Context<'_>) -> Poll<Report> {
        let Some(timeout) = self.options.timeout else { return Poll::Pending };
        ready!(self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout))).poll_unpin(cx));
        let late =
            self.prefetching.as_ref().map(|one| one.unfinished_ranks.lock().clone()).unwrap_or_default();
        let why = if late.is_empty() {
            "it was behind its caller's earlier call with large arguments".to_owned()
        } else {
            format!("{} had not fetched its arguments", list_of("rank", late.iter().copied()))
        };
        let problem =
            format!("timed out after {}: {why}, and it will not run", humantime::format_duration(timeout));
        Poll::Ready(Report { rank: late.first().copied(), ..Report::new(ErrorKind::Timeout, problem) })
    }
}

struct OpenStream {
    items: RawStream,
    /// The cost of the items that have been sent, and that the reader has not taken.
    unread: u64,
    /// Since when there have been such items, with no word from the reader.
    stalled_since: Option<Instant>,
}

enum Stage {
    Unsubmitted(Box<Unsubmitted>),
    Sent(RawCall),
    Streaming(Box<OpenStream>),
    /// Its failure has yet to be sent.
    Failing(Error),
    /// Until the client says whether it has read the failure.
    Failed,
}

pub(super) struct ServedCall {
    pub callee: Callee,
    pub parent: Option<CallId>,
    pub waker: Waker,
    pub awaits_room: bool,
    /// Of a restart, which its failure has told.
    pub notice: Option<UnreadNotice>,
    stage: Stage,
    /// That has yet to be sent.
    progress: Option<ProgressQueue>,
}

/// `None` unless the payloads fit the layout.
fn arguments_of(call: Submit, mut payloads: Vec<Payload>) -> Option<Encoded> {
    let item_counts = call.item_counts;
    match call.layout {
        Layout::Same => payloads.pop().map(Encoded::Same),
        Layout::Each => {
            let fits = item_counts.as_ref().is_none_or(|counts| counts.len() == payloads.len());
            fits.then_some(Encoded::Each { payloads, item_counts })
        }
        Layout::Chunks(lengths) => Encoded::of_chunks(&lengths, payloads, item_counts?),
    }
}

/// Why arguments that a client has cut do not fit the group as it is now.
fn misfit(callee: &Callee, arguments: &Encoded, on_rank: Option<usize>) -> Option<Report> {
    if let Encoded::Same(_) = arguments {
        return None;
    }
    match (arguments, callee.plan(on_rank).ok()?.division()) {
        (Encoded::Each { payloads, .. }, Division::Even { takers }) if payloads.len() != takers => {
            Some(Report::new(
                ErrorKind::Restarted,
                format!(
                    "this call did not run, because it was cut for {} ranks or replicas, and the group now has {takers}",
                    payloads.len()
                ),
            ))
        }
        (Encoded::Each { payloads, .. }, Division::Chunks { .. }) if payloads.len() != 1 => Some(garbled()),
        (Encoded::Chunks(_), Division::Even { .. }) => Some(garbled()),
        _ => None,
    }
}

fn garbled() -> Report {
    Report::new(ErrorKind::Argument, "its arguments were not cut as its options say")
}

impl ServedCall {
    /// `None` if the message contradicts itself.
    pub fn new(callee: Callee, call: Submit, payload: Payload, source: Source, waker: Waker) -> Option<Self> {
        let payloads = payload.unpack(&call.payloads)?;
        let prefetching = prefetch(&callee, &payloads, call.on_rank);
        let progress = call.wants_progress.then(ProgressQueue::default);
        let report =
            |queue: ProgressQueue| Box::new(move |done, total| queue.lock().push((done, total))) as Progress;
        let options =
            CallOptions { progress: progress.clone().map(report), timeout: call.timeout, rank: call.on_rank };
        let parent = call.parent;
        let stage = Stage::Unsubmitted(Box::new(Unsubmitted {
            arguments: arguments_of(call, payloads)?,
            options,
            source,
            prefetching,
            timer: None,
        }));
        Some(Self { callee, parent, waker, awaits_room: false, notice: None, stage, progress })
    }

    /// Gives it its place in its group's order, once its ranks have its arguments.
    pub fn poll_submit(&mut self) -> Poll<()> {
        let Stage::Unsubmitted(unsubmitted) = &mut self.stage else { return Poll::Ready(()) };
        let mut refusal = None;
        if let Some(prefetching) = &mut unsubmitted.prefetching {
            match ready!(prefetching.handle.poll_unpin(&mut Context::from_waker(&self.waker))) {
                Ok(handle) => {
                    for payload in unsubmitted.arguments.payloads_mut() {
                        payload.attach_handle(handle.id(), handle.clone());
                    }
                }
                Err(report) => refusal = Some(*report),
            }
        }
        if let Some(timer) = &unsubmitted.timer {
            unsubmitted.options.timeout =
                Some(timer.deadline().saturating_duration_since(Instant::now().into()));
        }
        let Stage::Unsubmitted(unsubmitted) = std::mem::replace(&mut self.stage, Stage::Failed) else {
            return Poll::Ready(());
        };
        let Unsubmitted { arguments, options, source, .. } = *unsubmitted;
        let sent = match refusal.or_else(|| misfit(&self.callee, &arguments, options.rank)) {
            Some(report) => Err(self.callee.label().error(report)),
            None => SentCall::send(self.callee.clone(), Arguments::encoded(arguments), options, source),
        };
        self.stage = sent.map_or_else(Stage::Failing, |call| Stage::Sent(RawCall::of_sent(call)));
        Poll::Ready(())
    }

    /// Whether its ranks are to fetch its arguments before it is submitted.
    pub fn needs_prefetch(&self) -> bool {
        matches!(&self.stage, Stage::Unsubmitted(unsubmitted) if unsubmitted.prefetching.is_some())
    }

    /// Whether it has been submitted, and has no room in its group's window yet. Its waker tells when it has.
    pub fn lacks_room(&mut self) -> bool {
        let Stage::Sent(call) = &mut self.stage else { return false };
        call.poll_admitted(&Context::from_waker(&self.waker)).is_pending()
    }

    /// Whether it has an outcome to come.
    pub fn is_pending(&self) -> bool {
        !matches!(self.stage, Stage::Failing(_) | Stage::Failed)
    }

    /// Cancels whatever is left of it, and has the client told why.
    pub fn fail(&mut self, report: Report) {
        if self.is_pending() {
            self.stage = Stage::Failing(self.callee.label().error(report));
            self.waker.wake_by_ref();
        }
    }

    pub fn take_credit(&mut self, cost: u64) {
        if let Stage::Streaming(stream) = &mut self.stage {
            stream.unread = stream.unread.saturating_sub(cost);
            stream.stalled_since = (stream.unread > 0).then(Instant::now);
            self.waker.wake_by_ref();
        }
    }

    /// Ends a stream whose reader has stopped, if other calls wait for its ranks.
    pub fn end_if_stalled(&mut self) {
        if let Stage::Streaming(stream) = &self.stage
            && stream.stalled_since.is_some_and(|since| since.elapsed() >= LONGEST_STALL)
            && stream.items.holds_up_others()
        {
            let stall = humantime::format_duration(LONGEST_STALL);
            let problem =
                format!("the stream was ended, because it was not read for {stall} while other calls waited");
            self.fail(Report::new(ErrorKind::Stopped, problem).note("read it as it comes, or close it"));
        }
    }

    /// Gives `send` all that there is for the client now. Returns whether the call can be forgotten.
    pub fn advance(&mut self, send: &mut impl FnMut(CallEvent, Payload)) -> bool {
        let cx = &mut Context::from_waker(&self.waker);
        loop {
            match &mut self.stage {
                Stage::Failed => return false,
                Stage::Unsubmitted(unsubmitted) => {
                    let Poll::Ready(report) = unsubmitted.poll_timed_out(cx) else { return false };
                    self.stage = Stage::Failing(self.callee.label().error(report));
                    // For the calls behind it.
                    self.waker.wake_by_ref();
                }
                Stage::Failing(error) => {
                    send(CallEvent::Failed(Box::new(error.clone().into())), Payload::default());
                    self.stage = Stage::Failed;
                }
                Stage::Sent(call) => {
                    if self.awaits_room && call.poll_admitted(cx).is_ready() {
                        self.awaits_room = false;
                        send(CallEvent::Admitted, Payload::default());
                    }
                    let answered = call.poll_answered(cx);
                    for (done, total) in
                        self.progress.iter().flat_map(|queue| std::mem::take(&mut *queue.lock()))
                    {
                        send(CallEvent::Progress { done, total }, Payload::default());
                    }
                    self.notice = call.notice;
                    self.stage = match answered {
                        Poll::Pending => return false,
                        Poll::Ready(Err(error)) => Stage::Failing(error),
                        Poll::Ready(Ok(call)) if self.callee.schema().is_stream => {
                            send(CallEvent::Opened, Payload::default());
                            let items = RawStream::new(call);
                            Stage::Streaming(Box::new(OpenStream { items, unread: 0, stalled_since: None }))
                        }
                        Poll::Ready(Ok(mut call)) => {
                            let (ranks, results) = call.answers().0.drain(..).unzip();
                            let (payload, packed) = Payload::pack(results);
                            send(CallEvent::Done { ranks, packed }, payload);
                            return true;
                        }
                    };
                }
                Stage::Streaming(stream) if stream.unread >= STREAM_WINDOW => return false,
                Stage::Streaming(stream) => match stream.items.poll_next(cx) {
                    Poll::Pending => return false,
                    Poll::Ready(Some(Ok((rank, item)))) => {
                        let cost = item_cost(item.full_size());
                        stream.unread += cost;
                        stream.stalled_since.get_or_insert_with(Instant::now);
                        send(CallEvent::Item { rank, cost }, item);
                    }
                    Poll::Ready(Some(Err(error))) => {
                        self.notice = stream.items.notice();
                        self.stage = Stage::Failing(error);
                    }
                    Poll::Ready(None) => {
                        send(CallEvent::Done { ranks: Vec::new(), packed: Vec::new() }, Payload::default());
                        return true;
                    }
                },
            }
        }
    }
}
