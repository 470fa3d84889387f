//! All calls, objects and losses of an episode, and the checks that need more than one of them.

use std::time::Duration;

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::ObjectId;
use rankwise_proto::schema::Language;

use super::call::{CallRecord, CallSpec};
use super::losses::{self, LossNumber, LossRecord, Losses};
use super::objects::ObjectRecord;
use crate::check::check;
use crate::scenario::Scenario;
use crate::wire::{CallNumber, ProcessNumber, Value};

pub struct History {
    scenario: Scenario,
    calls: Vec<CallRecord>,
    /// By id.
    objects: Vec<ObjectRecord>,
    losses: Losses,
    /// The loss that the group has recorded, and not yet stopped processes for.
    recorded_loss: Option<LossNumber>,
    starts: usize,
    /// Whether a signal has been reported, for which the group may stop processes before it records a loss.
    is_signalled: bool,
    /// Those processes, each with its rank first.
    drained: Vec<(usize, ProcessNumber)>,
    is_closed: bool,
    /// Of the latest processes.
    pub language_started: Language,
}

/// Of calls and objects.
impl History {
    pub fn new(scenario: Scenario) -> Self {
        Self {
            scenario,
            language_started: Language::Rust,
            calls: Vec::new(),
            objects: Vec::new(),
            losses: Losses::new(scenario.max_restarts),
            recorded_loss: None,
            starts: 0,
            is_signalled: false,
            drained: Vec::new(),
            is_closed: false,
        }
    }

    pub fn add_object(&mut self) -> ObjectId {
        let id = ObjectId(self.objects.len() as u64);
        self.objects.push(ObjectRecord::default());
        if self.is_closed {
            self.object(id).on_stopped();
        }
        id
    }

    pub fn object(&mut self, id: ObjectId) -> &mut ObjectRecord {
        &mut self.objects[id.0 as usize]
    }

    pub fn objects_where(&self, is_wanted: impl Fn(&ObjectRecord) -> bool) -> Vec<ObjectId> {
        (0..self.objects.len())
            .filter(|&at| is_wanted(&self.objects[at]))
            .map(|at| ObjectId(at as u64))
            .collect()
    }

    pub fn on_built(&mut self, id: ObjectId) {
        let next_loss = self.losses.count();
        self.object(id).on_built(next_loss);
    }

    pub fn on_closed(&mut self) {
        self.is_closed = true;
        for object in &mut self.objects {
            object.on_stopped();
        }
    }

    pub fn next_call(&self) -> CallNumber {
        self.calls.len()
    }

    pub fn add_call(&mut self, spec: CallSpec) -> CallNumber {
        let (number, known_loss) = (self.next_call(), self.object(spec.object).known_loss());
        self.calls.push(CallRecord::new(number, spec, self.scenario.world_size(), known_loss));
        number
    }

    pub fn call(&mut self, number: CallNumber) -> &mut CallRecord {
        &mut self.calls[number]
    }

    pub fn on_build_begun(&mut self, number: CallNumber, rank: usize) {
        self.calls[number].on_begun(rank);
    }

    /// `restored` is what the process's object was restored to, if the process has that object.
    pub fn on_function_begun(
        &mut self,
        number: CallNumber,
        (rank, process): (usize, ProcessNumber),
        restored: Option<Value>,
    ) {
        let call = &mut self.calls[number];
        let object = &mut self.objects[call.spec.object.0 as usize];
        let Some(restored) = restored else {
            // A stopped object is not built again, though calls from before its stop may still be queued.
            let may_be_missing =
                object.built_before().is_none() || (object.is_stopped() && self.losses.is_any_accepted());
            check!(Restored, may_be_missing, "call {number} finds no object on rank {rank}");
            return;
        };
        call.on_begun(rank);
        object.check_restored(rank, process, restored);
        let relies_on_no_replica = self.scenario.restarts_replicas && call.spec.routing.is_free_to_choose();
        if !call.spec.retry && !relies_on_no_replica {
            let loss = object.loss_before(rank, process);
            check!(
                LossIsTold,
                loss <= call.known_loss(),
                "call {number} runs on rank {rank} after loss {loss:?}"
            );
        }
        object.on_changed(process);
    }

