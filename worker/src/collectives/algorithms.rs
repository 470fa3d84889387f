//! The collectives on numbers, as rounds in which every rank trades a piece with every other.
//!
//! Each rank reduces one part and hands it to all. Parts are always combined in rank order, so neither the size nor the
//! layout changes a bit of the result.

use std::ops::Range;

use bytemuck::cast_slice;
use bytes::Bytes;
use rankwise_proto::element::{Element, ReduceOp};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::fold::Stage;
use rankwise_proto::messages::collective::{Operation, Signature};

use super::agreement::GATHERED_BY_TREE;
use super::by_nodes::ByNodes;
use super::parts::{copy_in, part, reduce};
use super::team::Session;

/// Up to this many bytes in all, a few ranks just send everything to everyone, with the first round.
const SMALL: usize = 32 << 10;

/// Large enough to pay for a round trip, and small enough that a round stays in the cache.
const PIECE: usize = 1 << 20;

/// What all ranks' pieces of a round take together, among ranks that pass them on.
const PASSED_ON: usize = 4 << 20;

/// The rounds of one collective.
struct Rounds<'a> {
    session: &'a Session<'a>,
    /// Of a small collective, until its only round.
    signature: Option<Signature>,
    /// How many elements a rank sends to another in a round.
    piece: usize,
}

impl<'a> Rounds<'a> {
    /// For `len` elements to each rank. A small collective is one piece, and has not begun yet.
    fn begin<T: Element>(session: &'a Session<'a>, signature: Signature, len: usize) -> Result<Self, Error> {
        if session.compares_directly() && len * size_of::<T>() * session.size() <= SMALL {
            return Ok(Self { session, signature: Some(signature), piece: len.max(1) });
        }
        session.agree(signature).map(|()| Self::once_agreed::<T>(session))
    }

    fn once_agreed<T: Element>(session: &'a Session<'a>) -> Self {
        let bytes = if session.sends_directly() { PIECE } else { PASSED_ON / session.size() };
        Self { session, signature: None, piece: (bytes / size_of::<T>()).max(1) }
    }

    /// At least one, so that ranks compare their signatures even when there is no data.
    fn pieces(&self, len: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let piece = self.piece;
        (0..len.max(1)).step_by(piece).map(move |start| start..len.min(start + piece))
    }

    fn trade<'b, T: Element>(
        &mut self,
        contribution: impl Fn(usize) -> &'b [T],
    ) -> Result<Vec<Bytes>, Error> {
        match self.signature.take() {
            Some(signature) => self.session.agree_directly(signature, |to| cast_slice(contribution(to))),
            None => self.session.exchange(|to| cast_slice(contribution(to))),
        }
    }

    fn share<T: Element>(&mut self, own: &[T]) -> Result<Vec<Bytes>, Error> {
        if self.signature.is_some() { self.trade(|_| own) } else { self.session.share(cast_slice(own)) }
    }

    /// Gives every rank this rank's part of `block`, and fills in theirs.
    fn share_parts<T: Element>(&mut self, block: &mut [T]) -> Result<(), Error> {
        let (session, len) = (self.session, block.len());
        let contributions = self.share(&block[part(len, session.size(), session.team.position)])?;
        session
            .others()
            .try_for_each(|from| copy_in(&mut block[part(len, session.size(), from)], &contributions[from]))
    }
}

/// Combines what the others sent with this rank's own share, which is in `into`.
fn reduce_all<T: Element>(
    session: &Session<'_>,
    into: &mut [T],
    op: ReduceOp,
    contributions: &[impl AsRef<[u8]>],
) -> Result<(), Error> {
    reduce(into, (contributions, session.team.position), op, Stage::only(session.size()))
}

/// The length of each rank's part. Ranks compare first, so that one with another length is the one blamed.
fn even_part(session: &Session<'_>, signature: Signature, len: usize) -> Result<usize, Error> {
    if !len.is_multiple_of(session.size()) {
        session.agree(signature)?;
        return Err(error(
            ErrorKind::Argument,
            format!("{signature}: the length must divide by the {} ranks", session.size()),
        ));
    }
    Ok(len / session.size())
}

