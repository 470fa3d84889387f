//! Every resize: which processes it has started and stopped, which states it has carried, and what got in its way.

use std::collections::BTreeMap;

use rankwise_proto::ids::ObjectId;
use rankwise_proto::messages::worker::StopMode;
use rankwise_proto::state::StateLayout;

use super::losses::LossNumber;
use crate::check::{check, violation};
use crate::states::Taken;
use crate::wire::{CallNumber, ProcessNumber};

/// What a resize has been seen to do to processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Step {
    #[default]
    Nothing,
    AddedReplicas,
    RemovedReplicas,
    StoppedAll,
    /// It has stopped the processes of the new size as well.
    RolledBack,
}

/// One object's states at the switch.
#[derive(Clone, Copy)]
pub(super) struct Carried {
    pub taken: Taken,
    /// The latest loss that had set them back, which now concerns every rank that gets them.
    pub loss: Option<LossNumber>,
}

#[derive(Default)]
pub struct ResizeRecord {
    pub from: usize,
    pub to: usize,
    pub step: Step,
    /// Whether the manual promises that old replicas serve on.
    pub must_serve_on: bool,
    /// Whether there was an object with a state for each rank.
    pub is_bound_to_ranks: bool,
    /// Whether something was lost, failed, restarted or stopped meanwhile.
    pub is_troubled: bool,
    /// The program has restarted the group, so that the states of the switch are void.
    pub is_taken_back: bool,
    /// The processes that are to get the states of the switch.
    pub heirs: Vec<ProcessNumber>,
    carried: BTreeMap<ObjectId, Carried>,
    /// A call that went out after its object's state was taken, with whether it suits any size.
    late_calls: BTreeMap<bool, CallNumber>,
    /// The number of the first call after it.
    ended_before: Option<CallNumber>,
}

impl ResizeRecord {
    pub fn new(from: usize, to: usize, must_serve_on: bool) -> Self {
        Self { from, to, must_serve_on, ..Self::default() }
    }

    /// An object with this layout is there while it is under way.
    pub(super) fn meet(&mut self, layout: Option<StateLayout>) {
        self.must_serve_on &= layout != Some(StateLayout::Sharded);
        self.is_bound_to_ranks |= layout == Some(StateLayout::PerRank);
    }

    pub(super) fn on_carried(&mut self, object: ObjectId, carried: Carried) {
        self.carried.insert(object, carried);
    }

    pub fn is_restarting(&self) -> bool {
        matches!(self.step, Step::StoppedAll | Step::RolledBack)
    }

    /// A call goes out.
    pub fn on_sent(&mut self, number: CallNumber, object: ObjectId, world_size: usize, suits_any_size: bool) {
        if self.carried.contains_key(&object)
            && !self.is_restarting()
            && (suits_any_size || world_size == self.from)
        {
            self.late_calls.insert(suits_any_size, number);
        }
    }

    /// These processes, each with its rank first, are stopped and no loss is recorded. Returns whether that is its doing.
    pub(super) fn explains_stop(
        &mut self,
        processes: &[(usize, ProcessNumber)],
        replica: Option<usize>,
        mode: StopMode,
    ) -> bool {
        match (replica, self.step, mode) {
            (Some(_), ..) => {
                if self.to < self.from {
                    self.step = Step::RemovedReplicas;
                }
                return processes.iter().all(|(rank, _)| *rank >= self.from.min(self.to));
            }
            (None, Step::Nothing, StopMode::Drain) => {
                check!(Resized, !self.must_serve_on, "all replicas are stopped for a resize");
                check!(
                    Resized,
                    self.late_calls.is_empty(),
                    "what {:?} did is not carried over",
                    self.late_calls
                );
                self.step = Step::StoppedAll;
            }
            (None, Step::StoppedAll, StopMode::Abandon) if self.is_troubled => self.step = Step::RolledBack,
            _ => return false,
        }
        true
    }
}

pub struct Resizes {
    /// As the latest resize that has ended has left it.
    world_size: usize,
    all: Vec<ResizeRecord>,
    /// The calls that have failed for being cut for another size, each with the number of resizes by then.
    miscut_calls: Vec<(CallNumber, usize)>,
}

impl Resizes {
    pub(super) fn new(world_size: usize) -> Self {
        Self { world_size, all: Vec::new(), miscut_calls: Vec::new() }
    }

    pub fn world_size(&self) -> usize {
        self.world_size
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub(super) fn begin(&mut self, record: ResizeRecord) {
        self.all.push(record);
    }

    pub fn under_way(&mut self) -> Option<&mut ResizeRecord> {
        self.all.last_mut().filter(|resize| resize.ended_before.is_none())
    }

    pub fn on_trouble(&mut self) {
        if let Some(resize) = self.under_way() {
            resize.is_troubled = true;
        }
    }

    /// Whether the group may have this size now.
    pub fn allows(&mut self, world_size: usize) -> bool {
        world_size == self.world_size || self.under_way().is_some_and(|resize| resize.to == world_size)
    }

    pub(super) fn end(&mut self, has_succeeded: bool, next_call: CallNumber) -> &ResizeRecord {
        let Some(resize) = self.all.last_mut().filter(|resize| resize.ended_before.is_none()) else {
            violation!(Resized, "a resize ends that is not under way")
        };
        resize.ended_before = Some(next_call);
        resize.is_troubled |= !has_succeeded;
        if has_succeeded {
            check!(Resized, resize.step != Step::RolledBack, "a resize succeeds that was rolled back");
            let late = resize.late_calls.get(&false);
            check!(Resized, late.is_none(), "what call {late:?} did is not carried over");
            self.world_size = resize.to;
        }
        resize
    }

    /// `None` for a process that no resize has given its states.
    pub(super) fn carried_to(&self, process: ProcessNumber, object: ObjectId) -> Option<Option<Carried>> {
        let resize = self.all.iter().find(|resize| resize.heirs.contains(&process))?;
        Some(resize.carried.get(&object).copied())
    }

    pub(super) fn on_miscut(&mut self, number: CallNumber) {
        self.miscut_calls.push((number, self.all.len()));
    }

    /// Only now is it known of each resize whether it went well.
    pub fn check_idle(&self) {
        check!(Ends, self.all.iter().all(|resize| resize.ended_before.is_some()), "a resize never ends");
        for &(number, count) in &self.miscut_calls {
            let explains = |resize: &ResizeRecord| resize.is_troubled && resize.ended_before > Some(number);
            check!(Resized, self.all[..count].iter().any(explains), "call {number} fails for a sound resize");
        }
    }
}
