//! The user's program: which calls it makes.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rankwise_core::group::{
    Blueprint, CallKey, Deadline, Issuer, StopReason, Submission, WINDOW, snapshot_call,
};
use rankwise_core::plan::{CallPlan, Division};
use rankwise_proto::error::ErrorKind;
use rankwise_proto::ids::{ClientCall, FunctionId, MAX_IN_FLIGHT, ObjectId, RemoteId};
use rankwise_proto::messages::call::ClientNeeds;
use rankwise_proto::schema::{FunctionSchema, Language, Targets, WorkerSchema};
use rankwise_proto::state::StateLayout;

use super::behaviours::{draw_behaviour, draw_nesting, draw_stream};
use super::callers::{Callers, Group, Purpose};
use super::world::World;
use crate::check::check;
use crate::context::{Context, millis};
use crate::event::{Event, SupervisorEvent, UserEvent};
use crate::functions::{self, FIRST_CALLABLE, Routing};
use crate::records::CallSpec;
use crate::tally::Section;
use crate::wire::{Behaviour, CallNumber, Parent, Payload, Value, Work};

/// For its functions, which all workers share.
static SCHEMA: LazyLock<WorkerSchema> = LazyLock::new(|| functions::schema(Language::Rust, None));

/// Steady traffic is so many concurrent calls, each made before the one before it has ended.
const TRAFFIC_CALLS: usize = 300;
/// An exclusive call amid them may be passed by this many, where nothing else is in its way.
const MOST_PASSES: usize = 100;

/// Who makes a call.
#[derive(Clone, Copy, Default)]
struct Origin {
    issuer: Issuer,
    is_from_hook: bool,
    /// How many ranks' functions lead to it.
    depth: usize,
}

/// The user's hold on the group, for one event.
pub(super) struct Program<'a, 'b> {
    pub world: &'a mut World<'b>,
    pub group: &'a mut Group,
    pub callers: &'a mut Callers,
}

impl Program<'_, '_> {
    pub fn handle(&mut self, event: UserEvent) {
        match event {
            UserEvent::Spawn => {
                self.spawn();
            }
            UserEvent::Call => {
                let (object, function) = (self.draw_object(), self.draw_function());
                self.call(object, function, Origin::default());
            }
            UserEvent::Flood => self.flood(),
            UserEvent::Traffic { object, exclusive, left, losses } => {
                self.traffic(object, exclusive, left, losses)
            }
            UserEvent::BeginTraffic => {
                let object = self.draw_object();
                self.world.cx.count(Section::Call, "traffic");
                self.traffic(object, None, TRAFFIC_CALLS, self.world.history.losses_so_far())
            }
            UserEvent::Snapshot => {
                let object = self.draw_object();
                self.snapshot(object, Purpose::Snapshot);
            }
            UserEvent::Restart => {
                let built =
                    self.world.history.objects_where(|object| object.is_built() && !object.is_stopped());
                if let Some(object) = self.world.cx.pick_if_any(&built) {
                    self.restart(object);
                }
            }
            // The shell has passed these to those whom they concern.
            UserEvent::Begin(_) | UserEvent::Committed | UserEvent::ContinueHook(_) => {}
            UserEvent::StopAny => {
                let object = self.draw_object();
                self.stop(object);
            }
            UserEvent::Stop(object) => self.stop(object),
            UserEvent::Close => {
                self.world.cx.count(Section::Call, "close");
                self.world.history.on_closed();
                self.group.close("the cluster was shut down");
                self.callers.await_stop(self.group);
                if self.world.cx.one_in(8) {
                    self.world.cx.within(millis(200), Event::Supervisor(SupervisorEvent::Hurry));
                }
            }
            UserEvent::Look(number) => self.callers.look(self.world, self.group, number),
            UserEvent::Abandon(number) => self.callers.abandon(self.world, self.group, number),
            UserEvent::PastDeadline(number) => self.callers.check_deadline_met(self.group, number),
        }
    }

    /// Seldom one that is gone. It may still be being built, as it is for a free function.
    pub fn draw_object(&mut self) -> ObjectId {
        let World { cx, history, .. } = self.world;
        let usable = history.objects_where(|object| !object.is_stopped() && !object.is_given_up());
        if usable.is_empty() && cx.one_in(2) {
            return self.spawn();
        }
        match cx.pick_if_any(&usable) {
            Some(object) if !cx.one_in(16) => object,
            _ => cx.pick(&history.objects_where(|_| true)),
        }
    }

