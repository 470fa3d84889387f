//! Waiting for a peer, and deciding when there is no point.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use rankwise_proto::error::Error;
use rankwise_proto::messages::collective::{Collective, Signature};
use rankwise_proto::messages::peer::{Absence, Blame, Blocked, Channel, Peer, PeerMessage, Sequence, WaitId};
use rankwise_proto::messages::worker::FromWorker;
use rankwise_transport::lane::{Polling, Spin};
use rankwise_transport::payload::Payload;

use super::fabric::Fabric;
use super::state::{Member, PeerConnection, State, Waiting};

/// How often a waiting rank asks whether its peer is still coming.
pub(crate) const QUERY_EVERY: Duration = Duration::from_millis(50);

/// A few times what a rank takes for one piece of a large collective.
const POLL_FOR_IMMINENT: Duration = Duration::from_millis(2);

/// One rank warns of a wait. In case that one is late itself, the others do after so many times as long.
pub(crate) const LATER_WARNING: u32 = 4;

/// A peer that waits in NCCL itself is to name the late rank. It is blamed only after so many times the limit.
const LATER_LIMIT: u32 = 3;

/// To the millisecond.
pub(crate) fn roughly(duration: Duration) -> String {
    humantime::format_duration(Duration::from_millis(duration.as_millis() as u64)).to_string()
}

/// One message that a rank waits for.
#[derive(Clone, Copy)]
pub(crate) struct Awaited {
    pub own: Sequence,
    pub from: Member,
    pub channel: Channel,
    pub doing: Option<Collective>,
    pub may_warn: bool,
    /// `nccl_timeout`, if this rank has operations in NCCL meanwhile. The message then comes from the peer's watchdog.
    pub limit: Option<Duration>,
    /// Whether the peer is known to be at work on it, and so worth polling for longer.
    pub is_imminent: bool,
    /// Whether the peer is a neighbour in the tree of a collective on the host.
    pub is_in_tree: bool,
    /// How often to ask after the peer.
    pub query_every: Duration,
}

impl Awaited {
    /// Outside a collective.
    pub fn new(own: Sequence, from: Member, channel: Channel) -> Self {
        Self {
            own,
            from,
            channel,
            doing: None,
            may_warn: false,
            limit: None,
            is_imminent: false,
            is_in_tree: false,
            query_every: QUERY_EVERY,
        }
    }

    fn activity(&self) -> String {
        self.doing.map_or("a collective".to_owned(), |collective| collective.to_string())
    }
}

type Message = (Option<Signature>, Payload);

impl State {
    fn take(&mut self, own: Sequence, from: Peer, channel: Channel) -> Option<Message> {
        self.pump(from);
        let traffic = self.progress(own)?.traffic(from);
        let message = traffic.mail.get_mut(&channel)?.pop_front()?;
        if let Channel::Direct(_) = channel {
            traffic.size_unread -= message.1.size();
        }
        Some(message)
    }

    /// Why `own` can have no more collectives, if so.
    pub(super) fn own_fault(&mut self, own: Sequence) -> Option<Blame> {
        let is_halted = self.halted.is_some_and(|calls_too| match own {
            Sequence::Call(_) => calls_too,
            Sequence::Object(_) => true,
            // All ranks are being dropped together, unless one is lost.
            Sequence::Drop(_) => self.loss.is_some(),
        });
        let reason = match self.progress(own).map(|progress| progress.blame.clone()) {
            Some(blame) if blame.is_some() || !is_halted => return blame,
            Some(_) if self.loss.is_some() => return self.loss.clone(),
            Some(_) => "is being stopped",
            None => "used the context of a call that has ended, or of an object that was dropped",
        };
        Some(self.blame_on(self.own, reason.to_owned()))
    }

    /// Why the message will never come, if so.
    pub(super) fn blame_for_absence(&mut self, awaited: &Awaited) -> Option<Blame> {
        let peer = awaited.from.peer;
        let activity = || awaited.activity();
        if let Some(blame) = self.own_fault(awaited.own) {
            return Some(blame);
        }
        if let Some(blame) = self.loss_of(peer) {
            return Some(blame);
        }
        let traffic = self.progress(awaited.own)?.traffic(peer);
        let reason = match traffic.answer.clone().filter(|(about, _)| *about == awaited.from.sequence) {
            Some((_, Some(Absence::Because(blame)))) => return Some(blame),
            Some((_, Some(Absence::Returned))) => format!("returned without joining {}", activity()),
            Some((_, Some(Absence::Failed))) if awaited.channel == Channel::Nccl => {
                format!("failed during {}", activity())
            }
            Some((_, Some(Absence::Failed))) => format!("failed before joining {}", activity()),
            _ => match self.connections.get(&peer) {
                Some(PeerConnection::Broken(reason)) => format!("{reason} during {}", activity()),
                _ => return None,
            },
        };
        Some(self.blame_on(peer, reason))
    }

