//! Those who wait for calls. One looks at its call only when it chooses to, or when it is woken.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use rankwise_core::group::{
    CallKey, Completed, GroupState, Issuer, Items, Outcome, PendingCall, StopReason, UnreadNotice,
};
use rankwise_proto::error::ErrorKind;
use rankwise_proto::ids::ObjectId;

use super::snapshots::keep_snapshot;
use super::world::World;
use crate::check::{check, violation};
use crate::context::{Context, millis};
use crate::event::{Event, UserEvent};
use crate::records::LossNews;
use crate::tally::Section;
use crate::wire::{CallNumber, Payload};

/// With more callers than this, looking for a lost wake-up after every event would take most of the run's time.
const MOST_CALLERS_WATCHED: usize = 64;

/// For how long a stream that is not read may hold up others.
pub(super) const LONGEST_STALL: Duration = millis(3000);

pub(super) type Group = GroupState<Payload>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Spawn,
    Function,
    /// With the number of items after which its reader drops it.
    Stream(Option<usize>),
    Snapshot,
    /// Of a checkpoint.
    Save,
    Restore,
    /// It ends when the new processes serve.
    Restart,
    Drop,
}

/// What a caller can be waiting for: room in the window, an open stream, or the outcome.
fn milestones(call: &PendingCall<Payload>) -> [bool; 3] {
    [call.is_admitted(), call.is_open_stream(), !call.is_awaited()]
}

/// A call that a checkpoint, a restore, a hook or a client waits for.
pub(super) struct Ended {
    pub number: CallNumber,
    pub completed: Option<Completed<Payload>>,
    /// For a client, what the group says that the failure tells, and what it really does.
    pub notice: Option<UnreadNotice>,
    pub news: Option<LossNews>,
}

struct Caller {
    key: CallKey,
    purpose: Purpose,
    /// The longest that it takes to look again.
    pace: Duration,
    items_read: usize,
    /// It takes no item before this time.
    reads_from: Duration,
    unread_since: Option<Duration>,
    /// While it sleeps, the milestones that it had seen.
    asleep: Option<[bool; 3]>,
}

#[derive(Default)]
pub(super) struct Callers {
    waiting: BTreeMap<CallNumber, Caller>,
    by_key: BTreeMap<CallKey, CallNumber>,
    /// Snapshots that are taken, and wait for those of the spawn's other groups.
    unkept: BTreeMap<CallNumber, Completed<Payload>>,
    ended: VecDeque<Ended>,
    /// Whether anyone waits for the processes to end.
    awaits_stop: bool,
    /// Whether a call has been dropped since this was last taken.
    pub has_dropped: bool,
}

fn look_soon(cx: &mut Context<'_>, number: CallNumber, pace: Duration) {
    cx.within(pace, Event::User(UserEvent::Look(number)));
}

impl Callers {
    pub fn add(
        &mut self,
        cx: &mut Context<'_>,
        number: CallNumber,
        key: CallKey,
        purpose: Purpose,
        pace: Duration,
    ) {
        let holder = self.by_key.insert(key, number);
        check!(RightOutcome, holder.is_none(), "call {number} gets the key of call {holder:?}");
        self.waiting.insert(
            number,
            Caller {
                key,
                purpose,
                pace,
                items_read: 0,
                reads_from: Duration::ZERO,
                unread_since: None,
                asleep: None,
            },
        );
        look_soon(cx, number, pace);
    }

    pub fn stall(&mut self, number: CallNumber, until: Duration) {
        if let Some(caller) = self.waiting.get_mut(&number)
            && matches!(caller.purpose, Purpose::Stream(_))
        {
            caller.reads_from = until;
        }
    }

    fn remove(&mut self, number: CallNumber) -> Option<Caller> {
        let caller = self.waiting.remove(&number)?;
        self.by_key.remove(&caller.key);
        Some(caller)
    }

    pub fn wake(&mut self, cx: &mut Context<'_>, key: CallKey) {
        if let Some(&number) = self.by_key.get(&key)
            && let Some(caller) = self.waiting.get_mut(&number)
            && caller.asleep.take().is_some()
        {
            look_soon(cx, number, caller.pace);
        }
    }

