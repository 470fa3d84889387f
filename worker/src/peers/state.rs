//! What has arrived from peers, and what this rank tells those who wait for it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use rankwise_proto::address::LocalName;
use rankwise_proto::ids::{CallId, MAX_IN_FLIGHT};
use rankwise_proto::messages::collective::{Collective, Signature};
use rankwise_proto::messages::directory::{Directory, Found};
use rankwise_proto::messages::peer::{
    Absence, Blame, Blocked, Channel, Peer, PeerMessage, Sequence, Unread, WaitId,
};
use rankwise_proto::messages::worker::{FromWorker, Identity};
use rankwise_proto::schema::Name;
use rankwise_transport::lane::{Frame, FrameStream, Lane, SpinPolicy};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::Task;

use super::agent_link::AgentLink;
use super::listings::Listings;
use crate::lost_nodes;

pub(super) enum PeerConnection {
    /// With what is to be sent once it is made.
    Connecting(Vec<Frame<PeerMessage>>),
    Lane(Box<Lane>),
    Stream(FrameStream<PeerMessage>),
    /// With what the peer did.
    Broken(String),
}

/// One sequence's dealings with one peer.
#[derive(Default)]
pub(super) struct Traffic {
    pub sent: u64,
    /// The peer's sequence that those went to.
    pub sent_to: Option<Sequence>,
    pub received: u64,
    pub mail: BTreeMap<Channel, VecDeque<(Option<Signature>, Payload)>>,
    /// The latest answer, and which of the peer's sequences it is about.
    pub answer: Option<(Sequence, Option<Absence>)>,
    /// What that answer said of this rank's `send`s.
    pub unread: Option<Unread>,
    /// How many bytes of those the peer may not have taken yet.
    pub size_sent: u64,
    /// How many bytes of the peer's `send`s are in `mail`.
    pub size_unread: u64,
    /// Whether the peer waited in an NCCL operation itself, when it gave that answer.
    pub waits_in_nccl: bool,
    /// The peer's latest word that it is blocked, with its count of messages, if nothing has come from it since.
    pub blocked: Option<(u64, Blocked)>,
}

#[derive(Default)]
pub(super) struct Progress {
    pub collectives: u64,
    pub blame: Option<Blame>,
    pub peers: BTreeMap<Peer, Traffic>,
}

impl Progress {
    pub fn traffic(&mut self, peer: Peer) -> &mut Traffic {
        self.peers.entry(peer).or_default()
    }
}

/// A thread that sleeps until a peer's message comes.
pub(super) struct Waiting {
    pub id: WaitId,
    pub own: Sequence,
    pub peer: Peer,
    pub collective: Option<Collective>,
    pub since: Instant,
}

pub(super) struct State {
    pub own: Peer,
    group: String,
    pub agent: AgentLink,
    /// The driver's latest word on each role, numbered so that a fresh one can be told from an old one.
    pub found: BTreeMap<Option<String>, (u64, Found)>,
    pub answers: u64,
    pub listings: Listings,
    pub connections: BTreeMap<Peer, PeerConnection>,
    pub tasks: BTreeMap<Peer, Task>,
    pub offers: BTreeMap<Peer, (Sequence, bool)>,
    pub halted: Option<bool>,
    /// The loss for which the process is being stopped.
    pub loss: Option<Blame>,
    /// The process that each connection leads to.
    pub met: BTreeMap<Peer, LocalName>,
    /// The latest of the requests.
    pub epoch: u64,
    pub begun: Option<CallId>,
    /// With each function's name and start, oldest first.
    pub running: Vec<(CallId, Name, Instant)>,
    pub waits: Vec<Waiting>,
    pub last_wait: u64,
    /// The group that each sequence waits for in `across`, and since when.
    pub meetings: BTreeMap<Sequence, (String, Instant)>,
    /// What each sequence waits for inside NCCL, and since when.
    pub nccl_waits: BTreeMap<Sequence, (String, Instant)>,
    pub spin_policy: SpinPolicy,
    /// The objects' sequences that are over.
    ended: BTreeSet<Sequence>,
    /// Whether no further call will begin here.
    pub has_left_calls: bool,
    pub sequences: BTreeMap<Sequence, Progress>,
    /// Of the sequences that did not just return. No rank is further behind than the calls in flight.
    absences: VecDeque<(Sequence, Absence)>,
}

