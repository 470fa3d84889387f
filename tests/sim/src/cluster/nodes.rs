//! All nodes, and what their agents do: start, stop and watch processes, and report their ends.

use std::time::Duration;

use rankwise_core::node::ORPHAN_GRACE;
use rankwise_proto::ids::{CallId, CallNumber, NodeId, ObjectId};
use rankwise_proto::messages::worker::StopMode;

use super::collectives::Collectives;
use super::hindrance::Held;
use super::process::{Node, Process};
use super::rank::{Outside, Traps};
use crate::check::check;
use crate::context::{Context, millis};
use crate::event::{Ending, Event, HeadEvent, ProcessEvent, SupervisorEvent, WatchEvent};
use crate::records::History;
use crate::tally::Section;
use crate::wire::{Answer, FromRank, ProcessNumber, ToRank, Value, Work};

/// The longest that an agent waits for a process's last output before it reports its end.
const REPORT_LATENCY: Duration = millis(50);

pub struct Cluster {
    liveness: Duration,
    /// By id.
    nodes: Vec<Node>,
    processes: Vec<Process>,
    collectives: Collectives,
    traps: Traps,
}

/// For the driver.
impl Cluster {
    pub fn new(liveness: Duration) -> Self {
        Self {
            liveness,
            nodes: Vec::new(),
            processes: Vec::new(),
            collectives: Collectives::default(),
            traps: Traps::default(),
        }
    }

    pub fn add_node(&mut self, is_local: bool) -> NodeId {
        self.nodes.push(Node::new(is_local));
        NodeId(self.nodes.len() as u64 - 1)
    }

    fn node_of(&self, process: ProcessNumber) -> &Node {
        &self.nodes[self.processes[process].node.0 as usize]
    }

    fn with_node(&mut self, process: ProcessNumber) -> (&mut Process, &mut Node) {
        let process = &mut self.processes[process];
        let node = &mut self.nodes[process.node.0 as usize];
        (process, node)
    }

    pub fn is_local(&self, process: ProcessNumber) -> bool {
        self.node_of(process).is_local
    }

    pub fn is_reachable(&self, process: ProcessNumber) -> bool {
        self.node_of(process).is_reachable
    }

    /// Whether it runs, on a node that the driver can reach.
    pub fn is_running(&self, process: ProcessNumber) -> bool {
        !self.processes[process].has_ended && self.is_reachable(process)
    }

    pub fn running(&self) -> Vec<ProcessNumber> {
        (0..self.processes.len()).filter(|&process| self.is_running(process)).collect()
    }

    pub fn objects_in(&self, process: ProcessNumber) -> Vec<ObjectId> {
        self.processes[process].rank.objects()
    }

    /// What the object was last restored to, if the process has it.
    pub fn state_in(&self, process: ProcessNumber, object: ObjectId) -> Option<Value> {
        self.processes[process].rank.state_of(object)
    }

    pub fn hangs(&self, process: ProcessNumber) -> bool {
        self.processes[process].rank.hangs()
    }

    pub fn has_failed_a_rebuild(&self, process: ProcessNumber) -> bool {
        self.processes[process].rank.has_failed_a_rebuild()
    }

    pub fn start(&mut self, rank: usize, node: NodeId) -> ProcessNumber {
        let number = self.processes.len();
        self.processes.push(Process::new(number, rank, node));
        self.collectives.on_process_started(rank);
        if !self.is_reachable(number) {
            self.processes[number].has_ended = true;
            self.collectives.on_process_ended(number);
        }
        number
    }

    pub fn send(&mut self, cx: &mut Context<'_>, process: ProcessNumber, message: ToRank) {
        let (process, node) = self.with_node(process);
        process.send(cx, node, message);
    }

    /// Goes through the agent, and so keeps no order with calls.
    pub fn stop(&mut self, cx: &mut Context<'_>, process: ProcessNumber, mode: StopMode, grace: Duration) {
        self.tell(cx, process, ProcessEvent::Stop(mode, grace));
    }

