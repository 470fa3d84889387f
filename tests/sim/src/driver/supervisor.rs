//! Carries out a group's actions on processes, and tells it what becomes of them.

use std::collections::VecDeque;
use std::time::Duration;

use rankwise_core::group::{GroupEvent, ProcessAction, StartId};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::head::Want;
use rankwise_proto::messages::worker::StopMode;
use rankwise_proto::resources::Placed;

use super::launches::{Launched, Launches, Start, StartStage};
use super::news::{News, loss_of};
use super::world::World;
use crate::check::check;
use crate::context::millis;
use crate::event::{Ending, Event, StartNumber, SupervisorEvent};
use crate::scenario::{GROUP, JOB};
use crate::tally::Section;
use crate::wire::{ProcessNumber, ToRank};

const LAUNCH_TIME: Duration = millis(150);

#[derive(Default)]
pub(super) struct Supervisor {
    pub launches: Launches,
    news: VecDeque<News>,
    /// The node of each rank.
    pub placement: Vec<NodeId>,
    pub lost_nodes: Vec<NodeId>,
    /// While a move is asked for, how many nodes were known to be lost when it was.
    moving: Option<usize>,
    stopping_replicas: Vec<(StartId, usize)>,
    /// While all processes are being stopped, the ranks that have had to be killed.
    stopping: Option<Vec<usize>>,
    is_hurried: bool,
}

/// What the group asks for.
impl Supervisor {
    pub fn carry_out(&mut self, world: &mut World<'_>, action: ProcessAction) {
        match action {
            ProcessAction::Start { start, replica, restart_count, language, world_size } => {
                let inherits = world.history.on_start(replica, world_size, restart_count);
                world.history.language_started = language;
                if restart_count > 0 && !(inherits && replica.is_some()) {
                    world.cx.count(Section::Restart, if replica.is_some() { "replica" } else { "group" });
                }
                let number = self.launches.add_start(Start {
                    id: start,
                    replica,
                    world_size,
                    inherits,
                    stage: StartStage::FindingNodes,
                });
                self.find_nodes(world, number);
            }
            ProcessAction::Explain { start, replica, cause } => {
                let (start, cause) = (self.launches.number_of(start), Box::new(cause));
                world.cx.within(
                    millis(1000),
                    Event::Supervisor(SupervisorEvent::Explained { start, replica, cause }),
                );
            }
            ProcessAction::StopReplica { start, replica, mode, grace } => {
                self.stopping_replicas.push((start, replica));
                self.stop(world, Some(replica), mode, grace);
            }
            ProcessAction::Stop { mode, grace } => {
                check!(NoProcessLeft, self.stopping.is_none(), "a second stop begins during the first");
                self.stopping = Some(Vec::new());
                self.stop(world, None, mode, grace);
            }
            ProcessAction::Hasten { grace } => {
                for launched in self.launches.processes_where(|launched| !launched.is_gone) {
                    world.cluster.stop(&mut world.cx, launched.process, StopMode::Abandon, grace);
                }
            }
            ProcessAction::WarnOfWait(_) => {}
            ProcessAction::PauseCutting => {
                world.cx.within(millis(50), Event::Supervisor(SupervisorEvent::CuttingPaused))
            }
            // The shell has passed these to those whom they concern.
            ProcessAction::RunHooks { .. }
            | ProcessAction::TraceHang { .. }
            | ProcessAction::ResizeEnded(_) => {}
            ProcessAction::StopEnded(result) => {
                world.history.on_stop_ended();
                let running = world.cluster.running();
                check!(NoProcessLeft, result.is_err() || running.is_empty(), "{running:?} outlive the stop");
            }
            ProcessAction::Warn(warning) => world.history.on_warning(&warning),
            ProcessAction::RecordFailure(report) => world.history.on_failure_recorded(&report),
            // Simulated collectives see the end of a peer by themselves.
            ProcessAction::AnnounceLoss { .. } => {}
        }
    }

