//! All calls, objects and losses of an episode, and the checks that need more than one of them.

mod restarts;

use std::time::Duration;

use rankwise_core::group::Issuer;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{ClientId, ObjectId};
use rankwise_proto::schema::Language;
use rankwise_proto::state::StateLayout;

use super::call::{CallRecord, CallSpec, Moment};
use super::knowledge::{Knowledge, LossNews};
use super::losses::{Cause, LossNumber, Losses};
use super::objects::{Instance, ObjectRecord};
use super::processes::ProcessRecord;
use super::resizes::Resizes;
use crate::check::check;
use crate::scenario::Scenario;
use crate::wire::{CallNumber, ProcessNumber, Value};

pub struct History {
    scenario: Scenario,
    calls: Vec<CallRecord>,
    /// By id.
    objects: Vec<ObjectRecord>,
    /// By number.
    processes: Vec<ProcessRecord>,
    losses: Losses,
    pub resizes: Resizes,
    /// The loss that the group has recorded, and not yet stopped processes for.
    recorded_loss: Option<LossNumber>,
    starts: usize,
    /// Whether a signal has been reported, for which the group may stop processes before it records a loss.
    is_signalled: bool,
    /// Those processes, each with its rank first.
    drained: Vec<(usize, ProcessNumber)>,
    /// The program has since brought back an object that those processes did not have.
    is_revived_in_drain: bool,
    is_closed: bool,
    /// Of the latest processes.
    pub language_started: Language,
}

impl History {
    pub fn new(scenario: Scenario) -> Self {
        Self {
            scenario,
            language_started: Language::Rust,
            calls: Vec::new(),
            objects: Vec::new(),
            losses: Losses::new(scenario.max_restarts),
            processes: Vec::new(),
            resizes: Resizes::new(scenario.world_size()),
            recorded_loss: None,
            starts: 0,
            is_signalled: false,
            drained: Vec::new(),
            is_revived_in_drain: false,
            is_closed: false,
        }
    }

    pub fn add_object(&mut self, layout: Option<StateLayout>) -> ObjectId {
        let id = ObjectId(self.objects.len() as u64);
        self.objects.push(ObjectRecord::default());
        self.object(id).layout = layout;
        if let Some(resize) = self.resizes.under_way() {
            resize.meet(layout);
        }
        if self.is_closed {
            self.object(id).on_stopped();
        }
        id
    }

    pub fn on_stopped(&mut self, id: ObjectId) {
        self.resizes.on_trouble();
        let is_resizing = self.resizes.under_way().is_some();
        let object = self.object(id);
        object.was_stopped_in_resize |= is_resizing;
        object.on_stopped();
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
        for id in self.objects_where(|_| true) {
            self.on_stopped(id);
        }
    }

    pub fn next_call(&self) -> CallNumber {
        self.calls.len()
    }

    pub fn add_call(&mut self, spec: CallSpec) -> CallNumber {
        let (number, object) = (self.next_call(), &mut self.objects[spec.object.0 as usize]);
        // The driver's first call is the spawn. A client cannot rely on a state from before its own first.
        let knowledge = object.callers.entry(spec.issuer.client()).or_insert_with(|| Knowledge {
            latest_loss: self.losses.last_accepted(),
            spent: self.losses.accepted().collect(),
        });
        let made = Moment {
            known_loss: knowledge.latest_loss,
            spent_losses: knowledge.spent.clone(),
            settled_loss: object.settled_loss(),
            next_loss: self.losses.count(),
            next_process: self.next_process(),
        };
        self.calls.push(CallRecord::new(number, spec, self.scenario.most_ranks(), made));
        number
    }

    pub fn call(&mut self, number: CallNumber) -> &mut CallRecord {
        &mut self.calls[number]
    }

    pub fn on_build_begun(&mut self, number: CallNumber, rank: usize) {
        self.calls[number].on_begun(rank);
    }

