//! A forked child has copies of its parent's handles, and none of the threads behind them. It must leave them alone.

use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;
use rankwise_proto::error::{ErrorKind, error};

use crate::errors::raise;

/// The first process to use Rankwise since the extension was loaded, or 0.
static OWNER: AtomicU32 = AtomicU32::new(0);

pub fn is_forked() -> bool {
    let owner = OWNER.load(Ordering::Relaxed);
    owner != 0 && owner != std::process::id()
}

/// Fails in a child that was forked after its parent first came here.
pub fn refuse_if_forked(py: Python<'_>) -> PyResult<()> {
    let own = std::process::id();
    match OWNER.compare_exchange(0, own, Ordering::Relaxed, Ordering::Relaxed) {
        Err(owner) if owner != own => {
            let problem = format!(
                "this process was forked from one that uses Rankwise (pid {owner}), and cannot use it too; make the \
                 call in the parent, or start this process with multiprocessing's \"spawn\" method"
            );
            Err(raise(py, &error(ErrorKind::Config, problem)))
        }
        _ => Ok(()),
    }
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
