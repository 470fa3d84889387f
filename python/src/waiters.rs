//! Who is to be woken when something is ready: threads, and tasks of asyncio's event loops.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::Wake;
use std::thread::Thread;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

pub struct WokenTasks {
    event: OwnedFd,
    tokens: Mutex<Vec<u64>>,
}

/// Wakes one event loop, through a descriptor that it reads.
#[pyclass(frozen, module = "rankwise._native")]
pub struct Notifier(pub Arc<WokenTasks>);

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(WokenTasks { event, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    /// The tokens that have been woken since the last time.
    fn take_woken(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        std::mem::take(&mut *self.0.tokens.lock())
    }
}

pub enum Waiter {
    Thread(Thread),
    Task(Arc<WokenTasks>, u64),
}

/// Each is woken once.
#[derive(Default)]
pub struct Waiters(Mutex<Vec<Waiter>>);

impl Waiters {
    pub fn add(&self, waiter: Waiter) {
        let mut waiters = self.0.lock();
        let is_same = |known: &Waiter| match (known, &waiter) {
            (Waiter::Thread(known), Waiter::Thread(new)) => known.id() == new.id(),
            (Waiter::Task(_, known), Waiter::Task(_, new)) => known == new,
            _ => false,
        };
        if !waiters.iter().any(is_same) {
            waiters.push(waiter);
        }
    }

    /// For one of them, who needs no waking itself.
    pub fn wake_others(self: &Arc<Self>) {
        if self.0.lock().len() > 1 {
            self.wake_by_ref();
        }
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        for waiter in self.0.lock().drain(..) {
            match waiter {
                Waiter::Thread(thread) => thread.unpark(),
                Waiter::Task(tasks, token) => {
                    let mut tokens = tasks.tokens.lock();
                    if tokens.is_empty() {
                        let _ = rustix::io::write(&tasks.event, &1_u64.to_ne_bytes());
                    }
                    tokens.push(token);
                }
            }
        }
    }
}