pub(super) fn all_reduce<T: Element>(
    session: &Session<'_>,
    data: &mut [T],
    op: ReduceOp,
) -> Result<(), Error> {
    let (signature, size) = (Operation::AllReduce(op).of::<T>(data.len()), session.size());
    if session.compares_directly() && size_of_val(data) * size <= SMALL {
        let contributions = session.agree_directly(signature, |_| cast_slice(data))?;
        return reduce_all(session, data, op, &contributions);
    }
    if !session.compares_directly() && size_of_val(data) * size <= GATHERED_BY_TREE {
        let result = session.agree_with(signature, cast_slice(data), |all| {
            let mut result = data.to_vec();
            reduce_all(session, &mut result, op, all).map(|()| cast_slice(&result).to_vec())
        })?;
        return copy_in(data, &result);
    }
    if let Some(by_nodes) = ByNodes::agree(session, signature, size_of_val(data))? {
        return by_nodes.all_reduce(data, op);
    }
    let mut rounds = Rounds::once_agreed::<T>(session);
    for block in data.chunks_mut(rounds.piece * size) {
        let len = block.len();
        let contributions = rounds.trade(|to| &block[part(len, size, to)])?;
        reduce_all(session, &mut block[part(len, size, session.team.position)], op, &contributions)?;
        drop(contributions);
        rounds.share_parts(block)?;
    }
    Ok(())
}

pub(super) fn broadcast<T: Element>(session: &Session<'_>, data: &mut [T], root: usize) -> Result<(), Error> {
    let (signature, size, own) =
        (Operation::Broadcast(root).of::<T>(data.len()), session.size(), session.team.position);
    if size_of_val(data) * if session.compares_directly() { size } else { 1 } <= SMALL {
        let of_root = |all: &[&[u8]]| Ok(all.get(root).copied().unwrap_or_default().to_vec());
        let result =
            session.agree_with(signature, if own == root { cast_slice(data) } else { &[] }, of_root)?;
        return session.check_member(root).and_then(|_| copy_in(data, &result));
    }
    let mut rounds = Rounds::begin::<T>(session, signature, data.len())?;
    session.check_member(root)?;
    // The root deals the parts out and the ranks pass them round, so that the root's link is no bottleneck.
    for block in data.chunks_mut(rounds.piece * size) {
        let len = block.len();
        let contributions = rounds.trade(|to| if own == root { &block[part(len, size, to)] } else { &[] })?;
        if own != root {
            copy_in(&mut block[part(len, size, own)], &contributions[root])?;
        }
        rounds.share_parts(block)?;
    }
    Ok(())
}

pub(super) fn reduce_scatter<T: Element>(
    session: &Session<'_>,
    data: &[T],
    op: ReduceOp,
) -> Result<Vec<T>, Error> {
    let signature = Operation::ReduceScatter(op).of::<T>(data.len());
    let len = even_part(session, signature, data.len())?;
    let mut rounds = Rounds::begin::<T>(session, signature, len)?;
    let mut result = data[session.team.position * len..][..len].to_vec();
    for range in rounds.pieces(len) {
        let contributions = rounds.trade(|to| &data[to * len..][range.clone()])?;
        reduce_all(session, &mut result[range], op, &contributions)?;
    }
    Ok(result)
}

/// All ranks' parts in rank order, which are as long as `own`. `round` gets one piece of each.
fn gather<T: Element>(
    session: &Session<'_>,
    signature: Signature,
    own: &[T],
    round: impl Fn(&mut Rounds<'_>, Range<usize>) -> Result<Vec<Bytes>, Error>,
) -> Result<Vec<T>, Error> {
    let len = own.len();
    let mut rounds = Rounds::begin::<T>(session, signature, len)?;
    let mut result = vec![T::zeroed(); len * session.size()];
    result[session.team.position * len..][..len].copy_from_slice(own);
    for range in rounds.pieces(len) {
        let contributions = round(&mut rounds, range.clone())?;
        session
            .others()
            .try_for_each(|from| copy_in(&mut result[from * len..][range.clone()], &contributions[from]))?;
    }
    Ok(result)
}

pub(super) fn all_gather<T: Element>(session: &Session<'_>, data: &[T]) -> Result<Vec<T>, Error> {
    let signature = Operation::AllGather.of::<T>(data.len());
    if !session.compares_directly() && size_of_val(data) * session.size() <= GATHERED_BY_TREE {
        let all = session.agree_with(signature, cast_slice(data), |all| Ok(all.concat()))?;
        let mut result = vec![T::zeroed(); data.len() * session.size()];
        return copy_in(&mut result, &all).map(|()| result);
    }
    gather(session, signature, data, |rounds, piece| rounds.share(&data[piece]))
}

pub(super) fn all_to_all<T: Element>(session: &Session<'_>, data: &[T]) -> Result<Vec<T>, Error> {
    let signature = Operation::AllToAll.of::<T>(data.len());
    let len = even_part(session, signature, data.len())?;
    let part_for = |to: usize| &data[to * len..][..len];
    gather(session, signature, part_for(session.team.position), |rounds, piece| {
        rounds.trade(|to| &part_for(to)[piece.clone()])
    })
}