    fn find_nodes(&mut self, world: &mut World<'_>, start: StartNumber) {
        let Start { replica, world_size, inherits, .. } = self.launches.start(start);
        let scenario = world.scenario.resized(world_size);
        check!(Devices, world_size <= self.placement.len(), "{world_size} ranks start on fewer devices");
        let mut ranks: Vec<usize> = (0..scenario.world_size()).collect();
        ranks.retain(|&rank| replica.is_none_or(|replica| scenario.replica_of(rank) == replica));
        if let Some(&rank) = ranks.iter().find(|&&rank| self.lost_nodes.contains(&self.placement[rank])) {
            if scenario.max_restarts == 0 {
                self.news.push_back(News::Unplaceable(start, loss_of(rank, "has no node")));
            } else if self.moving.is_none() {
                self.moving = Some(self.lost_nodes.len());
                let want = Want::Move { group: GROUP.to_owned(), unreachable: self.lost_nodes.clone() };
                world.head.ask(&mut world.cx, JOB, want, scenario.placement_timeout);
            }
            return;
        }
        for rank in ranks {
            for old in self.launches.processes_where(|launched| launched.rank == rank) {
                check!(
                    NoProcessLeft,
                    !world.cluster.is_running(old.process),
                    "rank {rank} gets a second process"
                );
            }
            let (node, replica) = (self.placement[rank], scenario.replica_of(rank));
            let process = world.cluster.start(rank, node);
            world.history.add_process(rank, world_size, inherits);
            world.cx.trace(format_args!("  rank {rank} is process {process}, on node {}", node.0));
            let launched =
                Launched { process, start, rank, replica, node, is_abandoned: false, is_gone: false };
            self.launches.add_process(launched);
        }
        self.launches.set_stage(start, StartStage::Launching);
        world.cx.within(LAUNCH_TIME, Event::Supervisor(SupervisorEvent::Launched(start)));
    }

    fn stop(&mut self, world: &mut World<'_>, replica: Option<usize>, mode: StopMode, grace: Duration) {
        self.launches.give_up(replica);
        let is_meant = |launched: &Launched| replica.is_none_or(|replica| launched.replica == replica);
        let mut stopped = Vec::new();
        for launched in self.launches.processes_where(|launched| is_meant(launched) && !launched.is_abandoned)
        {
            stopped.push((launched.rank, launched.process));
            world.cluster.stop(&mut world.cx, launched.process, mode, grace);
            if mode == StopMode::Drain {
                let whole = world.scenario.settings().shutdown_grace;
                check!(WholeGrace, grace == whole, "rank {} gets {grace:?} of {whole:?}", launched.rank);
            }
            if mode == StopMode::Abandon || replica.is_some() {
                self.launches.abandon(launched.process);
            } else if self.launches.start(launched.start).stage != StartStage::Connected {
                // At a stop, an agent drops the lanes that no driver has claimed.
                world.cluster.send(&mut world.cx, launched.process, ToRank::Close);
            }
        }
        world.history.on_stop(&stopped, replica, mode);
        world.cx.within(millis(5), Event::Supervisor(SupervisorEvent::CheckStops));
    }
}

/// What the head and the agents say.
impl Supervisor {
    pub fn on_placed(&mut self, group: &Placed) {
        self.placement = group.placements.iter().map(|placement| placement.node).collect();
    }

    pub fn on_answer(&mut self, world: &mut World<'_>, answer: Result<Vec<Placed>, Box<Report>>) {
        let is_news_since = self.moving.take().is_some_and(|known| known < self.lost_nodes.len());
        if let Ok(groups) = &answer {
            self.on_placed(&groups[0]);
        }
        for start in self.launches.starts_at(StartStage::FindingNodes) {
            match &answer {
                Err(report) if !is_news_since => {
                    let cause = Report { kind: ErrorKind::WorkerLost, ..Report::clone(report) };
                    self.news.push_back(News::Unplaceable(start, Box::new(cause)));
                }
                _ => self.find_nodes(world, start),
            }
        }
    }

