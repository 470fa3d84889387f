//! The handles that a job offers to other programs.

use std::collections::BTreeMap;

use futures::FutureExt;
use futures::future::{OptionFuture, join_all};
use parking_lot::Mutex;
use rankwise_proto::messages::gateway::HandleId;
use rankwise_transport::net::Listener;

/// By name, each with its socket on this machine. Absent once the job has ended.
pub(super) struct Published(Mutex<Option<BTreeMap<String, (HandleId, Listener)>>>);

impl Published {
    pub fn new() -> Self {
        Self(Mutex::new(Some(BTreeMap::new())))
    }

    /// Returns false if the name is new.
    pub fn replace(&self, name: &str, handle: &HandleId) -> bool {
        let mut all = self.0.lock();
        all.as_mut().and_then(|all| all.get_mut(name)).map(|(known, _)| known.clone_from(handle)).is_some()
    }

    pub fn add(&self, name: String, handle: HandleId, listener: Listener) {
        if let Some(all) = &mut *self.0.lock() {
            all.insert(name, (handle, listener));
        }
    }

    /// The future tells when the name is free for another job.
    pub fn remove(&self, name: &str) -> impl Future<Output = ()> + use<> {
        let removed = self.0.lock().as_mut().and_then(|all| all.remove(name));
        OptionFuture::from(removed.map(|(_, listener)| listener.close())).map(drop)
    }

    pub fn get(&self, name: &str) -> Option<HandleId> {
        Some(self.0.lock().as_ref()?.get(name)?.0.clone())
    }

    pub fn names(&self) -> Vec<String> {
        self.0.lock().iter().flat_map(BTreeMap::keys).cloned().collect()
    }

    /// The future tells when the names are free for another job.
    pub fn close(&self) -> impl Future<Output = ()> + use<> {
        let listeners = self.0.lock().take().into_iter().flat_map(BTreeMap::into_values);
        join_all(listeners.map(|(_, listener)| listener.close())).map(drop)
    }
}
