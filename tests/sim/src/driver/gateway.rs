//! The gateway: it submits clients' calls, passes their outcomes on, and withdraws those whose caller is gone.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use rankwise_core::group::UnreadNotice;
use rankwise_proto::ids::{CallId, ClientCall, ClientId};

use super::callers::{Ended, Group};
use super::workload::Program;
use super::world::World;
use crate::check::check;
use crate::context::millis;
use crate::event::{Event, OutsiderEvent};
use crate::records::{LossNews, Traffic};
use crate::tally::Section;
use crate::wire::{Answer, CallNumber, FIRST_OUTSIDER, Parent, ToGateway, Work, process_of};

struct OpenCall {
    chunks: Range<CallNumber>,
    /// How many of them have not succeeded yet.
    left: usize,
    /// With the rank that runs it.
    parent: Option<(Parent, usize)>,
}

/// What a failure tells, once its client has read it.
struct Unread {
    notice: Option<UnreadNotice>,
    news: Option<LossNews>,
}

#[derive(Default)]
pub(super) struct Gateway {
    open: BTreeMap<ClientCall, OpenCall>,
    unread: BTreeMap<ClientCall, Unread>,
    /// The calls whose cancellation on a rank has yet to reach their children.
    cancelled: Vec<(CallId, usize)>,
    /// The chunks of calls that have just ended early.
    withdrawn: Vec<Range<CallNumber>>,
    gone: BTreeSet<ClientId>,
}

fn answer(world: &mut World<'_>, ClientCall(client, number): ClientCall, answer: Answer) {
    match process_of(client) {
        Some(process) => world.cluster.answer(&mut world.cx, process, number, answer),
        None => {
            let outsider = (client.0 - FIRST_OUTSIDER) as usize;
            world.cx.within(millis(5), Event::Outsider(outsider, OutsiderEvent::Answer(number, answer)));
        }
    }
}

impl Gateway {
    pub fn handle(&mut self, program: &mut Program<'_, '_>, client: ClientId, message: ToGateway) {
        if self.gone.contains(&client) {
            return;
        }
        match message {
            ToGateway::Submit { number, parent, reads_from } => {
                self.submit(program, ClientCall(client, number), parent, reads_from)
            }
            ToGateway::Close { number, is_read } => self.close(program, ClientCall(client, number), is_read),
            ToGateway::Gone => {
                self.gone.insert(client);
                // Newest first, or the end of one would let the next go to its ranks.
                for call in self.open_where(|call, _| call.0 == client).into_iter().rev() {
                    program.world.cx.count(Section::Client, "withdrawn with its client");
                    self.withdraw(program, call);
                }
                self.unread.retain(|call, _| call.0 != client);
                program.group.forget_client(client);
            }
        }
    }

    fn open_where(&self, is_wanted: impl Fn(ClientCall, &OpenCall) -> bool) -> Vec<ClientCall> {
        self.open.iter().filter(|(call, open)| is_wanted(**call, open)).map(|(&call, _)| call).collect()
    }

    fn submit(
        &mut self,
        program: &mut Program<'_, '_>,
        call: ClientCall,
        parent: Option<Parent>,
        reads_from: Duration,
    ) {
        let running = parent.and_then(|parent| program.group.call_in_flight(parent.id));
        if running.is_some_and(|running| running.is_cancelled()) {
            program.world.cx.count(Section::Client, "refused for a cancelled parent");
            return answer(program.world, call, Answer::Failed);
        }
        let is_from_hook = running.is_some_and(|running| running.is_from_hook());
        let Some(chunks) = program.call_from_client(call, parent, is_from_hook) else {
            return answer(program.world, call, Answer::Failed);
        };
        program.callers.stall(chunks.start, reads_from);
        let rank = process_of(call.0).map(|process| program.world.history.rank_of(process));
        self.open.insert(call, OpenCall { left: chunks.len(), chunks, parent: parent.zip(rank) });
    }

    fn close(&mut self, program: &mut Program<'_, '_>, call: ClientCall, is_read: bool) {
        self.withdraw(program, call);
        let Some(Unread { notice, news }) = self.unread.remove(&call) else { return };
        if let Some(news) = news.filter(|_| is_read) {
            program.world.history.on_told(Some(call.0), news);
        }
        if let Some(notice) = notice {
            let name = if is_read { "restart read" } else { "restart dropped unread" };
            program.world.cx.count(Section::Client, name);
            if is_read {
                program.group.mark_read(notice);
            }
        }
    }

    fn withdraw(&mut self, program: &mut Program<'_, '_>, call: ClientCall) {
        let Some(OpenCall { chunks, .. }) = self.open.remove(&call) else { return };
        // The queued chunk goes first, or it would be sent when another made room.
        for chunk in chunks.clone().rev() {
            program.callers.abandon(program.world, program.group, chunk);
        }
        self.withdrawn.push(chunks);
    }

    /// Any chunk's failure is the whole call's.
    pub fn on_chunk_ended(&mut self, program: &mut Program<'_, '_>, call: ClientCall, ended: Ended) {
        let Some(open) = self.open.get_mut(&call) else { return };
        if ended.completed.is_none() {
            self.withdraw(program, call);
            self.unread.insert(call, Unread { notice: ended.notice, news: ended.news });
            return answer(program.world, call, Answer::Failed);
        }
        open.left -= 1;
        if open.left == 0 {
            self.open.remove(&call);
            answer(program.world, call, Answer::Done);
        }
    }

    pub fn on_cancelled(&mut self, parent: CallId, rank: usize) {
        if !self.open.is_empty() {
            self.cancelled.push((parent, rank));
        }
    }

    pub fn has_cancellations(&self) -> bool {
        !self.cancelled.is_empty()
    }

    pub fn cancel_children(&mut self, program: &mut Program<'_, '_>) {
        let cancelled = std::mem::take(&mut self.cancelled);
        let is_child = |_, open: &OpenCall| {
            open.parent.is_some_and(|(parent, rank)| cancelled.contains(&(parent.id, rank)))
        };
        for call in self.open_where(is_child) {
            program.world.cx.count(Section::Client, "withdrawn with its parent");
            self.withdraw(program, call);
            answer(program.world, call, Answer::Failed);
        }
    }

    pub fn has_open_calls(&self) -> bool {
        !self.open.is_empty()
    }

    /// Of a rank's call that has no answer yet.
    pub fn chunks_of(&self, call: ClientCall) -> Option<Range<CallNumber>> {
        self.open.get(&call).map(|open| open.chunks.clone())
    }

    /// When the group's actions have all been carried out.
    pub fn check_cancellations(&mut self, world: &mut World<'_>, group: &Group, traffic: &Traffic) {
        for chunk in self.withdrawn.drain(..).flatten() {
            world.history.call(chunk).is_withdrawn = true;
            traffic.check_cancelled(chunk);
        }
        // It may have forgotten the calls of processes that it is ending.
        if group.is_stopping() {
            return;
        }
        for (call, open) in &self.open {
            let Some((Parent { id, work: Work::Function(parent), .. }, rank)) = open.parent else { continue };
            let is_orphan = world.history.call(parent).is_unwanted && traffic.is_on_rank(id, rank);
            check!(Cancelled, !is_orphan, "{call:?} goes on, though nobody waits for call {parent}");
        }
    }

    pub fn check_idle(&self) {
        check!(NoLeak, self.open.is_empty(), "{:?} are still open", self.open.keys());
        check!(NoLeak, self.unread.is_empty(), "{:?} are never closed", self.unread.keys());
    }
}
