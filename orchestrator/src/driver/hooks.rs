//! The `on_restart` hooks of a device group's objects.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::ids::ObjectId;
use tokio::sync::oneshot;

thread_local! {
    static IS_HOOK_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether a call that is sent now is a hook's own.
#[inline]
pub(super) fn is_in_hook() -> bool {
    IS_HOOK_THREAD.get()
}

/// For what waits for a restart to end, or for something that may.
pub(crate) fn refuse_in_hook(what: &str) -> Result<(), Error> {
    let problem =
        || format!("`{what}` would wait for the `on_restart` hook that it is in; do it after the restart");
    if is_in_hook() { Err(error(ErrorKind::Config, problem())) } else { Ok(()) }
}

/// One run of a hook, which the restart waits for. If it is dropped, the hook has failed.
pub struct HookRun(oneshot::Sender<Result<(), String>>);

impl HookRun {
    /// Makes this thread's calls the hook's own, for good. Returns false if the restart has been given up.
    pub fn begin(&self) -> bool {
        IS_HOOK_THREAD.set(true);
        !self.0.is_closed()
    }

    /// With what went wrong, if anything did.
    pub fn end(self, result: Result<(), String>) {
        let _ = self.0.send(result);
    }
}

/// Hands a run to the thread of the user's hook, which takes them one at a time.
pub(crate) type Hook = Arc<dyn Fn(HookRun) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Hooks(Mutex<BTreeMap<ObjectId, Vec<Hook>>>);

impl Hooks {
    pub fn add(&self, object: ObjectId, hook: Hook) {
        self.0.lock().entry(object).or_default().push(hook);
    }

    /// Of one object, or all. A hook holds handles, and so its own group.
    pub fn remove(&self, object: Option<ObjectId>) {
        let is_meant = |id: &ObjectId, _: &mut _| object.is_none_or(|object| object == *id);
        let removed: Vec<_> = self.0.lock().extract_if(.., is_meant).collect();
        drop(removed);
    }

    /// Runs the objects' hooks in order, up to the first that fails.
    pub fn run(&self, objects: &[ObjectId]) -> impl Future<Output = Result<(), String>> + Send + use<> {
        let all = self.0.lock();
        let hooks: Vec<Hook> =
            objects.iter().filter_map(|object| all.get(object)).flatten().cloned().collect();
        async move {
            for hook in hooks {
                let (run, ended) = oneshot::channel();
                hook(HookRun(run));
                ended.await.map_err(|_| "it panicked, or its thread could not be started".to_owned())??;
            }
            Ok(())
        }
    }
}
