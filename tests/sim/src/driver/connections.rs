//! The driver's ends of the lanes. Whatever the group sends is checked here on its way out.

use std::collections::BTreeMap;
use std::rc::Rc;

use rankwise_core::group::{Loans, Part, RankEvent};
use rankwise_proto::ids::{CallId, RemoteId};
use rankwise_proto::messages::call::{self, Action, CollectiveScope, Signal};

use super::behaviours::draw_nesting;
use super::world::World;
use crate::check::{check, violation};
use crate::context::millis;
use crate::functions::{RESTORE, Recipient, SNAPSHOT};
use crate::records::{Order, SentCall, Traffic};
use crate::tally::Section;
use crate::wire::{Behaviour, CallNumber, FromRank, Payload, ProcessNumber, Request, ToRank, Value, Work};

struct Connection {
    process: ProcessNumber,
    loans: Loans<Rc<()>>,
    /// Each value that was ever lent here, and how many of its loans the rank has not ended.
    lent: BTreeMap<RemoteId, (Rc<()>, usize)>,
}

impl Connection {
    fn lend(&mut self, id: RemoteId) {
        let (value, open) = self.lent.entry(id).or_default();
        *open += 1;
        self.loans.lend(id, value.clone());
    }

    fn release(&mut self, id: RemoteId) {
        self.loans.release(id);
        let (value, open) = self.lent.entry(id).or_default();
        *open -= 1;
        let held = Rc::strong_count(value) - 1;
        check!(NoLeak, held == *open, "{id:?} is held {held} times for {open} loans");
    }
}

pub(super) struct Connections {
    by_rank: BTreeMap<usize, Connection>,
    pub traffic: Traffic,
    /// Of calls that go out for the first time.
    first_order: Order,
    /// Of all calls to the present processes. After a restart of the whole group, retries keep their places.
    present_order: Order,
    /// The latest call that all its ranks have answered.
    last_ended: Option<CallId>,
}

impl Connections {
    pub fn new(most_ranks: usize) -> Self {
        Self {
            by_rank: BTreeMap::new(),
            traffic: Traffic::new(most_ranks),
            first_order: Order::default(),
            present_order: Order::default(),
            last_ended: None,
        }
    }

    pub fn connect(&mut self, rank: usize, process: ProcessNumber) {
        let old =
            self.by_rank.insert(rank, Connection { process, loans: Loans::default(), lent: BTreeMap::new() });
        check!(NoLeak, old.is_none(), "rank {rank} is still connected to its last process");
    }

    pub fn disconnect(&mut self, world: &mut World<'_>, rank: usize) {
        if let Some(connection) = self.by_rank.remove(&rank) {
            // Dropping a lane closes it.
            world.cluster.send(&mut world.cx, connection.process, ToRank::Close);
            world.cluster.disconnect(connection.process);
            self.traffic.on_disconnected(world.cx.now(), rank);
            self.present_order = Order::default();
        }
    }

    pub fn close_all(&self, world: &mut World<'_>) {
        for connection in self.by_rank.values() {
            world.cluster.send(&mut world.cx, connection.process, ToRank::Close);
        }
    }

    pub fn rank_of(&self, process: ProcessNumber) -> Option<usize> {
        self.by_rank.iter().find(|(_, connection)| connection.process == process).map(|(&rank, _)| rank)
    }

    pub fn process_of(&self, rank: usize) -> Option<ProcessNumber> {
        self.by_rank.get(&rank).map(|connection| connection.process)
    }

    /// Each with its rank first.
    pub fn processes(&self) -> impl Iterator<Item = (usize, ProcessNumber)> {
        self.by_rank.iter().map(|(&rank, connection)| (rank, connection.process))
    }

    pub fn last_ended(&self) -> Option<CallId> {
        self.last_ended
    }

    /// Returns false if the rank is not connected.
    pub fn signal(&mut self, world: &mut World<'_>, rank: usize, id: CallId, signal: Signal) -> bool {
        if let (Signal::Halt, Some(number)) = (signal, self.traffic.number_of(id)) {
            world.history.call(number).is_halted = true;
        }
        if matches!(signal, Signal::Cancel | Signal::Halt) {
            self.traffic.on_cancelled(id, rank);
        }
        let Some(connection) = self.by_rank.get(&rank) else { return false };
        if let (Signal::Credit(amount), Some(number)) = (signal, self.traffic.number_of(id)) {
            world.history.call(number).on_credit(rank, amount);
        }
        world.cluster.send(&mut world.cx, connection.process, ToRank::Signal(id, signal));
        true
    }

