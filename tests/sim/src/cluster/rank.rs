//! A worker's main thread: it runs exclusive calls in order, and interleaves concurrent ones.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use rankwise_core::group::RankEvent;
use rankwise_proto::error::ErrorKind;
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::{CallId, CallNumber, ClientCall, ObjectId};
use rankwise_proto::messages::worker::{Activity, CallWait, StopMode};

use super::collectives::{Collectives, Verdict};
use super::hindrance::{Held, Hindrance, collective_wait};
use super::task::{Host, Marks, Task, TaskEnd, stream_stopped};
use crate::client::Client;
use crate::context::Context;
use crate::event::{Event, ProcessEvent};
use crate::records::{History, Instance};
use crate::tally::Section;
use crate::wire::{FromRank, Payload, ProcessNumber, Request, ToRank, Value, Work, client_of};

/// The faults that wait for a call to strike in.
#[derive(Default)]
pub(super) struct Traps {
    pub failing_work: Option<Work>,
    /// With the time within which the rank must be stopped.
    pub hang: Option<Duration>,
}

/// What lies outside a process and is changed by its calls.
pub(super) struct Outside<'a, 'b> {
    pub cx: &'a mut Context<'b>,
    pub history: &'a mut History,
    pub collectives: &'a mut Collectives,
    pub traps: &'a mut Traps,
}

#[derive(Default)]
pub(super) struct Rank {
    rank: usize,
    process: ProcessNumber,
    requests: VecDeque<Request>,
    tasks: BTreeMap<CallId, Task>,
    /// By slot.
    marks: BTreeMap<usize, Marks>,
    objects: BTreeMap<ObjectId, Instance>,
    outbox: Vec<FromRank>,
    pub client: Client,
    /// Its calls that no function waits for.
    detached: Vec<CallNumber>,
    /// The concurrent function that blocks the thread of all.
    blocker: Option<CallId>,
    is_stopping: bool,
    /// No further call begins.
    is_closed: bool,
    has_failed_a_rebuild: bool,
}

impl Rank {
    pub fn new(rank: usize, process: ProcessNumber) -> Self {
        Self { rank, process, ..Self::default() }
    }

    /// Needs no running process, since a lane is shared memory.
    pub fn receive(&mut self, message: ToRank) {
        match message {
            ToRank::Request(request) => self.requests.push_back(*request),
            ToRank::Close => self.is_closed = true,
            ToRank::Signal(id, signal) => {
                if let Some(begun) = self.marks.entry(id.slot()).or_default().set(id, signal) {
                    self.outbox.push(FromRank::Reply(id, RankEvent::Halted { begun }));
                }
            }
        }
    }

    pub fn stop(&mut self, mode: StopMode) {
        self.is_stopping = true;
        if mode == StopMode::Abandon {
            self.is_closed = true;
            self.client.hang_up();
        }
    }

    pub fn has_failed_a_rebuild(&self) -> bool {
        self.has_failed_a_rebuild
    }

    pub fn objects(&self) -> Vec<ObjectId> {
        self.objects.keys().copied().collect()
    }

