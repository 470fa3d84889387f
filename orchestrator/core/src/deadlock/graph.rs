//! Which events of a job must come before which.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_proto::ids::{CallId, ClientCall, ObjectId};
use rankwise_proto::messages::worker::{Activity, Wait};
use rankwise_proto::schema::Name;

/// A shorter wait is left out. Its end may be on its way, and a caller that gives up soon is in no circle.
const LEAST_WAIT: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GroupKey(pub(super) usize);

pub(crate) type VertexId = usize;

/// A bare `u64` is a call's place in its group's order, and a `usize` a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    Sent(GroupKey, u64),
    /// On all its ranks.
    Ended(GroupKey, u64),
    EndedOn(GroupKey, usize, CallId),
    /// The exclusive function that the rank runs has ended.
    CurrentEnded(GroupKey, usize),
    /// No function blocks the thread that the rank's concurrent ones share.
    Unblocked(GroupKey, usize),
    /// Its restart is over.
    Serving(GroupKey),
    /// All chunks of it have ended.
    Answered(ClientCall),
    HookEnded(ObjectId),
}

/// What an event is of, for those that a report names.
#[derive(Clone, Debug)]
pub(crate) enum Subject {
    Function {
        group: GroupKey,
        rank: usize,
        function: Name,
        is_from_hook: bool,
    },
    /// The same, as it keeps the rank's other functions from running.
    Blocker(VertexId),
    Queued(GroupKey, Name),
    Hook(GroupKey),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    /// The order of calls, or the room for them.
    Order,
    /// It has made that call. A circle is broken at such an edge.
    Call,
    Collective,
}

#[derive(Default)]
pub(super) struct Vertex {
    pub event: Option<Event>,
    pub subject: Option<Subject>,
    pub needs: Vec<(VertexId, Reason)>,
    /// Whether one of `needs` suffices.
    pub needs_any: bool,
    /// For how long a client has waited for it.
    pub awaited: Option<Duration>,
}

/// Add the groups first, and then the ranks. What is not added is taken to go on by itself.
#[derive(Default)]
pub struct WaitGraph {
    pub(super) groups: Vec<String>,
    pub(super) vertices: Vec<Vertex>,
    by_event: BTreeMap<Event, VertexId>,
}

impl WaitGraph {
    pub(crate) fn group(&mut self, name: &str) -> GroupKey {
        GroupKey(self.groups.iter().position(|known| known == name).unwrap_or_else(|| {
            self.groups.push(name.to_owned());
            self.groups.len() - 1
        }))
    }

    pub(crate) fn vertex(&mut self, event: Event) -> VertexId {
        *self.by_event.entry(event).or_insert_with(|| {
            self.vertices.push(Vertex { event: Some(event), ..Vertex::default() });
            self.vertices.len() - 1
        })
    }

    pub(crate) fn name(&mut self, event: Event, subject: Subject) -> VertexId {
        let vertex = self.vertex(event);
        self.vertices[vertex].subject = Some(subject);
        vertex
    }

    pub(crate) fn needs(&mut self, vertex: VertexId, needed: impl IntoIterator<Item = VertexId>) {
        self.vertices[vertex].needs.extend(needed.into_iter().map(|needed| (needed, Reason::Order)));
    }

    /// `waiter` needs the end of a call, which could be failed.
    pub(crate) fn awaits(&mut self, waiter: Event, ended: VertexId) {
        let waiter = self.vertex(waiter);
        self.vertices[waiter].needs.push((ended, Reason::Call));
    }

    pub(crate) fn all_of(&mut self, needed: Vec<VertexId>) -> VertexId {
        self.vertices.push(Vertex::default());
        self.needs(self.vertices.len() - 1, needed);
        self.vertices.len() - 1
    }

    pub(crate) fn any_of(&mut self, needed: Vec<VertexId>) -> VertexId {
        let vertex = self.all_of(needed);
        self.vertices[vertex].needs_any = true;
        vertex
    }

    /// Whether the rank waits for anything that counts. If no rank of a group does, its calls are in no circle.
    pub fn is_waiting(activity: &Activity) -> bool {
        activity.call_waits.iter().any(|wait| wait.confirmed_length >= LEAST_WAIT)
            || activity.wait.as_ref().is_some_and(|wait| wait.length >= LEAST_WAIT && !wait.is_inside_nccl)
    }

    /// Adds what a rank's functions wait for.
    pub fn add_rank(&mut self, group: &str, rank: usize, activity: &Activity) {
        let group = self.group(group);
        for wait in activity.call_waits.iter().filter(|wait| wait.confirmed_length >= LEAST_WAIT) {
            let Some(&waiter) = self.by_event.get(&Event::EndedOn(group, rank, wait.waiter)) else {
                continue;
            };
            let answered = self.vertex(Event::Answered(wait.awaited));
            self.vertices[answered].awaited = Some(wait.length);
            self.needs(waiter, [answered]);
            if wait.blocks_rank {
                let unblocked = self.name(Event::Unblocked(group, rank), Subject::Blocker(waiter));
                self.needs(unblocked, [answered]);
            }
        }
        if let Some(wait) =
            activity.wait.as_ref().filter(|wait| wait.length >= LEAST_WAIT && !wait.is_inside_nccl)
        {
            self.add_collective(group, rank, wait);
        }
    }

    fn add_collective(&mut self, group: GroupKey, rank: usize, wait: &Wait) {
        let Some(call) = wait.waiter else { return };
        let Some(&waiter) = self.by_event.get(&Event::EndedOn(group, rank, call)) else { return };
        let (other, peer) = (self.group(&wait.peer.0), wait.peer.1);
        let is_from_hook =
            matches!(self.vertices[waiter].subject, Some(Subject::Function { is_from_hook: true, .. }));
        let needed = match Event::CurrentEnded(other, peer) {
            _ if other == group => Event::EndedOn(group, peer, call),
            // A hook's own call may be met by another that the hook is about to make.
            current if self.by_event.contains_key(&current) || is_from_hook || !wait.is_meeting => current,
            _ => Event::Serving(other),
        };
        let needed = self.vertex(needed);
        self.vertices[waiter].needs.push((needed, Reason::Collective));
    }
}
