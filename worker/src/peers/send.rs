//! Sending to peers. A collective never blocks in it, since it waits for their part next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_proto::error::Error;
use rankwise_proto::messages::collective::Signature;
use rankwise_proto::messages::peer::{Channel, Peer, PeerMessage, Sequence, WaitId};
use rankwise_proto::messages::worker::FromWorker;
use rankwise_transport::payload::Payload;
use rankwise_transport::shm::SHARED_FROM;

use super::fabric::Fabric;
use super::state::{Member, State, Waiting};
use super::wait::{Awaited, QUERY_EVERY, roughly};

/// How many bytes a rank may have sent to another by `send` that are not taken yet. A larger message goes alone.
const SEND_WINDOW: u64 = 128 << 20;

fn fits(unread: u64, size: u64) -> bool {
    unread == 0 || unread + size <= SEND_WINDOW
}

impl State {
    /// Whether `size` more bytes may go to the peer. If not, it is asked again how far it is.
    fn take_room(&mut self, awaited: &Awaited, size: u64, may_ask: bool) -> bool {
        // One that is gone, or has left the sequence, keeps nothing.
        let is_absent = self.blame_for_absence(awaited).is_some();
        let Some(traffic) = self.progress(awaited.own).map(|progress| progress.traffic(awaited.from.peer))
        else {
            return true;
        };
        if let Some(unread) = traffic.unread.take().filter(|unread| unread.received == traffic.sent) {
            // To hold back from a rank that waits could close a circle of waits.
            traffic.size_sent = if unread.is_waiting { 0 } else { unread.size };
        }
        if is_absent || fits(traffic.size_sent, size) {
            traffic.size_sent += size;
            return true;
        }
        if may_ask {
            self.query(awaited.own, awaited.from, None);
        }
        false
    }
}

impl Fabric {
    /// Waits until the receiver of a `send` has taken enough of the earlier ones.
    pub fn await_room(&self, awaited: &Awaited, size: u64) -> Result<(), Error> {
        // Its receiver may be a later call, which cannot begin until this one has ended.
        if matches!(awaited.own, Sequence::Object(_)) && std::thread::current().id() == self.main_thread {
            return Ok(());
        }
        let mut state = self.ready(awaited.own, &[awaited.from.peer])?;
        let peer = awaited.from.peer;
        if state.progress(awaited.own).is_some_and(|progress| {
            let traffic = progress.traffic(peer);
            let has_room = fits(traffic.size_sent, size);
            traffic.size_sent += if has_room { size } else { 0 };
            has_room
        }) {
            return Ok(());
        }
        let since = Instant::now();
        state.last_wait += 1;
        let id = WaitId { rank: state.own, serial: state.last_wait };
        state.waits.push(Waiting { id, own: awaited.own, peer, collective: awaited.doing, since });
        let mut next_query = since;
        let mut warn_after = self.identity.group.straggler_warning;
        loop {
            let now = Instant::now();
            if state.take_room(awaited, size, now >= next_query) {
                break;
            }
            if now >= next_query {
                next_query = now + ((now - since) / 4).clamp(Duration::from_millis(1), QUERY_EVERY);
            }
            if now - since >= warn_after {
                warn_after *= 2;
                let text =
                    format!("has waited {} for its receiver to take what it has sent", roughly(now - since));
                state.tell_agent(&FromWorker::LongWait(text));
            }
            self.changed.wait_until(&mut state, next_query);
        }
        state.waits.retain(|wait| wait.id != id);
        Ok(())
    }

    pub fn send<'a>(
        self: &Arc<Self>,
        own: Sequence,
        messages: impl IntoIterator<Item = (Member, &'a [u8])>,
        channel: Channel,
        signature: Option<Signature>,
    ) -> Result<(), Error> {
        let mut shared = (&[][..], Payload::default());
        for (to, bytes) in messages {
            // One copy serves every peer that gets the same bytes.
            if bytes.len() >= SHARED_FROM && !std::ptr::eq(bytes, shared.0) {
                shared = (bytes, Payload::raw(bytes));
            }
            let mut state = self.ready(own, &[to.peer])?;
            self.connect_to(&mut state, to.peer);
            if let Some(progress) = state.progress(own) {
                let traffic = progress.traffic(to.peer);
                traffic.sent += 1;
                traffic.sent_to = Some(to.sequence);
            }
            let message = PeerMessage::Data { to: to.sequence, channel, signature };
            if bytes.len() >= SHARED_FROM {
                state.write_payload(to.peer, &message, &shared.1)
            } else {
                state.write(to.peer, &message, bytes)
            }
        }
        Ok(())
    }

    /// Waits until the peers have all that `own` has sent them, or no longer want it. The process may exit next.
    pub fn await_delivery(&self, own: Sequence) {
        let mut state = self.state.lock();
        let traffic = state.sequences.get(&own).into_iter().flat_map(|progress| &progress.peers);
        let receivers =
            traffic.filter_map(|(&peer, traffic)| Some(Member { peer, sequence: traffic.sent_to? }));
        for from in Vec::from_iter(receivers) {
            let awaited = Awaited::new(own, from, Channel::Meeting);
            let mut next_query = Instant::now();
            while state.blame_for_absence(&awaited).is_none()
                && let Some(traffic) = state.progress(own).map(|progress| progress.traffic(from.peer))
                && traffic.unread.is_none_or(|unread| unread.received != traffic.sent)
            {
                if Instant::now() >= next_query {
                    next_query = Instant::now() + QUERY_EVERY;
                    state.query(own, from, None);
                }
                self.changed.wait_until(&mut state, next_query);
            }
        }
    }

    /// Tells another group's rank 0 that `own` waits in `across`.
    pub fn offer(self: &Arc<Self>, own: Sequence, to: Peer, is_first: bool) -> Result<(), Error> {
        let mut state = self.ready(own, &[to])?;
        self.connect_to(&mut state, to);
        state.write(to, &PeerMessage::Offer { sequence: own, is_first }, &[]);
        Ok(())
    }
}
