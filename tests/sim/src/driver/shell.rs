//! Passes events to the real group, and its actions to the parts that carry them out.

use std::time::Duration;

use rankwise_core::group::{CallAction, GroupEvent, ProcessAction, RankEvent};
use rankwise_proto::error::Report;
use rankwise_proto::messages::call::Signal;
use rankwise_proto::resources::Placed;

use super::callers::{CODEC, Callers, Group};
use super::connections::Connections;
use super::launches::{Launched, StartStage};
use super::supervisor::{News, Supervisor, loss_of};
use super::workload::Program;
use super::world::World;
use crate::check::check;
use crate::context::{millis, time_of};
use crate::event::{Event, SupervisorEvent, UserEvent};
use crate::scenario::Scenario;
use crate::wire::{Payload, ProcessNumber};

pub struct Driver {
    group: Group,
    callers: Callers,
    connections: Connections,
    supervisor: Supervisor,
}

impl Driver {
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            group: Group::new(scenario.settings(), CODEC),
            callers: Callers::default(),
            connections: Connections::new(scenario.world_size()),
            supervisor: Supervisor::default(),
        }
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        self.group.next_timeout().map(time_of)
    }

    pub fn on_timeout(&mut self, world: &mut World<'_>) {
        self.tell(world, News::Plain(GroupEvent::Timeout));
        self.settle(world);
    }

    pub fn on_user(&mut self, world: &mut World<'_>, event: UserEvent) {
        Program { world, group: &mut self.group, callers: &mut self.callers }.handle(event);
        self.settle(world);
    }

    pub fn on_replies(&mut self, world: &mut World<'_>, process: ProcessNumber) {
        if let Some(rank) = self.connections.rank_of(process) {
            self.read_replies(world, rank);
            self.settle(world);
        }
    }

    pub fn on_supervisor(&mut self, world: &mut World<'_>, event: SupervisorEvent) {
        self.supervisor.handle(world, event);
        self.settle(world);
    }

    pub fn on_answer(&mut self, world: &mut World<'_>, answer: Result<Vec<Placed>, Box<Report>>) {
        self.supervisor.on_answer(world, answer);
        self.settle(world);
    }

    pub fn phase(&self) -> &'static str {
        self.supervisor.phase()
    }

    fn read_replies(&mut self, world: &mut World<'_>, rank: usize) {
        while let Some((id, event)) = self.connections.receive(world, rank) {
            world.cx.trace(format_args!("  rank {rank} says of {id:?}: {event:?}"));
            self.group.handle_rank(world.cx.instant(), rank, id, event);
            self.carry_out(world);
        }
    }

    fn settle(&mut self, world: &mut World<'_>) {
        self.carry_out(world);
        while let Some(news) = self.supervisor.next_news() {
            self.tell(world, news);
        }
        self.callers.check_sleepers(&self.group);
    }

    fn tell(&mut self, world: &mut World<'_>, news: News) {
        for rank in 0..world.scenario.world_size() {
            self.read_replies(world, rank);
        }
        if let News::Launched(number) = news {
            let launches = &mut self.supervisor.launches;
            let start = launches.start(number);
            let is_awaited = self.group.awaits(start.id);
            check!(
                RealLoss,
                is_awaited == (start.stage == StartStage::Launching),
                "start {number} is {:?}",
                start.stage
            );
            if is_awaited {
                launches.set_stage(number, StartStage::Connected);
                for launched in launches.processes_where(|launched| launched.start == number) {
                    self.connections.connect(launched.rank, launched.process);
                }
            }
        }
        let event = self.supervisor.put_into_words(world, news);
        match &event {
            GroupEvent::Lost { start, cause, .. } => {
                world.cx.trace(format_args!("  lost in {start:?}: {cause}"))
            }
            GroupEvent::Started { start, .. } => world.cx.trace(format_args!("  started {start:?}")),
            other => world.cx.trace(format_args!("  {other:?}")),
        }
        world.history.set_signalled(matches!(event, GroupEvent::Signalled { .. }));
        self.group.handle(world.cx.instant(), event);
        self.carry_out(world);
        world.history.set_signalled(false);
    }

    fn carry_out(&mut self, world: &mut World<'_>) {
        let mut unconnected_halts = Vec::new();
        while let Some(action) = self.group.next_call_action() {
            match action {
                CallAction::Send { request, parts } => self.connections.send(world, &request, &parts),
                CallAction::Signal { rank, call, signal } => {
                    if !self.connections.signal(world, rank, call, signal) && signal == Signal::Halt {
                        unconnected_halts.push((rank, call));
                    }
                }
                CallAction::Wake(key) => self.callers.wake(&mut world.cx, key),
                CallAction::CloseLanes => self.connections.close_all(world),
                CallAction::Disconnect(ranks) => {
                    for rank in ranks {
                        self.connections.disconnect(world, rank);
                    }
                }
            }
        }
        while let Some(action) = self.group.next_process_action() {
            world.cx.trace(format_args!("  {action:?}"));
            if let ProcessAction::StopEnded(_) = action {
                self.callers.on_stop_ended();
            }
            // Starts and stops are short, and faults at random times would seldom fall into them.
            let is_a_change = matches!(
                action,
                ProcessAction::Start { .. } | ProcessAction::Stop { .. } | ProcessAction::StopReplica { .. }
            );
            if is_a_change && world.cx.one_in(3) {
                world.cx.within(millis(150), Event::Fault);
            }
            self.supervisor.carry_out(world, action);
        }
        for (rank, call) in unconnected_halts {
            self.group.handle_rank(world.cx.instant(), rank, call, RankEvent::Halted { begun: 0 });
            self.carry_out(world);
        }
    }

    /// When nothing more is going to happen.
    pub fn check_idle(&self, world: &World<'_>) {
        self.callers.check_none_waits();
        self.connections.check_idle();
        check!(NoLeak, self.group.usage() == (0, 0), "calls and bytes are left: {:?}", self.group.usage());
        for (rank, backlog) in self.group.backlogs(world.cx.instant()).iter().enumerate() {
            check!(NoLeak, backlog.calls == 0, "rank {rank} still counts {} calls", backlog.calls);
        }
        let (live, running) =
            (world.history.objects_where(|object| object.is_live()), world.cluster.running());
        let needed = if live.is_empty() { 0 } else { world.scenario.world_size() };
        check!(NoProcessLeft, running.len() <= needed, "{running:?} run with no object to keep");
        check!(Budget, running.len() >= needed, "only {running:?} run, though {live:?} are live");
        for process in running {
            let objects = world.cluster.objects_in(process);
            check!(NoLeak, objects == live, "process {process} has {objects:?}, and {live:?} are live");
        }
    }
}