    pub fn state_of(&self, object: ObjectId) -> Option<Value> {
        self.objects.get(&object).map(|instance| instance.state)
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    pub fn hangs(&self) -> bool {
        self.tasks.values().any(Task::hangs)
    }

    pub fn take_outbox(&mut self) -> Vec<FromRank> {
        std::mem::take(&mut self.outbox)
    }

    /// A closed lane ends concurrent calls where they are, and lets an exclusive one finish.
    pub fn is_ready_to_exit(&self) -> bool {
        self.is_closed && !self.runs_exclusive_call() && self.blocker.is_none()
    }

    pub fn on_process_ended(&mut self) {
        self.requests.clear();
        self.tasks.clear();
    }

    fn runs_exclusive_call(&self) -> bool {
        self.tasks.first_key_value().is_some_and(|(_, task)| !task.request.is_concurrent)
    }

    /// Advances one call, or all, and begins those that can begin.
    pub fn step(&mut self, outside: &mut Outside<'_, '_>, mut only: Option<CallId>) {
        self.end_detached(outside.cx);
        if let Some(blocker) = self.blocker.take() {
            self.advance(outside, blocker);
            only = None;
        }
        match only {
            Some(id) => self.advance(outside, id),
            None => {
                for id in self.tasks.keys().copied().collect::<Vec<_>>() {
                    self.advance(outside, id);
                }
            }
        }
        while !self.is_closed && !self.runs_exclusive_call() && self.blocker.is_none() {
            let is_idle = self.tasks.is_empty();
            let Some(request) = self.requests.pop_front_if(|next| next.is_concurrent || is_idle) else {
                break;
            };
            self.begin(outside, request);
        }
    }

    fn end_detached(&mut self, cx: &mut Context<'_>) {
        let answered = self.detached.extract_if(.., |number| self.client.is_answered(*number));
        for number in Vec::from_iter(answered) {
            if cx.one_in(2) {
                self.client.read(number);
            } else {
                self.client.close(number);
            }
        }
    }

    fn begin(&mut self, outside: &mut Outside<'_, '_>, mut request: Request) {
        let instance = self.objects.get(&request.object).copied();
        match request.work {
            Work::Build(call) => outside.history.on_build_begun(call, self.rank),
            Work::Function(call) => outside.history.on_function_begun(
                call,
                (self.rank, self.process),
                request.world_size,
                instance,
            ),
            Work::Rebuild | Work::Restore | Work::GoBack(_) | Work::Carry | Work::Ping | Work::Drop => {}
        }
        if instance.is_none() && matches!(request.work, Work::Function(_) | Work::GoBack(_) | Work::Carry) {
            let missing = Failure::new(ErrorKind::Stopped, "the object does not exist".to_owned());
            return self.end(outside, &request, Some(missing));
        }
        if outside.traps.failing_work.take_if(|work| *work == request.work).is_some() {
            outside.cx.count_fault(if request.work == Work::Carry {
                "failed save"
            } else {
                "failed rebuild"
            });
            outside.history.resizes.on_trouble();
            request.behaviour.fails = Some((self.rank, 0));
        }
        let hang = outside
            .traps
            .hang
            .take_if(|_| matches!(request.work, Work::Function(_) | Work::GoBack(_) | Work::Carry));
        let mut task = Task::begin(outside.cx, self.process, request);
        if let Some(longest) = hang {
            outside.cx.count_fault("hang");
            outside.cx.after(longest, Event::Process(self.process, ProcessEvent::HangOverdue));
            task.hang();
        }
        self.tasks.insert(task.request.id, task);
    }

    fn advance(&mut self, outside: &mut Outside<'_, '_>, id: CallId) {
        let Some(task) = self.tasks.get_mut(&id).filter(|_| self.blocker.is_none()) else { return };
        let mut host = Host {
            rank: self.rank,
            process: self.process,
            is_stopping: self.is_stopping,
            is_closed: self.is_closed,
            marks: self.marks.entry(id.slot()).or_default(),
            outbox: &mut self.outbox,
            collectives: outside.collectives,
            client: &mut self.client,
            detached: &mut self.detached,
        };
        let Some(end) = task.advance(outside.cx, &mut host) else {
            self.blocker = task.blocks_thread().then_some(id);
            return;
        };
        host.marks.end_stream();
        let Some(Task { request, .. }) = self.tasks.remove(&id) else { return };
        let failure = match end {
            TaskEnd::Done => None,
            TaskEnd::Failed(failure) => Some(failure),
            TaskEnd::StoppedAfter(items) => {
                outside.cx.count(Section::Reached, "stream stopped at an item");
                if let Work::Function(call) = request.work {
                    outside.history.call(call).on_stopped_after(items);
                }
                Some(stream_stopped())
            }
        };
        self.end(outside, &request, failure);
    }

    fn end(&mut self, outside: &mut Outside<'_, '_>, request: &Request, failure: Option<Failure>) {
        outside.cx.trace(format_args!("  rank {} ends {:?}: {}", self.rank, request.work, failure.is_none()));
        if request.behaviour.has_collective {
            outside.collectives.leave(outside.cx, self.process, request);
        }
        match request.work {
            Work::Build(call) | Work::Function(call) | Work::GoBack(call) => {
                outside.history.call(call).on_ended(self.rank, failure.as_ref())
            }
            Work::Rebuild | Work::Restore => self.has_failed_a_rebuild |= failure.is_some(),
            Work::Carry | Work::Ping | Work::Drop => {}
        }
        let reply = match failure {
            Some(failure) => RankEvent::Failed(failure),
            None => RankEvent::Done(self.apply(outside.cx, request)),
        };
        self.outbox.extend(request.behaviour.reference.map(FromRank::Returned));
        self.outbox.push(FromRank::Reply(request.id, reply));
        self.outbox.extend(request.behaviour.reference.map(FromRank::Released));
    }

    /// Gives the result of a call that has succeeded.
    fn apply(&mut self, cx: &mut Context<'_>, request: &Request) -> Payload {
        match (request.work, request.payload.value) {
            (Work::Build(_) | Work::Rebuild, _) => {
                let is_rebuilt = request.work == Work::Rebuild;
                self.objects.insert(request.object, Instance { state: Value::Empty, is_rebuilt });
            }
            (Work::Restore, state) => {
                cx.count(Section::Reached, "state restored");
                self.objects.entry(request.object).and_modify(|instance| instance.state = state);
            }
            (Work::GoBack(_), state) => {
                self.objects.insert(request.object, Instance { state, is_rebuilt: false });
            }
            (Work::Carry, _) if request.answer => return request.payload.clone(),
            (Work::Drop, _) => {
                self.objects.remove(&request.object);
            }
            (Work::Function(_), Value::Arguments { call, piece }) if request.answer => {
                return cx.payloads.make(Value::Result { call, piece, rank: self.rank });
            }
            (Work::Function(_) | Work::Carry | Work::Ping, _) => {}
        }
        Payload::default()
    }
}

/// For the search for circles, and for the check of it.
impl Rank {
    pub fn activity(&self, now: Duration, collectives: &Collectives) -> Activity {
        let mut activity = Activity::default();
        for (&waiter, task) in &self.tasks {
            if let Some((number, since)) = task.awaited() {
                let awaited = ClientCall(client_of(self.process), number);
                let blocks_rank = task.blocks_thread();
                let length = now - since;
                activity.call_waits.push(CallWait {
                    waiter,
                    awaited,
                    blocks_rank,
                    length,
                    confirmed_length: length,
                });
            } else if let Some(since) = task.in_collective_since()
                && let Verdict::Waiting { rank, .. } = collectives.verdict(self.process, &task.request)
            {
                activity.wait.get_or_insert_with(|| collective_wait(waiter, rank, now - since));
            }
        }
        activity
    }

    pub fn held(&self, collectives: &Collectives) -> Vec<Held> {
        let held = |request: &Request, hindrance| Held {
            id: request.id,
            work: request.work,
            is_concurrent: request.is_concurrent,
            hindrance,
        };
        let ahead = self.blocker.or(self.tasks.keys().next().copied());
        let behind = ahead.map_or(Hindrance::None, Hindrance::Behind);
        let running =
            self.tasks.values().map(|task| held(&task.request, self.hindrance_of(task, collectives)));
        running.chain(self.requests.iter().map(|request| held(request, behind))).collect()
    }

    fn hindrance_of(&self, task: &Task, collectives: &Collectives) -> Hindrance {
        if let Some(blocker) = self.blocker.filter(|&blocker| blocker != task.request.id) {
            return Hindrance::Behind(blocker);
        }
        if let Some((number, _)) = task.awaited() {
            return Hindrance::Call(ClientCall(client_of(self.process), number));
        }
        match task.in_collective_since().map(|_| collectives.verdict(self.process, &task.request)) {
            Some(Verdict::Waiting { process, .. }) => Hindrance::Collective(process),
            _ if task.awaits_credit() => Hindrance::Reader,
            _ => Hindrance::None,
        }
    }
}
