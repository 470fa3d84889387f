//! What ranks say to each other.

use serde::{Deserialize, Serialize};

use super::call::RemoteRef;
use super::collective::Signature;
use super::directory::Listing;
use crate::address::LocalName;
use crate::ids::{CallId, ClientId, LaunchId, ObjectId, RemoteId};

/// Another rank's process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Peer {
    pub launch: LaunchId,
    pub rank: usize,
}

/// The collectives of one context. They pair only with those of the same context on other ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Sequence {
    Call(CallId),
    Object(ObjectId),
    /// The object's context within its `Drop`. Its other threads may have been stopped at any point of theirs.
    Drop(ObjectId),
}

impl Sequence {
    pub fn call(self) -> Option<CallId> {
        if let Self::Call(call) = self { Some(call) } else { None }
    }
}

/// Which of a context's communicators.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum CommunicatorId {
    Group,
    Axis(usize),
    Across,
}

/// Messages are taken in order within a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Channel {
    Collective(CommunicatorId),
    Direct(CommunicatorId),
    Meeting,
    /// For NCCL operations after the first of a batch. One serves all communicators, whose order is then checked too.
    Nccl,
}

/// Who is to blame for a sequence's failure. It is passed on unchanged, so that echoes name the first cause.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blame {
    pub group: String,
    pub rank: usize,
    pub reason: String,
    /// Whether the driver has declared that rank lost.
    pub is_loss: bool,
}

/// Opens a connection to a worker.
#[derive(Serialize, Deserialize)]
pub enum Greeting {
    /// This is the pair's connection.
    Connect(PeerProcess),
    /// Asks the higher rank to dial this listing.
    DialMe(Peer, Listing),
    /// Frames of [`WantedItems`] follow. Each is answered by a frame, in their order.
    Fetch,
    /// From the driver. The rank fetches the item at this position, answers with a `Result<(), Report>`, and
    /// keeps it until the connection ends.
    Prefetch(Box<RemoteRef>, usize),
    /// From the driver, for [`FromWorker::WantsGateway`](super::worker::FromWorker::WantsGateway).
    Gateway(ClientId),
}

/// Some items of a stored value, or all of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WantedItems {
    pub id: RemoteId,
    pub items: Option<std::ops::Range<usize>>,
    /// Whether the first of them will do, if they are a long `Vec` of numbers.
    pub takes_fewer: bool,
}

/// A peer, and the name that tells its process from an earlier one of a replica that was restarted.
pub type PeerProcess = (Peer, LocalName);

/// Why a rank is no longer in a sequence.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Absence {
    Returned,
    Failed,
    Because(Blame),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    Data {
        to: Sequence,
        channel: Channel,
        signature: Option<Signature>,
    },
    /// The sender's `own` waits for the receiver's `about`, and has had so many messages from it.
    Query {
        about: Sequence,
        own: Sequence,
        received: u64,
        blocked: Option<Blocked>,
    },
    /// The answer to a query. It follows all the data that its sender sent before.
    Answer {
        to: Sequence,
        about: Sequence,
        absence: Option<Absence>,
        /// Whether the sender waits in an NCCL operation itself.
        waits_in_nccl: bool,
        unread: Unread,
    },
    Offer {
        sequence: Sequence,
        is_first: bool,
    },
}

/// How far a rank is with what another has sent it by `send`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Unread {
    /// How many messages of any kind it has had from that rank.
    pub received: u64,
    /// What has arrived and is not taken, in bytes.
    pub size: u64,
    /// Whether it waits for some rank itself, which may be waiting for the sender.
    pub is_waiting: bool,
}

impl PeerMessage {
    /// Whether its reader comes for it, and asks to be notified before it sleeps. Any other message always notifies.
    pub fn is_polled_for(&self) -> bool {
        matches!(
            self,
            Self::Data { channel: Channel::Collective(_) | Channel::Direct(_) | Channel::Nccl, .. }
        )
    }
}

/// One wait of one rank. An earlier wait of the same rank proves nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WaitId {
    pub rank: Peer,
    pub serial: u64,
}

/// What a rank says when it waits on the thread that runs its functions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blocked {
    pub signature: Signature,
    /// Its own wait, and those of the higher ranks that it holds up.
    pub waits: Vec<WaitId>,
}
