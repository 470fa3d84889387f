//! The call whose code a thread is running. It answers for the calls that it makes, and for what it does with an `Nccl`
//! that was kept from `new`.

use std::cell::Cell;

use rankwise_proto::ids::CallId;
use rankwise_proto::messages::call::{Action, CollectiveScope, Request};

#[derive(Clone, Copy)]
pub(crate) struct RunningCall {
    pub(crate) call: CallId,
    /// Absent for a constructor or a drop, which have no context but the object's.
    pub(crate) collective_scope: Option<CollectiveScope>,
}

thread_local! {
    static RUNNING: Cell<Option<RunningCall>> = const { Cell::new(None) };
}

impl RunningCall {
    pub fn of(request: &Request) -> Self {
        let is_function = matches!(
            request.action,
            Action::Invoke(_) | Action::InvokeConcurrently(_) | Action::Save { .. } | Action::Load
        );
        Self { call: request.call, collective_scope: is_function.then_some(request.collective_scope) }
    }

    /// Runs some of its code, which must not unwind.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        RUNNING.set(Some(self));
        let result = work();
        RUNNING.set(None);
        result
    }
}

pub(crate) fn get() -> Option<RunningCall> {
    RUNNING.get()
}
