//! What a rank says that it is doing. Every collective starts with the ranks comparing this.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::element::{Element, ElementKind, ReduceOp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Barrier,
    AllReduce(ReduceOp),
    Broadcast(usize),
    AllGather,
    ReduceScatter(ReduceOp),
    AllToAll,
    Transfer,
    /// Between two ranks that both wait, from the one at this position.
    TransferFrom(usize),
    BroadcastValue(usize),
    GatherValues,
    Across,
    /// NCCL operations that are launched as one, with how many are collectives and a checksum of those.
    Group {
        collectives: usize,
        checksum: u32,
    },
    /// The end of a batch of NCCL operations.
    Synchronize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub operation: Operation,
    pub elements: Option<(ElementKind, usize)>,
    pub on_device: bool,
    pub is_stream_ordered: bool,
}

/// A collective as one rank has entered it.
#[derive(Clone, Copy, Debug)]
pub struct Collective {
    pub signature: Signature,
    /// Its place in its sequence, from 1, or 0 for one outside the order.
    pub number: u64,
}

impl Collective {
    pub const SYNCHRONIZE: Self = Self::unnumbered(Signature {
        operation: Operation::Synchronize,
        elements: None,
        on_device: true,
        is_stream_ordered: false,
    });

    pub const fn unnumbered(signature: Signature) -> Self {
        Self { signature, number: 0 }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            0 => self.signature.fmt(f),
            number => write!(f, "collective {number}, {}", self.signature),
        }
    }
}

impl Operation {
    pub fn of<T: Element>(self, len: usize) -> Signature {
        Signature { elements: Some((T::KIND, len)), ..self.into() }
    }
}

impl From<Operation> for Signature {
    fn from(operation: Operation) -> Self {
        Self { operation, elements: None, on_device: false, is_stream_ordered: false }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_stream_ordered { "stream-ordered " } else { "" })?;
        f.write_str(if self.on_device { "NCCL " } else { "" })?;
        match self.operation {
            Operation::Barrier => f.write_str("barrier"),
            Operation::AllReduce(op) => write!(f, "all_reduce ({op:?})"),
            Operation::Broadcast(root) => write!(f, "broadcast (root {root})"),
            Operation::AllGather => f.write_str("all_gather"),
            Operation::ReduceScatter(op) => write!(f, "reduce_scatter ({op:?})"),
            Operation::AllToAll => f.write_str("all_to_all"),
            Operation::Transfer => f.write_str("send/recv"),
            Operation::TransferFrom(0) => f.write_str("send/recv (from the lower rank to the higher)"),
            Operation::TransferFrom(_) => f.write_str("send/recv (from the higher rank to the lower)"),
            Operation::BroadcastValue(root) => write!(f, "broadcast_value (root {root})"),
            Operation::GatherValues => f.write_str("all_gather_values"),
            Operation::Across => f.write_str("across"),
            Operation::Group { collectives: 0, .. } => f.write_str("group of sends and receives"),
            Operation::Group { collectives, checksum } => {
                write!(
                    f,
                    "group (collectives: {collectives}, checksum of their types and lengths: {checksum:08x})"
                )
            }
            Operation::Synchronize => f.write_str("synchronize (or the end of the call)"),
        }?;
        self.elements.map_or(Ok(()), |(kind, len)| write!(f, " of {len} {kind}"))
    }
}
