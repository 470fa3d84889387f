//! One spawn: how far it has come, which of its states were lost, and what its callers know of that.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_proto::ids::ClientId;
use rankwise_proto::state::StateLayout;

use super::knowledge::Knowledge;
use super::losses::LossNumber;
use crate::check::check;
use crate::states::Taken;
use crate::wire::{CallNumber, ProcessNumber, Value};

/// An object in one process.
#[derive(Clone, Copy)]
pub struct Instance {
    /// What it was last restored to.
    pub state: Value,
    /// Whether that state is of the core's choice, and not of the program's.
    pub is_rebuilt: bool,
}

struct LostState {
    rank: usize,
    process: ProcessNumber,
    loss: LossNumber,
}

#[derive(Default)]
pub struct ObjectRecord {
    pub is_python: bool,
    pub layout: Option<StateLayout>,
    pub has_hook: bool,
    /// It was stopped while a resize was under way.
    pub(super) was_stopped_in_resize: bool,
    /// Once its caller has seen the spawn succeed, the number that the next loss had then.
    built_before: Option<LossNumber>,
    is_stopped: bool,
    /// A loss came that the group could not restart from.
    is_given_up: bool,
    /// The processes in which calls have changed it.
    changed_in: BTreeSet<ProcessNumber>,
    lost_states: Vec<LostState>,
    /// By client, with `None` for the driver.
    pub(super) callers: BTreeMap<Option<ClientId>, Knowledge>,
    settled_loss: Option<LossNumber>,
    /// With the call that took or restored it.
    snapshot: Option<(CallNumber, Taken)>,
    /// The processes before this one were there before that snapshot, or before it was forgotten.
    first_restored: ProcessNumber,
}

impl ObjectRecord {
    pub(super) fn on_built(&mut self, next_loss: LossNumber) {
        self.built_before = Some(next_loss);
    }

    pub(super) fn built_before(&self) -> Option<LossNumber> {
        self.built_before
    }

    pub fn is_built(&self) -> bool {
        self.built_before.is_some()
    }

    pub(super) fn on_stopped(&mut self) {
        self.is_stopped = true;
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub(super) fn give_up(&mut self) {
        self.is_given_up = true;
    }

    pub(super) fn revive(&mut self, next_loss: LossNumber) {
        self.is_given_up = false;
        // This restart is told with the loss for which the object was given up.
        for knowledge in self.callers.values_mut() {
            knowledge.spent.clear();
        }
        self.built_before = Some(next_loss);
    }

    pub fn is_given_up(&self) -> bool {
        self.is_given_up
    }

    /// Whether its user is entitled to have it on all ranks.
    pub fn is_live(&self) -> bool {
        self.built_before.is_some() && !self.is_stopped && !self.is_given_up
    }

    pub(super) fn on_changed(&mut self, process: ProcessNumber) {
        self.changed_in.insert(process);
    }

    pub(super) fn has_been_changed(&self) -> bool {
        !self.changed_in.is_empty()
    }

    pub(super) fn on_process_lost(&mut self, rank: usize, process: ProcessNumber, loss: LossNumber) {
        if self.changed_in.contains(&process) {
            self.lost_states.push(LostState { rank, process, loss });
        }
    }

    /// The latest loss of a state that this process has taken over from.
    pub(super) fn loss_before(&self, rank: usize, process: ProcessNumber) -> Option<LossNumber> {
        let earlier = self.lost_states.iter().filter(|lost| lost.rank == rank && lost.process < process);
        earlier.map(|lost| lost.loss).max()
    }

    pub(super) fn on_settled(&mut self, loss: Option<LossNumber>) {
        self.settled_loss = loss;
        for knowledge in self.callers.values_mut() {
            knowledge.latest_loss = knowledge.latest_loss.max(loss);
        }
    }

    pub(super) fn settled_loss(&self) -> Option<LossNumber> {
        self.settled_loss
    }

    /// Of two snapshots, the one that was taken later counts, whichever was kept first.
    pub(super) fn on_snapshot_kept(&mut self, call: CallNumber, taken: Taken, next_process: ProcessNumber) {
        if self.snapshot.as_ref().is_none_or(|(kept, _)| *kept < call) {
            self.snapshot = Some((call, taken));
            self.first_restored = next_process;
        }
    }

    pub fn on_snapshot_forgotten(&mut self, next_process: ProcessNumber) {
        self.snapshot = None;
        self.first_restored = next_process;
    }

    pub fn kept_snapshot(&self) -> Option<Taken> {
        self.snapshot.map(|(_, taken)| taken)
    }

    /// A process that has come after the last snapshot must have been restored to it, and to nothing otherwise.
    pub(super) fn check_restored(
        &self,
        (rank, process): (usize, ProcessNumber),
        world_size: usize,
        state: Value,
    ) {
        if process >= self.first_restored {
            let kept = self.kept_snapshot().map_or(Value::Empty, |taken| taken.share_of(rank, world_size));
            check!(Restored, state == kept, "rank {rank} has {state:?}, not {kept:?}");
        }
    }
}