    pub(super) fn query(&mut self, own: Sequence, from: Member, blocked: Option<Blocked>) {
        let received = self.progress(own).map_or(0, |progress| progress.traffic(from.peer).received);
        self.write(from.peer, &PeerMessage::Query { about: from.sequence, own, received, blocked }, &[]);
    }
}

impl Fabric {
    /// Waits for a message. A failure to get it fails the rest of the sequence too.
    pub fn receive(self: &Arc<Self>, awaited: &Awaited) -> Result<Message, Error> {
        self.wait(awaited)?
            .map_err(|blame| self.report(&self.change(|state| state.record_blame(awaited.own, blame))).into())
    }

    /// As [`Self::receive`], where the peer's absence is nobody's fault.
    pub fn try_receive(self: &Arc<Self>, awaited: &Awaited) -> Option<Message> {
        self.wait(awaited).ok()?.ok()
    }

    fn wait(self: &Arc<Self>, awaited: &Awaited) -> Result<Result<Message, Blame>, Error> {
        let own = awaited.own;
        let peer = awaited.from.peer;
        let mut state = self.ready(own, &[peer])?;
        self.connect_to(&mut state, peer);
        let polled = state.take(own, peer, awaited.channel).or_else(|| Self::poll(&mut state, awaited));
        let since = Instant::now();
        state.last_wait += 1;
        let id = WaitId { rank: state.own, serial: state.last_wait };
        if polled.is_none() {
            state.waits.push(Waiting { id, own, peer, collective: awaited.doing, since });
        }
        state.settle(peer);
        // What this thread took out of the lane may be another's.
        self.changed.notify_all();
        if let Some(message) = polled {
            return Ok(Ok(message));
        }
        let outcome = self.sleep(&mut state, awaited, id, since);
        state.waits.retain(|wait| wait.id != id);
        Ok(outcome)
    }

    /// While this thread polls, the peer's message need wake no other.
    fn poll(state: &mut MutexGuard<'_, State>, awaited: &Awaited) -> Option<Message> {
        let peer = awaited.from.peer;
        let is_imminent =
            awaited.is_imminent && matches!(state.connections.get(&peer), Some(PeerConnection::Lane(_)));
        let mut spin = if is_imminent {
            Spin::up_to(POLL_FOR_IMMINENT)
        } else {
            state.spin_policy.begin(Instant::now())?
        };
        let (mut polling, mut message) = (None, None);
        while message.is_none() && !spin.is_over() {
            match state.connections.get(&peer) {
                Some(PeerConnection::Lane(lane)) => lane.stop_awaiting_bytes(),
                Some(PeerConnection::Stream(stream)) => {
                    _ = polling.get_or_insert_with(|| stream.begin_polling())
                }
                _ => break,
            }
            MutexGuard::unlocked(state, || {
                spin.pause();
                polling.iter().for_each(Polling::read);
            });
            message = state.take(awaited.own, peer, awaited.channel);
        }
        if !is_imminent {
            state.spin_policy.end(spin, message.is_some());
        }
        message
    }

