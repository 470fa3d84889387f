//! What a rank's threads share of its peers.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use rankwise_proto::address::PeerAddress;
use rankwise_proto::error::{Error, ErrorKind, Report};
use rankwise_proto::failure::Failure;
use rankwise_proto::ids::{CallId, JobNode};
use rankwise_proto::messages::directory::{Found, Listing};
use rankwise_proto::messages::peer::{Blame, Peer, Sequence};
use rankwise_proto::messages::span::Span;
use rankwise_proto::messages::worker::{Activity, CallWait, FromWorker, Identity, Wait};
use rankwise_proto::schema::Name;
use rankwise_transport::link::Sender;

use super::state::{PeerConnection, State, Waiting};

pub(crate) struct Fabric {
    pub(super) identity: Identity,
    /// The one that runs the functions.
    pub(super) main_thread: std::thread::ThreadId,
    pub(super) state: Mutex<State>,
    pub(super) changed: Condvar,
    /// Set once this rank listens for its peers.
    address: std::sync::OnceLock<PeerAddress>,
}

impl Fabric {
    pub fn new(identity: Identity) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State::new(&identity)),
            identity,
            main_thread: std::thread::current().id(),
            changed: Condvar::new(),
            address: std::sync::OnceLock::new(),
        })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Where this rank listens. It waits for that to be known.
    pub fn address(&self) -> &PeerAddress {
        self.address.wait()
    }

    pub fn set_address(&self, address: PeerAddress) {
        self.address.get_or_init(|| address);
    }

    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_all();
        result
    }

    pub fn attach(&self, agent: Sender<FromWorker>) {
        self.change(|state| state.agent.attach(agent));
    }

    pub fn learn(&self, role: Option<String>, found: Found) {
        self.change(|state| {
            if let Found::Running(directory) = &found {
                state.adopt(role.clone(), directory);
            }
            state.answers += 1;
            state.found.insert(role, (state.answers, found));
        });
    }

    /// The process is stopping. Objects' own sequences fail, and with `calls_too` all do.
    pub fn halt(&self, calls_too: bool) {
        self.change(|state| state.halted = Some(calls_too || state.halted == Some(true)));
    }

    /// The process is about to be stopped because this rank of its group was lost, which is then the one to blame.
    pub fn note_loss(&self, rank: usize, reason: String) {
        self.change(|state| {
            state.loss.get_or_insert(Blame {
                group: self.identity.group.name.clone(),
                rank,
                reason,
                is_loss: true,
            });
        });
    }

    /// Lets go of what is queued for that node's ranks, and wakes whoever waits for one.
    pub fn lose_node(&self, node: JobNode, why: &str) {
        self.change(|state| {
            let is_there =
                |peer: &Peer| state.listings.get(*peer).is_some_and(|listing| listing.node_id == node);
            for peer in Vec::from_iter(state.connections.keys().copied().filter(is_there)) {
                state.tasks.remove(&peer);
                state
                    .connections
                    .insert(peer, PeerConnection::Broken(format!("was on a node whose agent {why}")));
            }
        });
    }

    /// Fails the rest of a sequence that still waits in `across`.
    pub fn abort(&self, sequence: Sequence, blame: Blame) {
        self.change(|state| {
            if state.meetings.contains_key(&sequence) {
                state.record_blame(sequence, blame);
            }
        });
    }

    /// Sets or clears the group that `own` waits for in `across`, and since when. The driver hears of each wait.
    pub fn show_meeting(&self, own: Sequence, wait: Option<(String, Instant)>) {
        let mut state = self.state.lock();
        match wait {
            Some(wait) => {
                let is_new = !state.meetings.contains_key(&own);
                state.tell_agent(&FromWorker::Meeting { sequence: own, group: wait.0.clone(), is_new });
                state.meetings.insert(own, wait)
            }
            None => state.meetings.remove(&own),
        };
    }

    /// The lane is closed, so peers must not wait for calls that were still in it. Returns once the process is being
    /// stopped: a rank that left by itself would be blamed for whatever closed its lane.
    pub fn leave_calls(&self) {
        let mut state = self.state.lock();
        state.has_left_calls = true;
        self.changed.wait_while(&mut state, |state| state.halted.is_none());
    }

    /// Calls begin in order, so every earlier one has begun here or will never run.
    pub fn begin(&self, call: CallId, name: Name, epoch: u64, now: Instant) {
        let mut state = self.state.lock();
        if state.epoch != epoch {
            state.listings.mark_stale(|launch| launch == self.identity.group.launch);
        }
        state.begun = Some(call);
        state.epoch = epoch;
        if state.running.is_empty() {
            state.forget_broken();
        }
        state.running.push((call, name, now));
    }

    /// Tells the agent what this rank is doing.
    pub fn tell_activity(&self, call_waits: Vec<CallWait>, recent: Vec<Span>) {
        let state = self.state.lock();
        let functions =
            state.running.iter().map(|(_, name, since)| (name.to_string(), since.elapsed())).collect();
        let wait = state.waits.first().map(|Waiting { own, peer, collective, since, .. }| {
            let Blame { group, rank, .. } = state.blame_on(*peer, String::new());
            Wait {
                waiter: own.call(),
                collective: collective.map_or("a collective".to_owned(), |one| one.to_string()),
                peer: (group, rank),
                length: since.elapsed(),
                is_inside_nccl: false,
                is_meeting: false,
            }
        });
        let nccl_wait = state.nccl_waits.iter().next().map(|(own, (collective, since))| Wait {
            waiter: own.call(),
            collective: collective.clone(),
            peer: (self.identity.group.name.clone(), state.own.rank),
            length: since.elapsed(),
            is_inside_nccl: true,
            is_meeting: false,
        });
        let meeting = state.meetings.iter().next().map(|(own, (group, since))| Wait {
            waiter: own.call(),
            collective: "`across`".to_owned(),
            peer: (group.clone(), 0),
            length: since.elapsed(),
            is_inside_nccl: false,
            is_meeting: true,
        });
        let wait = nccl_wait.or(meeting).or(wait);
        state.tell_agent(&FromWorker::Activity(Activity { functions, wait, call_waits, recent }));
    }

    /// Sets or clears what `own` waits for inside NCCL, and since when. Its end clears it too.
    pub fn show_nccl_wait(&self, own: Sequence, wait: Option<(String, Instant)>) {
        let mut state = self.state.lock();
        match wait.filter(|_| !state.is_over(own)) {
            Some(wait) => state.nccl_waits.insert(own, wait),
            None => state.nccl_waits.remove(&own),
        };
    }

    /// The number of the latest collective, or 0.
    pub fn last_number(&self, own: Sequence) -> u64 {
        self.state.lock().sequences.get(&own).map_or(0, |progress| progress.collectives)
    }

    pub fn has_collectives(&self, own: Sequence) -> bool {
        self.last_number(own) > 0
    }

    /// Ends a sequence. If its function failed after a collective did, that blame is the better report.
    pub fn end(&self, sequence: Sequence, failure: Option<&mut Failure>) {
        let blame = self.change(|state| state.end(sequence, failure.is_some()));
        if let Some(failure) = failure
            && let Some(blame) = blame
        {
            *failure = Failure::passed_on(self.report(&blame).into());
        }
    }

    pub(super) fn report(&self, Blame { group, rank, reason, is_loss }: &Blame) -> Report {
        // The driver fails the calls of a group that has lost a rank, and knows better whether they run again.
        let is_lost_elsewhere = *is_loss && *group != self.identity.group.name;
        let kind = if is_lost_elsewhere { ErrorKind::WorkerLost } else { ErrorKind::Collective };
        Report::new(kind, reason).in_group(group).on_rank(*rank)
    }

    /// Fails the rest of `own`. An earlier blame stands.
    pub fn blame(&self, own: Sequence, peer: Peer, reason: &str) -> Error {
        let blame = self.change(|state| state.record_blame(own, state.blame_on(peer, reason.to_owned())));
        self.report(&blame).into()
    }

    pub fn warn(&self, text: String) {
        self.tell_agent(&FromWorker::Warning(text));
    }

    pub fn tell_agent(&self, message: &FromWorker) {
        self.state.lock().tell_agent(message);
    }

    /// Counts a collective, from 1.
    pub fn next_number(&self, own: Sequence) -> u64 {
        self.state.lock().progress(own).map_or(0, |progress| {
            progress.collectives += 1;
            progress.collectives
        })
    }

    /// Whether the peer's group has been started again since.
    pub fn is_outdated(&self, peer: Peer) -> bool {
        let state = self.state.lock();
        peer.launch != state.own.launch && state.listings.group_of(peer.launch).is_none()
    }

    /// A peer's entry and its group's name, once it has been looked up.
    pub fn listing(&self, peer: Peer) -> Option<(String, Listing)> {
        let listings = &self.state.lock().listings;
        Some((listings.group_of(peer.launch)?.to_owned(), listings.get(peer)?.clone()))
    }
}
