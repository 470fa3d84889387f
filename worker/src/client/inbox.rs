//! What the gateway has said to a client, until its callers take it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use rankwise_proto::error::Report;
use rankwise_proto::ids::{CallNumber, ObjectId};
use rankwise_proto::messages::gateway::{CallEvent, Description, FromGateway};
use rankwise_transport::payload::Payload;

use super::delivery::Delivery;
use super::waiter::Waiter;
use crate::remote::RemoteHandle;

/// One call.
#[derive(Default)]
pub(super) struct Slot {
    pub events: VecDeque<Delivery>,
    pub is_admitted: bool,
    pub has_asked_for_room: bool,
    pub waker: Option<Waker>,
    pub wait: Option<Wait>,
}

/// The driver looks for circles more often than this.
const CONFIRMED_FOR: Duration = Duration::from_millis(1200);

/// A function's wait for a call's next event.
#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub waiter: Waiter,
    pub since: Instant,
    last_polled: Instant,
}

impl Wait {
    /// A function that has looked once and gone on leaves no word of that. Only one that looks again when it is woken
    /// is known to wait.
    pub fn confirmed_length(&self) -> Duration {
        if self.last_polled.elapsed() < CONFIRMED_FOR {
            self.last_polled - self.since
        } else {
            Duration::ZERO
        }
    }
}

/// What is known of one spawn.
#[derive(Default)]
pub(super) struct KnownSpawn {
    pub answer: Option<Result<Arc<Description>, Box<Report>>>,
    /// Whether its sizes still hold.
    pub is_fresh: bool,
    pub is_asked_for: bool,
}

/// What is to be done once the session's lock is let go.
#[derive(Default)]
pub(super) struct AfterUnlock {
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
    pub spawns: BTreeMap<ObjectId, KnownSpawn>,
    /// How many of the gateway's warnings of a resize have yet to be answered.
    pub pauses_owed: usize,
    /// Of arguments that the gateway has yet to read. A release on the rank's own lane would overtake them.
    pub exported: BTreeMap<CallNumber, Vec<Arc<RemoteHandle>>>,
    pub after_unlock: AfterUnlock,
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
                self.after_unlock.handles.extend(self.exported.remove(&number).into_iter().flatten())
            }
            FromGateway::Call(number, event, _) => self.deliver(number, event, payload),
            FromGateway::Heartbeat => {}
        }
    }

    fn learn(&mut self, object: ObjectId, answer: Result<Arc<Description>, Box<Report>>) {
        self.spawns.insert(object, KnownSpawn { answer: Some(answer), is_fresh: true, is_asked_for: false });
        self.after_unlock.has_descriptions = true;
    }

    fn deliver(&mut self, number: CallNumber, event: CallEvent, payload: Payload) {
        let Some(slot) = self.calls.get_mut(&number) else { return };
        slot.is_admitted = true;
        if let Some(waker) = slot.waker.take() {
            self.sleepers -= 1;
            self.after_unlock.wakers.push(waker);
        }
        if matches!(event, CallEvent::Done { .. } | CallEvent::Failed(_) | CallEvent::Opened) {
            self.last_ended = self.last_ended.max(number.0);
        }
        slot.wait = None;
        if !matches!(event, CallEvent::Admitted) {
            slot.events.push_back(Delivery::new(event, payload));
        }
    }

    /// The connection has ended, and all calls with it, behind what they have got so far.
    pub fn fail_all(&mut self, cause: &Report) {
        for number in Vec::from_iter(self.calls.keys().copied()) {
            self.deliver(number, CallEvent::Failed(Box::new(cause.clone())), Payload::default());
        }
        self.after_unlock.handles.extend(std::mem::take(&mut self.exported).into_values().flatten());
        self.after_unlock.has_descriptions = true;
    }

    /// `waker` is woken at the call's next event.
    pub fn sleep(&mut self, number: CallNumber, waker: &Waker, waiter: Option<Waiter>) {
        let Some(slot) = self.calls.get_mut(&number) else { return };
        let earlier = slot.waker.replace(waker.clone());
        self.sleepers += usize::from(earlier.is_none());
        let (earlier, now) = (slot.wait.filter(|wait| Some(wait.waiter) == waiter), Instant::now());
        slot.wait = waiter.map(|waiter| Wait {
            waiter,
            since: earlier.map_or(now, |wait| wait.since),
            last_polled: now,
        });
    }

    /// So that those who still wait look again.
    pub fn wake_waiters(&mut self) {
        let waited_for = self.calls.values().filter(|slot| slot.wait.is_some());
        self.after_unlock.wakers.extend(waited_for.filter_map(|slot| slot.waker.clone()));
    }

    pub fn remove(&mut self, number: CallNumber) -> Option<Slot> {
        let slot = self.calls.remove(&number)?;
        self.sleepers -= usize::from(slot.waker.is_some());
        Some(slot)
    }
}