    pub fn look(&mut self, world: &mut World<'_>, group: &mut Group, number: CallNumber) {
        if let Some(taken) = self.unkept.remove(&number) {
            return keep_snapshot(world, group, number, &taken, false);
        }
        let Some(&Caller { key, purpose, pace, .. }) = self.waiting.get(&number) else { return };
        if let Some(next) = group.take_next_chunk(key) {
            self.add(&mut world.cx, number + 1, next, purpose, pace);
        }
        let Some(caller) = self.waiting.get_mut(&number) else { return };
        if let Purpose::Stream(drop_after) = caller.purpose {
            if world.cx.now() < caller.reads_from {
                return self.look_at_unread(world, group, number);
            }
            let mut items = Items::new();
            group.take_items(caller.key, &mut items);
            for (rank, item) in &items {
                world.history.call(number).on_item_read(*rank, item);
            }
            caller.items_read += items.len();
            if drop_after.is_some_and(|count| count < caller.items_read) {
                world.cx.within(caller.pace, Event::User(UserEvent::Abandon(number)));
                return;
            }
            if !items.is_empty() {
                return look_soon(&mut world.cx, number, caller.pace);
            }
        }
        let Some((outcome, mut notice)) = group.take_unread_outcome(caller.key) else {
            caller.asleep = Some(milestones(group.call(caller.key)));
            return group.sleep(caller.key);
        };
        let purpose = caller.purpose;
        self.remove(number);
        let call = world.history.call(number);
        call.is_unwanted = true;
        if let Some(notice) = notice.take_if(|_| call.spec.issuer.client().is_none()) {
            group.mark_read(notice);
        }
        self.on_outcome(world, group, (number, purpose), (outcome, notice));
    }

    /// The gateway ends a stream whose reader has stopped, once it holds up others.
    fn look_at_unread(&mut self, world: &mut World<'_>, group: &mut Group, number: CallNumber) {
        let Some(caller) = self.waiting.get_mut(&number) else { return };
        let now = world.cx.now();
        let since = *caller.unread_since.get_or_insert_with(|| {
            world.cx.count(Section::Client, "stream left unread");
            now
        });
        if now >= since + LONGEST_STALL && group.holds_up_others(caller.key) {
            world.cx.count(Section::Client, "unread stream ended");
            return self.abandon(world, group, number);
        }
        world.cx.at(caller.reads_from.min(now + millis(500)), Event::User(UserEvent::Look(number)));
    }

    fn on_outcome(
        &mut self,
        world: &mut World<'_>,
        group: &mut Group,
        (number, purpose): (CallNumber, Purpose),
        (outcome, notice): (Outcome<Payload>, Option<UnreadNotice>),
    ) {
        let spec = world.history.call(number).spec.clone();
        let (mut kept, mut news) = (None, None);
        match outcome {
            Ok(completed) => {
                world.cx.trace(format_args!("  call {number} succeeds"));
                world.cx.count(Section::Outcome, "ok");
                if !matches!(purpose, Purpose::Drop | Purpose::Restart) {
                    world.history.call(number).check_success(&completed.results);
                }
                if purpose == Purpose::Spawn {
                    world.history.on_built(spec.object);
                } else if purpose == Purpose::Snapshot {
                    self.unkept.insert(number, completed);
                    look_soon(&mut world.cx, number, millis(300));
                } else if purpose == Purpose::Restart {
                    confirm_restart(world, group, number, &completed);
                } else {
                    kept = Some(completed);
                }
            }
            Err(report) => {
                world.cx.trace(format_args!("  call {number} fails, {:?}: {report}", report.kind));
                news = world.history.on_error(world.cx.now(), number, &report);
                world.cx.count(Section::Outcome, outcome_name(report.kind));
                if purpose == Purpose::Spawn {
                    self.undo_spawn(world, group, spec.object);
                }
                self.abandon_soon(&mut world.cx, spec.chunks);
            }
        }
        if spec.issuer != Issuer::Driver || matches!(purpose, Purpose::Save | Purpose::Restore) {
            self.ended.push_back(Ended { number, completed: kept, notice, news });
        }
    }

    fn abandon_soon(&self, cx: &mut Context<'_>, chunks: Range<CallNumber>) {
        for chunk in chunks.filter(|chunk| self.waiting.contains_key(chunk)) {
            cx.after(Duration::ZERO, Event::User(UserEvent::Abandon(chunk)));
        }
    }

    pub fn next_ended(&mut self) -> Option<Ended> {
        self.ended.pop_front()
    }

