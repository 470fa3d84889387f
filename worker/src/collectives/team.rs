//! The members of a communicator, and the lockstep rounds from which every collective is made.

use std::cell::Cell;
use std::sync::Arc;

use rankwise_proto::error::{Error, ErrorKind, error, list_of};
use rankwise_proto::messages::call::CollectiveScope;
use rankwise_proto::messages::collective::{Collective, Signature, TREE_WIDTH};
use rankwise_proto::messages::peer::{Channel, CommunicatorId, Peer, Sequence};
use rankwise_proto::messages::span;
use rankwise_transport::payload::Payload;

use crate::peers::{Awaited, Fabric, Member};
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
    current: Cell<Option<Collective>>,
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
            own: self.sequence,
            from: self.member(position),
            channel,
            doing: self.current.get(),
            may_warn: true,
            limit: None,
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
    pub fn collect(&self, from: usize, signature: Signature) -> Result<Payload, Error> {
        self.current.update(|current| current.or(Some(Collective::unnumbered(signature))));
        let fabric = self.fabric_for(from)?;
        let awaited = Awaited {
            doing: Some(Collective::unnumbered(signature)),
            ..self.awaited(from, Channel::Direct(self.team.communicator_id))
        };
        match fabric.receive(&awaited)? {
            (Some(sent), payload) if sent == signature => Ok(payload),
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

    /// The first round of a collective: each rank tells every other what it is doing, along with `contribution(position)`.
    /// So all ranks reach the same conclusion, and a small collective needs no second round.
    pub fn agree<'b>(
        &self,
        signature: Signature,
        contribution: impl Fn(usize) -> &'b [u8],
    ) -> Result<Vec<Payload>, Error> {
        let mut contributions = vec![Payload::default(); self.size()];
        self.current.set(Some(Collective::unnumbered(signature)));
        let Some(fabric) = self.fabric.filter(|_| self.size() > 1) else { return Ok(contributions) };
        self.current.set(Some(Collective { signature, number: fabric.next_number(self.sequence) }));
        let channel = Channel::Collective(self.team.communicator_id);
        fabric.send(
            self.sequence,
            self.others().map(|to| (self.member(to), contribution(to))),
            channel,
            Some(signature),
        )?;
        let mut signatures = vec![Some(signature); self.size()];
        for from in (0..self.size()).filter(|&from| from != self.team.position) {
            // Of the ranks that are present, the lowest does the warning.
            let may_warn = self.team.position == usize::from(from == 0);
            (signatures[from], contributions[from]) =
                fabric.receive(&Awaited { may_warn, ..self.awaited(from, channel) })?;
            // A rank in NCCL tells only its parent in the tree. Where that is not always rank 0, nobody hears from all.
            if let Some(theirs) = signatures[from].filter(|theirs| theirs.on_device)
                && self.size() > TREE_WIDTH + 1
            {
                let own = self.member(self.team.position).peer.rank;
                let reason = format!("entered {theirs}, where rank {own} entered {signature}");
                return Err(fabric.blame(self.sequence, self.member(from).peer, &reason));
            }
        }
        if signatures.iter().all(|other| *other == Some(signature)) {
            Ok(contributions)
        } else {
            Err(self.dissent(fabric, &signatures))
        }
    }

    /// Blames the first rank that differs from the majority. A tie goes to the lower ranks.
    fn dissent(&self, fabric: &Fabric, signatures: &[Option<Signature>]) -> Error {
        let positions = |of: Option<Signature>| (0..signatures.len()).filter(move |&at| signatures[at] == of);
        let usual =
            signatures.iter().rev().copied().max_by_key(|&signature| positions(signature).count()).flatten();
        let odd = signatures.iter().position(|signature| *signature != usual).unwrap_or(0);
        let name = |signature: Option<Signature>| {
            signature.map_or("another collective".to_owned(), |signature| signature.to_string())
        };
        let number = self.current.get().map_or(0, |current| current.number);
        let others = match self.team.members {
            Members::Strided(..) => list_of("rank", positions(usual).map(|at| self.member(at).peer.rank)),
            Members::Listed(_) => "the others".to_owned(),
        };
        let reason = format!(
            "entered {} as collective {number}, where {others} entered {}",
            name(signatures[odd]),
            name(usual)
        );
        fabric.blame(self.sequence, self.member(odd).peer, &reason)
    }

    /// A later round: sends `contribution(position)` to every other rank, and gives what each sent.
    pub fn exchange<'b>(&self, contribution: impl Fn(usize) -> &'b [u8]) -> Result<Vec<Payload>, Error> {
        let mut contributions = vec![Payload::default(); self.size()];
        let Some(fabric) = self.fabric else { return Ok(contributions) };
        let channel = Channel::Collective(self.team.communicator_id);
        fabric.send(
            self.sequence,
            self.others().map(|to| (self.member(to), contribution(to))),
            channel,
            None,
        )?;
        for from in self.others() {
            contributions[from] = fabric.receive(&self.awaited(from, channel))?.1;
        }
        Ok(contributions)
    }
}
