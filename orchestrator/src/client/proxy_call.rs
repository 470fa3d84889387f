//! A client's call, from its arguments to its ranks' results. It knows no user's type.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use rankwise_core::plan::CallPlan;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::ids::{CallNumber, FunctionId};
use rankwise_proto::messages::call::STREAM_WINDOW;
use rankwise_proto::messages::gateway::{CallEvent, Description, GroupShape, Layout, Submit};
use rankwise_proto::schema::{FunctionSchema, Targets};
use rankwise_transport::payload::Payload;
use rankwise_worker::client::{Delivery, OpenCall, Session, Values};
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

/// Results or an item, which may be on their way from their ranks.
struct Fetching {
    ranks: Vec<usize>,
    values: Values,
}

/// What the reader has taken of a stream, and the gateway has not been told of.
#[derive(Default)]
struct Credit {
    cost: u64,
    last_given: Option<Instant>,
}

impl Credit {
    fn give(&mut self, call: &OpenCall) {
        if self.cost > 0 {
            call.give_credit(std::mem::take(&mut self.cost));
            self.last_given = Some(Instant::now());
        }
    }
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
    credit: Credit,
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
            credit: Credit::default(),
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

    fn poll_fetched(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Box<Report>>> {
        let Some(Fetching { ranks, values }) = &mut self.fetching else { return Poll::Ready(Ok(())) };
        let fetched = ready!(values.poll_take(cx));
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
            let Delivery { event, values } = ready!(open.poll_event(cx));
            match event {
                CallEvent::Progress { done, total } => {
                    self.progress.iter_mut().for_each(|report| report(done, total))
                }
                CallEvent::Opened => return Poll::Ready(Ok(())),
                CallEvent::Done { ranks, .. } => {
                    (self.open, self.fetching) = (None, Some(Fetching { ranks, values }))
                }
                CallEvent::Failed(report) => return Poll::Ready(Err(report)),
                CallEvent::Admitted | CallEvent::Item { .. } => return Poll::Ready(Err(unexpected())),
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
                let Credit { cost, last_given } = self.credit;
                if cost >= CREDIT_STEP || last_given.is_none_or(|time| time.elapsed() >= CREDIT_EVERY) {
                    self.credit.give(open);
                }
                return Poll::Ready(Ok(item));
            }
            let Poll::Ready(Delivery { event, values }) = open.poll_event(cx) else {
                // Or a reader that waits for a slow stream would be taken for one that has stopped.
                self.credit.give(open);
                return Poll::Pending;
            };
            match event {
                CallEvent::Item { rank, cost } => {
                    self.credit.cost = self.credit.cost.saturating_add(cost);
                    self.fetching = Some(Fetching { ranks: vec![rank], values });
                }
                CallEvent::Done { .. } => self.open = None,
                CallEvent::Failed(report) => return Poll::Ready(Err(report)),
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
