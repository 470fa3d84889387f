//! Who is at the other end of a connection, and the references that it holds.

use std::sync::{Arc, Weak};

use rankwise_proto::ids::CallId;

use crate::driver::calls::{OwnerHandle, References};
use crate::driver::device_group::DeviceGroup;

pub(super) enum Caller {
    /// Its references are counted with those on its lane, since any may come by one way and go by the other.
    Rank {
        group: Arc<DeviceGroup>,
        rank: usize,
        process: Weak<dyn OwnerHandle>,
    },
    Program(References),
}

/// What a call takes over from the one that has made it.
#[derive(Default)]
pub(super) struct Parent {
    pub is_cancelled: bool,
    pub is_from_hook: bool,
}

impl Caller {
    /// `None` unless the rank is connected.
    pub fn of_rank(group: Arc<DeviceGroup>, rank: usize) -> Option<Self> {
        let process = group.shared.with_references(rank, |references| references.process())??;
        Some(Self::Rank { group, rank, process })
    }

    pub fn of_program() -> Self {
        Self::Program(References::default())
    }

    /// With its group's name. `None` for a program.
    pub fn rank(&self) -> Option<(&str, usize)> {
        if let Self::Rank { group, rank, .. } = self { Some((group.spec.name(), *rank)) } else { None }
    }

    /// `None` once the rank's process has been given up.
    pub fn with_references<T>(&mut self, work: impl FnOnce(&mut References) -> T) -> Option<T> {
        match self {
            Self::Program(references) => Some(work(references)),
            Self::Rank { group, rank, process } => group.shared.with_references(*rank, |references| {
                references.process().is_some_and(|now| now.ptr_eq(process)).then(|| work(references))
            })?,
        }
    }

    /// One that has ended leaves its calls to go on.
    pub fn parent(&self, call: Option<CallId>) -> Parent {
        let (Self::Rank { group, .. }, Some(call)) = (self, call) else { return Parent::default() };
        let parent = group.shared.with_state(|state| {
            let call = state.call_in_flight(call)?;
            Some(Parent { is_cancelled: call.is_cancelled(), is_from_hook: call.is_from_hook() })
        });
        parent.unwrap_or_default()
    }
}