    fn draw_function(&mut self) -> usize {
        if self.world.scenario.nests_deeply && self.world.cx.one_in(2) {
            let names = ["concurrent", "concurrent any", "concurrent retry", "concurrent retry", "retry any"];
            return position_of(self.world.cx.pick(&names));
        }
        loop {
            let function = FIRST_CALLABLE + self.world.cx.below(SCHEMA.functions.len() - FIRST_CALLABLE);
            if SCHEMA.functions[function].over.is_none() || self.world.scenario.has_mesh() {
                return function;
            }
        }
    }

    fn draw_behaviour(&mut self) -> Behaviour {
        let World { cx, scenario, .. } = self.world;
        Behaviour {
            nesting: draw_nesting(cx, scenario, 0, 10),
            ..draw_behaviour(cx, self.group.world_size())
        }
    }

    fn draw_size(&mut self) -> u64 {
        self.world.cx.pick(&[0, 100, 100, 100, WINDOW / 2, WINDOW / 2, WINDOW - 100, 2 * WINDOW])
    }

    /// For an exclusive call to all ranks.
    fn plain_spec(&self, object: ObjectId, behaviour: Behaviour) -> CallSpec {
        let number = self.world.history.next_call();
        let (routing, chunks) = (Routing::ALL, number..number + 1);
        CallSpec {
            object,
            routing,
            world_size: self.group.world_size(),
            issuer: Issuer::Driver,
            is_from_hook: false,
            retry: false,
            limit: None,
            size: 0,
            deadline: None,
            behaviour,
            chunks,
        }
    }

    fn wait(&mut self, number: CallNumber, key: CallKey, purpose: Purpose) {
        let cx = &mut self.world.cx;
        // A loss must be able to come between the end of a restore and its confirmation.
        let paces: &[u64] = match purpose {
            Purpose::Restore => &[1, 2000],
            _ if self.world.history.call(number).spec.issuer.client().is_some() => &[0, 1, 1, 30],
            _ => &[0, 1, 1, 30, 500],
        };
        let pace = millis(cx.pick(paces));
        self.callers.add(cx, number, key, purpose, pace);
        if !matches!(purpose, Purpose::Save | Purpose::Restore) && cx.one_in(16) {
            cx.within(millis(500), Event::User(UserEvent::Abandon(number)));
        }
    }

    fn spawn(&mut self) -> ObjectId {
        let usual = Some(self.world.scenario.state_layout);
        let any = [
            None,
            None,
            Some(StateLayout::PerRank),
            Some(StateLayout::Replicated),
            Some(StateLayout::Sharded),
        ];
        let layout = if self.world.cx.one_in(4) { self.world.cx.pick(&any) } else { usual };
        let (object, size, behaviour) =
            (self.world.history.add_object(layout), self.draw_size(), self.draw_behaviour());
        let number = self.world.history.add_call(CallSpec { size, ..self.plain_spec(object, behaviour) });
        let cx = &mut self.world.cx;
        cx.count(Section::Call, "spawn");
        cx.trace(format_args!("  call {number} spawns object {}", object.0));
        let arguments = cx.payloads.make(Value::Arguments { call: number, piece: 0 });
        let is_python = cx.one_in(8);
        let schema =
            Arc::new(functions::schema(if is_python { Language::Python } else { Language::Rust }, layout));
        let key =
            self.group.spawn(cx.instant(), object, Blueprint { schema, roles: Vec::new(), arguments, size });
        let record = self.world.history.object(object);
        record.is_python = is_python;
        if self.world.scenario.has_hooks && !self.world.cx.one_in(4) {
            record.has_hook = true;
            self.group.add_hook(object);
        }
        if record.is_stopped() || self.group.call(key).is_awaited() {
            self.wait(number, key, Purpose::Spawn);
        } else {
            self.check_refusal(object, key, is_python);
        }
        object
    }