    pub fn answer(
        &mut self,
        cx: &mut Context<'_>,
        process: ProcessNumber,
        number: CallNumber,
        answer: Answer,
    ) {
        self.tell(cx, process, ProcessEvent::Answer(number, answer));
    }

    pub fn inspect(&mut self, cx: &mut Context<'_>, process: ProcessNumber, round: u64) {
        self.tell(cx, process, ProcessEvent::Inspect(round));
    }

    fn tell(&mut self, cx: &mut Context<'_>, process: ProcessNumber, event: ProcessEvent) {
        if self.is_running(process) {
            let arrival = self.with_node(process).1.arrival(cx);
            cx.at(arrival, Event::Process(process, event));
        }
    }

    /// Whether it would answer a question at once.
    pub fn is_responsive(&self, now: Duration, process: ProcessNumber) -> bool {
        self.is_running(process)
            && self.processes[process].frozen_since.is_none()
            && !self.node_of(process).is_delayed(now)
    }

    /// How many calls all ranks have stopped waiting for, which the gateway may not know yet.
    pub fn calls_given_up(&self) -> usize {
        self.processes.iter().map(|process| process.rank.client.given_up).sum()
    }

    pub fn held_by(&self, process: ProcessNumber) -> Vec<Held> {
        self.processes[process].rank.held(&self.collectives)
    }

    pub fn take_reply(&mut self, now: Duration, process: ProcessNumber) -> Option<FromRank> {
        self.processes[process].take_reply(now)
    }

    pub fn disconnect(&mut self, process: ProcessNumber) {
        self.processes[process].disconnect();
    }
}

/// On the nodes.
impl Cluster {
    pub fn handle(
        &mut self,
        cx: &mut Context<'_>,
        history: &mut History,
        number: ProcessNumber,
        event: ProcessEvent,
    ) {
        let (process, node) = self.with_node(number);
        let mut only = None;
        match event {
            ProcessEvent::Arrive(_) | ProcessEvent::Stop(..) if !node.is_reachable => return,
            ProcessEvent::Arrive(ToRank::Request(_)) if process.has_ended => return,
            ProcessEvent::Arrive(message) => {
                only = match &message {
                    ToRank::Request(request) => Some(request.id),
                    ToRank::Signal(id, _) => Some(*id),
                    ToRank::Close => None,
                };
                process.rank.receive(message);
            }
            ProcessEvent::Answer(call, answer) => process.rank.client.on_answer(call, answer),
            ProcessEvent::Inspect(round) => return self.report_activity(cx, number, round),
            ProcessEvent::Step(id) => only = Some(id),
            ProcessEvent::StepAll => {}
            ProcessEvent::Stop(mode, grace) => {
                process.rank.stop(mode);
                cx.after(grace, Event::Process(number, ProcessEvent::GraceOver));
            }
            ProcessEvent::GraceOver => self.end(cx, number, Ending::Overdue),
            ProcessEvent::Thaw => process.frozen_since = None,
            ProcessEvent::Unresponsive { since } => {
                if process.frozen_since == Some(since) {
                    self.end(cx, number, Ending::Frozen);
                }
            }
            ProcessEvent::HangOverdue => {
                let is_over = process.has_ended || process.rank.is_stopping() || !node.is_reachable;
                check!(Hangs, is_over, "process {number} hangs, and is not stopped");
            }
            ProcessEvent::Orphaned => {
                process.rank.stop(StopMode::Abandon);
                cx.after(ORPHAN_GRACE, Event::Process(number, ProcessEvent::GraceOver));
            }
        }
        self.step(cx, history, number, only);
    }

    fn report_activity(&mut self, cx: &mut Context<'_>, process: ProcessNumber, round: u64) {
        if !self.is_running(process) || self.processes[process].frozen_since.is_some() {
            return;
        }
        let activity = Box::new(self.processes[process].rank.activity(cx.now(), &self.collectives));
        if activity.wait.is_some() || !activity.call_waits.is_empty() {
            let arrival = self.with_node(process).1.arrival(cx);
            cx.at(arrival, Event::Watch(WatchEvent::Activity { round, process, activity }));
        }
    }

