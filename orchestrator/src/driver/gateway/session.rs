//! What the gateway knows of one client, and what it does with that one's messages.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};
use std::task::Wake;

use parking_lot::Mutex;
use rankwise_core::group::Issuer;
use rankwise_proto::error::{ErrorKind, Report, error};
use rankwise_proto::ids::{CallId, CallNumber, ClientCall, ClientId, ObjectId};
use rankwise_proto::messages::call::ClientNeeds;
use rankwise_proto::messages::gateway::{FromGateway, HandleId, Submit, ToGateway};
use rankwise_transport::lane::{Channel, Frame};
use rankwise_transport::payload::Payload;
use tokio::sync::{Notify, oneshot};

use super::caller::Caller;
use super::served_call::ServedCall;
use super::submit_order::SubmitOrder;
use crate::driver::calls::Holding;
use crate::driver::clients::ClientEvent;
use crate::driver::job::Job;
use crate::driver::sent_call::{Callee, Source};
use crate::driver::services::JobServices;
use crate::driver::spawn::Spawn;

/// So many messages are taken in before the calls that they have made are looked at.
const MESSAGES_PER_ROUND: usize = 256;

thread_local! {
    /// The clients that have made the latest two calls.
    static LATEST_CALLERS: Cell<[Option<ClientId>; 2]> = const { Cell::new([None; 2]) };
}

/// The calls that may have something for their client.
#[derive(Default)]
pub(super) struct Woken {
    calls: Mutex<Vec<CallNumber>>,
    pub changed: Notify,
}

struct CallWaker(CallNumber, Arc<Woken>);

impl Wake for CallWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.1.calls.lock().push(self.0);
        self.1.changed.notify_one();
    }
}

pub(super) struct Session {
    pub id: ClientId,
    job: Weak<Job>,
    pub services: Arc<JobServices>,
    pub caller: Caller,
    pub channel: Channel<ToGateway, FromGateway>,
    pub woken: Arc<Woken>,
    /// Those that have been described.
    spawns: BTreeMap<ObjectId, Arc<Spawn>>,
    /// What is to be described, once no resize pauses the clients.
    asked: Vec<HandleId>,
    /// One for each [`FromGateway::Resizing`] that has not been answered.
    pauses: VecDeque<oneshot::Sender<()>>,
    calls: BTreeMap<CallNumber, ServedCall>,
    unsubmitted: SubmitOrder,
    /// Kept for its room.
    polled: Vec<CallNumber>,
}

fn garbled() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

fn cancelled_with_parent() -> Report {
    Report::new(ErrorKind::Stopped, "the call was cancelled, because the call that made it was")
}

impl Session {
    pub fn new(
        id: ClientId,
        (job, services): (Weak<Job>, Arc<JobServices>),
        caller: Caller,
        channel: Channel<ToGateway, FromGateway>,
    ) -> Self {
        Self {
            id,
            job,
            services,
            caller,
            channel,
            woken: Arc::default(),
            spawns: BTreeMap::new(),
            asked: Vec::new(),
            pauses: VecDeque::new(),
            calls: BTreeMap::new(),
            unsubmitted: SubmitOrder::default(),
            polled: Vec::new(),
        }
    }

    /// Whether no other client has called lately, so that this one may keep the gateway's thread to itself.
    pub fn is_alone(&self) -> bool {
        LATEST_CALLERS.get() == [Some(self.id); 2]
    }

    /// Takes in some messages, and sends what there is. Returns whether there was anything to do.
    ///
    /// # Errors
    /// When the connection has ended, or makes no sense.
    pub fn serve_round(&mut self) -> io::Result<bool> {
        let mut received = 0;
        while received < MESSAGES_PER_ROUND
            && let Some(Frame { header, payload }) = self.channel.receive()?
        {
            self.on_message(header, payload)?;
            received += 1;
        }
        let mut polled = std::mem::take(&mut self.polled);
        polled.append(&mut self.woken.calls.lock());
        self.unsubmitted.advance(&mut self.calls, &mut polled);
        let has_worked = received > 0 || !polled.is_empty();
        for number in polled.drain(..) {
            self.advance(number);
        }
        self.polled = polled;
        Ok(has_worked)
    }

    fn on_message(&mut self, message: ToGateway, payload: Payload) -> io::Result<()> {
        match message {
            ToGateway::Describe(handle) => {
                self.asked.push(*handle);
                self.describe();
            }
            ToGateway::Submit(call) => self.take_call(call, payload).ok_or_else(garbled)?,
            ToGateway::AwaitRoom(number) => {
                if let Some(call) = self.calls.get_mut(&number) {
                    call.awaits_room = true;
                    self.polled.push(number);
                }
            }
            ToGateway::Credit(number, cost) => {
                if let Some(call) = self.calls.get_mut(&number) {
                    call.take_credit(cost);
                }
            }
            ToGateway::Close { number, is_read } => {
                // As the driver's own, a call that is dropped at once has still joined the order.
                self.unsubmitted.advance(&mut self.calls, &mut self.polled);
                if let Some(call) = self.calls.remove(&number)
                    && let Some(notice) = call.notice.filter(|_| is_read)
                {
                    call.callee.group().shared.with_state(|state| state.mark_read(notice));
                }
            }
            ToGateway::Released(id) => _ = self.caller.with_references(|references| references.release(id)),
            ToGateway::Paused => {
                if let Some(paused) = self.pauses.pop_front() {
                    self.unsubmitted.push_pause(paused);
                }
            }
        }
        Ok(())
    }

