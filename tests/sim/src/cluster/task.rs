//! One call as it runs on one rank.

use std::time::Duration;

use rankwise_core::group::RankEvent;
use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::{Failure, Origin};
use rankwise_proto::ids::{CallId, CallNumber};
use rankwise_proto::messages::call::{STREAM_WINDOW, Signal, item_cost};

use super::children::Children;
use super::collectives::{Collectives, Verdict};
use crate::client::Client;
use crate::context::Context;
use crate::event::{Event, ProcessEvent};
use crate::tally::Section;
use crate::wire::{FromRank, ProcessNumber, Request, Value, Waiting, Work};

/// What the driver has signalled for one slot. As on a real lane, it passes from call to call.
#[derive(Default)]
pub(super) struct Marks {
    cancelled: Option<CallId>,
    credit: u64,
    begun: u64,
    stop_at: Option<u64>,
}

impl Marks {
    /// Gives the answer to [`Signal::Halt`].
    pub fn set(&mut self, id: CallId, signal: Signal) -> Option<u64> {
        match signal {
            Signal::Open => self.credit = 0,
            Signal::Cancel => self.cancelled = Some(id),
            Signal::Credit(amount) => self.credit += amount,
            Signal::StopAt(count) => self.stop_at = Some(count),
            Signal::Halt => {
                self.stop_at = None;
                self.cancelled = Some(id);
                return Some(self.begun);
            }
        }
        None
    }

    pub fn end_stream(&mut self) {
        self.begun = 0;
    }
}

/// What a task sees of its process.
pub(super) struct Host<'a> {
    pub rank: usize,
    pub process: ProcessNumber,
    pub is_stopping: bool,
    pub is_closed: bool,
    pub marks: &'a mut Marks,
    pub outbox: &'a mut Vec<FromRank>,
    pub collectives: &'a mut Collectives,
    pub client: &'a mut Client,
    /// The rank's calls that no function waits for.
    pub detached: &'a mut Vec<CallNumber>,
}

#[derive(Clone, Copy)]
enum Stage {
    /// On the function itself, or on one item.
    Working {
        until: Duration,
    },
    AwaitingChildren,
    InCollective {
        since: Duration,
    },
    Hanging,
    AwaitingCancel,
    AwaitingCredit,
    /// It is halted, and may owe its peers the next item.
    AwaitingStopAt,
}

pub(super) enum TaskEnd {
    Done,
    Failed(Failure),
    /// It stopped where it was told to, after so many items.
    StoppedAfter(u64),
}

enum Step {
    Next(Stage),
    Blocked,
    End(TaskEnd),
}

pub(super) struct Task {
    pub request: Request,
    stage: Stage,
    /// The item that it is at, from 1. It is 0 in the function itself.
    item: u64,
    is_item_wanted: bool,
    spent: u64,
    children: Children,
}

pub(super) fn stream_stopped() -> Failure {
    Failure::new(ErrorKind::Stopped, "the stream was stopped before its end".to_owned())
}

fn work(cx: &mut Context<'_>, process: ProcessNumber, request: &Request) -> Stage {
    let until = cx.now() + cx.delay(request.behaviour.work);
    cx.at(until, Event::Process(process, ProcessEvent::Step(request.id)));
    Stage::Working { until }
}

impl Task {
    pub fn begin(cx: &mut Context<'_>, process: ProcessNumber, request: Request) -> Self {
        let stage = work(cx, process, &request);
        Self { stage, request, item: 0, is_item_wanted: true, spent: 0, children: Children::default() }
    }

    pub fn hang(&mut self) {
        self.stage = Stage::Hanging;
    }

    pub fn hangs(&self) -> bool {
        matches!(self.stage, Stage::Hanging)
    }

    /// The call of its own that it waits for, and since when.
    pub fn awaited(&self) -> Option<(CallNumber, Duration)> {
        self.children.awaited()
    }

    /// Whether it keeps its rank's other concurrent functions from running.
    pub fn blocks_thread(&self) -> bool {
        self.awaited().is_some()
            && self.request.is_concurrent
            && self.request.behaviour.nesting.is_some_and(|nesting| nesting.waiting == Waiting::Blocks)
    }

    pub fn awaits_credit(&self) -> bool {
        matches!(self.stage, Stage::AwaitingCredit)
    }

    pub fn in_collective_since(&self) -> Option<Duration> {
        if let Stage::InCollective { since } = self.stage { Some(since) } else { None }
    }

    /// Goes on until it has to wait, or ends.
    pub fn advance(&mut self, cx: &mut Context<'_>, host: &mut Host<'_>) -> Option<TaskEnd> {
        loop {
            match self.step(cx, host) {
                Step::Next(stage) => self.stage = stage,
                Step::Blocked => return None,
                Step::End(end) => return Some(end),
            }
        }
    }

