//! The driver's part of a resize: it gets devices before, and gives back afterwards what the final size does not need.

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::head::Want;

use super::callers::Group;
use super::world::World;
use crate::check::{check, violation};
use crate::records::{Cause, Step};
use crate::scenario::{GROUP, JOB, MOST_REPLICAS};
use crate::tally::Section;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Resizer {
    #[default]
    Idle,
    /// For this size.
    AskingForDevices(usize),
    Resizing,
    Releasing,
}

fn ask(world: &mut World<'_>, ranks: usize, lost_nodes: &[NodeId]) {
    let want = Want::Resize {
        group: GROUP.to_owned(),
        ranks,
        nproc_per_node: None,
        unreachable: lost_nodes.to_vec(),
    };
    world.head.ask(&mut world.cx, JOB, want, world.scenario.placement_timeout);
}

impl Resizer {
    pub fn begin(&mut self, world: &mut World<'_>, group: &mut Group, lost_nodes: &[NodeId]) {
        world.cx.count(Section::Call, "resize");
        let to = world.scenario.replica_width() * (1 + world.cx.below(MOST_REPLICAS));
        if to > group.world_size() {
            *self = Self::AskingForDevices(to);
            ask(world, to, lost_nodes);
        } else if to < group.world_size() {
            self.resize(world, group, to);
        }
    }

    fn resize(&mut self, world: &mut World<'_>, group: &mut Group, to: usize) {
        world.cx.trace(format_args!("  resize from {} to {to}", group.world_size()));
        *self = Self::Resizing;
        world.history.on_resize_begun(to);
        group.resize(world.cx.instant(), to);
    }

    pub fn on_answer(&mut self, world: &mut World<'_>, group: &mut Group, is_granted: bool) {
        match std::mem::take(self) {
            Self::AskingForDevices(to) if is_granted => self.resize(world, group, to),
            Self::AskingForDevices(_) => world.cx.count(Section::Resize, "no devices"),
            stage => check!(Devices, stage == Self::Releasing && is_granted, "devices cannot be given back"),
        }
    }

    pub fn on_ended(
        &mut self,
        world: &mut World<'_>,
        group: &Group,
        result: Result<(), Box<Report>>,
        lost_nodes: &[NodeId],
    ) {
        let outcome = name_outcome(world, &result);
        world.cx.count(Section::Resize, outcome);
        world.history.on_resize_ended(result.is_ok());
        let world_size = world.history.resizes.world_size();
        check!(
            Resized,
            group.world_size() == world_size,
            "the size is {}, not {world_size}",
            group.world_size()
        );
        for process in world.cluster.running() {
            let rank = world.history.rank_of(process);
            check!(NoProcessLeft, rank < world_size, "rank {rank} outlives a resize to {world_size}");
        }
        *self = Self::Releasing;
        ask(world, world_size, lost_nodes);
    }
}

/// A failure must have a reason that the records know of.
fn name_outcome(world: &mut World<'_>, result: &Result<(), Box<Report>>) -> &'static str {
    let Some(resize) = world.history.resizes.under_way() else {
        violation!(Resized, "a resize ends that is not under way")
    };
    let Err(report) = result else {
        return match resize.step {
            Step::Nothing => "without serving",
            Step::AddedReplicas => "replicas added",
            Step::RemovedReplicas => "replicas removed",
            Step::StoppedAll | Step::RolledBack if resize.is_taken_back => "restarted on request meanwhile",
            Step::StoppedAll | Step::RolledBack => "restarted",
        };
    };
    let (name, has_reason) = match (resize.step, report.kind) {
        (_, ErrorKind::Config) if report.message.contains("each of") => {
            ("bound to ranks", resize.is_bound_to_ranks)
        }
        (_, ErrorKind::Config) => ("sharded meanwhile", !resize.must_serve_on),
        _ if report.message.contains("would take") => {
            ("state too large", world.scenario.max_message < u64::MAX)
        }
        (Step::RolledBack, _) => ("rolled back", resize.is_troubled),
        (Step::AddedReplicas, _) => ("adding failed", resize.is_troubled),
        (_, ErrorKind::Method | ErrorKind::Collective) => ("saving failed", resize.is_troubled),
        _ => ("interrupted", resize.is_troubled),
    };
    check!(Resized, has_reason, "a resize fails for no reason: {report}");
    if Cause::of(report) != Cause::Other {
        world.history.check_real(report);
    }
    name
}
