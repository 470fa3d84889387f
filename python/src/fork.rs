//! A forked child has copies of its parent's handles, and none of the threads behind them. It must leave them alone.
#![allow(unsafe_code)]

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;
use rankwise_proto::error::{ErrorKind, error};

use crate::errors::raise;

/// Asking for the process's id would be a system call, several times in each call.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_fork() {
    IS_FORKED.store(true, Ordering::Relaxed);
}

pub fn is_forked() -> bool {
    IS_FORKED.load(Ordering::Relaxed)
}

/// Fails in a child that was forked after its parent first came here.
pub fn refuse_if_forked(py: Python<'_>) -> PyResult<()> {
    static WATCHING: Once = Once::new();
    // SAFETY: the handler only stores to an atomic, which is allowed in the child of a process with threads.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(note_fork)) });
    if !is_forked() {
        return Ok(());
    }
    let problem = "this process was forked from one that uses Rankwise, and cannot use it too; make the call in the \
                   parent, or start this process with multiprocessing's \"spawn\" method";
    Err(raise(py, &error(ErrorKind::Config, problem)))
}

/// A value that a forked child can neither use nor drop, since that would act on the parent's behalf.
pub struct ParentOnly<T>(Option<T>);

impl<T> ParentOnly<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    pub fn get(&self, py: Python<'_>) -> PyResult<&T> {
        refuse_if_forked(py)?;
        Ok(self.0.as_ref().expect("only the drop takes the value"))
    }
}

impl<T> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        if is_forked() {
            std::mem::forget(self.0.take());
        }
    }
}
