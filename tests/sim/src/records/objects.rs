//! One spawn: how far it has come, which of its states were lost, and what its callers know of that.

use std::collections::BTreeSet;

use super::losses::LossNumber;
use crate::check::check;
use crate::wire::{CallNumber, ProcessNumber, Value};

struct LostState {
    rank: usize,
    process: ProcessNumber,
    loss: LossNumber,
}

#[derive(Default)]
pub struct ObjectRecord {
    pub is_python: bool,
    /// Once its caller has seen the spawn succeed, the number that the next loss had then.
    built_before: Option<LossNumber>,
    is_stopped: bool,
    /// A loss came that the group could not restart from.
    is_given_up: bool,
    /// The processes in which calls have changed it.
    changed_in: BTreeSet<ProcessNumber>,
    lost_states: Vec<LostState>,
    known_loss: Option<LossNumber>,
    /// The call that took it, and each rank's state.
    snapshot: Option<(CallNumber, Vec<Value>)>,
}

impl ObjectRecord {
    pub(super) fn on_built(&mut self, next_loss: LossNumber) {
        self.built_before = Some(next_loss);
    }

    pub(super) fn built_before(&self) -> Option<LossNumber> {
        self.built_before
    }

    pub fn on_stopped(&mut self) {
        self.is_stopped = true;
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    pub(super) fn give_up(&mut self) {
        self.is_given_up = true;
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

    pub(super) fn on_told(&mut self, loss: LossNumber) {
        self.known_loss = self.known_loss.max(Some(loss));
    }

    pub(super) fn known_loss(&self) -> Option<LossNumber> {
        self.known_loss
    }

    /// Of two snapshots, the one that was taken later counts, whichever was kept first.
    pub fn on_snapshot_kept(&mut self, call: CallNumber, states: Vec<Value>) {
        if self.snapshot.as_ref().is_none_or(|(kept, _)| *kept < call) {
            self.snapshot = Some((call, states));
        }
    }

    /// A process that has come after the last snapshot must have been restored to it, and to nothing otherwise.
    pub(super) fn check_restored(&self, rank: usize, process: ProcessNumber, restored: Value) {
        let kept = self.snapshot.as_ref().map_or(Value::Empty, |(_, states)| states[rank]);
        let is_taken_since = matches!(kept, Value::Result { process: taken_in, .. } if taken_in >= process);
        check!(Restored, is_taken_since || restored == kept, "rank {rank} has {restored:?}, not {kept:?}");
    }
}