impl State {
    pub fn new(Identity { group, position, .. }: &Identity) -> Self {
        Self {
            own: Peer { launch: group.launch, rank: position.rank },
            group: group.name.clone(),
            agent: AgentLink::default(),
            found: BTreeMap::new(),
            answers: 0,
            listings: Listings::new(group.launch),
            connections: BTreeMap::new(),
            tasks: BTreeMap::new(),
            offers: BTreeMap::new(),
            halted: None,
            loss: None,
            begun: None,
            met: BTreeMap::new(),
            epoch: 0,
            running: Vec::new(),
            waits: Vec::new(),
            last_wait: 0,
            meetings: BTreeMap::new(),
            nccl_waits: BTreeMap::new(),
            spin_policy: SpinPolicy::default(),
            ended: BTreeSet::new(),
            has_left_calls: false,
            sequences: BTreeMap::new(),
            absences: VecDeque::new(),
        }
    }

    pub fn tell_agent(&self, message: &FromWorker) {
        self.agent.send(message);
    }

    /// Keeps a directory, and forgets the processes that it replaces.
    pub fn adopt(&mut self, role: Option<String>, directory: &Directory) {
        for launch in self.listings.add(role, directory) {
            self.connections.retain(|peer, _| peer.launch != launch);
            self.tasks.retain(|peer, _| peer.launch != launch);
            self.met.retain(|peer, _| peer.launch != launch);
        }
        let is_replaced = |peer: &Peer, met: &mut LocalName| {
            let listing = directory.ranks.get(&peer.rank).filter(|_| peer.launch == directory.launch);
            listing.is_some_and(|listing| listing.address.local != *met)
        };
        for (peer, _) in self.met.extract_if(.., is_replaced) {
            self.connections.remove(&peer);
            self.tasks.remove(&peer);
        }
    }

    /// Lets broken connections be dialled again, since the peer may be alive. An object's sequence may have lost messages
    /// on one, and then it stays broken.
    pub fn forget_broken(&mut self) {
        let is_in_use = |peer: &Peer| {
            self.sequences
                .iter()
                .any(|(of, progress)| matches!(of, Sequence::Object(_)) && progress.peers.contains_key(peer))
        };
        for (peer, _) in self.connections.extract_if(.., |peer, connection| {
            matches!(connection, PeerConnection::Broken(_)) && !is_in_use(peer)
        }) {
            self.met.remove(&peer);
            self.tasks.remove(&peer);
        }
    }

    pub fn is_over(&self, sequence: Sequence) -> bool {
        match sequence {
            Sequence::Call(call) => {
                (Some(call) <= self.begun || self.has_left_calls)
                    && self.running.binary_search_by_key(&call, |(call, ..)| *call).is_err()
            }
            Sequence::Object(_) | Sequence::Drop(_) => self.ended.contains(&sequence),
        }
    }

    /// `None` once the sequence is over.
    pub fn progress(&mut self, sequence: Sequence) -> Option<&mut Progress> {
        (!self.is_over(sequence)).then(|| self.sequences.entry(sequence).or_default())
    }

    pub fn blame_on(&self, peer: Peer, reason: String) -> Blame {
        let group = self.listings.group_of(peer.launch).unwrap_or(&self.group);
        Blame { group: group.to_owned(), rank: peer.rank, reason, is_loss: false }
    }

    /// If the driver has declared the peer's node lost.
    pub fn loss_of(&self, peer: Peer) -> Option<Blame> {
        let listing = self.listings.get(peer)?;
        let why = lost_nodes::why_lost(listing.node_id)?;
        let reason = format!("was lost with node {}, whose agent {why}", listing.node);
        Some(Blame { is_loss: true, ..self.blame_on(peer, reason) })
    }

    pub fn record_blame(&mut self, sequence: Sequence, blame: Blame) -> Blame {
        match self.progress(sequence) {
            Some(progress) => progress.blame.get_or_insert(blame).clone(),
            None => blame,
        }
    }

    pub fn end(&mut self, sequence: Sequence, failed: bool) -> Option<Blame> {
        match sequence {
            Sequence::Call(call) => self.running.retain(|(other, ..)| *other != call),
            Sequence::Object(_) | Sequence::Drop(_) => {
                self.ended.insert(sequence);
            }
        }
        self.nccl_waits.remove(&sequence);
        let blame = self.sequences.remove(&sequence).and_then(|progress| progress.blame);
        self.absences.extend(
            blame
                .clone()
                .map(Absence::Because)
                .or(failed.then_some(Absence::Failed))
                .map(|absence| (sequence, absence)),
        );
        if self.absences.len() > MAX_IN_FLIGHT {
            self.absences.pop_front();
        }
        blame
    }