    pub fn handle(&mut self, world: &mut World<'_>, event: SupervisorEvent) {
        match event {
            SupervisorEvent::Launched(start) => {
                let processes = self.launches.processes_where(|launched| launched.start == start);
                let can_connect =
                    processes.iter().all(|launched| world.cluster.is_reachable(launched.process));
                if can_connect && self.launches.start(start).stage == StartStage::Launching {
                    self.news.push_back(News::Launched(start));
                }
            }
            SupervisorEvent::Ended(process, ending) => self.on_ended(process, ending),
            SupervisorEvent::NodeLost(node) => {
                self.lost_nodes.push(node);
                let is_hit = |launched: &Launched| launched.node == node && !launched.is_gone;
                for Launched { process, rank, .. } in self.launches.processes_where(is_hit) {
                    self.launches.mark_gone(process);
                    self.news.push_back(News::NodeLost {
                        process,
                        cause: loss_of(rank, "was lost with its node"),
                    });
                }
            }
            SupervisorEvent::Explained { start, replica, mut cause } => {
                let is_blamed = |launched: &Launched| {
                    let is_whole = self.launches.start(start).replica.is_none();
                    (launched.start, Some(launched.rank)) == (start, cause.rank)
                        && (is_whole || launched.replica == replica)
                };
                let blamed = self.launches.processes_where(is_blamed);
                check!(
                    RealLoss,
                    blamed.len() == 1,
                    "a failed rebuild blames a rank of another start: {cause}"
                );
                let process = blamed[0].process;
                let is_real =
                    world.cluster.has_failed_a_rebuild(process) || !world.cluster.is_running(process);
                if self.launches.start(start).replica.is_none() && world.cx.one_in(2) {
                    cause.kind = ErrorKind::Checkpoint;
                }
                self.report_loss(process, cause, is_real);
            }
            SupervisorEvent::HangTraced { call, process, cause } => {
                self.news.push_back(News::Hung { call, process, cause })
            }
            SupervisorEvent::CuttingPaused => self.news.push_back(News::Plain(GroupEvent::CuttingPaused)),
            SupervisorEvent::CheckStops => {}
            SupervisorEvent::Hurry => {
                self.is_hurried |= self.stopping.is_some();
                self.news.push_back(News::Plain(GroupEvent::Hurry));
            }
        }
        self.check_stops();
    }

    fn on_ended(&mut self, process: ProcessNumber, ending: Ending) {
        let rank = self.launches.process(process).rank;
        self.launches.mark_gone(process);
        let mut cause = loss_of(rank, &format!("ended: {ending:?}"));
        if ending == Ending::Overdue {
            cause.kind = ErrorKind::Stopped;
            if let Some(overdue) = &mut self.stopping {
                overdue.push(rank);
            }
        }
        // A user who will not wait has the ranks exit with calls still to run.
        if !matches!(ending, Ending::Exited | Ending::Overdue) {
            let Launched { start, replica, .. } = self.launches.process(process);
            let (start, cause) = (self.launches.start(start).id, Report::clone(&cause));
            self.news.push_back(News::Plain(GroupEvent::Crashed { start, replica, cause }));
        }
        self.report_loss(process, cause, ending != Ending::Exited || self.is_hurried);
    }

    pub fn report_loss(&mut self, process: ProcessNumber, cause: Box<Report>, is_real: bool) {
        self.news.push_back(News::Lost { process, cause, is_real });
    }

    fn check_stops(&mut self) {
        let left = self.launches.processes_where(|launched| !launched.is_gone);
        let is_gone = |(_, replica): &mut (StartId, usize)| left.iter().all(|left| left.replica != *replica);
        for (start, replica) in self.stopping_replicas.extract_if(.., is_gone) {
            self.news.push_back(News::Plain(GroupEvent::ReplicaStopped { start, replica }));
        }
        if let Some(mut overdue) = self.stopping.take_if(|_| left.is_empty()) {
            overdue.sort_unstable();
            self.is_hurried = false;
            self.news.push_back(News::Plain(GroupEvent::Stopped(Ok(overdue))));
        }
    }
}

/// For the shell.
impl Supervisor {
    pub fn next_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    /// What the group is doing, as far as its processes show.
    pub fn phase(&self) -> &'static str {
        if self.stopping.is_some() {
            "stopping"
        } else if !self.stopping_replicas.is_empty() {
            "stopping a replica"
        } else if self.moving.is_some() {
            "moving"
        } else if !self.launches.starts_at(StartStage::Launching).is_empty() {
            "launching"
        } else if self.launches.processes_where(|launched| !launched.is_gone).is_empty() {
            "without processes"
        } else {
            "connected"
        }
    }
}
