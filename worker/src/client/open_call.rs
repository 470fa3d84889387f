//! A client's hold on its call, and how it waits: by polling the lane for a moment, and then asleep.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use rankwise_proto::error::Report;
use rankwise_proto::ids::CallNumber;
use rankwise_proto::messages::gateway::{CallEvent, Submit, ToGateway};
use rankwise_transport::payload::Payload;

use super::delivery::Delivery;
use super::inbox::Slot;
use super::session::{Session, State};
use super::waiter;

/// Dropping it cancels the call.
pub struct OpenCall {
    session: Arc<Session>,
    number: CallNumber,
    /// Whether its last event has been taken.
    is_over: bool,
    /// Whether the program has let go of the call, and will not learn its outcome.
    pub is_unread: bool,
}

impl OpenCall {
    /// It fills in the call's number, parent and exports.
    ///
    /// # Errors
    /// When the connection has ended, or the arguments refer to a value that cannot be sent.
    pub fn send(session: &Arc<Session>, call: Submit, arguments: Payload) -> Result<Self, Box<Report>> {
        let parent = waiter::current().map(|waiter| waiter.call);
        let number = session.submit(Submit { parent, ..call }, arguments)?;
        Ok(Self { session: session.clone(), number, is_over: false, is_unread: false })
    }

    /// Waits until `look` finds something.
    fn poll_for<T>(&self, cx: &Context<'_>, mut look: impl FnMut(&mut Slot) -> Option<T>) -> Poll<T> {
        let mut spin = None;
        let mut is_first_look = true;
        loop {
            let step = |state: &mut State| {
                let mut look =
                    |state: &mut State| state.inbox.calls.get_mut(&self.number).and_then(&mut look);
                let found = look(state).or_else(|| {
                    state.receive(&self.session.client);
                    look(state)
                });
                if found.is_none()
                    && is_first_look
                    && self.number.0 <= state.inbox.last_ended + 1
                    && let Some(link) = state.link().filter(|link| link.is_lane())
                {
                    link.stop_listening();
                    spin = state.spin_policy.begin(Instant::now());
                }
                if let Some(ended) = spin.take_if(|spin| found.is_some() || spin.is_over()) {
                    state.spin_policy.end(ended, found.is_some());
                }
                if found.is_none() && spin.is_none() {
                    state.inbox.sleep(self.number, cx.waker(), waiter::current());
                }
                found
            };
            if let Some(found) = self.session.turn(step) {
                return Poll::Ready(found);
            }
            let Some(spin) = &mut spin else { return Poll::Pending };
            spin.pause();
            is_first_look = false;
        }
    }

    /// Waits until the call has room in its group's window, or has ended.
    pub fn poll_admitted(&self, cx: &Context<'_>) -> Poll<()> {
        if self.is_over {
            return Poll::Ready(());
        }
        self.session.turn(|state| {
            let slot = state.inbox.calls.get_mut(&self.number);
            if slot.is_some_and(|slot| !std::mem::replace(&mut slot.has_asked_for_room, true)) {
                state.send(ToGateway::AwaitRoom(self.number));
            }
        });
        self.poll_for(cx, |slot| slot.is_admitted.then_some(()))
    }

    /// The next that concerns its caller. None comes after `Done` or `Failed`.
    pub fn poll_event(&mut self, cx: &Context<'_>) -> Poll<Delivery> {
        let delivery = std::task::ready!(self.poll_for(cx, |slot| slot.events.pop_front()));
        if matches!(delivery.event, CallEvent::Done { .. } | CallEvent::Failed(_)) {
            self.is_over = true;
            let is_read = !self.is_unread;
            let _slot = self.session.turn(|state| {
                if matches!(delivery.event, CallEvent::Failed(_)) {
                    state.send(ToGateway::Close { number: self.number, is_read });
                }
                state.inbox.remove(self.number)
            });
        }
        Poll::Ready(delivery)
    }

    /// The reader has taken items of this cost.
    pub fn give_credit(&self, cost: u64) {
        self.session.turn(|state| state.send(ToGateway::Credit(self.number, cost)));
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        if !self.is_over {
            let _slot = self.session.turn(|state| {
                state.send(ToGateway::Close { number: self.number, is_read: false });
                state.inbox.remove(self.number)
            });
        }
    }
}