    pub fn write(&mut self, to: Peer, message: &PeerMessage, bytes: &[u8]) {
        match self.connections.get_mut(&to) {
            Some(PeerConnection::Lane(lane)) if message.is_polled_for() => {
                let _ = lane.send_slice(message, bytes);
            }
            _ => self.write_payload(to, message, &Payload::raw(bytes)),
        }
    }

    pub fn write_payload(&mut self, to: Peer, message: &PeerMessage, payload: &Payload) {
        match self.connections.get_mut(&to) {
            Some(PeerConnection::Lane(lane)) => {
                if lane.send(message, payload).is_ok() && !message.is_polled_for() {
                    lane.notifier().notify();
                }
            }
            Some(PeerConnection::Stream(stream)) => stream.send_now(message, payload),
            Some(PeerConnection::Connecting(backlog)) => {
                backlog.push(Frame { header: message.clone(), payload: payload.clone() })
            }
            Some(PeerConnection::Broken(_)) | None => {}
        }
    }

    pub fn deliver(&mut self, from: Peer, Frame { header, payload }: Frame<PeerMessage>) {
        match header {
            PeerMessage::Data { to, channel, signature } => {
                if let Some(traffic) = self.progress(to).map(|progress| progress.traffic(from)) {
                    traffic.received += 1;
                    traffic.blocked = None;
                    if let Channel::Direct(_) = channel {
                        traffic.size_unread += payload.size();
                    }
                    traffic.mail.entry(channel).or_default().push_back((signature, payload));
                }
            }
            PeerMessage::Query { about, own, received, blocked } => {
                let mut unread = Unread {
                    is_waiting: !self.waits.is_empty() || !self.meetings.is_empty(),
                    ..Unread::default()
                };
                let absence = match self.progress(about) {
                    Some(progress) => {
                        unread.received = progress.traffic(from).received;
                        unread.size = progress.traffic(from).size_unread;
                        // A query from another of the peer's threads says nothing of the one that is blocked.
                        if let Some(blocked) = blocked {
                            progress.traffic(from).blocked = Some((received, blocked));
                        }
                        progress.blame.clone().map(Absence::Because)
                    }
                    None => Some(
                        self.absences
                            .iter()
                            .rfind(|(of, _)| *of == about)
                            .map_or(Absence::Returned, |(_, why)| why.clone()),
                    ),
                };
                let waits_in_nccl = !self.nccl_waits.is_empty()
                    || self
                        .waits
                        .iter()
                        .filter_map(|wait| wait.collective)
                        .any(|one| one.signature.on_device);
                unread.is_waiting |= waits_in_nccl;
                self.write(
                    from,
                    &PeerMessage::Answer { to: own, about, absence, waits_in_nccl, unread },
                    &[],
                );
            }
            PeerMessage::Answer { to, about, absence, waits_in_nccl, unread } => {
                if let Some(progress) = self.progress(to) {
                    let traffic = progress.traffic(from);
                    traffic.answer = Some((about, absence));
                    traffic.waits_in_nccl = waits_in_nccl;
                    traffic.unread = Some(unread);
                }
            }
            PeerMessage::Offer { sequence, is_first } => {
                self.offers.insert(from, (sequence, is_first));
            }
        }
    }

    /// Takes in what has come from a peer, and moves its lane's backlog on.
    pub fn pump(&mut self, peer: Peer) {
        loop {
            let received = match self.connections.get_mut(&peer) {
                Some(PeerConnection::Lane(lane)) => {
                    lane.flush();
                    lane.receive()
                }
                Some(PeerConnection::Stream(stream)) => Ok(stream.receive()),
                _ => return,
            };
            match received {
                Ok(Some(frame)) => self.deliver(peer, frame),
                Ok(None) => return,
                Err(cause) => {
                    let reason = format!("sent something unreadable ({cause})");
                    self.connections.insert(peer, PeerConnection::Broken(reason));
                }
            }
        }
    }

    /// Pumps until the lane's notifier can be waited for. It is asked for only while a thread sleeps on this peer.
    pub fn settle(&mut self, peer: Peer) {
        let is_awaited = self.waits.iter().any(|wait| wait.peer == peer);
        loop {
            self.pump(peer);
            if !matches!(self.connections.get(&peer), Some(PeerConnection::Lane(lane)) if !lane.await_room() || (is_awaited && !lane.await_bytes()))
            {
                return;
            }
        }
    }
}

/// A peer, and the sequence in which it takes part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub peer: Peer,
    pub sequence: Sequence,
}
