//! Checkpoints, and the ways back to one or to the last snapshot.

use std::collections::BTreeMap;

use rankwise_core::group::{Completed, Snapshot};
use rankwise_proto::ids::ObjectId;

use super::callers::Purpose;
use super::program::disturb;
use super::snapshots::{check_snapshot, keep_snapshot, snapshot_of};
use super::workload::Program;
use crate::check::check;
use crate::context::millis;
use crate::event::{Event, UserEvent};
use crate::states::Taken;
use crate::tally::Section;
use crate::wire::{CallNumber, Payload};

/// What the core is given of each object's states, beside the record of them.
type States = BTreeMap<ObjectId, (Snapshot<Payload>, Taken)>;

enum Task {
    Saving,
    /// The manifest is being written.
    Committing,
    Resuming(States),
    Restoring(States),
}

#[derive(Default)]
pub(super) struct Checkpoints {
    task: Option<Task>,
    /// How many of its calls have not ended.
    outstanding: usize,
    completed: Vec<(CallNumber, Completed<Payload>)>,
    has_failed: bool,
    on_disk: Option<States>,
}

impl Checkpoints {
    pub fn is_busy(&self) -> bool {
        self.task.is_some()
    }

    pub fn checkpoint(&mut self, program: &mut Program<'_, '_>) {
        program.world.cx.count(Section::Call, "checkpoint");
        for object in program.group.stateful_objects() {
            program.snapshot(object.id, Purpose::Save);
            self.outstanding += 1;
        }
        self.task = (self.outstanding > 0).then_some(Task::Saving);
    }

    pub fn resume(&mut self, program: &mut Program<'_, '_>) {
        program.world.cx.count(Section::Call, "resume");
        for object in program.group.awaiting_resume() {
            program.world.cx.count(Section::Reached, "resume after an unreadable checkpoint");
            check!(Restored, start_afresh(program, object), "{object:?} awaits a resume in vain");
        }
        let objects: Vec<ObjectId> =
            program.group.stateful_objects().iter().map(|object| object.id).collect();
        if let Some(mut states) = self.on_disk.clone() {
            states.retain(|object, _| objects.contains(object));
            self.go_back(program, Task::Resuming(states));
        } else if program.group.has_been_restarted() {
            for object in objects {
                if program.world.history.object(object).is_built() && start_afresh(program, object) {
                    program.world.cx.count(Section::Reached, "resume without a checkpoint");
                }
            }
        }
    }

    pub fn restore(&mut self, program: &mut Program<'_, '_>, object: ObjectId) {
        program.world.cx.count(Section::Call, "restore");
        let record = program.world.history.object(object);
        let (Ok(snapshot), taken) = (program.group.snapshot(object), record.kept_snapshot()) else {
            return check!(Restored, !record.is_live(), "{object:?} cannot be restored");
        };
        check!(Restored, snapshot.is_some() == taken.is_some(), "{snapshot:?} is kept, not {taken:?}");
        if let Some(state) = snapshot.cloned().zip(taken) {
            self.go_back(program, Task::Restoring(States::from([(object, state)])));
        }
    }

    fn go_back(&mut self, program: &mut Program<'_, '_>, task: Task) {
        let (Task::Resuming(states) | Task::Restoring(states)) = &task else { return };
        for (&object, (snapshot, _)) in states {
            match program.group.restore_call(object, snapshot) {
                Ok(call) => {
                    program.submit_restore(call);
                    disturb(&mut program.world.cx, &program.world.scenario, true);
                    self.outstanding += 1;
                }
                Err(report) => {
                    let is_live = program.world.history.object(object).is_live();
                    check!(Restored, !is_live, "{object:?} cannot be restored: {report}");
                    self.has_failed = true;
                }
            }
        }
        self.task = Some(task);
        self.go_on(program);
    }

    pub fn on_call_ended(
        &mut self,
        program: &mut Program<'_, '_>,
        number: CallNumber,
        completed: Option<Completed<Payload>>,
    ) {
        self.outstanding -= 1;
        self.has_failed |= completed.is_none();
        self.completed.extend(completed.map(|completed| (number, completed)));
        self.go_on(program);
    }

    /// Takes the task's next step, once its calls have ended.
    pub fn go_on(&mut self, program: &mut Program<'_, '_>) {
        let Some(task) = self.task.take_if(|_| self.outstanding == 0) else { return };
        let completed = std::mem::take(&mut self.completed);
        if std::mem::take(&mut self.has_failed) {
            return;
        }
        let Program { world, group, .. } = program;
        match &task {
            Task::Saving => {
                if completed.iter().all(|(number, saved)| check_snapshot(world, group, *number, saved)) {
                    (self.task, self.completed) = (Some(Task::Committing), completed);
                    world.cx.within(millis(300), Event::User(UserEvent::Committed));
                }
            }
            Task::Committing => {
                world.cx.count(Section::Reached, "checkpoint committed");
                let on_disk = self.on_disk.insert(States::new());
                for (number, saved) in completed {
                    let object = world.history.call(number).spec.object;
                    on_disk.insert(object, snapshot_of(world, number, &saved, true));
                    keep_snapshot(world, group, number, &saved, true);
                }
            }
            Task::Resuming(states) | Task::Restoring(states) => {
                if !confirm_all(program, states, &completed) {
                    program.world.cx.count(Section::Reached, "restore repeated");
                    self.go_back(program, task);
                } else if matches!(task, Task::Resuming(_)) {
                    program.world.cx.count(Section::Reached, "resumed");
                    program.group.settle_stateless();
                    for object in program
                        .world
                        .history
                        .objects_where(|object| object.layout.is_none() && object.is_live())
                    {
                        program.world.history.on_settled(object);
                    }
                } else {
                    program.world.cx.count(Section::Reached, "restored on request");
                }
            }
        }
    }

    /// The files outlive the job, but the payloads that describe them are counted.
    pub fn forget_files(&mut self) {
        self.on_disk = None;
    }
}

/// Returns whether the group allows it.
fn start_afresh(program: &mut Program<'_, '_>, object: ObjectId) -> bool {
    if program.group.forget_snapshot(object).is_err() {
        return false;
    }
    let next_process = program.world.history.next_process();
    program.world.history.object(object).on_snapshot_forgotten(next_process);
    program.restart(object);
    true
}

/// All at one moment, since a loss between two would be news to the first object's callers.
fn confirm_all(
    program: &mut Program<'_, '_>,
    states: &States,
    completed: &[(CallNumber, Completed<Payload>)],
) -> bool {
    let Program { world, group, .. } = program;
    let mut are_all_confirmed = true;
    for (number, restored) in completed {
        let object = world.history.call(*number).spec.object;
        let (snapshot, taken) = &states[&object];
        if !group.confirm_restored(object, restored, Some(snapshot.clone())) {
            are_all_confirmed = false;
            continue;
        }
        world.history.on_snapshot_kept(*number, *taken);
        world.history.on_settled(object);
        if world.history.object(object).is_stopped() {
            continue;
        }
        let world_size = world.history.resizes.world_size();
        for rank in 0..world_size {
            let state =
                world.history.process_of(rank).and_then(|process| world.cluster.state_in(process, object));
            let expected = taken.share_of(rank, world_size);
            check!(
                Restored,
                state == Some(expected),
                "a restore leaves rank {rank} with {state:?}, not {expected:?}"
            );
        }
    }
    are_all_confirmed
}