    fn check_refusal(&mut self, object: ObjectId, key: CallKey, is_python: bool) {
        let World { cx, history, .. } = self.world;
        cx.count(Section::Call, "spawn refused");
        history.on_stopped(object);
        let kind = self.group.take_outcome(key).and_then(Result::err).map(|report| report.kind);
        let others = history.objects_where(|other| !other.is_stopped() && other.is_python != is_python);
        check!(
            OneLanguage,
            kind == Some(ErrorKind::Config) && !others.is_empty(),
            "{object:?} is refused with {kind:?}, beside {others:?}"
        );
    }

    fn stop(&mut self, object: ObjectId) {
        self.world.cx.count(Section::Call, "stop");
        self.world.history.on_stopped(object);
        if let Some(key) = self.group.destroy(object) {
            let number = self.world.history.add_call(self.plain_spec(object, Behaviour::default()));
            self.world.cx.trace(format_args!("  call {number} drops object {}", object.0));
            self.wait(number, key, Purpose::Drop);
        }
        self.group.stop_if_unused(StopReason::ObjectStopped);
        self.callers.await_stop(self.group);
        if self.world.cx.one_in(3) {
            self.world.cx.within(millis(300), Event::User(UserEvent::Spawn));
        }
    }

    /// Does nothing for an object that has no `#[snapshot]`.
    pub fn snapshot(&mut self, object: ObjectId, purpose: Purpose) {
        let layout = self.world.history.object(object).layout;
        let (schema, prefix) =
            (functions::schema(Language::Rust, layout), (purpose == Purpose::Save).then(Default::default));
        let Some(mut submission) = snapshot_call(object, &schema, self.group.world_size(), prefix) else {
            return;
        };
        let behaviour = self.draw_behaviour();
        let mut spec = self.plain_spec(object, behaviour);
        if layout == Some(StateLayout::Replicated) {
            spec.routing.targets = Targets::FirstAnswers;
        }
        let (number, cx) = (self.world.history.add_call(spec), &mut self.world.cx);
        cx.count(Section::Call, "snapshot");
        cx.trace(format_args!("  call {number} takes a snapshot of object {}", object.0));
        // A real snapshot has no arguments. These only tell the ranks which call it is.
        for part in &mut submission.parts {
            part.payload = cx.payloads.make(Value::Arguments { call: number, piece: part.rank });
        }
        let key = self.group.submit(submission);
        self.wait(number, key, purpose);
    }

    pub fn submit_restore(&mut self, mut call: Submission<Payload>) {
        let behaviour = self.draw_behaviour();
        let number =
            self.world.history.add_call(CallSpec { retry: true, ..self.plain_spec(call.object, behaviour) });
        self.world.cx.trace(format_args!("  call {number} restores object {}", call.object.0));
        for part in &mut call.parts {
            part.payload.restore = Some(number);
        }
        let key = self.group.submit(call);
        self.wait(number, key, Purpose::Restore);
    }

    pub fn restart(&mut self, object: ObjectId) {
        let spec = CallSpec { retry: true, ..self.plain_spec(object, Behaviour::default()) };
        let World { cx, history, .. } = self.world;
        let number = history.add_call(spec);
        cx.count(Section::Call, "restart");
        cx.trace(format_args!("  call {number} restarts object {}", object.0));
        let key = self.group.restart(cx.instant(), object);
        let (is_python, is_given_up) =
            (history.object(object).is_python, history.object(object).is_given_up());
        if self.group.call(key).is_awaited() {
            if is_given_up {
                cx.count(Section::Reached, "revival");
            }
            history.on_restart_requested(object);
        } else {
            let others = history.objects_where(|other| !other.is_stopped() && other.is_python != is_python);
            check!(Budget, is_given_up && !others.is_empty(), "the restart of {object:?} is refused");
        }
        self.wait(number, key, Purpose::Restart);
    }

    fn flood(&mut self) {
        self.world.cx.count(Section::Call, "flood");
        let (object, name) = (self.draw_object(), self.world.cx.pick(&["all", "retry", "concurrent retry"]));
        let function = position_of(name);
        let behaviour = Behaviour { work: millis(2), ..Behaviour::default() };
        for _ in 0..MAX_IN_FLIGHT + 100 {
            self.submit(function, self.plain_spec(object, behaviour), 1, None);
        }
    }

