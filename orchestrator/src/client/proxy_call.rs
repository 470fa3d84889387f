//! A client's call, from its arguments to its ranks' results. It knows no user's type.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::BoxFuture;
use rankwise_core::plan::CallPlan;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::ids::{CallNumber, FunctionId};
use rankwise_proto::messages::call::{STREAM_WINDOW, item_cost};
use rankwise_proto::messages::gateway::{CallEvent, Description, GroupShape, Layout, Submit};
use rankwise_proto::schema::{FunctionSchema, Targets};
use rankwise_transport::payload::{Indirect, Payload};
use rankwise_worker::client::{OpenCall, Session};
use rankwise_worker::remote::bulk::{self, BULK_FROM};

use super::proxy::Proxy;
use crate::batch::arguments::{Arguments, Encoded};
use crate::call_options::{CallOptions, Label, Progress, Results};

/// Credit goes back in amounts of this size, and also after this long, so that a slow reader is seen to read.
const CREDIT_STEP: u64 = STREAM_WINDOW / 4;
const CREDIT_EVERY: Duration = Duration::from_millis(250);

/// How often a `retry` call is sent again because its results were lost with their rank, before they were fetched.
const MOST_REPEATS: usize = 3;

/// With its rank.
type Item = (usize, Payload);

/// What it takes to send a call again.
struct Repeat {
    session: Arc<Session>,
    call: Submit,
    arguments: Payload,
    first_sent: Instant,
    left: usize,
}

/// Results or an item that stayed on their ranks.
struct Fetching {
    ranks: Vec<usize>,
    payloads: BoxFuture<'static, Result<Vec<Payload>, Box<Report>>>,
}

pub(crate) struct ProxyCall {
    description: Arc<Description>,
    function: FunctionId,
    /// Absent once it has ended, or been abandoned.
    open: Option<OpenCall>,
    /// In the order of the pieces, once they are all in.
    pub results: Results,
    /// Of each piece, if the arguments were sliced.
    pub item_counts: Option<Vec<usize>>,
    progress: Option<Progress>,
    fetching: Option<Fetching>,
    repeat: Option<Box<Repeat>>,
    /// That the gateway has not been told of, and when it last was.
    credit: (u64, Option<Instant>),
}

fn look_up(description: &Description, function: FunctionId) -> Option<(&FunctionSchema, &GroupShape)> {
    let schema = description.schema.function(function)?;
    Some((schema, description.group_of(schema)?))
}

fn unexpected() -> Box<Report> {
    Box::new(Report::new(ErrorKind::Network, "the driver's answer makes no sense"))
}

/// With `keeps_bulk`, large ones stay in this process.
fn lay_out(encoded: Encoded, keeps_bulk: bool) -> (Layout, Vec<Payload>, Option<Vec<usize>>) {
    let is_bulk = |size: u64, count: usize| keeps_bulk && size >= BULK_FROM * count as u64;
    let (layout, payloads, item_counts) = match encoded {
        Encoded::Same(payload) => (Layout::Same, vec![payload], None),
        Encoded::Each { payloads, item_counts } => (Layout::Each, payloads, item_counts),
        Encoded::Chunks(chunks) => {
            let (item_counts, positions) = (chunks.item_counts.clone(), 0..chunks.item_counts.len());
            let size = positions.clone().flat_map(|position| chunks.parts(position)).map(Payload::size).sum();
            let (lengths, parts) = if is_bulk(size, positions.len()) {
                let each = positions.map(|position| chunks.parts(position).cloned().collect());
                (vec![item_counts.len()], bulk::keep(each.collect()))
            } else {
                chunks.into_parts()
            };
            return (Layout::Chunks(lengths), parts, Some(item_counts));
        }
    };
    if !is_bulk(payloads.iter().map(Payload::size).sum(), payloads.len()) {
        return (layout, payloads, item_counts);
    }
    (layout, bulk::keep(payloads.into_iter().map(|payload| vec![payload]).collect()), item_counts)
}

