//! The stream on which one group's calls cross to one other machine, whose agent feeds the lanes there.
//!
//! Each group has a stream of its own, so a large argument delays no heartbeat and no other group. In a large group, an
//! agent also forwards to other agents, on streams of the same kind.

use std::net::SocketAddr;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::call::{RemoteRef, Reply, Request, Signal};
use crate::ids::{CallId, LaunchId, NodeId};

/// One rank's part of a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub rank: usize,
    pub answer: bool,
    pub references: Vec<RemoteRef>,
    pub place: BundlePart,
}

/// A launch whose calls are to take this stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub launch: LaunchId,
    pub ranks: Vec<usize>,
    /// Its node, unless that is the one that is told.
    pub elsewhere: Option<(NodeId, SocketAddr)>,
}

/// From the driver. A bare number is a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Down {
    Attach(Attachment),
    /// Nothing more goes to its ranks, or is taken from them.
    Detach(LaunchId),
    /// With a bundle of the ranks' payloads. The request's `answer` and `references` are in each delivery.
    Call(Request, Vec<Delivery>),
    Signal(usize, CallId, Signal),
    Close(usize),
}

/// To the driver. A bare number is a rank.
#[derive(Debug, Serialize, Deserialize)]
pub enum Up {
    /// Answers [`Down::Attach`], with a refusal if there is one. It follows all replies of the ranks' earlier processes.
    Attached(LaunchId, Option<String>),
    /// With a bundle of their payloads.
    Replies(Vec<(usize, Reply, BundlePart)>),
    /// Answers [`Signal::Halt`], with the number of items that the stream has begun.
    Halted(usize, CallId, u64),
    /// What this rank has sent cannot be taken in, for this reason, and nothing more is.
    Damaged(LaunchId, usize, String),
    /// A rank has ended, so an agent that forwards is to hold back none of the replies before this.
    Flush,
    /// The stream to a node that the agent forwards to has ended, for this reason.
    Broken(NodeId, String),
}

/// Where one payload is in a bundle.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BundlePart {
    pub bytes: Range<usize>,
    pub blocks: Vec<usize>,
}