    fn sleep(
        &self,
        state: &mut MutexGuard<'_, State>,
        awaited: &Awaited,
        id: WaitId,
        since: Instant,
    ) -> Result<Message, Blame> {
        let own = awaited.own;
        let peer = awaited.from.peer;
        let mut next_query = since + awaited.query_every;
        let mut warn_after = self.identity.group.straggler_warning;
        // Another thread's waiting proves no deadlock, and an object's context may be in use on several.
        let blocks_functions = matches!(own, Sequence::Call(_))
            && std::thread::current().id() == self.main_thread
            && awaited.limit.is_none();
        let blocked_in = awaited.doing.map(|collective| collective.signature).filter(|_| blocks_functions);
        loop {
            if let Some(message) = state.take(own, peer, awaited.channel) {
                return Ok(message);
            }
            if let Some(blame) =
                state.blame_for_absence(awaited).or_else(|| state.deadlock(id, peer, blocked_in?))
            {
                return Err(blame);
            }
            // Only just after a look that found nothing, or the query could count a message that ends this wait.
            if Instant::now() >= next_query {
                next_query = Instant::now() + awaited.query_every;
                let blocked = blocked_in.map(|signature| state.blocked(id, signature));
                state.query(own, awaited.from, blocked);
                // A neighbour in a tree may only be waiting for another.
                let is_on_device = awaited.doing.is_some_and(|collective| collective.signature.on_device);
                let is_passed_on =
                    state.progress(own).map(|progress| progress.traffic(peer)).is_some_and(|traffic| {
                        (is_on_device && traffic.waits_in_nccl)
                            || (awaited.is_in_tree && traffic.unread.is_some_and(|unread| unread.is_waiting))
                    });
                let waited = since.elapsed();
                if let Some(limit) = awaited.limit
                    && waited >= limit * if is_passed_on { LATER_LIMIT } else { 1 }
                {
                    let activity = awaited.activity();
                    let limit = roughly(limit);
                    let hint = match is_passed_on {
                        true => "; it waits in NCCL too, so check that all ranks use their axes in one order",
                        false => "",
                    };
                    let reason = format!("did not join {activity} within `nccl_timeout` ({limit}){hint}");
                    return Err(state.blame_on(peer, reason));
                }
                if waited >= warn_after * if awaited.may_warn && !is_passed_on { 1 } else { LATER_WARNING }
                    && awaited.doing.is_some()
                {
                    warn_after *= 2;
                    let Blame { group, rank, .. } = state.blame_on(peer, String::new());
                    let aside = if is_passed_on { ", which waits too," } else { "" };
                    state.tell_agent(&FromWorker::LongWait(format!(
                        "has waited {} for rank {rank} of group `{group}`{aside} in {}",
                        roughly(waited),
                        awaited.activity()
                    )));
                }
            }
            self.changed.wait_until(state, next_query);
        }
    }

    /// Fails if `own` can have no more collectives.
    pub fn check_own(&self, own: Sequence) -> Result<(), Error> {
        let mut state = self.state.lock();
        let blame = state.own_fault(own);
        blame.map_or(Ok(()), |blame| Err(self.report(&state.record_blame(own, blame)).into()))
    }

    /// For a rank that waits on something else: fails if this peer is gone, and asks after it.
    pub fn check(&self, awaited: &Awaited) -> Result<(), Error> {
        let mut state = self.state.lock();
        state.query(awaited.own, awaited.from, None);
        let blame = state.blame_for_absence(awaited);
        blame.map_or(Ok(()), |blame| Err(self.report(&state.record_blame(awaited.own, blame)).into()))
    }

    fn within<T>(&self, limit: Duration, mut look: impl FnMut(&mut State) -> Option<T>) -> Option<T> {
        let end = Instant::now() + limit;
        let mut state = self.state.lock();
        loop {
            let found = look(&mut state);
            if found.is_some() || self.changed.wait_until(&mut state, end).timed_out() {
                return found;
            }
        }
    }

    pub fn receive_within(
        &self,
        own: Sequence,
        from: Peer,
        channel: Channel,
        limit: Duration,
    ) -> Option<Payload> {
        self.within(limit, |state| state.take(own, from, channel)).map(|(_, payload)| payload)
    }

    /// Takes the peer's latest offer, if it is from the first side, or from the second.
    pub fn take_offer(&self, from: Peer, is_first: bool, limit: Duration) -> Option<Sequence> {
        let take =
            |state: &mut State| state.offers.extract_if(from..=from, |_, offer| offer.1 == is_first).next();
        self.within(limit, take).map(|(_, (sequence, _))| sequence)
    }

    /// Asks whether a peer is still in its sequence.
    pub fn is_still_in(&self, own: Sequence, member: Member) -> bool {
        self.state.lock().query(own, member, None);
        let answer = |state: &mut State| {
            state
                .progress(own)?
                .traffic(member.peer)
                .answer
                .take()
                .filter(|(about, _)| *about == member.sequence)
        };
        self.within(Duration::from_secs(1), answer).is_some_and(|(_, absence)| absence.is_none())
    }
}
