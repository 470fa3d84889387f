//! What a client and a job's gateway say to each other. A client is a worker that calls, or a program that has attached.
//!
//! These are the headers of frames, on a lane within a machine and on a stream between machines.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::call::{Export, RemoteRef};
use super::relay::BundlePart;
use crate::address::LocalName;
use crate::error::Report;
use crate::ids::{CallId, CallNumber, FunctionId, JobId, ObjectId, RemoteId};
use crate::mesh::Mesh;
use crate::schema::{FunctionSchema, Language, WorkerSchema};

/// What a handle travels as.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HandleId {
    pub job: JobId,
    pub object: ObjectId,
    /// The worker type's name.
    pub worker: String,
    /// The device group of its first role, and its size when this was written.
    pub group: String,
    pub world_size: usize,
}

/// A device group in which a spawn has objects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupShape {
    pub name: String,
    /// Those that the spawn plays there.
    pub roles: Vec<String>,
    pub world_size: usize,
    pub mesh: Mesh,
}

/// What a client needs to cut calls for one spawn.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub schema: Arc<WorkerSchema>,
    /// The first role's comes first.
    pub groups: Vec<GroupShape>,
}

impl Description {
    /// The group that runs a function. After `spawn_in`, the worker's one role has another name, and means the first.
    pub fn group_of(&self, function: &FunctionSchema) -> Option<&GroupShape> {
        let has_role = |group: &&GroupShape| {
            function.role.as_ref().is_some_and(|role| group.roles.iter().any(|own| own == role))
        };
        self.groups.iter().find(has_role).or(self.groups.first())
    }
}

/// Where a driver listens for the programs of one user that attach to `name`.
pub fn published_socket(user: u32, name: &str) -> LocalName {
    LocalName(format!("rankwise-published-{user}-{}", &blake3::hash(name.as_bytes()).to_hex()[..32]))
}

/// The driver's first message to a program that attaches.
#[derive(Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub handle: HandleId,
    /// The job's `liveness_timeout`.
    pub liveness: Duration,
}

/// One of several payloads in a frame.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Packed {
    pub place: BundlePart,
    /// Those of the frame's references that it has.
    pub references: Vec<RemoteId>,
}

/// How the payloads of a [`Submit`] go to the ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Layout {
    /// The only one goes to all.
    Same,
    /// There is one for each taker.
    Each,
    /// They are the parts of chunks, argument by argument. Each argument has so many: one for all chunks, or one for each.
    Chunks(Vec<usize>),
}

/// A call, whose arguments have been cut and encoded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submit {
    pub number: CallNumber,
    /// It has been described on this connection.
    pub object: ObjectId,
    pub function: FunctionId,
    pub on_rank: Option<usize>,
    pub timeout: Option<Duration>,
    pub wants_progress: bool,
    /// The worker's own call that has made it.
    pub parent: Option<CallId>,
    /// What will read the results.
    pub language: Language,
    pub layout: Layout,
    pub item_counts: Option<Vec<usize>>,
    /// Empty if the frame has one payload.
    pub payloads: Vec<Packed>,
    /// For the references in the arguments. Unless it is empty, [`FromGateway::Imported`] follows.
    pub exports: Vec<Export>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGateway {
    /// Asks for its [`Description`].
    Describe(Box<HandleId>),
    Submit(Submit),
    /// Asks for [`CallEvent::Admitted`].
    AwaitRoom(CallNumber),
    /// The reader has taken a stream's items of this cost.
    Credit(CallNumber, u64),
    /// Cancels a call. It also answers [`CallEvent::Failed`], and then says whether the program has read that.
    Close {
        number: CallNumber,
        is_read: bool,
    },
    /// A program is through with one reference. A worker says so on its own lane.
    Released(RemoteId),
    /// Answers [`FromGateway::Resizing`], after every call that was cut before it.
    Paused,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromGateway {
    Described(ObjectId, Box<Description>),
    /// Answers it for a spawn that is gone.
    NotDescribed(ObjectId, Box<Report>),
    /// Every description's sizes are out of date.
    Resizing,
    /// The gateway holds what this call's arguments refer to.
    Imported(CallNumber),
    /// With the references in the payload. Each must be answered by one release.
    Call(CallNumber, CallEvent, Vec<RemoteRef>),
    /// To a program that has attached, four times in each `liveness_timeout`.
    Heartbeat,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CallEvent {
    /// It has room in its group's window.
    Admitted,
    /// In items.
    Progress {
        done: usize,
        total: usize,
    },
    /// Its stream is open.
    Opened,
    /// The payload holds this rank's next item, which takes up so much of the stream's window.
    Item {
        rank: usize,
        cost: u64,
    },
    /// The call has ended. The payload holds the results of these ranks, packed as in [`Submit::payloads`].
    Done {
        ranks: Vec<usize>,
        packed: Vec<Packed>,
    },
    Failed(Box<Report>),
}
