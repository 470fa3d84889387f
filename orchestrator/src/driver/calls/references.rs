//! The driver's references to values that stay on workers.

use std::sync::{Arc, Weak};

use rankwise_core::group::Loans;
use rankwise_proto::address::PeerAddress;
use rankwise_proto::ids::RemoteId;
use rankwise_proto::messages::call::{Export, Owner, RemoteRef};
use rankwise_transport::payload::Payload;
use rankwise_worker::remote::{ReleaseGuard, RemoteHandle, attach_handles, handles_of};

/// One worker process, as the owner of values. It is dropped with the process's route.
pub(crate) trait OwnerHandle: Send + Sync {
    fn describe(&self, address: PeerAddress) -> Owner;
    fn free(&self, id: RemoteId);
}

/// Frees the value on its owner when it is dropped.
struct DriverRef {
    id: RemoteId,
    owner: Weak<dyn OwnerHandle>,
}

impl ReleaseGuard for DriverRef {
    fn is_orphaned(&self) -> bool {
        self.owner.strong_count() == 0
    }
}

impl Drop for DriverRef {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.upgrade() {
            owner.free(self.id);
        }
    }
}

/// The references that pass between the driver and one rank, or one program that has attached.
#[derive(Default)]
pub(crate) struct References {
    /// Absent for a program, which owns no values.
    rank: Option<Arc<dyn OwnerHandle>>,
    loans: Loans<Arc<RemoteHandle>>,
}

impl References {
    pub fn new(rank: Arc<dyn OwnerHandle>) -> Self {
        Self { rank: Some(rank), loans: Loans::default() }
    }

    /// It tells the rank's process from those before and after it.
    pub fn process(&self) -> Option<Weak<dyn OwnerHandle>> {
        self.rank.as_ref().map(Arc::downgrade)
    }

    /// For a payload that goes to the rank. Gives what its header must carry.
    pub fn lend(&mut self, arguments: &Payload) -> Vec<RemoteRef> {
        let mut references = Vec::new();
        for handle in handles_of(arguments) {
            if let RemoteHandle::Far(reference, _) = &*handle {
                references.push(RemoteRef::clone(reference));
            }
            self.loans.lend(handle.id(), handle);
        }
        references
    }

    pub fn release(&mut self, id: RemoteId) {
        self.loans.release(id);
    }

    /// Gives a payload from the rank the handles that keep its values alive.
    pub fn import(&self, exports: Vec<Export>, result: &mut Payload) {
        let handle = |export| match export {
            Export::Lent(id) => self.loans.get(id).cloned(),
            Export::Own(id, address) => {
                let rank = self.rank.as_ref()?;
                let reference = RemoteRef { id, owner: rank.describe(address) };
                let guard = DriverRef { id, owner: Arc::downgrade(rank) };
                Some(Arc::new(RemoteHandle::Far(Box::new(reference), Box::new(guard))))
            }
        };
        attach_handles(result, exports.into_iter().filter_map(handle));
    }
}
