//! The first round of a collective, in which the ranks compare what they have entered. A small one needs no other.
//!
//! A few ranks each tell every other, which takes one message's time. More use the tree that NCCL's agreements use, and
//! its tallies, so that a rank in one kind of collective is blamed among ranks in the other.

use bytes::Bytes;
use rankwise_proto::encoding::{decode_message, encode_message};
use rankwise_proto::error::{Error, list_of};
use rankwise_proto::messages::collective::{Collective, Signature};
use rankwise_proto::messages::tally::{Contribution, Tally};
use rankwise_proto::rounds::{COMPARED_DIRECTLY, children, parent, tree_neighbours, warns_of};

use super::parts::out_of_step;
use super::team::{Members, Session};
use crate::peers::{Awaited, Fabric};

/// How many bytes the ranks may send up the tree, all together.
pub(super) const GATHERED_BY_TREE: usize = 1 << 20;

impl Session<'_> {
    pub(super) fn compares_directly(&self) -> bool {
        self.size() <= COMPARED_DIRECTLY
    }

    /// Gives the collective its number, and that.
    fn enter(&self, signature: Signature) -> u64 {
        let fabric = self.fabric.filter(|_| self.size() > 1);
        let number = fabric.map_or(0, |fabric| fabric.next_number(self.sequence));
        self.current.set(Some(Collective { signature, number }));
        number
    }

    /// With no data.
    pub(super) fn agree(&self, signature: Signature) -> Result<(), Error> {
        self.agree_with(signature, &[], |_| Ok(Vec::new())).map(drop)
    }

    /// Gives what `combine` makes of all ranks' `own`, in rank order. It may run on one rank for all.
    pub(super) fn agree_with(
        &self,
        signature: Signature,
        own: &[u8],
        combine: impl FnOnce(&[&[u8]]) -> Result<Vec<u8>, Error>,
    ) -> Result<Bytes, Error> {
        if !self.compares_directly() {
            return self.agree_by_tree(signature, own, combine);
        }
        let contributions = self.agree_directly(signature, |_| own)?;
        let mut all = Vec::from_iter(contributions.iter().map(|bytes| &bytes[..]));
        all[self.team.position] = own;
        combine(&all).map(Bytes::from)
    }

    /// Sends `contribution(position)` to every other rank, and gives what each sent. All reach the same conclusion.
    pub(super) fn agree_directly<'b>(
        &self,
        signature: Signature,
        contribution: impl Fn(usize) -> &'b [u8],
    ) -> Result<Vec<Bytes>, Error> {
        let mut contributions = vec![Bytes::new(); self.size()];
        self.enter(signature);
        let Some(fabric) = self.fabric else { return Ok(contributions) };
        let messages = self.others().map(|to| (self.member(to), contribution(to)));
        fabric.send(self.sequence, messages, self.channel(), Some(signature))?;
        let mut signatures = [Some(signature); COMPARED_DIRECTLY];
        for from in (0..self.size()).filter(|&from| from != self.team.position) {
            // Of the ranks that are present, the lowest does the warning.
            let may_warn = self.team.position == usize::from(from == 0);
            let (theirs, payload) =
                fabric.receive(&Awaited { may_warn, ..self.awaited(from, self.channel()) })?;
            (signatures[from], contributions[from]) = (theirs, payload.into_raw());
        }
        if signatures.iter().all(|other| *other == Some(signature)) {
            Ok(contributions)
        } else {
            Err(self.dissent(fabric, &signatures[..self.size()]))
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

    /// Tallies and data go up, and the root's result comes down. Its verdict reaches the others as they ask after it.
    fn agree_by_tree(
        &self,
        signature: Signature,
        own: &[u8],
        combine: impl FnOnce(&[&[u8]]) -> Result<Vec<u8>, Error>,
    ) -> Result<Bytes, Error> {
        let (position, size, number) = (self.team.position, self.size(), self.enter(signature));
        let fabric = self.fabric.expect("a rank with peers should have a fabric");
        let receive = |from| {
            fabric.receive(&Awaited {
                may_warn: warns_of(position, from),
                is_in_tree: true,
                ..self.awaited(from, self.channel())
            })
        };
        self.look_up(tree_neighbours(position, size))?;
        let mut tally = Tally::on_host(position, signature);
        if !own.is_empty() {
            tally.contributions.push(Contribution { position, bytes: own.to_vec() });
        }
        for child in children(position, size) {
            tally.merge(decode_message(receive(child)?.1.raw_bytes()).map_err(|_| out_of_step())?);
        }
        let result = if let Some(parent) = parent(position) {
            let tally = encode_message(&tally).map_err(|_| out_of_step())?;
            fabric.send(
                self.sequence,
                [(self.member(parent), &tally[..])],
                self.channel(),
                Some(signature),
            )?;
            receive(parent)?.1.into_raw()
        } else if let Some(dissent) = tally.dissent() {
            let odd = self.member(dissent.rank.min(size - 1)).peer;
            return Err(fabric.blame(self.sequence, odd, &dissent.difference.reason(number, size)));
        } else {
            let mut all = vec![&[][..]; size];
            for Contribution { position, bytes } in &tally.contributions {
                *all.get_mut(*position).ok_or_else(out_of_step)? = bytes;
            }
            combine(&all)?.into()
        };
        self.send(children(position, size).map(|child| (child, &result[..])))?;
        Ok(result)
    }
}