    /// Returns false if the connection is to end.
    pub fn on_event(&mut self, event: ClientEvent) -> bool {
        match event {
            ClientEvent::Cancelled(parent) => self.cancel_children(parent),
            ClientEvent::Resizing(name, paused) => {
                if self
                    .spawns
                    .values()
                    .flat_map(|spawn| spawn.groups())
                    .any(|group| group.spec.name() == name)
                {
                    self.channel.announce(FromGateway::Resizing);
                    self.pauses.push_back(paused);
                }
            }
            ClientEvent::Resumed => self.describe(),
            ClientEvent::Close => return false,
        }
        true
    }

    /// For a program, which no agent watches and which may stop reading.
    pub fn on_tick(&mut self) {
        self.channel.send(FromGateway::Heartbeat, Payload::default());
        self.calls.values_mut().for_each(ServedCall::end_if_stalled);
    }

    fn describe(&mut self) {
        while !self.services.clients.is_paused()
            && let Some(handle) = self.asked.pop()
        {
            let job = self.job.upgrade().ok_or_else(|| error(ErrorKind::Stopped, "the job has ended"));
            let answer = match job.and_then(|job| Spawn::find(&job, &handle)) {
                Ok(spawn) => {
                    let description = Box::new(spawn.describe());
                    self.spawns.insert(handle.object, spawn);
                    FromGateway::Described(handle.object, description)
                }
                Err(error) => FromGateway::NotDescribed(handle.object, Box::new(error.into())),
            };
            self.channel.send(answer, Payload::default());
        }
    }

    /// `None` if it makes no sense, or comes from a process that has been given up.
    fn take_call(&mut self, mut call: Submit, mut payload: Payload) -> Option<()> {
        let (number, spawn) = (call.number, self.spawns.get(&call.object)?.clone());
        spawn.schema.callable_functions().get(usize::from(call.function.0))?;
        if !call.exports.is_empty() {
            let exports = std::mem::take(&mut call.exports);
            self.caller.with_references(|references| references.import(exports, &mut payload))?;
            self.channel.announce(FromGateway::Imported(number));
        }
        LATEST_CALLERS.set([LATEST_CALLERS.get()[1], Some(self.id)]);
        let parent = self.caller.parent(call.parent);
        let fetches_bulk = self.caller.rank().is_some() && !self.services.is_one_machine;
        let source = Source {
            issuer: Issuer::Client(
                ClientCall(self.id, number),
                ClientNeeds { language: call.language, fetches_bulk },
            ),
            is_from_hook: parent.is_from_hook,
            holding: Holding { is_unread: true, is_for_client: true, is_shared: !self.is_alone() },
        };
        let waker = Arc::new(CallWaker(number, self.woken.clone())).into();
        // Its time runs even if it cannot be submitted yet.
        self.polled.extend(call.timeout.map(|_| number));
        let mut served =
            ServedCall::new(Callee { spawn, function: call.function }, call, payload, source, waker)?;
        if parent.is_cancelled {
            served.fail(cancelled_with_parent());
        }
        self.calls.insert(number, served);
        self.unsubmitted.push_call(number);
        Some(())
    }

    fn advance(&mut self, number: CallNumber) {
        let Self { calls, caller, channel, .. } = self;
        let mut send = |event, payload: Payload| {
            let has_references = payload.handles().next().is_some();
            let lent = has_references.then(|| caller.with_references(|references| references.lend(&payload)));
            channel.send(FromGateway::Call(number, event, lent.flatten().unwrap_or_default()), payload);
        };
        if calls.get_mut(&number).is_some_and(|call| call.advance(&mut send)) {
            calls.remove(&number);
        }
    }

    fn cancel_children(&mut self, parent: CallId) {
        let mut children: Vec<_> = self
            .calls
            .iter_mut()
            .filter(|(_, call)| call.parent == Some(parent) && call.is_pending())
            .collect();
        if let Some(&(&number, ref oldest)) = children.first()
            && let Some((group, rank)) = self.caller.rank()
            && let Some(wait) = oldest.callee.group().held_calls().remove(&ClientCall(self.id, number))
        {
            self.services.clients.note_cancelled_wait(group, rank, wait);
        }
        // Newest first, or the end of one would let the next go to its ranks.
        while let Some((_, child)) = children.pop() {
            child.fail(cancelled_with_parent());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Newest first, or the end of one would let the next go to its ranks.
        while self.calls.pop_last().is_some() {}
        for group in self.spawns.values().flat_map(|spawn| spawn.groups()) {
            group.shared.with_state(|state| state.forget_client(self.id));
        }
        self.services.clients.remove(self.id);
    }
}
