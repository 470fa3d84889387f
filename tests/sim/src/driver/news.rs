//! Puts what has become of processes into the group's words, and records each loss that it is told of.

use rankwise_core::group::{GroupEvent, Reach, StartId};
use rankwise_proto::error::{ErrorKind, RankLocation, Report};
use rankwise_proto::ids::{CallId, ObjectId};

use super::launches::{Launched, Launches, StartStage};
use super::world::World;
use crate::event::StartNumber;
use crate::records::LossRecord;
use crate::scenario::GROUP;
use crate::tally::Section;
use crate::wire::ProcessNumber;

/// The answer to one request for hooks.
pub(super) struct HooksRan {
    pub start: StartId,
    pub objects: Vec<ObjectId>,
    pub has_failed: bool,
}

/// What the group is to be told. It is put into words only then, because what it is told first can make it stale.
#[allow(clippy::large_enum_variant)]
pub(super) enum News {
    Launched(StartNumber),
    Lost { process: ProcessNumber, cause: Box<Report>, is_real: bool },
    NodeLost { process: ProcessNumber, cause: Box<Report> },
    Signalled(ProcessNumber),
    Unplaceable(StartNumber, Box<Report>),
    Hung { call: CallId, process: ProcessNumber, cause: Box<Report> },
    HooksRan(HooksRan),
    Plain(GroupEvent),
}

pub(super) fn loss_of(rank: usize, message: &str) -> Box<Report> {
    Box::new(Report::new(ErrorKind::WorkerLost, message).in_group(GROUP).on_rank(rank))
}

pub(super) fn put_into_words(launches: &mut Launches, world: &mut World<'_>, news: News) -> GroupEvent {
    match news {
        News::Launched(number) => {
            let mut locations = Vec::new();
            let mut is_remote = false;
            for launched in launches.processes_where(|launched| launched.start == number) {
                let (node, pid) = (format!("n{}", launched.node.0), Some(launched.process as u32));
                locations.push((launched.rank, RankLocation { node, pid, log: None }));
                is_remote |= !world.cluster.is_local(launched.process);
            }
            GroupEvent::Started { start: launches.start(number).id, locations, is_remote }
        }
        News::Lost { process, cause, is_real } => {
            let Launched { start, replica, is_abandoned, .. } = launches.process(process);
            let allows_restart = cause.kind != ErrorKind::Checkpoint;
            let record = LossRecord { is_real: is_real && !is_abandoned, allows_restart, node: None };
            let cause = world.history.add_loss(*cause, record);
            GroupEvent::Lost { start: launches.start(start).id, replica, cause, reach: Reach::Rank }
        }
        News::NodeLost { process, cause } => {
            let (start, replica, cause, reach) = fault_of_node(launches, world, process, *cause);
            GroupEvent::Lost { start, replica, cause, reach }
        }
        News::Signalled(process) => {
            let cause = loss_of(launches.process(process).rank, "got a signal");
            let (start, replica, cause, reach) = fault_of_node(launches, world, process, *cause);
            GroupEvent::Signalled { start, replica, cause, reach }
        }
        News::Unplaceable(number, cause) => {
            let start = launches.start(number);
            let record = LossRecord {
                is_real: start.stage == StartStage::FindingNodes,
                allows_restart: false,
                node: None,
            };
            GroupEvent::Unplaceable { start: start.id, cause: world.history.add_loss(*cause, record) }
        }
        News::Hung { call, process, cause } => {
            let is_real = !launches.process(process).is_abandoned;
            let record = LossRecord { is_real, allows_restart: true, node: None };
            GroupEvent::Hung { call, cause: world.history.add_loss(*cause, record) }
        }
        News::HooksRan(ran) => end_of_hooks(launches, world, &ran),
        News::Plain(event) => {
            if matches!(event, GroupEvent::Stopped(_)) {
                for launched in launches.processes_where(|launched| !launched.is_abandoned) {
                    launches.abandon(launched.process);
                }
            }
            event
        }
    }
}

fn end_of_hooks(launches: &Launches, world: &mut World<'_>, ran: &HooksRan) -> GroupEvent {
    let number = launches.number_of(ran.start);
    let mut processes =
        launches.processes_where(|launched| launched.start == number && !launched.is_abandoned);
    let name = match (processes.is_empty(), ran.has_failed) {
        (true, _) => "hook outlives its start",
        (false, true) => "hook failed",
        (false, false) => "hooks ran",
    };
    world.cx.count(Section::Reached, name);
    if ran.has_failed {
        let record = LossRecord { is_real: !processes.is_empty(), allows_restart: true, node: None };
        let cause = world.history.add_loss(Report::new(ErrorKind::Method, "it failed"), record);
        return GroupEvent::HooksRan { start: ran.start, result: Err(cause.message) };
    }
    // The replicas that one resize adds share one run of the hooks.
    if let Some(resize) = world.history.resizes.under_way()
        && launches.start(number).replica.is_some()
        && processes.iter().any(|launched| resize.heirs.contains(&launched.process))
    {
        world.cx.count(Section::Reached, "hooks ran for added replicas");
        processes = launches.processes_where(|launched| resize.heirs.contains(&launched.process));
    }
    for launched in processes {
        world.history.process(launched.process).awaited_hooks.retain(|object| !ran.objects.contains(object));
    }
    GroupEvent::HooksRan { start: ran.start, result: Ok(()) }
}

fn fault_of_node(
    launches: &Launches,
    world: &mut World<'_>,
    process: ProcessNumber,
    cause: Report,
) -> (StartId, usize, Report, Reach) {
    let Launched { start, replica, is_abandoned, node, .. } = launches.process(process);
    let record = LossRecord { is_real: !is_abandoned, allows_restart: true, node: Some((node, start)) };
    (launches.start(start).id, replica, world.history.add_loss(cause, record), Reach::Node(node))
}