    fn step(
        &mut self,
        cx: &mut Context<'_>,
        history: &mut History,
        number: ProcessNumber,
        only: Option<CallId>,
    ) {
        let process = &mut self.processes[number];
        let can_run = !process.has_ended && process.frozen_since.is_none();
        if can_run {
            let (collectives, traps) = (&mut self.collectives, &mut self.traps);
            process.rank.step(&mut Outside { cx, history, collectives, traps }, only);
        }
        let (process, node) = self.with_node(number);
        process.flush(cx, node);
        if can_run && process.rank.is_ready_to_exit() {
            self.end(cx, number, Ending::Exited);
        }
    }

    fn end(&mut self, cx: &mut Context<'_>, number: ProcessNumber, ending: Ending) {
        let (process, node) = self.with_node(number);
        if std::mem::replace(&mut process.has_ended, true) {
            return;
        }
        process.rank.on_process_ended();
        if node.is_reachable {
            let hung_up = node.arrival(cx);
            process.leave_gateway(cx, hung_up);
            let arrival = node.arrival(cx) + cx.delay(REPORT_LATENCY);
            cx.at(arrival, Event::Supervisor(SupervisorEvent::Ended(number, ending)));
        }
        self.collectives.on_process_ended(number);
        for (other, process) in self.processes.iter().enumerate() {
            if !process.has_ended {
                cx.within(REPORT_LATENCY, Event::Process(other, ProcessEvent::StepAll));
            }
        }
    }
}

/// For faults.
impl Cluster {
    pub fn kill(&mut self, cx: &mut Context<'_>, process: ProcessNumber) {
        self.end(cx, process, Ending::Died);
    }

    /// Returns false if it is frozen already.
    pub fn freeze(&mut self, cx: &mut Context<'_>, number: ProcessNumber, duration: Duration) -> bool {
        let process = &mut self.processes[number];
        if process.frozen_since.is_some() {
            return false;
        }
        process.frozen_since = Some(cx.now());
        cx.after(duration, Event::Process(number, ProcessEvent::Thaw));
        cx.after(self.liveness, Event::Process(number, ProcessEvent::Unresponsive { since: cx.now() }));
        true
    }

    /// The next rank that begins such work fails in it.
    pub fn fail_next(&mut self, work: Work) {
        self.traps.failing_work = Some(work);
    }

    /// The next rank that begins a function never ends it, and must be stopped within this time.
    pub fn hang_next(&mut self, longest: Duration) {
        self.traps.hang = Some(longest);
    }

    pub fn delay(&mut self, process: ProcessNumber, until: Duration) {
        self.with_node(process).1.delay_until(until);
    }

    /// The process's node dies, or is cut off and runs on until its agent notices.
    pub fn lose_node(&mut self, cx: &mut Context<'_>, process: ProcessNumber, is_cut: bool) {
        let id = self.processes[process].node;
        self.with_node(process).1.is_reachable = false;
        for number in 0..self.processes.len() {
            if self.processes[number].node != id {
                continue;
            }
            if self.processes[number].lose_replies_in_transit(cx.now()) {
                cx.count(Section::Reached, "replies lost with a node");
            }
            let noticed = cx.now() + self.liveness;
            self.processes[number].leave_gateway(cx, noticed);
            if is_cut {
                cx.after(self.liveness, Event::Process(number, ProcessEvent::Orphaned));
            } else {
                self.end(cx, number, Ending::Died);
            }
        }
        let noticed_after = if is_cut { self.liveness } else { cx.delay(self.liveness) };
        cx.after(noticed_after, Event::Supervisor(SupervisorEvent::NodeLost(id)));
        // The head has a connection of its own, and may notice before or after the driver.
        cx.within(self.liveness * 3, Event::Head(HeadEvent::NodeLost(id)));
    }
}
