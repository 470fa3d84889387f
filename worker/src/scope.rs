//! What a rank, an object and a call each share with the user's code.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rankwise_proto::ids::{CallId, ObjectId};
use rankwise_proto::mesh::Axis;
use rankwise_proto::messages::call::CollectiveScope;
use rankwise_proto::messages::peer::Sequence;
use rankwise_proto::messages::worker::Identity;
use rankwise_transport::lane::LaneMemory;

use crate::peers::Fabric;

thread_local! {
    /// The object whose `Drop` this thread is in.
    pub(crate) static DROPPING: Cell<Option<ObjectId>> = const { Cell::new(None) };
}

/// What all objects in one worker process share.
pub(crate) struct RankScope {
    pub identity: Identity,
    /// Absent in a solo context.
    pub lane: Option<Arc<LaneMemory>>,
    /// Absent in a solo context.
    pub fabric: Option<Arc<Fabric>>,
    pub stopping: AtomicBool,
    /// Of the latest call. That in `identity` is the one at the rank's start.
    pub world_size: AtomicUsize,
}

/// What all contexts of one object share.
pub(crate) struct ObjectScope {
    pub rank: Arc<RankScope>,
    pub id: ObjectId,
    /// Absent in a solo context, which plays every role.
    pub roles: Option<Vec<String>>,
    pub dropped: AtomicBool,
}

/// One call on one object, or the object itself: what a context and its communicators have in common.
#[derive(Clone)]
pub(crate) struct CallScope {
    pub object: Arc<ObjectScope>,
    call: Option<CallId>,
    collective_scope: CollectiveScope,
    /// That a call was cut for.
    world_size: usize,
}

impl CallScope {
    /// `call` is the latest that the rank has begun, if there is one.
    pub fn new(object: Arc<ObjectScope>, call: Option<CallId>, collective_scope: CollectiveScope) -> Self {
        let world_size = object.rank.world_size.load(Ordering::Relaxed);
        Self { object, call, collective_scope, world_size }
    }

    /// It stays the same for a whole call, although replicas come and go.
    pub fn world_size(&self) -> usize {
        if self.call.is_some() {
            self.world_size
        } else {
            self.object.rank.world_size.load(Ordering::Relaxed)
        }
    }

    pub fn axis(&self, name: &str) -> Result<Axis, String> {
        self.identity().group.mesh.axis_among(name, self.world_size())
    }

    pub fn fabric(&self) -> Option<&Arc<Fabric>> {
        self.object.rank.fabric.as_ref()
    }

    /// The object, if this is the context that was given to its `new`.
    pub fn own_object(&self) -> Option<ObjectId> {
        self.call.is_none().then_some(self.object.id)
    }

    pub fn call(&self) -> Option<CallId> {
        self.call
    }

    /// The context of a call on the same object.
    pub fn of_call(&self, call: CallId, collective_scope: CollectiveScope) -> Self {
        Self::new(self.object.clone(), Some(call), collective_scope)
    }

    pub fn sequence(&self) -> Sequence {
        match self.call {
            Some(call) => Sequence::Call(call),
            None if DROPPING.get() == Some(self.object.id) => Sequence::Drop(self.object.id),
            None => Sequence::Object(self.object.id),
        }
    }

    pub fn collective_scope(&self) -> CollectiveScope {
        self.collective_scope
    }

    pub fn identity(&self) -> &Identity {
        &self.object.rank.identity
    }

    fn is_call_cancelled(&self) -> bool {
        let (Some(call), Some(lane)) = (self.call, &self.object.rank.lane) else { return false };
        lane.flags(call).is_cancelled(call.to_bits())
    }

    pub fn is_cancelled(&self) -> bool {
        let rank = &self.object.rank;
        rank.stopping.load(Ordering::Relaxed)
            || self.object.dropped.load(Ordering::Relaxed)
            || self.is_call_cancelled()
    }
}