    pub fn on_function_begun(
        &mut self,
        number: CallNumber,
        (rank, process): (usize, ProcessNumber),
        world_size: usize,
        instance: Option<Instance>,
    ) {
        let call = &mut self.calls[number];
        let object = &mut self.objects[call.spec.object.0 as usize];
        let Some(instance) = instance else {
            // A stopped object is not built again, though calls from before its stop may still be queued.
            let may_be_missing = object.built_before().is_none()
                || (object.is_stopped() && self.losses.is_any_accepted())
                || object.was_stopped_in_resize;
            check!(Restored, may_be_missing, "call {number} finds no object on rank {rank}");
            return;
        };
        call.on_begun(rank);
        // Nothing keeps a group at the size of a stopped object's states.
        let world_size = if object.is_stopped() { self.processes[process].world_size } else { world_size };
        // A replica that is to go has no part in later snapshots.
        let is_left_out = self.resizes.under_way().is_some_and(|resize| rank >= resize.to)
            && object.kept_snapshot().is_some_and(|taken| rank >= taken.world_size);
        let inherited = self.resizes.carried_to(process, call.spec.object);
        match inherited {
            _ if !instance.is_rebuilt || is_left_out => {}
            None => object.check_restored((rank, process), world_size, instance.state),
            Some(carried) => {
                let (state, carried) =
                    (instance.state, carried.map(|carried| carried.taken.share_of(rank, world_size)));
                let is_right = carried.or(object.layout.is_none().then_some(Value::Empty)) == Some(state);
                check!(Restored, is_right, "rank {rank} has {state:?} after a resize, not {carried:?}");
            }
        }
        let relies_on_no_replica = self.scenario.restarts_replicas && call.spec.routing.is_free_to_choose();
        if !call.spec.retry && !call.spec.is_from_hook && !relies_on_no_replica {
            let loss =
                object.loss_before(rank, process).max(inherited.flatten().and_then(|carried| carried.loss));
            check!(
                LossIsTold,
                loss <= call.made.known_loss,
                "call {number} runs on rank {rank} after loss {loss:?}"
            );
        }
        // What a hook has done is done again.
        if !call.spec.is_from_hook {
            object.on_changed(process);
        }
    }

    /// Whether any call's timeout runs out just then.
    pub fn is_a_deadline(&self, time: Duration) -> bool {
        self.calls.iter().any(|call| call.spec.deadline == Some(time))
    }

    pub fn on_told(&mut self, caller: Option<ClientId>, news: LossNews) {
        self.object(news.object).callers.entry(caller).or_default().learn(news);
    }

    /// The driver has taken this error. Gives what a client will learn from it, if it reads it.
    pub fn on_error(&mut self, now: Duration, number: CallNumber, report: &Report) -> Option<LossNews> {
        let mut news = None;
        let spec = self.calls[number].spec.clone();
        let says_not_run = report.message.ends_with("will not run") || report.kind == ErrorKind::Restarted;
        if says_not_run {
            // What is said of the first chunk is passed on as true of the whole call.
            let meant = if number == spec.chunks.start { spec.chunks.clone() } else { number..number + 1 };
            for call in &mut self.calls[meant] {
                call.on_said_not_to_run(report);
            }
        }
        let (cause, made) = (Cause::of(report), self.calls[number].made.clone());
        if report.message.contains("because it was cut for") {
            check!(Resized, !spec.routing.suits_any_size(&self.scenario), "call {number} fails: {report}");
            // One that ran across a resize cannot run again after a later loss.
            if report.kind == ErrorKind::Restarted || self.losses.last_accepted() < Some(made.next_loss) {
                self.resizes.on_miscut(number);
            }
        } else if cause != Cause::Other {
            let mut loss = self.losses.trace_back(report);
            let is_settled = report.kind == ErrorKind::Restarted && Some(loss) <= made.settled_loss;
            check!(Settled, !is_settled, "call {number} is refused for a restart that is settled: {report}");
            // What a hook has read is no news to the object's callers.
            if !spec.is_from_hook {
                let is_refusal =
                    report.kind == ErrorKind::Restarted && cause == Cause::Loss(loss) && !spec.retry;
                let is_repeated = is_refusal && made.spent_losses.contains(&loss);
                check!(ToldOnce, !is_repeated, "call {number} is refused for what is no news: {report}");
                news = Some(LossNews { object: spec.object, loss, is_refusal });
            }
            if cause == Cause::RequestedRestart {
                let since = self.losses.requests().iter().find(|&&request| request >= made.next_loss);
                loss = since.copied().unwrap_or(loss);
            }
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
                // Whether it is a true one has been tried before.
                ErrorKind::Deadlock => spec.issuer != Issuer::Driver,
                _ => false,
            };
            check!(RightOutcome, is_true, "call {number} fails for no reason: {report}");
        }
        if let Some(news) = news.take_if(|_| spec.issuer.client().is_none()) {
            self.on_told(None, news);
        }
        news
    }
}
