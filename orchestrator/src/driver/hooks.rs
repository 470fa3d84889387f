//! The `on_restart` hooks of a device group's objects.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::ObjectId;
use tokio::sync::oneshot;

thread_local! {
    static HOOKED_OBJECT: Cell<Option<ObjectId>> = const { Cell::new(None) };
}

/// Whose hook runs on this thread, if any does.
#[inline]
pub(super) fn hooked_object() -> Option<ObjectId> {
    HOOKED_OBJECT.get()
}

/// For what waits for a restart to end, or for something that may.
pub(crate) fn refuse_in_hook(what: &str) -> Result<(), Error> {
    let problem =
        || format!("`{what}` would wait for the `on_restart` hook that it is in; do it after the restart");
    if hooked_object().is_some() { Err(error(ErrorKind::Config, problem())) } else { Ok(()) }
}

/// One run of a hook, which the restart waits for. If it is dropped, the hook has failed.
pub struct HookRun {
    object: ObjectId,
    ended: oneshot::Sender<Result<(), String>>,
}

impl HookRun {
    /// Makes this thread's calls the hook's own, for good. Returns false if the restart has been given up.
    pub fn begin(&self) -> bool {
        HOOKED_OBJECT.set(Some(self.object));
        !self.ended.is_closed()
    }

    /// With what went wrong, if anything did.
    pub fn end(self, result: Result<(), String>) {
        let _ = self.ended.send(result);
    }
}

/// Hands a run to the thread of the user's hook, which takes them one at a time.
pub(crate) type Hook = Arc<dyn Fn(HookRun) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Hooks {
    by_object: Mutex<BTreeMap<ObjectId, Vec<Hook>>>,
    /// Each run holds a clone.
    running: Arc<()>,
}

impl Hooks {
    pub fn add(&self, object: ObjectId, hook: Hook) {
        self.by_object.lock().entry(object).or_default().push(hook);
    }

    /// Of one object, or all. A hook holds handles, and so its own group.
    pub fn remove(&self, object: Option<ObjectId>) {
        let is_meant = |id: &ObjectId, _: &mut _| object.is_none_or(|object| object == *id);
        let removed: Vec<_> = self.by_object.lock().extract_if(.., is_meant).collect();
        drop(removed);
    }

    pub fn is_running(&self) -> bool {
        Arc::strong_count(&self.running) > 1
    }

    /// Runs the objects' hooks in order, up to the first that fails. `on_ended` gets each object that is through.
    pub fn run<F: Fn(ObjectId) + Send>(
        &self,
        objects: &[ObjectId],
        on_ended: F,
    ) -> impl Future<Output = Result<(), String>> + Send + use<F> {
        let all = self.by_object.lock();
        let with_hooks = |&object: &ObjectId| (object, all.get(&object).cloned().unwrap_or_default());
        let (objects, running) = (Vec::from_iter(objects.iter().map(with_hooks)), self.running.clone());
        async move {
            let _running = running;
            for (object, hooks) in objects {
                for hook in hooks {
                    let (run, ended) = oneshot::channel();
                    hook(HookRun { object, ended: run });
                    ended
                        .await
                        .map_err(|_| "it panicked, or its thread could not be started".to_owned())??;
                }
                on_ended(object);
            }
            Ok(())
        }
    }
}
