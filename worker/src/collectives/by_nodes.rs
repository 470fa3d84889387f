//! A large all-reduce over nodes that each have the same number of ranks, in a row.
//!
//! Each of a node's ranks looks after one part of the data. It adds the node's values to the totals from the node before,
//! and passes those on. The last node's totals are the result, which goes back the same way. So the order is that of the
//! ranks, and a node sends at most twice the data's size, however many ranks it has.

use bytemuck::cast_slice;
use bytes::Bytes;
use rankwise_proto::element::{Element, ReduceOp};
use rankwise_proto::error::Error;
use rankwise_proto::fold::Stage;
use rankwise_proto::messages::collective::Signature;
use rankwise_proto::rounds::{SENT_DIRECTLY, ranks_per_node};

use super::parts::{copy_in, part, reduce};
use super::team::Session;

/// What a rank passes on at a time, in bytes. The nodes work on different pieces at once.
const SMALLEST_PIECE: usize = 256 << 10;
const LARGEST_PIECE: usize = 1 << 20;

pub(super) struct ByNodes<'a> {
    session: &'a Session<'a>,
    /// The ranks on each node.
    width: usize,
}

impl<'a> ByNodes<'a> {
    /// The collective's first round. Gives the layout if it pays for so many bytes, as all ranks decide alike.
    pub fn agree(
        session: &'a Session<'a>,
        signature: Signature,
        bytes: usize,
    ) -> Result<Option<Self>, Error> {
        // With fewer pieces than nodes, most of the nodes would be waiting at any time.
        if session.size() < 4 || bytes < session.size() * SMALLEST_PIECE {
            return session.agree(signature).map(|()| None);
        }
        let own = session.member(session.team.position).peer;
        session.look_up([session.team.position].into_iter())?;
        let node =
            session.fabric.and_then(|fabric| fabric.listing(own)).map_or(0, |(_, own)| own.node_id.1.0);
        let width = session.agree_with(signature, &node.to_le_bytes(), |nodes| {
            Ok(Vec::from_iter(ranks_per_node(nodes).and_then(|width| u8::try_from(width).ok())))
        })?;
        let pays = |width: &usize| (2..=SENT_DIRECTLY.min(session.size() / 2)).contains(width);
        Ok(width.first().copied().map(usize::from).filter(pays).map(|width| Self { session, width }))
    }

    fn position(&self) -> usize {
        self.session.team.position
    }

    /// This rank's place on its node, and so the part that it looks after.
    fn column(&self) -> usize {
        self.position() % self.width
    }

    /// The other ranks of this node: the column of each, and its position.
    fn beside(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (own, width, first) = (self.column(), self.width, self.position() - self.column());
        (1..width).map(move |step| (own + step) % width).map(move |column| (column, first + column))
    }

    fn before(&self) -> Option<usize> {
        self.position().checked_sub(self.width)
    }

    fn after(&self) -> Option<usize> {
        Some(self.position() + self.width).filter(|position| *position < self.session.size())
    }

    pub fn all_reduce<T: Element>(&self, data: &mut [T], op: ReduceOp) -> Result<(), Error> {
        let peers = self.beside().map(|(_, position)| position).chain(self.before()).chain(self.after());
        self.session.look_up(peers)?;
        // Four for each node, if the data is enough for that.
        let piece = (size_of_val(data) / self.session.size() / 4).clamp(SMALLEST_PIECE, LARGEST_PIECE);
        let mut blocks = Vec::from_iter(data.chunks_mut(self.width * (piece / size_of::<T>())));
        // How many blocks go on before the first can be back.
        let lag = 2 * ((self.session.size() - 1 - self.position()) / self.width);
        let mut totals = Vec::new();
        for step in 0..blocks.len() + lag {
            if let Some(block) = blocks.get_mut(step) {
                self.pass_totals_on(block, op, &mut totals)?;
            }
            if let Some(returning) = step.checked_sub(lag) {
                self.pass_result_back(blocks[returning])?;
            }
        }
        Ok(())
    }

    fn pass_totals_on<T: Element>(
        &self,
        block: &mut [T],
        op: ReduceOp,
        totals: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let (session, len) = (self.session, block.len());
        session.send(
            self.beside().map(|(column, to)| (to, cast_slice(&block[part(len, self.width, column)]))),
        )?;
        let mut contributions = vec![Bytes::new(); self.width];
        for (column, from) in self.beside() {
            contributions[column] = session.receive(from)?;
        }
        let before = self.before().map(|from| session.receive(from)).transpose()?;
        totals.clear();
        let after = self.after().is_some().then_some(&mut *totals);
        let stage = Stage { ranks: session.size(), before: before.as_deref(), after };
        reduce(&mut block[part(len, self.width, self.column())], (&contributions, self.column()), op, stage)?;
        session.send(self.after().map(|to| (to, &totals[..])))
    }

    fn pass_result_back<T: Element>(&self, block: &mut [T]) -> Result<(), Error> {
        let (session, len) = (self.session, block.len());
        let own = &mut block[part(len, self.width, self.column())];
        if let Some(from) = self.after() {
            copy_in(own, &session.receive(from)?)?;
        }
        let takers = self.before().into_iter().chain(self.beside().map(|(_, position)| position));
        session.send(takers.map(|to| (to, cast_slice(own))))?;
        self.beside().try_for_each(|(column, from)| {
            copy_in(&mut block[part(len, self.width, column)], &session.receive(from)?)
        })
    }
}
