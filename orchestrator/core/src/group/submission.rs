//! A call as its caller gives it, and the outcome that it gets back.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rankwise_proto::error::Report;
use rankwise_proto::ids::{ClientCall, ClientId, FunctionId, ObjectId};
use rankwise_proto::mesh::Axis;
use rankwise_proto::messages::call::{Action, ClientNeeds, CollectiveScope};
use rankwise_proto::schema::Name;

/// One for each rank of a call. A call to one rank allocates nothing for it.
pub type PerRank<T> = smallvec::SmallVec<[T; 1]>;

/// A stream's items, each with its rank.
pub type Items<P> = VecDeque<(usize, P)>;

/// Names a call to its caller, until that takes the outcome or abandons the call. Keys are small, and are reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallKey(pub(super) usize);

impl CallKey {
    pub fn index(self) -> usize {
        self.0
    }
}

/// What one rank gets of a call.
#[derive(Clone, Debug)]
pub struct Part<P> {
    pub rank: usize,
    pub payload: P,
    /// Whether this rank's result is wanted.
    pub answer: bool,
}

impl<P: Clone> Part<P> {
    /// The same payload for each of `ranks`.
    pub fn for_ranks(ranks: impl Iterator<Item = usize>, payload: &P, answer: bool) -> PerRank<Self> {
        ranks.map(|rank| Self { rank, payload: payload.clone(), answer }).collect()
    }
}

/// What a call is for, which decides what the loss of a rank does to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallKind {
    /// Runs at most once.
    Once,
    /// Runs again after a restart.
    Retry,
    /// Builds an object for the first time.
    Build,
    /// Builds or restores an object during a restart, ahead of the queue.
    Rebuild,
    /// Drops an object, which a lost process has done anyway.
    Destroy,
}

/// Who has made a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Issuer {
    #[default]
    Driver,
    /// An `on_restart` hook of this object.
    Hook(ObjectId),
    /// A worker, or a program that has attached.
    Client(ClientCall, ClientNeeds),
}

impl Issuer {
    /// `None` within the driver.
    #[inline]
    pub fn client(self) -> Option<ClientId> {
        if let Self::Client(ClientCall(client, _), _) = self { Some(client) } else { None }
    }

    #[inline]
    pub fn needs(self) -> Option<ClientNeeds> {
        if let Self::Client(_, needs) = self { Some(needs) } else { None }
    }
}

/// A call's timeout, and when that runs out.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    pub timeout: Duration,
    pub at: Instant,
}

impl Deadline {
    /// `None` for a timeout beyond the end of the clock.
    pub fn after(timeout: Duration, now: Instant) -> Option<Self> {
        now.checked_add(timeout).map(|at| Self { timeout, at })
    }
}

/// How a call shares the ranks with others. The default is an exclusive call, to the ranks of its parts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scheduling {
    /// How many such calls a rank may run at once.
    pub concurrent: Option<usize>,
    pub is_stream: bool,
    /// The parts may move along this axis, to the least busy replica.
    pub any: Option<Axis>,
    /// That axis is the outermost, and the one that grows with the group, so that the call suits any size.
    pub suits_any_size: bool,
    /// An `on_restart` hook has made it, or a call that such a hook has made. It goes first, and ranks take it before they serve.
    pub is_from_hook: bool,
}

/// Calls of one class leave the queue in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum QueueClass {
    Rebuild,
    Hook,
    Exclusive,
    /// Of one function, by its id.
    Concurrent(ObjectId, u16),
}

#[derive(Clone, Debug)]
pub struct Submission<P> {
    pub object: ObjectId,
    pub action: Action,
    /// For reports.
    pub function: Name,
    pub kind: CallKind,
    /// In rank order.
    pub parts: PerRank<Part<P>>,
    /// The group's size that it was cut for.
    pub world_size: usize,
    /// The bytes of its arguments, with what ranks share counted once.
    pub size: u64,
    pub scope: CollectiveScope,
    pub scheduling: Scheduling,
    pub deadline: Option<Deadline>,
    /// How many losses the whole job had seen when it was made, if it is a user's.
    pub job_losses: Option<u64>,
    pub issuer: Issuer,
}

/// Makes the chunk at a position of a balanced call. It is called once for each, in order, under the group's lock.
pub type MakeChunk<P> = Box<dyn FnMut(usize) -> Submission<P> + Send>;

impl<P> Submission<P> {
    /// An exclusive call to the whole group, with no timeout, that takes no room in the window.
    pub fn plain(
        object: ObjectId,
        action: Action,
        function: Name,
        kind: CallKind,
        parts: PerRank<Part<P>>,
        world_size: usize,
    ) -> Self {
        Self {
            object,
            action,
            function,
            kind,
            parts,
            world_size,
            size: 0,
            scope: CollectiveScope::All,
            scheduling: Scheduling::default(),
            deadline: None,
            job_losses: None,
            issuer: Issuer::Driver,
        }
    }

    /// The queue that it waits in.
    pub(super) fn queue(&self) -> QueueClass {
        if self.scheduling.is_from_hook { QueueClass::Hook } else { self.class() }
    }

    /// What it counts as on its ranks.
    pub(super) fn class(&self) -> QueueClass {
        match self.action {
            _ if self.kind == CallKind::Rebuild => QueueClass::Rebuild,
            Action::InvokeConcurrently(FunctionId(function)) => QueueClass::Concurrent(self.object, function),
            _ => QueueClass::Exclusive,
        }
    }

    /// What it takes of the window once it is sent. Concurrent calls are bounded by their limit instead, and may run
    /// for ever. One that needs an idle rank is bounded by that.
    pub(super) fn size_in_flight(&self) -> u64 {
        if self.scheduling.concurrent.is_some() || self.scheduling.any.is_some() { 0 } else { self.size }
    }

    /// Whether it may run until it is cancelled, so that stopping its object must do that.
    pub(super) fn is_open_ended(&self) -> bool {
        self.scheduling.is_stream || self.scheduling.concurrent.is_some()
    }
}

impl<P: Clone> Submission<P> {
    /// Makes a call that any replica may take one for a group of this size.
    #[inline]
    pub(super) fn fit_choice(&mut self, world_size: usize) {
        let (true, Some(axis)) = (self.scheduling.suits_any_size, &mut self.scheduling.any) else { return };
        if self.world_size == world_size {
            return;
        }
        self.world_size = world_size;
        axis.size = world_size / axis.stride;
        for part in &mut self.parts {
            part.rank %= axis.stride;
        }
        if self.scope == CollectiveScope::All {
            self.scope = if axis.stride > 1 { CollectiveScope::Replicas(0) } else { CollectiveScope::Few };
        }
    }

    /// Makes a call that has not been sent one for a group of this size. Returns false if it would have to be cut again.
    pub(super) fn fit(&mut self, world_size: usize) -> bool {
        self.fit_choice(world_size);
        if matches!(self.action, Action::Create { .. } | Action::Destroy | Action::Ping) {
            self.parts = Part::for_ranks(0..world_size, &self.parts[0].payload, false);
            self.world_size = world_size;
        }
        self.world_size == world_size
    }
}

/// A call that succeeded.
#[derive(Debug)]
pub struct Completed<P> {
    /// Of the ranks whose results were wanted, in rank order.
    pub results: PerRank<(usize, P)>,
    /// The call's place in the group's order.
    pub(super) sequence: u64,
    /// How many losses the group had seen when the call was sent.
    pub(super) losses: u64,
}

pub type Outcome<P> = Result<Completed<P>, Box<Report>>;
