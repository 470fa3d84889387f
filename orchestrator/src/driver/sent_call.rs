//! A call from when it joins its group's order until its ranks' results are in. It knows no user's type.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rankwise_core::group::{Deadline, Issuer, Items, Outcome, Submission, UnreadNotice};
use rankwise_core::plan::CallPlan;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::ids::FunctionId;
use rankwise_proto::schema::FunctionSchema;
use rankwise_transport::payload::Payload;

use super::calls::{Holding, Ticket};
use super::device_group::DeviceGroup;
use super::pieces::{self, Pieces};
use super::spawn::{Spawn, SpawnGuard};
use crate::batch::arguments::Arguments;
use crate::call_options::{CallOptions, Label, Progress, Results};

/// For whom a call is made.
#[derive(Clone, Copy, Default)]
pub(super) struct Source {
    pub issuer: Issuer,
    pub is_from_hook: bool,
    pub holding: Holding,
}

/// One function of one spawn.
#[derive(Clone)]
pub(crate) struct Callee {
    pub spawn: Arc<Spawn>,
    /// One that the spawn's schema has.
    pub function: FunctionId,
}

impl Callee {
    pub(super) fn schema(&self) -> &FunctionSchema {
        &self.spawn.schema.functions[usize::from(self.function.0)]
    }

    pub(super) fn group(&self) -> &Arc<DeviceGroup> {
        self.spawn.group_of(self.schema().role.as_deref())
    }

    /// Which ranks get a call now.
    #[inline]
    pub(super) fn plan(&self, on_rank: Option<usize>) -> Result<CallPlan<'_>, Box<Report>> {
        let group = self.group();
        CallPlan::new((self.function, self.schema()), group.world_size(), &group.spec.mesh, on_rank)
    }

    pub fn label(&self) -> Label {
        Label { group: self.group().spec.name().to_owned(), function: self.schema().name.clone() }
    }
}

/// A balanced call lets its task do other things after so many chunks.
const CHUNKS_PER_POLL: usize = 256;

/// One chunk of a balanced call.
struct Chunk {
    position: usize,
    ticket: Ticket,
}

impl Future for Chunk {
    type Output = (usize, Outcome<Payload>, Option<UnreadNotice>);

    fn poll(mut self: std::pin::Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.ticket.poll_unpin(cx).map(|outcome| (self.position, outcome, self.ticket.notice))
    }
}

enum Awaiting {
    Whole(Ticket),
    /// They are awaited together, so that a failure ends all.
    Chunks {
        /// The latest that is known, while another may follow it.
        newest: Option<Chunk>,
        running: FuturesUnordered<Chunk>,
        /// One for each chunk up to the newest.
        results: Vec<(usize, Payload)>,
        items_done: usize,
    },
    Nothing,
}

pub(crate) struct SentCall {
    pub callee: Callee,
    /// In the order of the pieces, once they are all in.
    pub results: Results,
    /// Of each piece, if the arguments were sliced.
    pub item_counts: Option<Vec<usize>>,
    awaiting: ManuallyDrop<Awaiting>,
    progress: Option<Progress>,
    pub(super) is_for_client: bool,
    /// What a failure that was taken unread tells.
    pub(super) notice: Option<UnreadNotice>,
    /// It is let go only when the call has been cancelled.
    pub(super) free_function: Option<SpawnGuard>,
}

/// The compiler's own code for this would be compiled in a user's crate, at every edit.
impl Drop for SentCall {
    fn drop(&mut self) {
        self.abandon();
    }
}

impl SentCall {
    /// Encodes the arguments, and gives the call its place in the order.
    pub(super) fn send(
        callee: Callee,
        arguments: Arguments,
        options: CallOptions,
        source: Source,
    ) -> Result<Box<Self>, Error> {
        let (awaiting, item_counts) =
            submit(&callee, arguments, &options, source).map_err(|report| callee.label().error(*report))?;
        Ok(Box::new(Self {
            callee,
            results: Results::new(),
            item_counts,
            awaiting: ManuallyDrop::new(awaiting),
            progress: options.progress,
            is_for_client: source.issuer.client().is_some(),
            notice: None,
            free_function: None,
        }))
    }

    pub(super) fn is_stream(&self) -> bool {
        self.callee.schema().is_stream
    }

    /// Waits until the call, or its first chunk, has room in the window.
    pub(super) fn poll_admitted(&self, cx: &Context<'_>) -> Poll<()> {
        let ticket = match &*self.awaiting {
            Awaiting::Whole(ticket) => Some(ticket),
            Awaiting::Chunks { newest, .. } => newest.as_ref().map(|first| &first.ticket),
            Awaiting::Nothing => None,
        };
        ticket.map_or(Poll::Ready(()), |ticket| ticket.poll_admitted(cx))
    }