    fn step(&mut self, cx: &mut Context<'_>, host: &mut Host<'_>) -> Step {
        let is_cancelled = host.marks.cancelled == Some(self.request.id);
        match self.stage {
            Stage::Working { until } if cx.now() < until => Step::Blocked,
            Stage::Working { .. } => self.after_work(cx, host),
            Stage::AwaitingChildren => self.await_children(cx, host),
            Stage::InCollective { .. } => match host.collectives.verdict(host.process, &self.request) {
                Verdict::Waiting { .. } => Step::Blocked,
                Verdict::Passed => self.after_collective(cx, host),
                Verdict::Failed(rank) => Step::End(TaskEnd::Failed(Failure {
                    origin: Some(Origin { group: None, rank, function: None }),
                    ..Failure::new(ErrorKind::Collective, format!("rank {rank} did not enter"))
                })),
            },
            Stage::AwaitingCancel if is_cancelled || host.is_stopping => Step::End(TaskEnd::Done),
            Stage::AwaitingCancel | Stage::Hanging => Step::Blocked,
            Stage::AwaitingCredit | Stage::AwaitingStopAt if host.is_closed => {
                Step::End(TaskEnd::Failed(stream_stopped()))
            }
            Stage::AwaitingCredit => {
                if !is_cancelled && self.spent.saturating_sub(host.marks.credit) >= STREAM_WINDOW {
                    let name = if self.request.answer { "no credit" } else { "no credit without a reader" };
                    cx.count(Section::Reached, name);
                    return Step::Blocked;
                }
                self.item += 1;
                host.marks.begun = self.item;
                self.is_item_wanted = !is_cancelled;
                Step::Next(if is_cancelled {
                    Stage::AwaitingStopAt
                } else {
                    work(cx, host.process, &self.request)
                })
            }
            Stage::AwaitingStopAt if self.request.peers.is_empty() => {
                Step::End(TaskEnd::Failed(stream_stopped()))
            }
            Stage::AwaitingStopAt => match host.marks.stop_at {
                None => Step::Blocked,
                Some(last) if self.item <= last => Step::Next(work(cx, host.process, &self.request)),
                Some(_) => Step::End(TaskEnd::StoppedAfter(self.item - 1)),
            },
        }
    }

    fn after_work(&mut self, cx: &mut Context<'_>, host: &mut Host<'_>) -> Step {
        let behaviour = self.request.behaviour;
        if behaviour.items.is_some_and(|items| self.item > items) {
            return Step::End(TaskEnd::Done);
        }
        if behaviour.fails == Some((host.rank, self.item)) {
            return Step::End(TaskEnd::Failed(Failure::new(ErrorKind::Method, "it failed".to_owned())));
        }
        if let Some(nesting) = behaviour.nesting
            && nesting.item == self.item
            && cx.one_in(nesting.one_in)
        {
            let detached = self.children.make(cx, host.client, (host.process, &self.request), nesting);
            host.detached.extend(detached);
            return Step::Next(Stage::AwaitingChildren);
        }
        self.after_children(cx, host)
    }

    fn await_children(&mut self, cx: &mut Context<'_>, host: &mut Host<'_>) -> Step {
        if !self.children.read(cx.now(), host.client) {
            return Step::Blocked;
        }
        let passes_failure_on =
            self.request.behaviour.nesting.is_some_and(|nesting| nesting.passes_failure_on);
        if passes_failure_on && self.children.has_seen_a_failure {
            return Step::End(TaskEnd::Failed(Failure::new(ErrorKind::Method, "its call failed".to_owned())));
        }
        self.after_children(cx, host)
    }

    fn after_children(&mut self, cx: &mut Context<'_>, host: &mut Host<'_>) -> Step {
        let behaviour = self.request.behaviour;
        if behaviour.has_collective && behaviour.skips_collective != Some(host.rank) {
            host.collectives.enter(cx, host.process, &self.request);
            return Step::Next(Stage::InCollective { since: cx.now() });
        }
        self.after_collective(cx, host)
    }

    fn after_collective(&mut self, cx: &Context<'_>, host: &mut Host<'_>) -> Step {
        let Request { id, work, answer, behaviour, .. } = self.request;
        if behaviour.runs_until_cancelled {
            return Step::Next(Stage::AwaitingCancel);
        }
        let (Work::Function(call), Some(_)) = (work, behaviour.items) else {
            return Step::End(TaskEnd::Done);
        };
        if self.item == 0 {
            host.outbox.push(FromRank::Reply(id, RankEvent::Opened));
        } else if self.is_item_wanted {
            let size = if answer { behaviour.item_size } else { 0 };
            self.spent += item_cost(size);
            if answer {
                let payload = cx.payloads.make(Value::Item { call, rank: host.rank, number: self.item });
                host.outbox.push(FromRank::Reply(id, RankEvent::Item { payload, size }));
            }
        }
        Step::Next(Stage::AwaitingCredit)
    }
}