/// For faults. Each returns whether it has hit something.
impl Driver {
    /// One of the processes that are being launched cannot be started.
    pub fn fail_start(&mut self, world: &mut World<'_>) -> bool {
        let launches = &self.supervisor.launches;
        let is_launching =
            |launched: &Launched| launches.start(launched.start).stage == StartStage::Launching;
        let Some(launched) = world.cx.pick_if_any(&launches.processes_where(is_launching)) else {
            return false;
        };
        self.supervisor.report_loss(launched.process, loss_of(launched.rank, "could not be started"), true);
        self.settle(world);
        true
    }

    /// A signal reaches one process, or all on its node.
    pub fn signal(&mut self, world: &mut World<'_>) -> bool {
        let alive = self.supervisor.launches.processes_where(|launched| !launched.is_gone);
        let Some(first) = world.cx.pick_if_any(&alive) else { return false };
        let reaches_node = world.cx.one_in(2);
        for launched in alive {
            if launched.process == first.process || (reaches_node && launched.node == first.node) {
                self.tell(world, News::Signalled(launched.process));
            }
        }
        self.settle(world);
        true
    }

    /// Something arrives that is about processes which are given up, or about a call which is over.
    pub fn send_stale_event(&mut self, world: &mut World<'_>) -> bool {
        let launches = &self.supervisor.launches;
        let abandoned = launches.processes_where(|launched| launched.is_abandoned);
        let Some(Launched { process, start, rank, replica, .. }) = world.cx.pick_if_any(&abandoned) else {
            return false;
        };
        let is_stopped =
            abandoned.iter().all(|other| (other.start, other.replica) != (start, replica) || other.is_gone);
        match (world.cx.below(6), self.connections.last_ended()) {
            (0, _) => self.tell(world, News::Launched(start)),
            (1, _) => self.tell(world, News::Unplaceable(start, loss_of(rank, "had no node"))),
            (2, _) if is_stopped => {
                let event = GroupEvent::ReplicaStopped { start: launches.start(start).id, replica };
                self.tell(world, News::Plain(event));
            }
            (3, Some(id)) => {
                self.group.handle_rank(world.cx.instant(), rank, id, RankEvent::Done(Payload::default()))
            }
            _ => self.supervisor.report_loss(process, loss_of(rank, "was lost long ago"), false),
        }
        self.settle(world);
        true
    }
}