    /// A caller has read this error.
    pub fn on_error(&mut self, now: Duration, number: CallNumber, report: &Report) {
        let spec = self.calls[number].spec.clone();
        let says_not_run = report.message.ends_with("will not run") || report.kind == ErrorKind::Restarted;
        if says_not_run {
            // What is said of the first chunk is passed on as true of the whole call.
            let meant = if number == spec.chunks.start { spec.chunks.clone() } else { number..number + 1 };
            for call in &mut self.calls[meant] {
                call.on_said_not_to_run(report);
            }
        }
        if losses::number_in(&report.message).is_some() {
            let loss = self.on_loss_read(spec.object, report);
            let object = &self.objects[spec.object.0 as usize];
            let was_live = object.is_live() && object.built_before() <= Some(loss);
            let should_run_again = spec.retry && was_live && self.losses.calls_for_restart(loss);
            check!(Budget, !should_run_again, "call {number} is not retried: {report}");
        } else if self.calls[spec.chunks].iter().any(|chunk| chunk.has_failure(report)) {
            self.calls[number].check_items_before(report);
        } else {
            let is_true = match report.kind {
                ErrorKind::Timeout => spec.deadline.is_some_and(|deadline| deadline <= now),
                ErrorKind::Stopped => self.object(spec.object).is_stopped(),
                _ => false,
            };
            check!(RightOutcome, is_true, "call {number} fails for no reason: {report}");
        }
    }
}

/// Of losses and restarts.
impl History {
    /// Gives the cause to tell the group.
    pub fn add_loss(&mut self, cause: Report, record: LossRecord) -> Report {
        self.losses.add(cause, record)
    }

    pub fn on_loss_read(&mut self, object: ObjectId, report: &Report) -> LossNumber {
        let loss = self.losses.trace_back(report);
        self.object(object).on_told(loss);
        loss
    }

    /// Set while the group is told of a signal.
    pub fn set_signalled(&mut self, is_signalled: bool) {
        self.is_signalled = is_signalled;
    }

    pub fn on_stop_ended(&mut self) {
        let is_needed = self.objects.iter().any(ObjectRecord::is_live);
        check!(
            LossIsTold,
            self.drained.is_empty() || !is_needed,
            "live objects are drained, and no failure is recorded"
        );
        self.drained.clear();
    }

    pub fn losses_so_far(&self) -> usize {
        self.losses.count()
    }

    pub fn on_warning(&mut self, warning: &str) {
        self.losses.on_warning(warning);
    }

    pub fn on_failure_recorded(&mut self, report: &Report) {
        let loss = self.losses.trace_back(report);
        self.recorded_loss = Some(loss);
        let drained = std::mem::take(&mut self.drained);
        if !drained.is_empty() {
            self.on_stop(&drained);
        }
        if !self.losses.accept(loss, !drained.is_empty(), self.starts) {
            for object in &mut self.objects {
                object.give_up();
            }
        }
    }

    /// The group ends these processes, each given with its rank first.
    pub fn on_stop(&mut self, processes: &[(usize, ProcessNumber)]) {
        let Some(loss) = self.recorded_loss.take() else {
            if self.is_signalled {
                self.drained = processes.to_vec();
                return;
            }
            let is_needed = self.objects.iter().any(ObjectRecord::is_live);
            check!(
                LossIsTold,
                !is_needed,
                "processes with live objects are stopped, and no failure is recorded"
            );
            return;
        };
        for object in &mut self.objects {
            for &(rank, process) in processes {
                object.on_process_lost(rank, process, loss);
            }
        }
    }

    pub fn on_start(&mut self, restart_count: usize) {
        self.starts += 1;
        check!(
            Budget,
            restart_count <= self.scenario.max_restarts,
            "restart {restart_count} is one too many"
        );
        let live = self.objects.iter().filter(|object| object.is_live());
        if let Some(first) = live.filter_map(ObjectRecord::built_before).min() {
            check!(Budget, restart_count > 0, "live objects get a new budget");
            self.losses.check_warned_since(first);
        }
        if restart_count == 0 {
            self.losses.renew_budget();
        }
    }
}