    pub fn abandon(&mut self, world: &mut World<'_>, group: &mut Group, number: CallNumber) {
        let Some(caller) = self.remove(number) else { return };
        world.cx.count(Section::Outcome, "abandoned");
        group.abandon(caller.key);
        self.has_dropped = true;
        let call = world.history.call(number);
        call.is_unwanted = true;
        if call.spec.issuer != Issuer::Driver {
            self.ended.push_back(Ended { number, completed: None, notice: None, news: None });
            self.abandon_soon(&mut world.cx, call.spec.chunks.clone());
        }
        if caller.purpose == Purpose::Spawn {
            let object = world.history.call(number).spec.object;
            self.undo_spawn(world, group, object);
        }
    }

    fn undo_spawn(&mut self, world: &mut World<'_>, group: &mut Group, object: ObjectId) {
        world.cx.count(Section::Call, "spawn undone");
        world.history.on_stopped(object);
        if let Some(key) = group.destroy(object) {
            group.abandon(key);
        }
        group.stop_if_unused(StopReason::SpawnFailed);
        self.await_stop(group);
    }

    /// The earliest call that is still waited for.
    pub fn oldest(&self) -> Option<CallNumber> {
        self.waiting.keys().next().copied()
    }

    pub fn is_awaited(&self, group: &Group, number: CallNumber) -> bool {
        self.waiting.get(&number).is_some_and(|caller| group.call(caller.key).is_awaited())
    }

    /// Whether any waits for more than a stream that it does not read.
    pub fn is_any_attentive(&self, now: Duration, group: &Group) -> bool {
        let mut attentive = self.waiting.values().filter(|caller| caller.reads_from <= now);
        attentive.any(|caller| group.call(caller.key).is_awaited())
    }

    /// The call that has this place in the group's order.
    pub fn with_sequence(&self, group: &Group, sequence: u64) -> Option<CallNumber> {
        let mut callers = self.waiting.iter();
        callers.find(|(_, caller)| group.call(caller.key).sequence() == sequence).map(|(&number, _)| number)
    }

    pub fn await_stop(&mut self, group: &Group) {
        self.awaits_stop |= group.is_stopping();
    }

    pub fn on_stop_ended(&mut self) {
        self.awaits_stop = false;
    }

    pub fn check_deadline_met(&self, group: &Group, number: CallNumber) {
        check!(Ends, !self.is_awaited(group, number), "call {number} has no outcome at its deadline");
    }

    /// A later wake-up would hide the loss of an earlier one, so sleepers are checked after every event.
    pub fn check_sleepers(&self, group: &Group) {
        if self.waiting.len() > MOST_CALLERS_WATCHED {
            return;
        }
        for (number, caller) in &self.waiting {
            let Some(seen) = caller.asleep else { continue };
            let now = milestones(group.call(caller.key));
            let has_missed_one = (0..seen.len()).any(|at| now[at] && !seen[at]);
            check!(
                Woken,
                !has_missed_one,
                "call {number} went from {seen:?} to {now:?}, and its caller sleeps"
            );
        }
    }

    pub fn check_none_waits(&self) {
        if let Some((number, caller)) = self.waiting.first_key_value() {
            violation!(Ends, "call {number}, a {:?}, never ends", caller.purpose);
        }
        check!(Ends, !self.awaits_stop, "a stop never ends");
    }
}

fn confirm_restart(
    world: &mut World<'_>,
    group: &mut Group,
    number: CallNumber,
    served: &Completed<Payload>,
) {
    let call = world.history.call(number);
    let (object, first_new) = (call.spec.object, call.made.next_process);
    if !group.confirm_restored(object, served, None) {
        return;
    }
    world.cx.count(Section::Reached, "restarted on request");
    world.history.on_settled(object);
    let old = world.cluster.running().into_iter().find(|&process| process < first_new);
    check!(NoProcessLeft, old.is_none(), "process {old:?} outlives the restart of call {number}");
}

fn outcome_name(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Method => "Method",
        ErrorKind::Collective => "Collective",
        ErrorKind::Timeout => "Timeout",
        ErrorKind::WorkerLost => "WorkerLost",
        ErrorKind::Restarted => "Restarted",
        ErrorKind::Stopped => "Stopped",
        ErrorKind::Deadlock => "Deadlock",
        _ => violation!(RightOutcome, "nothing here causes an error of the kind {kind:?}"),
    }
}