impl ProxyCall {
    /// Encodes the arguments, and sends them. The first call through a handle blocks while the driver describes it.
    pub fn send(
        proxy: &Proxy,
        function: FunctionId,
        arguments: Arguments,
        options: CallOptions,
    ) -> Result<Box<Self>, Error> {
        Self::try_send(proxy, function, arguments, options).map_err(|mut report| {
            report.group.get_or_insert_with(|| proxy.id.group.clone());
            report.function =
                report.function.take().or_else(|| proxy.function_name(function).map(str::to_owned));
            Error::from(*report)
        })
    }

    fn try_send(
        proxy: &Proxy,
        own: FunctionId,
        arguments: Arguments,
        options: CallOptions,
    ) -> Result<Box<Self>, Box<Report>> {
        let needs_sizes = |description: &Description| {
            let function =
                proxy.function_in(description, own).ok().and_then(|id| description.schema.function(id));
            options.rank.is_none()
                && function.is_some_and(|one| matches!(one.targets, Targets::All | Targets::FirstAnswers))
        };
        let session = proxy.session()?;
        let cutting = session.begin_cutting(&proxy.id, needs_sizes)?;
        let description = cutting.description.clone();
        let function = proxy.function_in(&description, own)?;
        let (schema, group) = look_up(&description, function).ok_or_else(unexpected)?;
        let label = |report: Report| Box::new(report.in_group(&group.name).in_function(&schema.name));
        // Whether the group has that rank is for the driver to say.
        let plan = CallPlan::new((function, schema), group.world_size, &group.mesh, options.rank.map(|_| 0));
        let plan = plan.map_err(|report| label(*report))?;
        let encoded = arguments.encode(plan.division());
        let encoded = encoded.map_err(|problem| label(Report::new(ErrorKind::Argument, problem.0)))?;
        let (layout, payloads, item_counts) = lay_out(encoded, session.keeps_bulk());
        let (arguments, payloads) = Payload::pack(payloads);
        let call = Submit {
            number: CallNumber(0),
            object: proxy.id.object,
            function,
            on_rank: options.rank,
            timeout: options.timeout,
            wants_progress: options.progress.is_some(),
            parent: None,
            language: proxy.language(),
            layout,
            item_counts: item_counts.clone(),
            payloads,
            exports: Vec::new(),
        };
        let repeat = (schema.retry && session.keeps_bulk()).then(|| {
            let (session, call, arguments) = (session.clone(), call.clone(), arguments.clone());
            Box::new(Repeat { session, call, arguments, first_sent: Instant::now(), left: MOST_REPEATS })
        });
        let open = Some(OpenCall::send(&session, call, arguments).map_err(|report| label(*report))?);
        drop(cutting);
        let (results, progress) = (Results::new(), options.progress);
        Ok(Box::new(Self {
            description,
            function,
            open,
            results,
            item_counts,
            progress,
            fetching: None,
            repeat,
            credit: (0, None),
        }))
    }

    pub fn label(&self) -> Label {
        let group = look_up(&self.description, self.function).map(|(_, group)| group.name.clone());
        Label {
            group: group.unwrap_or_default(),
            function: self.description.schema.function_name(self.function),
        }
    }

    /// Waits until the call, or its first chunk, has room in the window.
    pub fn poll_admitted(&self, cx: &Context<'_>) -> Poll<()> {
        self.open.as_ref().map_or(Poll::Ready(()), |open| open.poll_admitted(cx))
    }

    /// Takes payloads as the results, unless some have to be fetched first.
    fn take_results(&mut self, ranks: Vec<usize>, payloads: Vec<Payload>) {
        if payloads.iter().any(|payload| Indirect::of(payload).is_some()) {
            self.fetching = Some(Fetching { ranks, payloads: bulk::resolve(payloads) });
        } else {
            self.results = ranks.into_iter().zip(payloads).collect();
        }
    }

