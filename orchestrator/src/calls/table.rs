//! The table of pending calls: order, admission, replies and deadlines.

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use rankwise_worker::codec::Payload;
use rankwise_worker::error::{Report, Whereabouts, list_of};
use rankwise_worker::ids::{CallId, MAX_IN_FLIGHT, ObjectId};
use rankwise_worker::protocol::Reply;
use slab::Slab;

use super::entry::{Caller, Entry, Outcome, Stage};
use super::objects::{Life, Object};
use super::{Blueprint, Purpose, Routes, Settled, Submission, verdict};
use crate::ErrorKind;

/// The argument bytes that may be in flight. A larger call goes alone.
const WINDOW: u64 = 64 << 20;

/// After one rank fails, the others get this long to report, so that one error can speak for all.
const LINGER: Duration = Duration::from_millis(200);

/// After a failed collective, the cause gets this long to arrive: a death, or another rank's own error.
const ECHO_LINGER: Duration = Duration::from_millis(1500);

/// An entry's place in the table.
pub(super) type Key = usize;

/// Which queued calls may go to the ranks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Gate {
    Shut,
    Open,
    /// The processes are ending. Calls up to this sequence number still run.
    Draining(u64),
    /// A rank is lost. Replies are noted, but settle nothing.
    Interrupted,
}

pub(crate) struct Table {
    pub(super) group: String,
    pub(super) world_size: usize,
    pub(super) entries: Slab<Entry>,
    pub(super) queued: BTreeMap<u64, Key>,
    /// Indexed by ticket.
    pub(super) in_flight: Slab<Key>,
    in_flight_weight: u64,
    alarms: BTreeSet<(Instant, Key)>,
    pub(super) last_sequence: u64,
    /// Calls are numbered again as they go out, since ranks rely on ids that rise, and a rebuild passes the queue.
    pub(super) sent: u64,
    pub(super) objects: BTreeMap<ObjectId, Object>,
    pub(super) gate: Gate,
    pub(super) routes: Routes,
    pub(super) places: Vec<Whereabouts>,
    pub(super) losses: u64,
    /// Why no more objects can be made.
    pub(super) closed: Option<String>,
    /// Woken by whoever unlocks the table.
    pub(super) wakers: Vec<Waker>,
}

impl Table {
    pub(super) fn new(group: &str, world_size: usize) -> Self {
        Self {
            group: group.to_owned(),
            world_size,
            entries: Slab::new(),
            queued: BTreeMap::new(),
            in_flight: Slab::new(),
            in_flight_weight: 0,
            alarms: BTreeSet::new(),
            last_sequence: 0,
            sent: 0,
            objects: BTreeMap::new(),
            gate: Gate::Shut,
            routes: Routes::default(),
            places: Vec::new(),
            losses: 0,
            closed: None,
            wakers: Vec::new(),
        }
    }

    pub fn stopped(&self) -> Report {
        let message = self.closed.as_deref().unwrap_or("these workers were stopped; spawn new ones");
        Report::new(ErrorKind::Stopped, message)
    }

    /// Gives a call its place in the order, or its failure at once.
    pub(super) fn submit(&mut self, submission: Submission) -> Key {
        let purpose = submission.purpose;
        let refusal = match (purpose, self.objects.get(&submission.object)) {
            (Purpose::Destroy | Purpose::Rebuild, _) => None,
            (_, None) => Some((self.stopped(), None)),
            (_, Some(Object { life: Life::Lost(cause), .. })) => Some((Report::clone(cause), None)),
            (Purpose::Once, Some(Object { notice: Some(notice), .. })) if notice.is_owed() => {
                Some((notice.restarted(), Some(notice.clone())))
            }
            _ => None,
        };
        self.last_sequence += 1;
        let alarm = submission.limit.map(|limit| limit.end);
        let key = self.entries.insert(Entry::new(submission, self.last_sequence));
        if let Some((report, notice)) = refusal {
            self.serve(key, Err(report), notice);
            return key;
        }
        self.set_alarm(key, alarm);
        if purpose == Purpose::Rebuild || (self.queued.is_empty() && self.admits(key)) {
            self.send(key);
        } else {
            self.queued.insert(self.last_sequence, key);
        }
        key
    }

    /// Registers an object, and queues its constructor.
    pub(super) fn build(&mut self, object: ObjectId, blueprint: Blueprint) -> Key {
        let submission = blueprint.create(object, self.world_size, Purpose::Build);
        if self.closed.is_none() {
            self.objects
                .insert(object, Object { blueprint, life: Life::Building, snapshot: None, notice: None });
        }
        self.submit(submission)
    }

