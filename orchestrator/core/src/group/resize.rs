//! How far a change of a group's size has come.
//!
//! It has one point in the order of calls, the switch. Calls before it are cut for the old size, and run on the old
//! ranks. Calls after it are cut for the new size. Until the end, a failure takes the group back to its old size.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::ObjectId;
use rankwise_proto::schema::Language;
use rankwise_proto::state::StateLayout;

use super::call::{self, PendingCall};
use super::io::{GroupSettings, StartId};
use super::objects::StatefulObject;
use super::rebuilds::Rebuilds;
use super::snapshot::Snapshot;
use super::submission::{CallKey, CallKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    /// Replicas are built while the others serve, and after the switch they get those ones' state.
    AddReplicas,
    /// The last replicas finish their calls, and are stopped.
    RemoveReplicas,
    /// All processes give their states, and are replaced.
    Restart,
}

pub(super) enum Stage<P> {
    /// For the group to serve.
    Waiting,
    /// Until no start is under way, and no call is yet to be sent again.
    Preparing,
    /// For [`GroupEvent::CuttingPaused`](super::GroupEvent::CuttingPaused).
    Switching,
    /// Until these snapshots are taken, and the calls up to `last` are out of the way.
    Saving {
        calls: Vec<(StatefulObject, CallKey)>,
        last: u64,
        losses: u64,
    },
    /// The added replicas get the states, and the spawns and stops that came while they were being built.
    CatchingUp(Rebuilds<P>),
    RunningHooks(StartId),
    /// Until the replicas that are to go have no calls.
    Draining,
    /// Until these replicas' processes are gone.
    Stopping(BTreeSet<(StartId, usize)>),
    /// Until the group serves again.
    Restarting,
    /// Until all processes are gone, which they are for another reason.
    Interrupted,
}

pub(super) struct Resize<P> {
    pub from: usize,
    pub to: usize,
    /// It is chosen when the waiting ends.
    pub way: Way,
    pub stage: Stage<P>,
    /// The objects that the changing replicas have: added ones start with them, and those that go get no others.
    pub first_objects: Vec<ObjectId>,
    /// The states at the switch. They serve this resize alone, and later restarts go back to the last snapshot.
    pub states: BTreeMap<ObjectId, Snapshot<P>>,
    /// Why the group is going back to its old size.
    pub failure: Option<Box<Report>>,
}

impl<P> Resize<P> {
    pub fn new(from: usize, to: usize) -> Self {
        let (first_objects, states) = (Vec::new(), BTreeMap::new());
        Self { from, to, way: Way::Restart, stage: Stage::Waiting, first_objects, states, failure: None }
    }

    /// The size that it is going to end with, as things stand.
    pub fn final_size(&self) -> usize {
        if self.failure.is_some() { self.from } else { self.to }
    }

    /// The ranks that only the larger of the two sizes has.
    pub fn changing_ranks(&self) -> Vec<usize> {
        (self.from.min(self.to)..self.from.max(self.to)).collect()
    }

    pub fn is_adding(&self, rank: usize) -> bool {
        self.way == Way::AddReplicas && rank >= self.from
    }

    /// Whether the call is in the way of taking the states. `last` is the last one before the switch.
    pub fn waits_for(&self, call: &PendingCall<P>, last: u64) -> bool {
        match call.stage {
            _ if call.sequence > last => false,
            call::Stage::Queued => self.way == Way::Restart || call.submission.world_size != self.to,
            call::Stage::Sent(_) => self.way == Way::Restart || call.submission.kind == CallKind::Build,
            call::Stage::Over => false,
        }
    }

    /// Whether it is past the switch, and the rank is among those that go.
    pub fn is_removing(&self, rank: usize) -> bool {
        self.has_switched_to_fewer() && rank >= self.to
    }

    fn has_switched_to_fewer(&self) -> bool {
        self.way == Way::RemoveReplicas
            && self.failure.is_none()
            && matches!(self.stage, Stage::Draining | Stage::Stopping(_))
    }

    /// The size that a rank's objects are built for, if its replica starts now.
    pub fn size_for(&self, rank: usize) -> usize {
        let is_new = self.is_adding(rank) || (self.has_switched_to_fewer() && rank < self.to);
        if is_new { self.to } else { self.from }
    }

    /// Whether new processes are being tried at the new size.
    pub fn is_trying_restart(&self) -> bool {
        matches!(self.stage, Stage::Restarting) && self.failure.is_none()
    }

    /// What the restart that is under way is to restore, in place of the last snapshot.
    pub fn state_for_restart(&self, object: ObjectId) -> Option<&Snapshot<P>> {
        self.states.get(&object).filter(|_| matches!(self.stage, Stage::Restarting))
    }

    /// Has the restart that is under way go back to the last snapshot. Returns whether it is this resize's.
    pub fn take_back_states(&mut self) -> bool {
        let is_restarting = matches!(self.stage, Stage::Restarting);
        if is_restarting {
            self.states.clear();
        }
        is_restarting
    }

    /// How a group with these objects can be resized.
    pub fn choose_way(
        &self,
        settings: &GroupSettings,
        objects: &[StatefulObject],
    ) -> Result<Way, Box<Report>> {
        if let Some(object) = objects.iter().find(|object| object.layout == StateLayout::PerRank) {
            return Err(Box::new(Report::new(ErrorKind::Config, bound_to_ranks(object, self.from, self.to))));
        }
        // Ranks keep their numbers only if replicas are outermost, and their items only if nothing is sharded.
        let can_serve_on = settings.restarts_replicas
            && settings.replicas().index == 0
            && objects.iter().all(|object| object.layout == StateLayout::Replicated);
        Ok(match can_serve_on {
            true if self.to > self.from => Way::AddReplicas,
            true => Way::RemoveReplicas,
            false => Way::Restart,
        })
    }
}

/// Why a plain snapshot of `from` ranks cannot go to `to`.
pub fn bound_to_ranks(object: &StatefulObject, from: usize, to: usize) -> String {
    let [replicated, sharded] = ["replicated", "sharded"].map(|layout| match object.schema.language {
        Language::Rust => format!("`#[snapshot({layout})]`"),
        Language::Python => format!("`@rankwise.snapshot({layout}=True)`"),
    });
    format!(
        "`{}` has one state for each of {from} ranks, which cannot go to {to}; keep the number, or use {replicated} or {sharded}",
        object.schema.name
    )
}
