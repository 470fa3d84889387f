//! How the ranks of an NCCL communicator agree on the CPU: tallies go up a tree, and a decision comes down.
//!
//! A round takes two messages for each rank. A rank watches only its neighbours in the tree, who pass blame on.

use std::sync::Arc;
use std::time::Duration;

use rankwise_proto::encoding::{decode_message, encode_message};
use rankwise_proto::error::Error;
use rankwise_proto::messages::collective::{Collective, Signature};
use rankwise_proto::messages::peer::{Channel, Sequence};
use rankwise_proto::messages::tally::{Decision, Dissent, Tally};
use rankwise_proto::rounds::{COMPARED_DIRECTLY, children, parent, tree_neighbours, warns_of};
use rankwise_transport::payload::Payload;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::communicator::UniqueId;
use crate::peers::{Awaited, Fabric, Member};

/// The ranks of one communicator, in one sequence.
#[derive(Clone)]
pub(super) struct Tree {
    pub fabric: Arc<Fabric>,
    pub sequence: Sequence,
    pub members: Arc<[Member]>,
    /// This rank's.
    pub position: usize,
}

/// One agreement.
pub(super) struct Round<'a> {
    pub channel: Channel,
    /// What this rank shows as its wait.
    pub doing: Collective,
    /// For a rank that has operations in NCCL meanwhile.
    pub limit: Option<Duration>,
    /// Of this rank alone.
    pub tally: Tally,
    /// The number of each operation in it.
    pub numbers: &'a [u64],
}

impl Tree {
    pub fn blame(&self, position: usize, reason: &str) -> Error {
        self.fabric.blame(self.sequence, self.members[position.min(self.members.len() - 1)].peer, reason)
    }

    pub fn blame_self(&self, reason: &str) -> Error {
        self.blame(self.position, reason)
    }

    fn awaited(&self, position: usize, channel: Channel, doing: Collective) -> Awaited {
        let may_warn = warns_of(self.position, position);
        Awaited {
            doing: Some(doing),
            may_warn,
            ..Awaited::new(self.sequence, self.members[position], channel)
        }
    }

    /// Fails if this rank or a neighbour has blamed a rank, or a neighbour is gone. It asks after them for the next time.
    pub fn check_neighbours(&self, doing: Collective) -> Result<(), Error> {
        self.fabric.check_own(self.sequence)?;
        for position in tree_neighbours(self.position, self.members.len()) {
            self.fabric.check(&self.awaited(position, Channel::Nccl, doing))?;
        }
        Ok(())
    }

    /// Gives all ranks one decision, or one verdict. The root calls `new_id` if they have no communicator in common.
    pub fn agree(
        &self,
        mut round: Round<'_>,
        new_id: impl FnOnce() -> Result<UniqueId, Error>,
    ) -> Result<Decision, Error> {
        let neighbours = tree_neighbours(self.position, self.members.len());
        self.fabric.look_up(self.sequence, neighbours.map(|position| self.members[position].peer))?;
        let children = children(self.position, self.members.len());
        for child in children.clone() {
            let theirs = match self.receive(child, &round)? {
                // Among more ranks, a collective on the host sends a tally too.
                (Some(signature), _) if !signature.on_device && self.members.len() <= COMPARED_DIRECTLY => {
                    Tally::on_host(child, signature)
                }
                (_, payload) => self.decode(child, &payload)?,
            };
            if round.channel == Channel::Nccl && theirs.communicator != round.tally.communicator {
                let reason = format!(
                    "is on another communicator than rank {}, which is in {}; \
                     all ranks must use theirs in one order",
                    self.members[self.position].peer.rank, round.doing
                );
                return Err(self.blame(child, &reason));
            }
            round.tally.merge(theirs);
        }
        let decision = match parent(self.position) {
            Some(parent) => {
                self.send([parent], &round, &round.tally)?;
                loop {
                    // A parent that is in a collective on the host has our tally too, and will find whom to blame.
                    if let (Some(Signature { on_device: true, .. }), payload) =
                        self.receive(parent, &round)?
                    {
                        break self.decode(parent, &payload)?;
                    }
                }
            }
            None => {
                if let Some(dissent) = round.tally.dissent() {
                    return Err(self.blame_for(&dissent, round.numbers));
                }
                let new_id = round.tally.communicator.is_none().then(new_id).transpose()?;
                Decision { agreed: round.tally.len(), new_id }
            }
        };
        if !children.is_empty() {
            self.send(children, &round, &decision)?;
        }
        Ok(decision)
    }

    fn blame_for(&self, dissent: &Dissent, numbers: &[u64]) -> Error {
        let number = numbers.get(dissent.operation).copied().unwrap_or_default();
        self.blame(dissent.rank, &dissent.difference.reason(number, self.members.len()))
    }

    fn send(
        &self,
        to: impl IntoIterator<Item = usize>,
        round: &Round<'_>,
        message: &impl Serialize,
    ) -> Result<(), Error> {
        let bytes = encode_message(message).map_err(|cause| self.blame_self(&cause.to_string()))?;
        let messages = to.into_iter().map(|position| (self.members[position], &bytes[..]));
        self.fabric.send(self.sequence, messages, round.channel, Some(round.doing.signature))
    }

    fn receive(&self, from: usize, round: &Round<'_>) -> Result<(Option<Signature>, Payload), Error> {
        self.fabric.receive(&Awaited { limit: round.limit, ..self.awaited(from, round.channel, round.doing) })
    }

    fn decode<T: DeserializeOwned>(&self, from: usize, payload: &Payload) -> Result<T, Error> {
        decode_message(payload.raw_bytes()).map_err(|_| {
            self.blame(from, "is in another collective; are two threads using one communicator?")
        })
    }
}
