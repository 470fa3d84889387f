//! What losses, restarts and resizes do to the records.

use rankwise_proto::error::Report;
use rankwise_proto::ids::{CallId, ObjectId};
use rankwise_proto::messages::worker::StopMode;
use rankwise_proto::state::StateLayout;

use super::History;
use crate::check::{check, violation};
use crate::records::losses::{Cause, LossNumber, LossRecord};
use crate::records::objects::ObjectRecord;
use crate::records::processes::ProcessRecord;
use crate::records::resizes::{Carried, ResizeRecord, Step};
use crate::states::Taken;
use crate::wire::{CallNumber, ProcessNumber};

/// Of losses and restarts.
impl History {
    /// Gives the cause to tell the group.
    pub fn add_loss(&mut self, cause: Report, record: LossRecord) -> Report {
        if record.is_real {
            self.resizes.on_trouble();
        }
        self.losses.add(cause, record)
    }

    pub fn check_real(&self, report: &Report) {
        self.losses.trace_back(report);
    }

    /// The program has put the object in a state of its choice.
    pub fn on_settled(&mut self, object: ObjectId) {
        let loss = self.losses.last_accepted();
        self.object(object).on_settled(loss);
    }

    /// The call has taken it, or restored it.
    pub fn on_snapshot_kept(&mut self, number: CallNumber, taken: Taken) {
        let (object, next_process) = (self.calls[number].spec.object, self.calls[number].sent_before);
        self.object(object).on_snapshot_kept(number, taken, next_process);
    }

    /// The group has taken the request.
    pub fn on_restart_requested(&mut self, object: ObjectId) {
        let loss = self.losses.add_request();
        if self.object(object).is_given_up() {
            self.is_revived_in_drain |= !self.objects.iter().any(ObjectRecord::is_live);
            self.object(object).revive(loss);
        }
        self.resizes.on_trouble();
        if let Some(resize) = self.resizes.under_way().filter(|resize| resize.is_restarting()) {
            resize.is_taken_back = true;
            self.losses.accept_for_free(loss);
            self.lose_states_of_resize(loss);
        }
    }

    fn lose_states_of_resize(&mut self, loss: LossNumber) {
        for (process, record) in self.processes.iter().enumerate() {
            for object in self.objects.iter_mut().filter(|object| object.is_live()) {
                object.on_process_lost(record.rank, process, loss);
            }
        }
    }

    /// Set while the group is told of a signal.
    pub fn set_signalled(&mut self, is_signalled: bool) {
        self.is_signalled = is_signalled;
    }

    pub fn on_stop_ended(&mut self) {
        let is_needed = self.objects.iter().any(ObjectRecord::is_live);
        check!(
            LossIsTold,
            self.drained.is_empty() || !is_needed || self.is_revived_in_drain,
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
            self.on_stop(&drained, None, StopMode::Drain);
        }
        if Cause::of(report) == Cause::RequestedRestart {
            return self.losses.accept_for_free(loss);
        }
        // A loss costs nothing before the first object is built, which its caller may not have seen yet.
        let is_restarted = report.notes.iter().any(|note| note.contains("is being restarted"));
        let is_moot = !is_restarted && !self.objects.iter().any(ObjectRecord::is_live);
        if is_moot {
            self.losses.rule_out_restart(loss);
        }
        if !self.losses.accept(loss, !drained.is_empty(), self.starts) {
            for object in &mut self.objects {
                object.give_up();
            }
        }
    }

