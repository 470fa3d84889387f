//! The names that a head's jobs have published.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_proto::ids::JobId;
use rankwise_proto::messages::head::FromHead;
use rankwise_transport::link::Sender;

#[derive(Clone)]
pub(super) struct Publisher {
    pub job: JobId,
    pub driver: Sender<FromHead>,
    /// How long it, or a program that is attached to it, may be silent.
    pub liveness: Duration,
}

#[derive(Default)]
pub(super) struct Published {
    names: Mutex<BTreeMap<String, Publisher>>,
}

impl Published {
    /// Returns false if another job has the name.
    pub fn claim(&self, name: String, publisher: Publisher) -> bool {
        let job = publisher.job;
        self.names.lock().entry(name).or_insert(publisher).job == job
    }

    pub fn withdraw(&self, job: JobId) {
        self.names.lock().retain(|_, publisher| publisher.job != job);
    }

    pub fn find(&self, name: &str) -> Option<Publisher> {
        self.names.lock().get(name).cloned()
    }
}
