//! Passes events to the real group, and its actions to the parts that carry them out.

use std::collections::VecDeque;
use std::time::Duration;

use rankwise_core::group::{CallAction, GroupEvent, Issuer, ProcessAction, RankEvent};
use rankwise_proto::error::Report;
use rankwise_proto::ids::ClientId;
use rankwise_proto::messages::call::{Action, Signal};
use rankwise_proto::resources::Placed;

use super::callers::{Callers, Ended, Group};
use super::checkpoints::Checkpoints;
use super::connections::Connections;
use super::gateway::Gateway;
use super::hangs::HangTracer;
use super::hooks::Hooks;
use super::launches::{Launched, StartStage};
use super::news::{News, loss_of, put_into_words};
use super::program::{call_amid_hooks, disturb};
use super::resizer::Resizer;
use super::standstills::Standstills;
use super::supervisor::Supervisor;
use super::trials::Trials;
use super::watch::{Watch, count_circle};
use super::workload::Program;
use super::world::World;
use crate::check::check;
use crate::context::time_of;
use crate::event::{Operation, SupervisorEvent, UserEvent, WatchEvent};
use crate::records::Step;
use crate::scenario::Scenario;
use crate::states::CODEC;
use crate::tally::Section;
use crate::wire::{Payload, ProcessNumber, ToGateway};

pub struct Driver {
    group: Group,
    callers: Callers,
    connections: Connections,
    supervisor: Supervisor,
    checkpoints: Checkpoints,
    resizer: Resizer,
    /// Those that wait for the one under way.
    operations: VecDeque<Operation>,
    hooks: Hooks,
    hangs: HangTracer,
    gateway: Gateway,
    watch: Watch,
    trials: Trials,
    standstills: Standstills,
}