    pub fn send(&mut self, world: &mut World<'_>, request: &call::Request, parts: &[Part<Payload>]) {
        let (id, work) = (request.call, work_of(world, request, &parts[0].payload));
        let ranks: Vec<usize> = parts.iter().map(|part| part.rank).collect();
        world.cx.trace(format_args!("  send {id:?}, {work:?} of object {}, to {ranks:?}", request.object.0));
        let mut sent = SentCall {
            number: None,
            ranks,
            size: 0,
            concurrent: None,
            needs_idle_ranks: false,
            last_news: world.cx.now(),
            cancelled_on: Vec::new(),
        };
        let mut carried = None;
        let mut behaviour = Behaviour { work: millis(30), ..Behaviour::default() };
        match work {
            Work::Build(number) | Work::Function(number) | Work::GoBack(number) => {
                behaviour = self.check_call(world, (number, work), request, parts, &mut sent);
            }
            Work::Rebuild | Work::Restore => {
                behaviour.has_collective = world.cx.one_in(3);
                behaviour.nesting = draw_nesting(&mut world.cx, &world.scenario, 0, 16);
            }
            Work::Carry => {
                behaviour.has_collective = world.cx.one_in(3);
                behaviour.nesting = draw_nesting(&mut world.cx, &world.scenario, 0, 8);
                carried = Some(world.history.on_carried(request.object, id));
            }
            Work::Ping | Work::Drop => {}
        }
        let is_concurrent = sent.concurrent.is_some();
        self.traffic.on_sent(&mut world.cx, id, sent);
        for part in parts {
            let peers = self.peers(world, request, parts, part.rank);
            let Some(connection) = self.by_rank.get_mut(&part.rank) else {
                violation!(Ends, "{id:?} goes to rank {}, which has no process", part.rank)
            };
            check_process(world, connection.process, request, work);
            if let Some(reference) = behaviour.reference {
                connection.lend(reference);
            }
            let (object, world_size, answer) = (request.object, request.world_size, part.answer);
            let payload = carried.map_or_else(
                || part.payload.clone(),
                |taken| world.cx.payloads.make(taken.saved_by(part.rank)),
            );
            let request =
                Request { id, object, work, is_concurrent, answer, payload, world_size, behaviour, peers };
            world.cluster.send(&mut world.cx, connection.process, ToRank::Request(Box::new(request)));
        }
    }

    /// Compares a user's call with what was asked, and fills in what it takes of the limits.
    fn check_call(
        &mut self,
        world: &mut World<'_>,
        (number, work): (CallNumber, Work),
        request: &call::Request,
        parts: &[Part<Payload>],
        sent: &mut SentCall,
    ) -> Behaviour {
        let spec = world.history.call(number).spec.clone();
        let (world_size, suits_any_size) = (request.world_size, spec.routing.suits_any_size(&world.scenario));
        let fits = world_size == spec.world_size || suits_any_size || matches!(work, Work::Build(_));
        check!(
            Resized,
            fits,
            "call {number} was cut for {} ranks, and goes to {world_size}",
            spec.world_size
        );
        if let Some(resize) = world.history.resizes.under_way() {
            resize.on_sent(number, spec.object, world_size, suits_any_size);
        }
        let mut recipients = spec.routing.recipients(&world.scenario.resized(world_size), parts[0].rank);
        if matches!(work, Work::Build(_) | Work::GoBack(_)) {
            recipients = recipients.iter().map(|to| Recipient { piece: 0, answers: false, ..*to }).collect();
        }
        // What a restore has given each rank is checked once it is confirmed.
        let arguments = |value: Value| (work != Work::GoBack(number)).then_some(value);
        let expected = recipients
            .iter()
            .map(|to| (to.rank, arguments(Value::Arguments { call: number, piece: to.piece }), to.answers));
        let is_right =
            expected.eq(parts.iter().map(|part| (part.rank, arguments(part.payload.value), part.answer)));
        check!(RightOutcome, is_right, "call {number} goes out as {parts:?}, not as {recipients:?}");
        sent.number = Some(number);
        if let (Action::InvokeConcurrently(function), Some(limit)) = (&request.action, spec.limit) {
            sent.concurrent = Some(((spec.object, function.0), limit));
        } else if spec.routing.is_free_to_choose() {
            sent.needs_idle_ranks = true;
        } else {
            sent.size = spec.size;
        }
        let function = sent.concurrent.map(|(function, _)| function);
        let next_process = world.history.next_process();
        let call = world.history.call(number);
        call.sent_before = next_process;
        // A hook's calls go before all others.
        if !world.scenario.restarts_replicas && !spec.is_from_hook {
            self.present_order.check_next(number, function);
        }
        if call.was_sent() {
            world.cx.count(Section::Reached, "call sent again");
        } else if !spec.is_from_hook {
            self.first_order.check_next(number, function);
        }
        call.on_sent(recipients);
        spec.behaviour
    }

