//! What the driver remembers of each spawn, so that it can build it again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rankwise_worker::codec::Payload;
use rankwise_worker::error::Report;
use rankwise_worker::ids::ObjectId;
use rankwise_worker::protocol::Action;
use rankwise_worker::registry::WorkerKind;

use super::{Part, Purpose, Submission};
use crate::ErrorKind;
use crate::dispatch::spec::WorkerSpec;

/// How to build one spawn's objects in one device group.
#[derive(Clone)]
pub(crate) struct Blueprint {
    pub spec: &'static WorkerSpec,
    pub kind: WorkerKind,
    pub roles: Vec<String>,
    pub arguments: Payload,
}

impl Blueprint {
    pub(super) fn create(&self, object: ObjectId, world_size: usize, purpose: Purpose) -> Submission {
        let action = Action::Create { kind: self.kind, roles: self.roles.clone() };
        let function = format!("{}::new", self.spec.worker.name).into();
        Submission {
            object,
            action,
            function,
            purpose,
            parts: Part::for_all(world_size, &self.arguments),
            limit: None,
        }
    }

    pub(super) fn destroy(&self, object: ObjectId, world_size: usize) -> Submission {
        let function = format!("{}::drop", self.spec.worker.name).into();
        let parts = Part::for_all(world_size, &Payload::default());
        Submission {
            object,
            action: Action::Destroy,
            function,
            purpose: Purpose::Destroy,
            parts,
            limit: None,
        }
    }
}

/// The news of a restart, which a spawn's callers must get once.
///
/// It is owed until a caller has read an outcome that tells it. Until then no other call may run, or its
/// caller could go back to a snapshot and do that work a second time.
pub(super) struct Notice {
    cause: Report,
    told: AtomicBool,
}

impl Notice {
    pub fn new(cause: Report) -> Arc<Self> {
        Arc::new(Self { cause, told: AtomicBool::new(false) })
    }

    pub fn is_owed(&self) -> bool {
        !self.told.load(Ordering::Relaxed)
    }

    pub fn cause(&self) -> &Report {
        &self.cause
    }

    pub fn mark_told(&self) {
        self.told.store(true, Ordering::Relaxed);
    }

    /// For a call that did not run.
    pub fn restarted(&self) -> Report {
        let message = format!(
            "this call did not run, because the group was restarted: the rank {}",
            self.cause.message
        );
        Report { kind: ErrorKind::Restarted, message, ..self.cause.clone() }
    }
}

pub(super) enum Life {
    /// Its constructor is queued or running, or has failed and awaits the spawn's clean-up.
    Building,
    Live,
    /// Its processes are gone for good.
    Lost(Box<Report>),
}

pub(super) struct Object {
    pub blueprint: Blueprint,
    pub life: Life,
    /// The snapshot call's sequence number, and each rank's state.
    pub snapshot: Option<(u64, Vec<(usize, Payload)>)>,
    pub notice: Option<Arc<Notice>>,
}

impl Object {
    /// The calls that bring it back in fresh processes.
    pub fn rebuild(&self, object: ObjectId, world_size: usize) -> impl Iterator<Item = Submission> {
        let restore =
            self.blueprint.spec.checkpoint.zip(self.snapshot.as_ref()).map(|(checkpoint, (_, states))| {
                let (name, id) = checkpoint.restore;
                let parts = states
                    .iter()
                    .map(|(rank, state)| Part { rank: *rank, payload: state.clone(), answer: false })
                    .collect();
                Submission {
                    object,
                    action: Action::Invoke(id),
                    function: name.into(),
                    purpose: Purpose::Rebuild,
                    parts,
                    limit: None,
                }
            });
        std::iter::once(self.blueprint.create(object, world_size, Purpose::Rebuild)).chain(restore)
    }
}