    /// Makes one call of the traffic, and with the first an exclusive one.
    fn traffic(&mut self, object: ObjectId, exclusive: Option<CallNumber>, left: usize, losses: usize) {
        let behaviour = Behaviour { work: millis(400), ..Behaviour::default() };
        self.submit(position_of("concurrent retry"), self.plain_spec(object, behaviour), 1, None);
        let exclusive = exclusive.unwrap_or_else(|| {
            let number = self.world.history.next_call();
            self.submit(position_of("all"), self.plain_spec(object, Behaviour::default()), 1, None);
            number
        });
        if left > 0 {
            let next = UserEvent::Traffic { object, exclusive: Some(exclusive), left: left - 1, losses };
            return self.world.cx.after(millis(50), Event::User(next));
        }
        let history = &mut self.world.history;
        let later = exclusive + 1..history.next_call();
        // Other calls, and restarts, may rightly keep it waiting for longer.
        let was_alone = later.len() == TRAFFIC_CALLS
            && history.losses_so_far() == losses
            && self.callers.oldest() == Some(exclusive);
        if was_alone && !history.call(exclusive).was_sent() {
            let passes = later.filter(|&call| history.call(call).was_sent()).count();
            check!(Ends, passes <= MOST_PASSES, "call {exclusive} starves behind {passes} later ones");
        }
    }

    /// Gives the numbers of its chunks.
    pub fn call_from_hook(&mut self, object: ObjectId) -> Range<CallNumber> {
        self.world.cx.count(Section::Call, "from a hook");
        let (number, function) = (self.world.history.next_call(), self.draw_function());
        self.call(object, function, Origin { issuer: Issuer::Hook(object), is_from_hook: true, depth: 0 });
        number..self.world.history.next_call()
    }

    /// Gives the numbers of its chunks, unless there is no object yet that it could have a handle of.
    pub fn call_from_client(
        &mut self,
        call: ClientCall,
        parent: Option<Parent>,
        is_from_hook: bool,
    ) -> Option<Range<CallNumber>> {
        let World { cx, history, .. } = self.world;
        let any = cx.one_in(16);
        let built = history.objects_where(|object| object.is_live() || (any && object.is_built()));
        let own = parent.map(|parent| parent.object).filter(|object| built.contains(object) && !cx.one_in(3));
        let object = own.or_else(|| cx.pick_if_any(&built))?;
        count_origin(cx, parent, is_from_hook);
        let issuer = Issuer::Client(call, ClientNeeds { language: Language::Rust, fetches_bulk: false });
        let (number, function) = (history.next_call(), self.draw_function());
        let depth = parent.map_or(0, |parent| parent.depth);
        self.call(object, function, Origin { issuer, is_from_hook, depth });
        Some(number..self.world.history.next_call())
    }

    fn call(&mut self, object: ObjectId, function: usize, Origin { issuer, is_from_hook, depth }: Origin) {
        let schema = &SCHEMA.functions[function];
        let (mut behaviour, size) = (self.draw_behaviour(), self.draw_size());
        let cx = &mut self.world.cx;
        let nests_deeply = self.world.scenario.nests_deeply;
        behaviour.nesting = draw_nesting(cx, &self.world.scenario, depth, if nests_deeply { 2 } else { 4 });
        if let Some(nesting) = &mut behaviour.nesting {
            nesting.passes_failure_on = cx.one_in(3);
        }
        // A rank reports one collective, so a circle through a second at the same time would go unseen.
        behaviour.has_collective &= schema.concurrent.is_none() || !self.world.scenario.has_clients;
        let is_on_rank = if nests_deeply { !cx.one_in(4) } else { cx.one_in(6) };
        let on_rank = is_on_rank.then(|| cx.below(self.group.world_size()));
        let timeout = cx.one_in(5).then(|| cx.delay(millis(3000)));
        behaviour.reference = cx.one_in(5).then(|| RemoteId(0, cx.below(2) as u64));
        if schema.is_stream {
            draw_stream(cx, &mut behaviour);
        } else if schema.concurrent.is_some() && cx.one_in(4) {
            behaviour.runs_until_cancelled = true;
            let number = self.world.history.next_call();
            let end = if cx.one_in(4) { UserEvent::Stop(object) } else { UserEvent::Abandon(number) };
            if timeout.is_none() {
                cx.within(millis(2000), Event::User(end));
            }
        }
        let (items, deadline) = (cx.below(6), timeout.map(|timeout| cx.now() + timeout));
        let routing = Routing {
            targets: schema.targets,
            is_over_dp: schema.over.is_some(),
            on_rank,
            items: schema.skip_empty.then_some(items),
        };
        self.submit(
            function,
            CallSpec { routing, size, deadline, issuer, is_from_hook, ..self.plain_spec(object, behaviour) },
            items,
            timeout,
        );
    }

