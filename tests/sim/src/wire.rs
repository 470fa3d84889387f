//! What passes between the driver and a rank.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use rankwise_core::group::RankEvent;
use rankwise_proto::ids::{self, CallId, ClientId, ObjectId, RemoteId};
use rankwise_proto::messages::call::Signal;

/// Counts an episode's calls in the order in which they were made. Each chunk and each spawn is one.
pub type CallNumber = usize;

/// Counts an episode's processes in the order in which they were started.
pub type ProcessNumber = usize;

/// Clients below this are the processes of their numbers.
pub const FIRST_OUTSIDER: u64 = 1 << 20;

pub fn client_of(process: ProcessNumber) -> ClientId {
    ClientId(process as u64)
}

/// `None` for an outside program.
pub fn process_of(client: ClientId) -> Option<ProcessNumber> {
    (client.0 < FIRST_OUTSIDER).then_some(client.0 as usize)
}

/// A stretch of one snapshot's items. Unless it is sharded, each rank saves one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    pub snapshot: usize,
    pub first: usize,
    pub count: usize,
    pub is_stored: bool,
}

/// What a payload holds: enough to tell where it came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Value {
    #[default]
    Empty,
    Arguments {
        call: CallNumber,
        piece: usize,
    },
    State(State),
    Result {
        call: CallNumber,
        piece: usize,
        rank: usize,
    },
    Item {
        call: CallNumber,
        rank: usize,
        number: u64,
    },
}

#[derive(Clone, Default)]
pub struct Payload {
    pub value: Value,
    /// Tells a restore that the program has asked for from one of the core's own.
    pub restore: Option<CallNumber>,
    _counted: Option<Arc<()>>,
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}

/// Makes payloads, and knows how many of them and their clones still exist.
#[derive(Default)]
pub struct Payloads(Arc<()>);

impl Payloads {
    pub fn make(&self, value: Value) -> Payload {
        Payload { value, restore: None, _counted: Some(self.0.clone()) }
    }

    pub fn alive(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

/// How a function waits for the calls that it has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    Awaits,
    /// So that no other function of its rank runs meanwhile.
    Blocks,
    GivesUpAfter(Duration),
    Never,
}

/// The calls that a function makes to its own group.
#[derive(Clone, Copy, Debug)]
pub struct Nesting {
    /// Theirs. It is 1 if no rank has made the function's own call.
    pub depth: usize,
    pub count: usize,
    /// Each of its ranks makes them with a chance of one in so many.
    pub one_in: usize,
    /// Before which item of a stream. With 0, in the function itself.
    pub item: u64,
    pub waiting: Waiting,
    /// Whether the function fails if one of them does.
    pub passes_failure_on: bool,
}

/// What the user's code does with a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Behaviour {
    /// The longest that a rank works on it, or on one item.
    pub work: Duration,
    /// Whether its ranks make a collective, once or for each item.
    pub has_collective: bool,
    /// A rank that returns without entering it.
    pub skips_collective: Option<usize>,
    pub runs_until_cancelled: bool,
    /// The rank that fails, and at which item. With 0, that is before any.
    pub fails: Option<(usize, u64)>,
    /// How many items it yields, if it is a stream.
    pub items: Option<u64>,
    pub item_size: u64,
    /// A stored value that its arguments refer to, and its result too.
    pub reference: Option<RemoteId>,
    pub nesting: Option<Nesting>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Build(CallNumber),
    Rebuild,
    Restore,
    /// A restore that the program has asked for.
    GoBack(CallNumber),
    /// The snapshot that a resize takes.
    Carry,
    Function(CallNumber),
    Ping,
    Drop,
}

/// One rank's part of a call.
pub struct Request {
    pub id: CallId,
    pub object: ObjectId,
    pub work: Work,
    pub is_concurrent: bool,
    pub answer: bool,
    /// For [`Work::Carry`], the state to answer with.
    pub payload: Payload,
    pub world_size: usize,
    pub behaviour: Behaviour,
    /// The other processes that can be in a collective with this one.
    pub peers: Vec<ProcessNumber>,
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.id)
    }
}

#[derive(Debug)]
pub enum ToRank {
    Request(Box<Request>),
    Signal(CallId, Signal),
    Close,
}

#[derive(Debug)]
pub enum FromRank {
    Reply(CallId, RankEvent<Payload>),
    /// Stands for a reference inside a result.
    Returned(RemoteId),
    Released(RemoteId),
}

/// The call in which a rank has made another.
#[derive(Clone, Copy, Debug)]
pub struct Parent {
    pub id: CallId,
    pub object: ObjectId,
    pub work: Work,
    /// See [`Nesting::depth`].
    pub depth: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum ToGateway {
    /// What it calls is drawn when it arrives.
    Submit {
        number: ids::CallNumber,
        parent: Option<Parent>,
        reads_from: Duration,
    },
    Close {
        number: ids::CallNumber,
        is_read: bool,
    },
    /// The connection has ended.
    Gone,
}

/// How a client's call has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Done,
    Failed,
}