    /// Waits for all results, or for a stream until it is open.
    pub(super) fn poll_answered(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Box<Report>>> {
        let is_stream = self.is_stream();
        let mut report_progress = |done: Option<usize>| {
            if let Some(progress) = self.progress.as_mut().filter(|_| !is_stream) {
                let total = self.item_counts.as_ref().map_or(1, |counts| counts.iter().sum());
                progress(done.unwrap_or(total), total);
            }
        };
        match &mut *self.awaiting {
            Awaiting::Whole(ticket) => {
                if is_stream && ready!(ticket.poll_opened(cx)) {
                    return Poll::Ready(Ok(()));
                }
                let outcome = ready!(ticket.poll_unpin(cx));
                self.notice = ticket.notice;
                self.results = outcome?.results;
                report_progress(None);
            }
            Awaiting::Chunks { newest, running, results, items_done } => {
                for _ in 0..CHUNKS_PER_POLL {
                    while let Some(chunk) = newest
                        && let Poll::Ready(next) = chunk.ticket.poll_next_chunk(cx)
                    {
                        let next = next.map(|ticket| Chunk { position: chunk.position + 1, ticket });
                        running.extend(std::mem::replace(newest, next));
                        results.push((0, Payload::default()));
                    }
                    let Some((position, outcome, notice)) = ready!(running.poll_next_unpin(cx)) else {
                        break;
                    };
                    self.notice = notice;
                    if let Some(result) = outcome.map_err(|report| of_chunk(report, position))?.results.pop()
                    {
                        results[position] = result;
                    }
                    *items_done += self.item_counts.as_ref().map_or(0, |counts| counts[position]);
                    report_progress(Some(*items_done));
                }
                if newest.is_some() || !running.is_empty() {
                    if !running.is_empty() {
                        cx.waker().wake_by_ref();
                    }
                    return Poll::Pending;
                }
                self.results = std::mem::take(results).into();
            }
            Awaiting::Nothing => {}
        }
        *self.awaiting = Awaiting::Nothing;
        Poll::Ready(Ok(()))
    }

    /// Waits for more of a stream's items. None comes after its end.
    pub(super) fn poll_items(
        &mut self,
        cx: &Context<'_>,
        into: &mut Items<Payload>,
    ) -> Poll<Result<(), Box<Report>>> {
        if let Awaiting::Whole(ticket) = &mut *self.awaiting
            && let Some(outcome) = ready!(ticket.poll_items(cx, into))
        {
            self.notice = ticket.notice;
            self.abandon();
            outcome?;
        }
        Poll::Ready(Ok(()))
    }

    /// For a free function that has its results: what stops its processes, once it is polled.
    pub fn take_stop(&mut self) -> Option<BoxFuture<'static, Result<(), Error>>> {
        let is_over = !self.is_stream();
        self.free_function.take_if(|_| is_over).map(|object| object.stop().boxed())
    }

    /// The program will not learn its outcome, which therefore tells it of no restart.
    pub(super) fn leave_unread(&mut self) {
        match &mut *self.awaiting {
            Awaiting::Whole(ticket) => ticket.holding.is_unread = true,
            Awaiting::Chunks { newest, running, .. } => {
                newest.iter_mut().chain(running).for_each(|chunk| chunk.ticket.holding.is_unread = true);
            }
            Awaiting::Nothing => {}
        }
    }

    /// See [`Ticket::holds_up_others`].
    pub(super) fn holds_up_others(&self) -> bool {
        matches!(&*self.awaiting, Awaiting::Whole(ticket) if ticket.holds_up_others())
    }

    /// Cancels whatever of it is still queued or running.
    pub(super) fn abandon(&mut self) {
        *self.awaiting = Awaiting::Nothing;
    }
}

/// Also gives the item counts.
fn submit(
    callee: &Callee,
    arguments: Arguments,
    options: &CallOptions,
    Source { issuer, is_from_hook, holding }: Source,
) -> Result<(Awaiting, Option<Vec<usize>>), Box<Report>> {
    let deadline = options.timeout.and_then(|timeout| Deadline::after(timeout, Instant::now()));
    let group = callee.group();
    let shared = &group.shared;
    let object = callee.spawn.object;
    let _cutting = shared.begin_cutting();
    let plan = callee.plan(options.rank)?;
    let job_losses = Some(group.services.directories.losses());
    let mut chunks = match pieces::encode(arguments, plan.division(), group, |piece| plan.rank_of(piece))? {
        Pieces::Chunks(chunks) => chunks,
        Pieces::Takers { mut payloads, mut item_counts, size } => {
            if let Some(counts) = &mut item_counts {
                counts.truncate(plan.pieces_to_send(counts));
                payloads.truncate(counts.len());
            }
            let mut call = plan.submission(object, &payloads, size, deadline);
            call.job_losses = job_losses;
            call.issuer = issuer;
            call.scheduling.is_from_hook = is_from_hook;
            let ticket = Ticket::held(shared, shared.with_state(|state| state.submit(call)), holding);
            return Ok((Awaiting::Whole(ticket), item_counts));
        }
    };
    let item_counts = std::mem::take(&mut chunks.item_counts);
    let mut pattern =
        Submission { job_losses, issuer, ..plan.submission(object, &[Payload::default()], 0, deadline) };
    pattern.scheduling.is_from_hook = is_from_hook;
    let make = move |position| {
        let payload = chunks.take(position);
        let mut chunk = Submission { size: payload.full_size(), ..pattern.clone() };
        chunk.parts.iter_mut().for_each(|part| part.payload = payload.clone());
        chunk
    };
    let key = shared.with_state(|state| state.submit_chunks(item_counts.len(), Box::new(make)));
    let newest = Some(Chunk { position: 0, ticket: Ticket::held(shared, key, holding) });
    let awaiting =
        Awaiting::Chunks { newest, running: FuturesUnordered::new(), results: Vec::new(), items_done: 0 };
    Ok((awaiting, Some(item_counts)))
}

/// A later chunk that did not run is no proof that the call did not.
fn of_chunk(mut report: Box<Report>, position: usize) -> Box<Report> {
    if report.kind == ErrorKind::Restarted && position > 0 {
        report.kind = ErrorKind::WorkerLost;
        report.message.insert_str(0, "the rest of ");
    }
    report
}
