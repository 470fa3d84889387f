//! What the gateway has said to a client, until its callers take it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use rankwise_proto::error::Report;
use rankwise_proto::ids::{CallNumber, ObjectId};
use rankwise_proto::messages::gateway::{CallEvent, Description, FromGateway};
use rankwise_transport::payload::Payload;

use super::waiter::Waiter;
use crate::remote::RemoteHandle;

/// One call.
#[derive(Default)]
pub(super) struct Slot {
    pub events: VecDeque<(CallEvent, Payload)>,
    pub is_admitted: bool,
    pub has_asked_for_room: bool,
    pub waker: Option<Waker>,
    /// The function that waits for its next event, and since when.
    pub wait: Option<(Waiter, Instant)>,
}

/// What is known of one spawn.
#[derive(Default)]
pub(super) struct Known {
    pub answer: Option<Result<Arc<Description>, Box<Report>>>,
    /// Whether its sizes still hold.
    pub is_fresh: bool,
    pub is_asked_for: bool,
}

/// What is to be done once the session's lock is let go.
#[derive(Default)]
pub(super) struct Afterwards {
    pub wakers: Vec<Waker>,
    /// Dropping the last handle of a value runs the user's code.
    pub handles: Vec<Arc<RemoteHandle>>,
    pub has_descriptions: bool,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub calls: BTreeMap<CallNumber, Slot>,
    /// How many of those have a waker, and how many threads wait for a description.
    pub sleepers: usize,
    /// The greatest number of a call that has ended.
    pub last_ended: u64,
    pub spawns: BTreeMap<ObjectId, Known>,
    /// How many of the gateway's warnings of a resize have yet to be answered.
    pub pauses_owed: usize,
    /// Of arguments that the gateway has yet to read. A release on the rank's own lane would overtake them.
    pub exported: BTreeMap<CallNumber, Vec<Arc<RemoteHandle>>>,
    pub afterwards: Afterwards,
}

impl Inbox {
    /// The payload has its handles.
    pub fn take_in(&mut self, message: FromGateway, payload: Payload) {
        match message {
            FromGateway::Described(object, description) => self.learn(object, Ok(description.into())),
            FromGateway::NotDescribed(object, why) => self.learn(object, Err(why)),
            FromGateway::Resizing => {
                self.spawns.values_mut().for_each(|known| known.is_fresh = false);
                self.pauses_owed += 1;
            }
            FromGateway::Imported(number) => {
                self.afterwards.handles.extend(self.exported.remove(&number).into_iter().flatten())
            }
            FromGateway::Call(number, event, _) => self.deliver(number, event, payload),
            FromGateway::Heartbeat => {}
        }
    }

    fn learn(&mut self, object: ObjectId, answer: Result<Arc<Description>, Box<Report>>) {
        self.spawns.insert(object, Known { answer: Some(answer), is_fresh: true, is_asked_for: false });
        self.afterwards.has_descriptions = true;
    }

    fn deliver(&mut self, number: CallNumber, event: CallEvent, payload: Payload) {
        let Some(slot) = self.calls.get_mut(&number) else { return };
        slot.is_admitted = true;
        if let Some(waker) = slot.waker.take() {
            self.sleepers -= 1;
            self.afterwards.wakers.push(waker);
        }
        if matches!(event, CallEvent::Done(..) | CallEvent::Failed(_) | CallEvent::Opened) {
            self.last_ended = self.last_ended.max(number.0);
        }
        slot.wait = None;
        if !matches!(event, CallEvent::Admitted) {
            slot.events.push_back((event, payload));
        }
    }

    /// The connection has ended, and all calls with it, behind what they have got so far.
    pub fn fail_all(&mut self, cause: &Report) {
        for number in Vec::from_iter(self.calls.keys().copied()) {
            self.deliver(number, CallEvent::Failed(Box::new(cause.clone())), Payload::default());
        }
        self.afterwards.handles.extend(std::mem::take(&mut self.exported).into_values().flatten());
        self.afterwards.has_descriptions = true;
    }

    /// `waker` is woken at the call's next event.
    pub fn sleep(&mut self, number: CallNumber, waker: &Waker, waiter: Option<Waiter>) {
        let Some(slot) = self.calls.get_mut(&number) else { return };
        let earlier = slot.waker.replace(waker.clone());
        self.sleepers += usize::from(earlier.is_none());
        if slot.wait.map(|(known, _)| known) != waiter {
            slot.wait = waiter.map(|waiter| (waiter, Instant::now()));
        }
    }

    pub fn remove(&mut self, number: CallNumber) -> Option<Slot> {
        let slot = self.calls.remove(&number)?;
        self.sleepers -= usize::from(slot.waker.is_some());
        Some(slot)
    }
}
