//! A call on a worker's lane, and what comes back.

use std::ffi::OsString;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::span::Span;
use crate::address::PeerAddress;
use crate::error::{ErrorKind, Report};
use crate::failure::Failure;
use crate::ids::{CallId, FunctionId, JobNode, ObjectId, RemoteId};
use crate::schema::{Language, WorkerSchema};
use crate::token::Token;

/// The header of a frame to a worker. The payload holds the arguments.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// Names the reply.
    pub call: CallId,
    /// The object to act on.
    pub object: ObjectId,
    /// What to do with it.
    pub action: Action,
    /// Whether the result is wanted. If not, the reply only says that the call is done.
    pub answer: bool,
    /// Which ranks get this call.
    pub collective_scope: CollectiveScope,
    /// The group's size that the call was cut for. Replicas may have come or gone since the rank started.
    pub world_size: usize,
    /// How often replicas have been restarted or added among the group's running ranks.
    pub epoch: u64,
    /// Absent for a call of the driver's own.
    pub client: Option<ClientNeeds>,
    /// For the references in the arguments. Each must be answered by one [`ReplyKind::Released`].
    pub references: Vec<RemoteRef>,
}

/// How a client wants its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientNeeds {
    /// What it is written in, and so how it has encoded the arguments.
    pub language: Language,
    /// Whether large results are to stay on the rank, until it fetches them.
    pub fetches_bulk: bool,
}

/// Which ranks get a call, and so which collectives it can make.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CollectiveScope {
    /// The whole group.
    All,
    /// All that have certain coordinates on the mesh axis with this index.
    Replicas(usize),
    /// Any others.
    Few,
}

/// What a request does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    /// Runs the constructor.
    Create {
        /// The type to build, which the rank must know by the same name and with the same functions.
        schema: Arc<WorkerSchema>,
        /// The roles that the object plays in this device group.
        roles: Vec<String>,
    },
    /// Runs a function to its end.
    Invoke(FunctionId),
    /// Starts a `concurrent` function.
    InvokeConcurrently(FunctionId),
    /// Drops the object, if it exists.
    Destroy,
    /// Runs the `#[snapshot]`. A rank whose answer is wanted writes its state, and answers with the file.
    Save {
        /// The file's path, up to the rank's number.
        #[serde(with = "crate::encoding::os_bytes")]
        prefix: OsString,
    },
    /// Runs the `#[restore]`, with states that are in files.
    Load,
    /// Reads the files that it is given, and answers with what is wrong with them.
    Verify,
    /// Only answers.
    Ping,
}

/// The header of a frame from a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply {
    /// What has happened.
    pub kind: ReplyKind,
    /// For the references in the payload.
    pub exports: Vec<Export>,
}

/// What a worker tells its caller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ReplyKind {
    /// The call has ended. The payload holds the result.
    Done(CallId),
    /// The call has ended with no result.
    Failed(CallId, Box<Failure>),
    /// The function has returned its stream.
    Opened(CallId),
    /// The payload holds the stream's next item.
    Item(CallId),
    /// The worker is through with one reference.
    Released(RemoteId),
    /// For the timeline file.
    Spans(Vec<Span>),
}

/// A stream stops producing while this much of its items' cost is unread.
pub const STREAM_WINDOW: u64 = 1 << 20;

/// What an item of `size` bytes counts for, so that from 2 to 1,024 fit the window.
pub fn item_cost(size: u64) -> u64 {
    size.clamp(STREAM_WINDOW / 1024, STREAM_WINDOW / 2)
}

/// From the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Signal {
    /// Goes ahead of a stream's request, and takes away the credit of the slot's last stream.
    Open,
    /// Nobody waits for the result.
    Cancel,
    /// The reader has taken items of this cost.
    Credit(u64),
    /// Cancels a stream, which begins no further item until it is told where to stop.
    Halt,
    /// A halted stream is to end after so many items.
    StopAt(u64),
}

/// The rank that has a value, and how to reach it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Owner {
    /// Its device group.
    pub group: String,
    /// Its number there.
    pub rank: usize,
    /// Where it listens.
    pub address: PeerAddress,
    pub node: JobNode,
    /// Its node's address.
    pub ip: IpAddr,
    /// The job's.
    pub token: Token,
    /// How long its node may be silent.
    pub liveness: Duration,
}

impl Owner {
    /// For a value that cannot be had any more.
    pub fn loss(&self, cause: impl fmt::Display) -> Report {
        let Self { group, rank, .. } = self;
        Report::new(
            ErrorKind::WorkerLost,
            format!(
                "a `Remote` is gone with its owner, rank {rank} of group `{group}`, {cause}; compute it again"
            ),
        )
    }
}

/// A reference, from the driver to a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RemoteRef {
    /// The value.
    pub id: RemoteId,
    /// Where it is.
    pub owner: Owner,
}

impl RemoteRef {
    /// No less than it takes in a header.
    pub fn encoded_size(&self) -> u64 {
        256 + self.owner.group.len() as u64
    }
}

/// The most that a frame's header may take. Only its references come near that, so their sender checks.
pub const MAX_HEADER: u64 = 1 << 30;

/// What the references in one header may take.
pub const MAX_REFERENCES_SIZE: u64 = MAX_HEADER - (64 << 20);

/// No less than an [`Export`] takes in a header.
pub const EXPORT_SIZE: u64 = 96;

/// A reference, from a worker to the driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Export {
    /// To a value of its own, which it keeps until it is told to free it.
    Own(RemoteId, PeerAddress),
    /// One that it has a reference to.
    Lent(RemoteId),
}