    /// Forgets an object, and queues its drop behind the calls that it already has.
    pub(super) fn destroy(&mut self, id: ObjectId) -> Option<Key> {
        let object = self.objects.remove(&id).filter(|object| !matches!(object.life, Life::Lost(_)))?;
        Some(self.submit(object.blueprint.destroy(id, self.world_size)))
    }

    fn admits(&self, key: Key) -> bool {
        let entry = &self.entries[key];
        let open =
            self.gate == Gate::Open || matches!(self.gate, Gate::Draining(last) if entry.sequence <= last);
        let fits = self.in_flight.len() < MAX_IN_FLIGHT
            && (entry.weight == 0 || self.in_flight_weight + entry.weight <= WINDOW);
        open && (fits || self.in_flight.is_empty())
    }

    /// Sends what is queued, in order, for as long as there is room.
    pub(super) fn admit(&mut self) {
        while let Some((_, &key)) = self.queued.first_key_value().filter(|(_, key)| self.admits(**key)) {
            self.queued.pop_first();
            self.send(key);
        }
        // Only now may a rank exit: one that leaves early can strand a peer inside a collective.
        if matches!(self.gate, Gate::Draining(_)) && self.in_flight.is_empty() {
            self.routes.close();
        }
    }

    fn send(&mut self, key: Key) {
        let entry = &mut self.entries[key];
        self.sent += 1;
        let call = CallId::new(self.sent, self.in_flight.insert(key));
        self.in_flight_weight += entry.weight;
        entry.stage = Stage::Sent(call);
        self.routes.send(call, &entry.submission);
        if entry.submission.purpose != Purpose::Retry {
            entry.submission.parts.iter_mut().for_each(|part| part.payload = Payload::default());
        }
        if let Caller::Waiting(waker) = &mut entry.caller {
            self.wakers.extend(waker.take());
        }
    }

    /// Takes a call off the ranks' hands. The entry goes too, unless its caller still wants the outcome.
    pub(super) fn release(&mut self, key: Key) {
        let entry = &mut self.entries[key];
        match std::mem::replace(&mut entry.stage, Stage::Over) {
            Stage::Queued => drop(self.queued.remove(&entry.sequence)),
            Stage::Sent(call) => {
                self.in_flight.remove(call.ticket());
                self.in_flight_weight -= entry.weight;
            }
            Stage::Over => {}
        }
        if matches!(entry.caller, Caller::Gone) {
            self.entries.remove(key);
        }
    }

    /// Notes a rank's reply. One that matches no call is ignored.
    pub(super) fn reply(&mut self, rank: usize, Reply { call, failure }: Reply, result: Payload) {
        let Some(&key) = self.in_flight.get(call.ticket()) else { return };
        let entry = &mut self.entries[key];
        let Ok(part) = entry.submission.parts.binary_search_by_key(&rank, |part| part.rank) else { return };
        if entry.stage != Stage::Sent(call) || entry.replies[part].is_some() {
            return;
        }
        entry.replies[part] = Some(if entry.is_awaited() { result } else { Payload::default() });
        entry.outstanding -= 1;
        let linger = failure
            .as_ref()
            .map(|failure| if failure.kind == ErrorKind::Collective { ECHO_LINGER } else { LINGER });
        entry.failures.extend(failure.map(|failure| (rank, *failure)));
        if self.gate == Gate::Interrupted {
            return;
        }
        if entry.outstanding == 0 {
            self.conclude(key);
            self.release(key);
            return self.admit();
        }
        entry.first_reply.get_or_insert_with(Instant::now);
        if let Some(linger) = linger.filter(|_| entry.is_awaited()) {
            let end = Instant::now() + linger;
            let alarm = entry.alarm.map_or(end, |alarm| alarm.min(end));
            self.set_alarm(key, Some(alarm));
        }
    }

    /// Serves a call by the replies that it has.
    fn conclude(&mut self, key: Key) {
        let entry = &mut self.entries[key];
        if let Some(report) = verdict::failed(entry) {
            return self.serve(key, Err(report), None);
        }
        if entry.submission.purpose == Purpose::Build
            && let Some(object) = self.objects.get_mut(&entry.submission.object)
        {
            object.life = Life::Live;
        }
        let replies = entry.submission.parts.iter().zip(&mut entry.replies).filter(|(part, _)| part.answer);
        let results = replies.filter_map(|(part, reply)| Some((part.rank, reply.take()?))).collect();
        self.serve(key, Ok(results), None);
    }