    fn peers(
        &self,
        world: &World<'_>,
        request: &call::Request,
        parts: &[Part<Payload>],
        rank: usize,
    ) -> Vec<ProcessNumber> {
        let scenario = world.scenario.resized(request.world_size);
        let mut peers = Vec::new();
        for part in parts.iter().filter(|part| part.rank != rank) {
            let is_peer = match request.collective_scope {
                CollectiveScope::All => true,
                CollectiveScope::Replicas(_) => scenario.dp_of(part.rank) == scenario.dp_of(rank),
                CollectiveScope::Few => false,
            };
            if is_peer && let Some(connection) = self.by_rank.get(&part.rank) {
                peers.push(connection.process);
            }
        }
        peers
    }

    /// The rank's next reply that has arrived.
    pub fn receive(&mut self, world: &mut World<'_>, rank: usize) -> Option<(CallId, RankEvent<Payload>)> {
        let connection = self.by_rank.get_mut(&rank)?;
        loop {
            match world.cluster.take_reply(world.cx.now(), connection.process)? {
                FromRank::Returned(id) => {
                    check!(
                        NoLeak,
                        connection.loans.get(id).is_some(),
                        "{id:?} is let go while rank {rank} has it"
                    );
                    world.cx.count(Section::Reached, "loan returned");
                }
                FromRank::Released(id) => connection.release(id),
                FromRank::Reply(id, event) => {
                    if matches!(event, RankEvent::Item { .. }) {
                        self.traffic.on_item(world.cx.now(), id);
                    }
                    let is_last = matches!(event, RankEvent::Done(_) | RankEvent::Failed(_));
                    if is_last && self.traffic.on_answered(world.cx.now(), id, rank) {
                        self.last_ended = Some(id);
                    }
                    return Some((id, event));
                }
            }
        }
    }

    pub fn check_idle(&self) {
        self.traffic.check_empty();
        for (rank, connection) in &self.by_rank {
            for &id in connection.lent.keys() {
                check!(NoLeak, connection.loans.get(id).is_none(), "{id:?} is still lent to rank {rank}");
            }
        }
    }
}

fn work_of(world: &mut World<'_>, request: &call::Request, payload: &Payload) -> Work {
    match (&request.action, payload.value) {
        (Action::Destroy, _) => Work::Drop,
        (Action::Ping, _) => Work::Ping,
        (Action::Invoke(SNAPSHOT), Value::Empty) => Work::Carry,
        (Action::Invoke(RESTORE) | Action::Load, Value::State(state)) => {
            let is_loaded = matches!(request.action, Action::Load);
            check!(Restored, state.is_stored == is_loaded, "{state:?} goes out with {:?}", request.action);
            payload.restore.map_or(Work::Restore, Work::GoBack)
        }
        (Action::Create { schema, .. }, Value::Arguments { call, .. }) => {
            let started = world.history.language_started;
            check!(
                OneLanguage,
                schema.language == started,
                "{:?} goes to {started} processes",
                request.object
            );
            let is_given_up = world.history.object(request.object).is_given_up();
            check!(Budget, !is_given_up, "{:?} is built after a loss that allows no restart", request.object);
            if world.history.call(call).was_sent() { Work::Rebuild } else { Work::Build(call) }
        }
        (_, Value::Arguments { call, .. }) => Work::Function(call),
        _ => violation!(RightOutcome, "{:?} goes out without its arguments", request.call),
    }
}

/// Whether this process may get this call now.
fn check_process(world: &mut World<'_>, process: ProcessNumber, request: &call::Request, work: Work) {
    let (history, id, world_size) = (&mut world.history, request.call, request.world_size);
    let may_have_been_resized = world.scenario.restarts_replicas && world.scenario.is_dp_outermost();
    let is_its_own = history.process(process).world_size == world_size;
    // A replica's restart may outlast a resize.
    let is_of_its_start = is_its_own && matches!(work, Work::Rebuild | Work::Restore);
    let fits =
        is_of_its_start || (history.resizes.allows(world_size) && (may_have_been_resized || is_its_own));
    check!(Resized, fits, "{id:?} is for {world_size} ranks, and goes to process {process}");
    match work {
        Work::Rebuild if history.object(request.object).has_hook => {
            history.process(process).awaited_hooks.push(request.object);
        }
        Work::Rebuild | Work::Restore | Work::Drop => {}
        Work::Function(number) if history.call(number).spec.is_from_hook => {}
        Work::Build(_) | Work::Function(_) | Work::GoBack(_) | Work::Carry | Work::Ping => {
            for object in history.process(process).awaited_hooks.clone() {
                let is_moot = history.object(object).is_stopped();
                check!(HooksFirst, is_moot, "{id:?} goes to process {process} before the hook of {object:?}");
            }
        }
    }
}
