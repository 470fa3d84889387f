//! The driver's side of values that stay on workers: who has a claim on which, and when to free one.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use rankwise_worker::codec::Payload;
use rankwise_worker::comm::directory::Doorway;
use rankwise_worker::remote::{Claim, Export, Hold, Keeper, Owner, RemoteId};

/// One worker process, as the owner of values. It is dropped with the process's route.
pub(crate) trait Lender: Send + Sync {
    fn owner(&self, doorway: Doorway) -> Owner;
    fn free(&self, id: RemoteId);
}

struct Lease(RemoteId, Weak<dyn Lender>);

impl Keeper for Lease {
    fn is_orphaned(&self) -> bool {
        self.1.strong_count() == 0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.1.upgrade().inspect(|lender| lender.free(self.0));
    }
}

/// One rank's claims. Each keeps a hold, until the rank releases it or is gone.
#[derive(Default)]
pub(super) struct Loans(BTreeMap<RemoteId, Vec<Arc<Hold>>>);

pub(super) fn claims(payload: &Payload) -> Vec<Claim> {
    payload
        .holds()
        .filter_map(|hold| if let Hold::Far(claim, _) = &**hold { Some(Claim::clone(claim)) } else { None })
        .collect()
}

impl Loans {
    pub fn lend(&mut self, payload: &Payload) {
        payload.holds().for_each(|hold| self.0.entry(hold.id()).or_default().push(hold.clone()));
    }

    pub fn release(&mut self, id: RemoteId) {
        if self.0.get_mut(&id).is_some_and(|holds| holds.pop().is_some() && holds.is_empty()) {
            self.0.remove(&id);
        }
    }

    /// A hold for a reference that the rank has sent.
    pub fn import(&self, export: Export, lender: &Arc<dyn Lender>) -> Option<Arc<Hold>> {
        match export {
            Export::Lent(id) => self.0.get(&id)?.first().cloned(),
            Export::Own(id, doorway) => {
                let claim = Claim { id, owner: lender.owner(doorway) };
                Some(Arc::new(Hold::Far(Box::new(claim), Box::new(Lease(id, Arc::downgrade(lender))))))
            }
        }
    }
}