impl Driver {
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            group: Group::new(scenario.settings(), CODEC),
            callers: Callers::default(),
            connections: Connections::new(scenario.most_ranks()),
            supervisor: Supervisor::default(),
            checkpoints: Checkpoints::default(),
            resizer: Resizer::Idle,
            operations: VecDeque::new(),
            hooks: Hooks::default(),
            hangs: HangTracer::default(),
            gateway: Gateway::default(),
            watch: Watch::default(),
            trials: Trials::default(),
            standstills: Standstills::default(),
        }
    }

    pub fn next_timeout(&self) -> Option<Duration> {
        self.group.next_timeout().map(time_of)
    }

    pub fn on_timeout(&mut self, world: &mut World<'_>) {
        if self.trials.is_under_way() && world.history.is_a_deadline(world.cx.now()) {
            self.trials.call_off(&mut world.cx);
        }
        self.tell(world, News::Plain(GroupEvent::Timeout));
        self.settle(world);
    }

    pub fn on_user(&mut self, world: &mut World<'_>, event: UserEvent) {
        let (next_call, was_free) = (world.history.next_call(), self.must_serve_at_once(world));
        let mut program = Program { world, group: &mut self.group, callers: &mut self.callers };
        match event {
            UserEvent::Begin(operation) => self.operations.push_back(operation),
            UserEvent::Committed => self.checkpoints.go_on(&mut program),
            UserEvent::ContinueHook(object) => {
                self.standstills.on_movement(program.world.cx.now());
                self.hooks.go_on(&mut program, object);
            }
            _ => program.handle(event),
        }
        self.settle(world);
        if was_free
            && next_call < world.history.next_call()
            && self.callers.is_awaited(&self.group, next_call)
        {
            let call = world.history.call(next_call);
            if call.spec.routing.is_free_to_choose() {
                check!(Resized, call.was_sent(), "call {next_call} waits for a resize");
                world.cx.count(Section::Reached, "served during a resize");
            }
        }
    }

    pub fn on_client(&mut self, world: &mut World<'_>, client: ClientId, message: ToGateway) {
        self.standstills.on_movement(world.cx.now());
        let mut program = Program { world, group: &mut self.group, callers: &mut self.callers };
        self.gateway.handle(&mut program, client, message);
        self.settle(world);
    }

    pub fn on_watch(&mut self, world: &mut World<'_>, event: WatchEvent) {
        match event {
            WatchEvent::Ask => {
                if self.gateway.has_open_calls() || self.hooks.is_any_running() {
                    let is_changing = self.is_awaiting_processes(world) || self.hooks.is_any_working();
                    let is_anyone_waiting = self.resizer != Resizer::Idle
                        || self.callers.is_any_attentive(world.cx.now(), &self.group);
                    self.standstills.check(
                        world,
                        &self.connections,
                        &self.gateway,
                        is_changing || !is_anyone_waiting,
                    );
                } else {
                    self.standstills.reset(world.cx.now());
                }
                self.trials.calls_given_up = world.cluster.calls_given_up();
                self.watch.ask(world, &self.group, &self.connections, self.hooks.is_any_running());
            }
            WatchEvent::Activity { round, process, activity } => {
                self.watch.on_activity(round, process, *activity)
            }
            WatchEvent::Search => self.break_circles(world),
        }
        self.settle(world);
    }

    /// Whether some rank has no process that takes calls, or one runs that is no rank's any more.
    fn is_awaiting_processes(&self, world: &World<'_>) -> bool {
        let placed = self.supervisor.placement.len().min(self.group.world_size());
        let connected = Vec::from_iter(self.connections.processes().map(|(rank, _)| rank));
        (0..placed.max(world.history.resizes.world_size())).any(|rank| !connected.contains(&rank))
            || connected.len() != world.cluster.running().len()
            || self.supervisor.phase() == "moving"
    }

    fn break_circles(&mut self, world: &mut World<'_>) {
        let circles = self.watch.search(&self.group, &self.connections);
        if !circles.is_empty() {
            self.standstills.on_verdict(world.cx.now());
        }
        if self.trials.holds_back(&mut world.cx, &self.group, &self.callers, &circles) {
            return;
        }
        for circle in circles {
            count_circle(&mut world.cx, &circle);
            self.group.break_circle(circle.sequence, circle.report);
        }
    }

    /// Whether replicas are being added or stopped, and nothing else is in the way of a call that any replica may take.
    fn must_serve_at_once(&self, world: &mut World<'_>) -> bool {
        let Some(resize) = world.history.resizes.under_way() else { return false };
        matches!(resize.step, Step::AddedReplicas | Step::RemovedReplicas)
            && !resize.is_troubled
            && self.callers.oldest().is_none()
            && (0..resize.from.min(resize.to)).all(|rank| self.connections.traffic.is_idle(rank))
    }

    pub fn on_resized(&mut self, world: &mut World<'_>, answer: Result<Vec<Placed>, Box<Report>>) {
        if let Ok(groups) = &answer {
            self.supervisor.on_placed(&groups[0]);
        }
        self.resizer.on_answer(world, &mut self.group, answer.is_ok());
        self.settle(world);
    }

    pub fn forget_files(&mut self) {
        self.checkpoints.forget_files();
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
            self.standstills.on_movement(world.cx.now());
            if matches!(event, RankEvent::Failed(_)) {
                self.trials.call_off(&mut world.cx);
            }
            self.group.handle_rank(world.cx.instant(), rank, id, event);
            self.carry_out(world);
        }
    }

    fn settle(&mut self, world: &mut World<'_>) {
        self.carry_out(world);
        loop {
            if let Some(news) = self.supervisor.next_news() {
                self.tell(world, news);
            } else if self.gateway.has_cancellations() {
                let mut program = Program { world, group: &mut self.group, callers: &mut self.callers };
                self.gateway.cancel_children(&mut program);
                self.carry_out(world);
            } else if let Some((start, object)) = self.hooks.next_through() {
                self.group.on_hook_ended(start, object);
            } else if let Some(ran) = self.hooks.next_ended() {
                self.tell(world, News::HooksRan(ran));
            } else if let Some(ended) = self.callers.next_ended() {
                self.on_call_ended(world, ended);
            } else if self.resizer == Resizer::Idle
                && !self.checkpoints.is_busy()
                && let Some(operation) = self.operations.pop_front()
            {
                self.begin(world, operation);
            } else {
                break;
            }
        }
        self.callers.check_sleepers(&self.group);
        self.gateway.check_cancellations(world, &self.group, &self.connections.traffic);
        if std::mem::take(&mut self.callers.has_dropped) {
            self.trials.call_off(&mut world.cx);
        }
        self.trials.check(world, &self.group, &self.callers);
        if self.gateway.has_open_calls() || self.hooks.is_any_running() {
            self.watch.schedule(&mut world.cx);
        }
    }

    fn on_call_ended(&mut self, world: &mut World<'_>, ended: Ended) {
        let issuer = world.history.call(ended.number).spec.issuer;
        let mut program = Program { world, group: &mut self.group, callers: &mut self.callers };
        match issuer {
            Issuer::Driver => self.checkpoints.on_call_ended(&mut program, ended.number, ended.completed),
            Issuer::Hook(object) => {
                self.hooks.on_call_ended(&mut world.cx, object, ended.number, ended.completed.is_some())
            }
            Issuer::Client(call, _) => self.gateway.on_chunk_ended(&mut program, call, ended),
        }
        self.carry_out(world);
    }

    fn begin(&mut self, world: &mut World<'_>, operation: Operation) {
        world.cx.trace(format_args!("  {operation:?} begins"));
        disturb(&mut world.cx, &world.scenario, true);
        let mut program = Program { world, group: &mut self.group, callers: &mut self.callers };
        match operation {
            Operation::Checkpoint => self.checkpoints.checkpoint(&mut program),
            Operation::Resume => self.checkpoints.resume(&mut program),
            Operation::Restore => {
                let object = program.draw_object();
                self.checkpoints.restore(&mut program, object);
            }
            Operation::Resize => self.resizer.begin(world, &mut self.group, &self.supervisor.lost_nodes),
        }
        self.carry_out(world);
    }

    fn tell(&mut self, world: &mut World<'_>, news: News) {
        for rank in 0..world.scenario.most_ranks() {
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
        let event = put_into_words(&mut self.supervisor.launches, world, news);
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
            self.standstills.on_movement(world.cx.now());
            match action {
                CallAction::Send { request, parts } => {
                    // It goes ahead of the queue, and others may then pass a call that has to wait for it.
                    let is_from_hook =
                        self.group.call_in_flight(request.call).is_some_and(|call| call.is_from_hook());
                    if is_from_hook && matches!(request.action, Action::InvokeConcurrently(_)) {
                        self.trials.call_off(&mut world.cx);
                    }
                    self.connections.send(world, &request, &parts)
                }
                CallAction::Signal { rank, call, signal } => {
                    if matches!(signal, Signal::Cancel | Signal::Halt) {
                        self.gateway.on_cancelled(call, rank);
                        self.trials.call_off(&mut world.cx);
                    }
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
            match &action {
                ProcessAction::StopEnded(_) => self.callers.on_stop_ended(),
                ProcessAction::RunHooks { start, objects } => {
                    call_amid_hooks(&mut world.cx, &world.scenario);
                    self.hooks.run(&mut world.cx, *start, objects.clone())
                }
                ProcessAction::TraceHang { call, cause, .. } => {
                    self.hangs.trace(world, &self.connections, *call, cause.clone())
                }
                ProcessAction::ResizeEnded(result) => {
                    self.resizer.on_ended(world, &self.group, result.clone(), &self.supervisor.lost_nodes)
                }
                _ => {}
            }
            let is_a_change = matches!(
                action,
                ProcessAction::Start { .. }
                    | ProcessAction::Stop { .. }
                    | ProcessAction::StopReplica { .. }
                    | ProcessAction::RunHooks { .. }
                    | ProcessAction::PauseCutting
            );
            let is_a_stop = matches!(
                action,
                ProcessAction::Stop { .. }
                    | ProcessAction::StopReplica { .. }
                    | ProcessAction::Hasten { .. }
                    | ProcessAction::StopEnded(_)
                    | ProcessAction::ResizeEnded(Err(_))
            );
            if is_a_stop {
                self.trials.call_off(&mut world.cx);
            }
            if is_a_change {
                self.standstills.on_movement(world.cx.now());
                disturb(&mut world.cx, &world.scenario, self.resizer != Resizer::Idle);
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
        world.history.resizes.check_idle();
        let (world_size, places) = (world.history.resizes.world_size(), self.supervisor.placement.len());
        check!(Devices, places == world_size, "{world_size} ranks hold {places} devices");
        self.connections.check_idle();
        self.gateway.check_idle();
        check!(NoLeak, self.group.usage() == (0, 0), "calls and bytes are left: {:?}", self.group.usage());
        for (rank, backlog) in self.group.backlogs(world.cx.instant()).iter().enumerate() {
            check!(NoLeak, backlog.calls == 0, "rank {rank} still counts {} calls", backlog.calls);
        }
        let (live, running) =
            (world.history.objects_where(|object| object.is_live()), world.cluster.running());
        let needed = if live.is_empty() { 0 } else { world_size };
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
