//! A caller's hold on its call, and how it waits: by polling the lanes and relays for a moment, and then asleep.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use rankwise_core::group::{CallKey, GroupState, Items, Outcome, UnreadNotice};
use rankwise_transport::lane::SpinPolicy;
use rankwise_transport::payload::Payload;

use super::dispatcher::Dispatcher;
use super::shared_group::SharedGroup;

/// How a caller holds its call.
#[derive(Clone, Copy, Default)]
pub(crate) struct Holding {
    /// Whether the program does not learn the outcome when it is taken: it has let go of the call, or is a client.
    pub is_unread: bool,
    /// Whether its thread has other callers to serve, and so must not poll for the reply.
    pub is_shared: bool,
    pub is_for_client: bool,
}

impl Holding {
    fn spin_policy(self, dispatcher: &mut Dispatcher) -> &mut SpinPolicy {
        if self.is_for_client { &mut dispatcher.gateway_spin_policy } else { &mut dispatcher.spin_policy }
    }
}

/// Dropping it abandons the call.
pub(crate) struct Ticket {
    group: Arc<SharedGroup>,
    /// Absent once the outcome is taken.
    key: Option<CallKey>,
    pub holding: Holding,
    /// What an outcome that was taken unread tells.
    pub notice: Option<UnreadNotice>,
}

fn take_outcome(
    state: &mut GroupState<Payload>,
    key: CallKey,
    holding: Holding,
) -> Option<(Outcome<Payload>, Option<UnreadNotice>)> {
    if holding.is_unread { state.take_unread_outcome(key) } else { Some((state.take_outcome(key)?, None)) }
}

impl Ticket {
    pub fn new(group: &Arc<SharedGroup>, key: CallKey) -> Self {
        Self::held(group, key, Holding::default())
    }

    pub fn held(group: &Arc<SharedGroup>, key: CallKey, holding: Holding) -> Self {
        Self { group: group.clone(), key: Some(key), holding, notice: None }
    }

    /// See [`GroupState::holds_up_others`].
    pub fn holds_up_others(&self) -> bool {
        self.key.is_some_and(|key| self.group.with_state(|state| state.holds_up_others(key)))
    }

    /// Waits until `look` finds something.
    fn poll_for<T>(
        &self,
        cx: &Context<'_>,
        mut look: impl FnMut(&mut GroupState<Payload>, CallKey) -> Option<T>,
    ) -> Poll<T> {
        let Some(key) = self.key else { return Poll::Pending };
        let mut spin = None;
        let mut may_spin = !self.holding.is_shared;
        let mut relays = Vec::new();
        loop {
            let mut step = |dispatcher: &mut Dispatcher| {
                for (relay, _) in &relays {
                    dispatcher.receive_relayed(relay);
                }
                let mut found = look(&mut dispatcher.state, key);
                if found.is_none() {
                    dispatcher.receive_for(key);
                    found = look(&mut dispatcher.state, key);
                }
                if found.is_none()
                    && may_spin
                    && let Some(wanted) = dispatcher.relays_to_poll(key)
                {
                    spin = self.holding.spin_policy(dispatcher).begin(Instant::now());
                    let wanted = wanted.into_iter().filter(|_| spin.is_some());
                    relays.extend(wanted.map(|relay| (relay.clone(), relay.stream.begin_polling())));
                }
                if let Some(ended) = spin.take_if(|spin| found.is_some() || spin.is_over()) {
                    self.holding.spin_policy(dispatcher).end(ended, found.is_some());
                }
                if found.is_none() && spin.is_none() {
                    dispatcher.sleep(key, cx.waker());
                }
                found
            };
            if let Some(found) = self.group.turn(&mut step) {
                return Poll::Ready(found);
            }
            let Some(spin) = &mut spin else { return Poll::Pending };
            spin.pause();
            for (_, polling) in &relays {
                polling.read();
            }
            may_spin = false;
        }
    }

    /// Waits until the call has room in the window, or has failed.
    pub fn poll_admitted(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_for(cx, |state, key| state.call(key).is_admitted().then_some(()))
    }

    /// Waits until the chunk after this one has been made. `None` if there will be none.
    pub fn poll_next_chunk(&self, cx: &Context<'_>) -> Poll<Option<Self>> {
        let next = ready!(self.poll_for(cx, |state, key| {
            let next = state.take_next_chunk(key);
            (next.is_some() || !state.call(key).awaits_next_chunk()).then_some(next)
        }));
        Poll::Ready(next.map(|key| Self::held(&self.group, key, self.holding)))
    }

    /// Waits until a stream is open on all ranks or has an item, and gives true, or until its call has ended.
    pub fn poll_opened(&self, cx: &Context<'_>) -> Poll<bool> {
        self.poll_for(cx, |state, key| {
            let call = state.call(key);
            (call.is_open_stream() || !call.is_awaited()).then(|| call.is_open_stream())
        })
    }

    /// Waits for more of a stream's items. After the last, gives the outcome.
    pub fn poll_items(
        &mut self,
        cx: &Context<'_>,
        into: &mut Items<Payload>,
    ) -> Poll<Option<Outcome<Payload>>> {
        let ended = ready!(self.poll_for(cx, |state, key| {
            state.take_items(key, into);
            if into.is_empty() { take_outcome(state, key, self.holding).map(Some) } else { Some(None) }
        }));
        let Some((outcome, notice)) = ended else { return Poll::Ready(None) };
        (self.key, self.notice) = (None, notice);
        Poll::Ready(Some(outcome))
    }
}

impl Future for Ticket {
    type Output = Outcome<Payload>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let (outcome, notice) =
            ready!(self.poll_for(cx, |state, key| take_outcome(state, key, self.holding)));
        (self.key, self.notice) = (None, notice);
        Poll::Ready(outcome)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.group.turn(|dispatcher| dispatcher.abandon(key));
        }
    }
}
