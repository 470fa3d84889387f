//! The framework's own threads. They outlive every cluster and owe nothing to the user's runtime.

use std::io;
use std::thread::ThreadId;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio_util::task::AbortOnDropHandle;

use crate::limits;

/// A single-threaded runtime on a thread of its own, started on first use.
pub struct Background {
    name: &'static str,
    handle: Mutex<Option<Handle>>,
}

/// Runs actors, links and heartbeats. Nothing on it blocks or copies bulk data.
pub static CONTROL: Background = Background { name: "rankwise-ctl", handle: Mutex::new(None) };

/// Moves arguments and results, so that they never delay a heartbeat.
pub static DATA: Background = Background { name: "rankwise-data", handle: Mutex::new(None) };

/// In a driver, makes the calls of workers and of attached programs. It polls for their replies, as any caller does.
pub static GATEWAY: Background = Background { name: "rankwise-calls", handle: Mutex::new(None) };

impl Background {
    /// The runtime's handle.
    ///
    /// # Errors
    /// When the process is out of threads or descriptors.
    pub fn handle(&self) -> io::Result<Handle> {
        let mut slot = self.handle.lock();
        if let Some(handle) = &*slot {
            return Ok(handle.clone());
        }
        // Built on its thread: if that cannot start, dropping a runtime inside the caller's would panic.
        let (built, is_built) = std::sync::mpsc::channel();
        let run = move || match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = built.send(Ok(runtime.handle().clone()));
                // ractor logs every closed session and slow ping; that is no news to the user's subscriber.
                let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
                runtime.block_on(std::future::pending::<()>());
            }
            Err(cause) => _ = built.send(Err(cause)),
        };
        std::thread::Builder::new().name(self.name.to_owned()).spawn(run).map_err(limits::of_spawn)?;
        let handle = is_built.recv().map_err(io::Error::other)??;
        Ok(slot.insert(handle).clone())
    }

    /// Runs `work` here, for a caller on any runtime. It finishes even if the caller stops waiting.
    ///
    /// # Errors
    /// When the thread cannot start, or `work` panics.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> io::Result<T> {
        self.handle()?.spawn(work).await.map_err(io::Error::other)
    }

    /// As [`Self::run`], but blocks the calling thread, which may be inside another runtime.
    ///
    /// # Errors
    /// When the thread cannot start, or `work` panics.
    pub fn wait<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> io::Result<T> {
        // Only a mutex and a condition variable: exit handlers call this after thread-locals are gone.
        struct Sent<T>(std::sync::Arc<(std::sync::Mutex<Option<Option<T>>>, std::sync::Condvar)>, Option<T>);
        impl<T> Drop for Sent<T> {
            fn drop(&mut self) {
                if let Ok(mut slot) = self.0.0.lock() {
                    *slot = Some(self.1.take());
                }
                self.0.1.notify_one();
            }
        }
        let shared = std::sync::Arc::new((std::sync::Mutex::new(None), std::sync::Condvar::new()));
        let sent = Sent(shared.clone(), None);
        self.handle()?.spawn(async move {
            let mut sent = sent;
            sent.1 = Some(work.await);
        });
        let slot = shared.0.lock().and_then(|slot| shared.1.wait_while(slot, |slot| slot.is_none()));
        slot.ok()
            .and_then(|mut slot| slot.take().flatten())
            .ok_or_else(|| io::Error::other("a task panicked"))
    }
}

/// For a worker or an agent, whose end is noticed: a panic in a task of [`CONTROL`] or [`DATA`] ends the process, and
/// so does one on the thread `also`.
pub fn exit_on_own_panic(also: Option<ThreadId>) {
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        print(info);
        let thread = std::thread::current();
        if Some(thread.id()) == also
            || thread.name().is_some_and(|name| name == CONTROL.name || name == DATA.name)
        {
            std::process::exit(101);
        }
    }));
}

/// For a task in a driver, whose process must go on: runs `work`, and then `report` if it has panicked.
pub async fn on_panic(work: impl Future<Output = ()>, report: impl FnOnce()) {
    if std::panic::AssertUnwindSafe(work).catch_unwind().await.is_err() {
        report();
    }
}

/// Aborts a task when dropped.
#[derive(Debug)]
pub struct Task(AbortOnDropHandle<()>);

impl Task {
    /// Spawns `work` on the current runtime.
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::spawn_on(&Handle::current(), work)
    }

    /// Spawns `work` on `runtime`.
    pub fn spawn_on(runtime: &Handle, work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(AbortOnDropHandle::new(runtime.spawn(work)))
    }

    /// Aborts it. The future tells when it has dropped what it held.
    pub fn end(self) -> impl Future<Output = ()> {
        self.0.abort();
        self.0.map(drop)
    }

    /// Whether it has ended.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}