    fn poll_fetched(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Box<Report>>> {
        let Some(Fetching { ranks, payloads }) = &mut self.fetching else { return Poll::Ready(Ok(())) };
        let fetched = ready!(payloads.poll_unpin(cx));
        let ranks = std::mem::take(ranks);
        self.fetching = None;
        let payloads = fetched.map_err(|report| Report::from(self.label().error(*report)))?;
        self.results = ranks.into_iter().zip(payloads).collect();
        Poll::Ready(Ok(()))
    }

    /// Sends the call again if it may be, and else gives `loss` back.
    fn repeat_after(&mut self, loss: Box<Report>) -> Result<(), Box<Report>> {
        let Some(repeat) =
            self.repeat.as_mut().filter(|repeat| repeat.left > 0 && loss.kind == ErrorKind::WorkerLost)
        else {
            return Err(loss);
        };
        repeat.left -= 1;
        let timeout = repeat.call.timeout.map(|timeout| timeout.saturating_sub(repeat.first_sent.elapsed()));
        let call = Submit { timeout, ..repeat.call.clone() };
        self.open = Some(OpenCall::send(&repeat.session, call, repeat.arguments.clone())?);
        Ok(())
    }

    /// Waits for all results, or for a stream until it is open.
    pub fn poll_answered(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Box<Report>>> {
        loop {
            if let Err(loss) = ready!(self.poll_fetched(cx)) {
                self.repeat_after(loss)?;
            }
            let Some(open) = &mut self.open else { break };
            match ready!(open.poll_event(cx)) {
                (CallEvent::Progress(done, total), _) => {
                    self.progress.iter_mut().for_each(|report| report(done, total))
                }
                (CallEvent::Opened, _) => return Poll::Ready(Ok(())),
                (CallEvent::Done(ranks, packed), payload) => {
                    self.open = None;
                    self.take_results(ranks, payload.unpack(&packed).ok_or_else(unexpected)?);
                }
                (CallEvent::Failed(report), _) => return Poll::Ready(Err(report)),
                (CallEvent::Admitted | CallEvent::Item(_), _) => return Poll::Ready(Err(unexpected())),
            }
        }
        // With `skip_empty`, the last pieces were not sent.
        let skips_empty =
            look_up(&self.description, self.function).is_some_and(|(schema, _)| schema.skip_empty);
        if let Some(counts) = self.item_counts.as_mut().filter(|_| skips_empty) {
            counts.truncate(counts.partition_point(|&count| count > 0).max(1));
        }
        Poll::Ready(Ok(()))
    }

    /// Waits for a stream's next item. `None` after its end.
    pub fn poll_item(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Item>, Box<Report>>> {
        loop {
            ready!(self.poll_fetched(cx))?;
            let (item, Some(open)) = (self.results.pop(), &mut self.open) else {
                return Poll::Ready(Ok(None));
            };
            if item.is_some() {
                return Poll::Ready(Ok(item));
            }
            match ready!(open.poll_event(cx)) {
                (CallEvent::Item(rank), item) => {
                    let (cost, told) = &mut self.credit;
                    *cost += item_cost(item.full_size());
                    if *cost >= CREDIT_STEP || told.is_none_or(|told| told.elapsed() >= CREDIT_EVERY) {
                        open.give_credit(std::mem::take(cost));
                        *told = Some(Instant::now());
                    }
                    self.take_results(vec![rank], vec![item]);
                }
                (CallEvent::Done(..), _) => self.open = None,
                (CallEvent::Failed(report), _) => return Poll::Ready(Err(report)),
                _ => return Poll::Ready(Err(unexpected())),
            }
        }
    }

    /// The program will not learn its outcome, which therefore tells it of no restart.
    pub fn leave_unread(&mut self) {
        if let Some(open) = &mut self.open {
            open.is_unread = true;
        }
    }

    /// Cancels whatever of it is still queued or running.
    pub fn abandon(&mut self) {
        (self.open, self.fetching, self.repeat) = (None, None, None);
    }
}