    fn submit(&mut self, function: usize, mut spec: CallSpec, items: usize, timeout: Option<Duration>) {
        let World { cx, scenario, history, .. } = self.world;
        let (id, schema) = (FunctionId(function as u16), &SCHEMA.functions[function]);
        let plan = CallPlan::new((id, schema), spec.world_size, &scenario.mesh(), spec.routing.on_rank)
            .expect("only ranks and axes that the group has are drawn");
        let counts = plan.division().item_counts(items);
        let counts = &counts[..plan.pieces_to_send(&counts)];
        check!(RightOutcome, counts.iter().sum::<usize>() == items, "{items} items are cut into {counts:?}");
        let is_chunked = matches!(plan.division(), Division::Chunks { .. });
        let (chunks, pieces) = if is_chunked { (counts.len(), 1) } else { (1, counts.len()) };
        spec.chunks.end = spec.chunks.start + chunks;
        spec.retry = schema.retry;
        spec.limit = schema.concurrent;
        count_call(cx, schema, &spec);
        let deadline = timeout.and_then(|timeout| Deadline::after(timeout, cx.instant()));
        let mut submissions = Vec::new();
        for call in spec.chunks.clone() {
            history.add_call(spec.clone());
            let pieces: Vec<_> =
                (0..pieces).map(|piece| cx.payloads.make(Value::Arguments { call, piece })).collect();
            let mut submission = plan.submission(spec.object, &pieces, spec.size, deadline);
            submission.scheduling.is_from_hook = spec.is_from_hook;
            submission.issuer = spec.issuer;
            submissions.push(submission);
            if let Some(deadline) = spec.deadline {
                cx.at(deadline + Duration::from_micros(1), Event::User(UserEvent::PastDeadline(call)));
            }
        }
        let purpose = match spec.behaviour.items {
            Some(items) => Purpose::Stream(cx.one_in(3).then(|| cx.below(items as usize + 1))),
            None => Purpose::Function,
        };
        let key = if is_chunked {
            let mut unmade = submissions.into_iter();
            self.group
                .submit_chunks(chunks, Box::new(move |_| unmade.next().expect("each chunk is made once")))
        } else {
            self.group.submit(submissions.remove(0))
        };
        self.wait(spec.chunks.start, key, purpose);
    }
}

fn position_of(name: &str) -> usize {
    SCHEMA.functions.iter().position(|function| function.name == name).expect("it is listed")
}

fn count_call(cx: &mut Context<'_>, schema: &FunctionSchema, spec: &CallSpec) {
    let (chunks, object, on_rank) = (&spec.chunks, spec.object.0, spec.routing.on_rank);
    cx.trace(format_args!("  calls {chunks:?} are `{}` of object {object}, on {on_rank:?}", schema.name));
    if let Cow::Borrowed(name) = schema.name {
        cx.count(Section::Call, name);
    }
    if on_rank.is_some() {
        cx.count(Section::Call, "on_rank");
    }
    if spec.deadline.is_some() {
        cx.count(Section::Call, "with a timeout");
    }
}

fn count_origin(cx: &mut Context<'_>, parent: Option<Parent>, is_from_hook: bool) {
    let name = match parent.map(|parent| (parent.work, parent.depth)) {
        None => "from outside",
        Some((Work::Build(_) | Work::Rebuild, _)) => "from a constructor",
        Some((Work::Restore | Work::GoBack(_) | Work::Carry, _)) => "from a save or a restore",
        Some((_, 1)) => "one deep",
        Some((_, 2)) => "two deep",
        Some(_) => "three deep",
    };
    cx.count(Section::Client, name);
    if is_from_hook {
        cx.count(Section::Client, "from a hook's call");
    }
}
