//! Has a job's checkpoints, resumes, restores and resizes run one at a time.

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct StateChanges {
    lock: tokio::sync::Mutex<()>,
    /// The one that began last, in words.
    latest: Mutex<Option<String>>,
}

impl StateChanges {
    /// Waits for those that came first.
    pub async fn take(&self, name: &str) -> tokio::sync::MutexGuard<'_, ()> {
        let guard = self.lock.lock().await;
        *self.latest.lock() = Some(name.to_owned());
        guard
    }

    /// The one that is running.
    pub fn holder(&self) -> Option<String> {
        self.latest.lock().clone().filter(|_| self.lock.try_lock().is_err())
    }
}