    /// The group ends these processes, each given with its rank first.
    pub fn on_stop(&mut self, processes: &[(usize, ProcessNumber)], replica: Option<usize>, mode: StopMode) {
        let is_for_signal = self.is_signalled && self.recorded_loss.is_none() && mode == StopMode::Drain;
        for &(_, process) in processes {
            self.processes[process].is_given_up = !is_for_signal;
        }
        let Some(loss) = self.recorded_loss.take() else {
            let is_in_use = self.objects.iter().any(|object| !object.is_stopped() && !object.is_given_up());
            if !is_for_signal
                && (is_in_use || replica.is_some())
                && self
                    .resizes
                    .under_way()
                    .is_some_and(|resize| resize.explains_stop(processes, replica, mode))
            {
                return;
            }
            if is_for_signal {
                self.drained = processes.to_vec();
                self.is_revived_in_drain = false;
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

    /// Returns whether its processes are to get the states of a resize.
    pub fn on_start(&mut self, replica: Option<usize>, world_size: usize, restart_count: usize) -> bool {
        self.starts += 1;
        check!(Resized, self.resizes.allows(world_size), "processes are started for {world_size} ranks");
        // A resize may restart once for the new size, and once more for the old.
        let free = self.losses.requests().len() + 2 * self.resizes.count();
        check!(
            Budget,
            restart_count <= self.scenario.max_restarts + free,
            "restart {restart_count} is one too many"
        );
        let width = self.scenario.replica_width();
        let mut inherits = false;
        if let Some(resize) = self.resizes.under_way() {
            if resize.from < resize.to && replica.is_some_and(|replica| replica * width >= resize.from) {
                resize.step = Step::AddedReplicas;
                return true;
            }
            inherits = resize.is_restarting() && !resize.is_taken_back;
        }
        let live = self.objects.iter().filter(|object| object.is_live());
        if let Some(first) = live.filter_map(ObjectRecord::built_before).min() {
            check!(Budget, restart_count > 0, "live objects get a new budget");
            self.losses.check_warned_since(first);
        }
        if restart_count == 0 {
            self.losses.renew_budget();
        }
        inherits
    }
}

/// Of processes and resizes.
impl History {
    pub fn next_process(&self) -> ProcessNumber {
        self.processes.len()
    }

    pub fn add_process(&mut self, rank: usize, world_size: usize, inherits: bool) {
        if let Some(resize) = self.resizes.under_way().filter(|_| inherits) {
            resize.heirs.push(self.processes.len());
        }
        self.processes.push(ProcessRecord {
            rank,
            world_size,
            is_given_up: false,
            awaited_hooks: Vec::new(),
        });
    }

    pub fn process(&mut self, process: ProcessNumber) -> &mut ProcessRecord {
        &mut self.processes[process]
    }

    pub fn rank_of(&self, process: ProcessNumber) -> usize {
        self.processes[process].rank
    }

    pub fn process_of(&self, rank: usize) -> Option<ProcessNumber> {
        self.processes.iter().rposition(|process| process.rank == rank && !process.is_given_up)
    }

    pub fn on_resize_begun(&mut self, to: usize) {
        let by_replica = self.scenario.restarts_replicas && self.scenario.is_dp_outermost();
        let mut resize = ResizeRecord::new(self.resizes.world_size(), to, by_replica);
        for object in self.objects.iter().filter(|object| !object.is_stopped()) {
            resize.meet(object.layout);
        }
        self.resizes.begin(resize);
    }

    /// A resize asks for the object's states. Gives those that the ranks are to answer with.
    pub fn on_carried(&mut self, id: ObjectId, call: CallId) -> Taken {
        let object = &self.objects[id.0 as usize];
        let (Some(layout), Some(resize)) = (object.layout, self.resizes.under_way()) else {
            violation!(Resized, "a snapshot of {id:?} is taken that nobody wants")
        };
        // Other snapshots have the numbers of their calls.
        let number = (1 << 30) + call.sequence() as usize;
        let taken = Taken { number, layout, world_size: resize.from, is_stored: false };
        let sources = if layout == StateLayout::Replicated { 0..1 } else { 0..resize.from };
        let loss = sources.filter_map(|rank| object.loss_before(rank, ProcessNumber::MAX)).max();
        resize.on_carried(id, Carried { taken, loss });
        taken
    }

    pub fn on_resize_ended(&mut self, has_succeeded: bool) {
        let resize = self.resizes.end(has_succeeded, self.calls.len());
        // From now on they hold the changes that calls have made in others.
        for &heir in resize.heirs.iter().filter(|&&heir| !self.processes[heir].is_given_up) {
            for object in
                self.objects.iter_mut().filter(|object| object.is_live() && object.has_been_changed())
            {
                object.on_changed(heir);
            }
        }
    }
}