    /// Gives the caller its outcome, if it has none yet. Ranks that have the call still finish it.
    pub(super) fn serve(
        &mut self,
        key: Key,
        outcome: Result<Vec<(usize, Payload)>, Report>,
        notice: Option<std::sync::Arc<super::objects::Notice>>,
    ) {
        self.set_alarm(key, None);
        let entry = &mut self.entries[key];
        let Caller::Waiting(waker) = &mut entry.caller else { return };
        self.wakers.extend(waker.take());
        let outcome =
            outcome.map(|results| Settled { results, sequence: entry.sequence, losses: self.losses });
        let outcome = outcome.map_err(|mut report| {
            report.group = Some(self.group.clone());
            report.function = Some(entry.submission.function.to_string());
            report.place = report.place.or_else(|| self.places.get(report.rank?).cloned());
            Box::new(report)
        });
        entry.caller = Caller::Served(outcome, notice);
        self.withdraw(key);
    }

    /// For a call that nobody waits for any more: it leaves the queue, or is marked on the ranks that have it.
    fn withdraw(&mut self, key: Key) {
        let entry = &self.entries[key];
        match entry.stage {
            Stage::Sent(call) if entry.outstanding > 0 => self.routes.cancel(call),
            Stage::Sent(_) => {}
            Stage::Queued | Stage::Over => self.release(key),
        }
    }

    pub(super) fn set_alarm(&mut self, key: Key, alarm: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.entries[key].alarm, alarm) {
            self.alarms.remove(&(old, key));
        }
        self.alarms.extend(alarm.map(|alarm| (alarm, key)));
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|&(at, _)| at)
    }

    /// Settles the calls whose time has come.
    pub(super) fn ring_alarms(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.alarms.first().filter(|(at, _)| *at <= now) {
            let entry = &self.entries[key];
            let ahead = self.oldest_in_flight().filter(|oldest| oldest.sequence < entry.sequence);
            let length = entry.submission.limit.map_or(Duration::ZERO, |limit| limit.length);
            let sent = entry.stage != Stage::Queued;
            let report =
                verdict::failed(entry).unwrap_or_else(|| verdict::timed_out(entry, length, sent, ahead));
            self.serve(key, Err(report), None);
        }
        self.admit();
    }

    fn oldest_in_flight(&self) -> Option<&Entry> {
        self.in_flight.iter().map(|(_, &key)| &self.entries[key]).min_by_key(|entry| entry.sequence)
    }

    /// A warning, if a call has waited on some of its ranks for `patience`, or twice as long again.
    pub fn straggler_warning(&mut self, now: Instant, patience: Duration) -> Option<String> {
        let partly_answered =
            self.in_flight.iter().map(|(_, &key)| key).filter(|&key| self.entries[key].first_reply.is_some());
        let key = partly_answered.min_by_key(|&key| self.entries[key].sequence)?;
        let entry = &mut self.entries[key];
        let waited = now.checked_duration_since(entry.first_reply?)?;
        if waited < patience.saturating_mul(2_u32.saturating_pow(entry.warnings)) {
            return None;
        }
        entry.warnings += 1;
        let late = list_of("rank", entry.ranks(false));
        let message = format!(
            "has waited {} for {late}; {} answered",
            verdict::roughly(waited),
            list_of("rank", entry.ranks(true))
        );
        let mut report = Report::new(ErrorKind::Timeout, format!("the call {message}")).in_group(&self.group);
        report.rank = entry.ranks(false).next();
        report.place = report.rank.and_then(|rank| self.places.get(rank).cloned());
        Some(report.in_function(&entry.submission.function).to_string())
    }

    /// Whether the call has left the queue.
    pub(super) fn poll_admitted(&mut self, key: Key, waker: &Waker) -> Poll<()> {
        let entry = &mut self.entries[key];
        match &mut entry.caller {
            Caller::Waiting(slot) if entry.stage == Stage::Queued => {
                *slot = Some(waker.clone());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        }
    }

    /// Takes the outcome, after which `key` is void.
    pub(super) fn poll_outcome(&mut self, key: Key, waker: &Waker) -> Poll<Outcome> {
        let entry = &mut self.entries[key];
        match std::mem::replace(&mut entry.caller, Caller::Gone) {
            Caller::Served(outcome, notice) => {
                notice.inspect(|notice| notice.mark_told());
                if entry.stage == Stage::Over {
                    self.entries.remove(key);
                }
                Poll::Ready(outcome)
            }
            Caller::Waiting(_) | Caller::Gone => {
                entry.caller = Caller::Waiting(Some(waker.clone()));
                Poll::Pending
            }
        }
    }

    /// The caller no longer wants the outcome, after which `key` is void.
    pub(super) fn abandon(&mut self, key: Key) {
        self.set_alarm(key, None);
        let entry = &mut self.entries[key];
        entry.caller = Caller::Gone;
        // A drop runs whether or not anyone waits for it.
        if entry.submission.purpose != Purpose::Destroy || entry.stage == Stage::Over {
            self.withdraw(key);
            self.admit();
        }
    }
}
