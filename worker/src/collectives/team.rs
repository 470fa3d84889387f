//! The members of a communicator, and the messages between two of them.

use std::cell::Cell;
use std::sync::Arc;

use bytes::Bytes;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::call::CollectiveScope;
use rankwise_proto::messages::collective::{Collective, Signature};
use rankwise_proto::messages::peer::{Channel, CommunicatorId, Peer, Sequence};
use rankwise_proto::messages::span;
use rankwise_proto::rounds::SENT_DIRECTLY;

use crate::peers::{Awaited, Fabric, Member, QUERY_EVERY};
use crate::scope::CallScope;
use crate::timeline;

#[derive(Clone)]
pub(crate) enum Members {
    /// Of this group: the first, the distance between them, and their number.
    Strided(usize, usize, usize),
    Listed(Arc<[Member]>),
}

impl Members {
    pub fn len(&self) -> usize {
        match self {
            Self::Strided(.., len) => *len,
            Self::Listed(members) => members.len(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Team {
    pub communicator_id: CommunicatorId,
    pub members: Members,
    /// This rank's.
    pub position: usize,
}

impl Team {
    pub fn whole(scope: &CallScope) -> Self {
        Self {
            communicator_id: CommunicatorId::Group,
            members: Members::Strided(0, 1, scope.world_size()),
            position: scope.identity().position.rank,
        }
    }

    pub fn along_axis(scope: &CallScope, name: &str) -> Result<Self, Error> {
        let axis = scope.axis(name).map_err(|fault| error(ErrorKind::Config, fault))?;
        let rank = scope.identity().position.rank;
        Ok(Self {
            communicator_id: CommunicatorId::Axis(axis.index),
            members: Members::Strided(axis.origin(rank), axis.stride, axis.size),
            position: axis.coordinate(rank),
        })
    }
}

/// A team, in one collective.
pub(crate) struct Session<'a> {
    pub scope: &'a CallScope,
    pub team: &'a Team,
    pub sequence: Sequence,
    /// Absent in a solo context, whose teams have one member.
    pub fabric: Option<&'a Arc<Fabric>>,
    /// The collective, and its number in the sequence, once it is agreed on.
    pub(super) current: Cell<Option<Collective>>,
    /// Only if the timeline is on.
    start: Option<std::time::Instant>,
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(start) = self.start
            && let Some(Collective { signature, .. }) = self.current.get()
        {
            timeline::record(span::SpanKind::Collective, signature.to_string(), String::new(), start);
        }
    }
}

impl<'a> Session<'a> {
    pub fn new(scope: &'a CallScope, team: &'a Team) -> Result<Self, Error> {
        let session = Self {
            scope,
            team,
            sequence: scope.sequence(),
            fabric: scope.fabric(),
            current: Cell::new(None),
            start: timeline::is_on().then(std::time::Instant::now),
        };
        let is_reached = match (scope.collective_scope(), team.communicator_id) {
            (CollectiveScope::Replicas(replicas), CommunicatorId::Axis(axis)) => axis != replicas,
            (collective_scope, _) => collective_scope == CollectiveScope::All,
        };
        if !is_reached && session.size() > 1 {
            let fix = match scope.collective_scope() {
                CollectiveScope::Replicas(_) => "within a replica, use `.axis(…)` of another axis",
                _ => "remove `on_rank`, `skip_empty`, `execute` or `balance`",
            };
            let problem =
                format!("a collective needs all of its ranks, and this call runs on only some; {fix}");
            return Err(error(ErrorKind::Collective, problem));
        }
        Ok(session)
    }

    pub fn size(&self) -> usize {
        self.team.members.len()
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.team.position;
        let size = self.size();
        // Each rank starts with its neighbour, so that they do not all turn to rank 0 first.
        (1..size).map(move |step| (own + step) % size)
    }

    pub fn member(&self, position: usize) -> Member {
        match &self.team.members {
            Members::Strided(first, stride, _) => Member {
                peer: Peer { launch: self.scope.identity().group.launch, rank: first + position * stride },
                sequence: self.sequence,
            },
            Members::Listed(members) => members[position],
        }
    }

    pub fn check_member(&self, position: usize) -> Result<usize, Error> {
        let missing = || {
            error(
                ErrorKind::Argument,
                format!("there is no rank {position} among the {} of this communicator", self.size()),
            )
        };
        Some(position).filter(|position| *position < self.size()).ok_or_else(missing)
    }

    fn fabric_for(&self, position: usize) -> Result<&Arc<Fabric>, Error> {
        self.check_member(position)?;
        let lonely = || error(ErrorKind::Argument, "a rank cannot send to itself");
        self.fabric.filter(|_| position != self.team.position).ok_or_else(lonely)
    }

    pub fn awaited(&self, position: usize, channel: Channel) -> Awaited {
        Awaited {
            doing: self.current.get(),
            may_warn: true,
            // Where there are more ranks than cores, the asking of hundreds would hold up the few that they wait for.
            query_every: QUERY_EVERY * (1 + self.size() / 128).min(5) as u32,
            ..Awaited::new(self.sequence, self.member(position), channel)
        }
    }

    /// Sends to one rank, outside the order of collectives.
    pub fn post(&self, to: usize, signature: Signature, bytes: &[u8]) -> Result<(), Error> {
        self.current.update(|current| current.or(Some(Collective::unnumbered(signature))));
        let fabric = self.fabric_for(to)?;
        let channel = Channel::Direct(self.team.communicator_id);
        fabric.await_room(&self.awaited(to, channel), bytes.len() as u64)?;
        fabric.send(self.sequence, [(self.member(to), bytes)], channel, Some(signature))
    }

    /// Takes what [`Self::post`] sent.
    pub fn collect(&self, from: usize, signature: Signature) -> Result<Bytes, Error> {
        self.current.update(|current| current.or(Some(Collective::unnumbered(signature))));
        let fabric = self.fabric_for(from)?;
        let awaited = Awaited {
            doing: Some(Collective::unnumbered(signature)),
            ..self.awaited(from, Channel::Direct(self.team.communicator_id))
        };
        match fabric.receive(&awaited)? {
            (Some(sent), payload) if sent == signature => Ok(payload.into_raw()),
            (sent, _) => {
                let sent = sent.map_or("something else".to_owned(), |sent| sent.to_string());
                Err(fabric.blame(
                    self.sequence,
                    awaited.from.peer,
                    &format!("made a {sent}, where its peer made a {signature}"),
                ))
            }
        }
    }

    /// Saves a question to the driver for each of these.
    pub fn look_up(&self, positions: impl Iterator<Item = usize>) -> Result<(), Error> {
        let peers = positions.map(|position| self.member(position).peer);
        self.fabric.map_or(Ok(()), |fabric| fabric.look_up(self.sequence, peers))
    }

    pub(super) fn channel(&self) -> Channel {
        Channel::Collective(self.team.communicator_id)
    }

    /// Sends each its bytes, in a round after a collective's first.
    pub(super) fn send<'b>(
        &self,
        messages: impl IntoIterator<Item = (usize, &'b [u8])>,
    ) -> Result<(), Error> {
        let messages = messages.into_iter().map(|(to, bytes)| (self.member(to), bytes));
        self.fabric.map_or(Ok(()), |fabric| fabric.send(self.sequence, messages, self.channel(), None))
    }

    /// Takes what [`Self::send`] sent.
    pub(super) fn receive(&self, from: usize) -> Result<Bytes, Error> {
        let awaited =
            Awaited { is_imminent: self.size() <= SENT_DIRECTLY, ..self.awaited(from, self.channel()) };
        Ok(self.fabric_for(from)?.receive(&awaited)?.1.into_raw())
    }
}
