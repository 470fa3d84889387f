//! What the driver remembers of each spawn: how to build it again, and whether its callers know that it was.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{ClientId, ObjectId};
use rankwise_proto::messages::call::Action;
use rankwise_proto::schema::{Language, WorkerSchema};
use rankwise_proto::state::StateLayout;

use super::notice::{NoticeId, RestartNotice, UnreadNotice};
use super::snapshot::Snapshot;
use super::submission::{CallKind, Part, Submission};

/// How to build one spawn's objects in one device group.
#[derive(Clone, Debug)]
pub struct Blueprint<P> {
    pub schema: Arc<WorkerSchema>,
    pub roles: Vec<String>,
    pub arguments: P,
    /// Of the arguments, in bytes.
    pub size: u64,
}

impl<P: Clone> Blueprint<P> {
    /// The call of its constructor.
    pub(super) fn build(&self, id: ObjectId, world_size: usize) -> Submission<P> {
        let ranks = Vec::from_iter(0..world_size);
        Submission { size: self.size, ..self.create(id, &ranks, world_size, CallKind::Build) }
    }

    fn create(&self, id: ObjectId, ranks: &[usize], world_size: usize, kind: CallKind) -> Submission<P> {
        let action = Action::Create { schema: self.schema.clone(), roles: self.roles.clone() };
        let parts = Part::for_ranks(ranks.iter().copied(), &self.arguments, false);
        Submission::plain(id, action, self.schema.constructor_name(), kind, parts, world_size)
    }
}

/// An object that has been built, and has a `#[snapshot]`.
#[derive(Clone, Debug)]
pub struct StatefulObject {
    pub id: ObjectId,
    pub schema: Arc<WorkerSchema>,
    pub roles: Vec<String>,
    pub layout: StateLayout,
}

enum Life {
    /// Its constructor is queued or running, or has failed and awaits the spawn's clean-up.
    Building,
    Live,
    /// Its processes are gone, and only the program can ask for new ones.
    Lost {
        cause: Box<Report>,
        was_built: bool,
        /// Whether that is because its checkpoint could not be read, so that a resume may bring it back.
        awaits_resume: bool,
    },
}

struct Object<P> {
    blueprint: Blueprint<P>,
    life: Life,
    /// With the sequence number of the call that took or restored it.
    snapshot: Option<(u64, Snapshot<P>)>,
    notice: Option<RestartNotice>,
    /// Those that have called it, and are to be told of a restart.
    clients: BTreeSet<ClientId>,
    has_hook: bool,
}

impl<P> Object<P> {
    fn is_live(&self) -> bool {
        matches!(self.life, Life::Live)
    }

    fn is_lost(&self) -> bool {
        matches!(self.life, Life::Lost { .. })
    }

    fn stateful(&self, id: ObjectId) -> Option<StatefulObject> {
        let Blueprint { schema, roles, .. } = &self.blueprint;
        Some(StatefulObject {
            id,
            schema: schema.clone(),
            roles: roles.clone(),
            layout: schema.snapshot_functions?.layout,
        })
    }
}

pub(super) struct Objects<P> {
    by_id: BTreeMap<ObjectId, Object<P>>,
    last_notice: u64,
    /// Why no more can be made.
    closed: Option<String>,
}

impl<P: Clone + Default> Objects<P> {
    pub fn new() -> Self {
        Self { by_id: BTreeMap::new(), last_notice: 0, closed: None }
    }

    /// Remembers a spawn, unless the group is closed. Gives the call of its constructor.
    pub fn add(&mut self, id: ObjectId, blueprint: Blueprint<P>, world_size: usize) -> Submission<P> {
        let build = blueprint.build(id, world_size);
        if self.closed.is_none() {
            let (life, clients) = (Life::Building, BTreeSet::new());
            self.by_id.insert(
                id,
                Object { blueprint, life, snapshot: None, notice: None, clients, has_hook: false },
            );
        }
        build
    }

    pub fn mark_built(&mut self, id: ObjectId) {
        if let Some(object) = self.by_id.get_mut(&id) {
            object.life = Life::Live;
        }
    }

    /// Forgets a spawn. Gives the call that drops it, unless its processes are gone anyway.
    pub fn remove(&mut self, id: ObjectId, world_size: usize) -> Option<Submission<P>> {
        let object = self.by_id.remove(&id).filter(|object| !object.is_lost())?;
        let parts = Part::for_ranks(0..world_size, &P::default(), false);
        Some(Submission::plain(
            id,
            Action::Destroy,
            object.blueprint.schema.drop_name(),
            CallKind::Destroy,
            parts,
            world_size,
        ))
    }

    /// Refuses further spawns with `reason`. Gives those that there are, newest first.
    pub fn close(&mut self, reason: &str) -> Vec<ObjectId> {
        self.closed.get_or_insert_with(|| reason.to_owned());
        self.by_id.keys().rev().copied().collect()
    }

    /// The error of a call whose object was stopped.
    pub fn stopped(&self) -> Report {
        let message = self.closed.as_deref().unwrap_or("these workers were stopped; spawn new ones");
        Report::new(ErrorKind::Stopped, message)
    }

    pub fn contains(&self, id: ObjectId) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn is_live(&self, id: ObjectId) -> bool {
        self.by_id.get(&id).is_some_and(Object::is_live)
    }

    pub fn ids(&self) -> Vec<ObjectId> {
        self.by_id.keys().copied().collect()
    }

    /// Oldest first.
    pub fn live(&self) -> Vec<ObjectId> {
        self.by_id.iter().filter(|(_, object)| object.is_live()).map(|(&id, _)| id).collect()
    }

    /// Those with a `#[snapshot]` that have been built, or with `are_unbuilt_wanted` all. Oldest first.
    pub fn stateful(&self, are_unbuilt_wanted: bool) -> Vec<StatefulObject> {
        let is_built =
            |object: &Object<P>| matches!(object.life, Life::Live | Life::Lost { was_built: true, .. });
        let wanted = self.by_id.iter().filter(|(_, object)| are_unbuilt_wanted || is_built(object));
        wanted.filter_map(|(&id, object)| object.stateful(id)).collect()
    }

    pub fn schema(&self, id: ObjectId) -> Option<&Arc<WorkerSchema>> {
        Some(&self.by_id.get(&id)?.blueprint.schema)
    }

    pub fn roles(&self, id: ObjectId) -> Option<&[String]> {
        Some(&self.by_id.get(&id)?.blueprint.roles)
    }

    pub fn add_client(&mut self, id: ObjectId, client: ClientId) {
        if let Some(object) = self.by_id.get_mut(&id) {
            object.clients.insert(client);
        }
    }

    pub fn remove_client(&mut self, client: ClientId) {
        for object in self.by_id.values_mut() {
            object.clients.remove(&client);
            if let Some(notice) = &mut object.notice {
                notice.settle_for(Some(client));
            }
        }
    }

    pub fn add_hook(&mut self, id: ObjectId) {
        if let Some(object) = self.by_id.get_mut(&id) {
            object.has_hook = true;
        }
    }

    /// The live ones that have a hook, oldest first.
    pub fn hooked(&self) -> Vec<ObjectId> {
        self.by_id
            .iter()
            .filter(|(_, object)| object.is_live() && object.has_hook)
            .map(|(&id, _)| id)
            .collect()
    }

    pub fn need_processes(&self) -> bool {
        self.by_id.values().any(|object| !object.is_lost())
    }

    /// Of those that need processes.
    pub fn language(&self) -> Option<Language> {
        self.by_id.values().find(|object| !object.is_lost()).map(|object| object.blueprint.schema.language)
    }

    pub fn are_all_lost(&self) -> bool {
        !self.by_id.is_empty() && !self.need_processes()
    }

    /// Whether any has been built, and so has state to lose.
    pub fn have_state(&self) -> bool {
        self.by_id.values().any(Object::is_live)
    }

    /// The latest restart of a live object, whether or not it has been told.
    pub fn notice(&self, id: ObjectId) -> Option<&RestartNotice> {
        self.by_id.get(&id).filter(|object| object.is_live())?.notice.as_ref()
    }

    /// Why a new call must not run, and the notice that this tells.
    pub fn refusal(&self, call: &Submission<P>) -> Option<(Report, Option<NoticeId>)> {
        if matches!(call.kind, CallKind::Destroy | CallKind::Rebuild) {
            return None;
        }
        match self.by_id.get(&call.object) {
            None => Some((self.stopped(), None)),
            Some(Object { life: Life::Lost { cause, .. }, .. }) => Some((Report::clone(cause), None)),
            Some(Object { notice: Some(notice), .. }) if notice.concerns(call) => {
                Some((notice.restarted(), Some(notice.id)))
            }
            Some(_) => None,
        }
    }

    /// The live objects have lost their state on `ranks`, or on all. What an earlier notice still owes is taken over.
    pub fn note_restart(&mut self, cause: &Report, ranks: Option<&[usize]>) {
        self.last_notice += 1;
        for object in self.by_id.values_mut().filter(|object| object.is_live()) {
            let (id, earlier) = (NoticeId(self.last_notice), object.notice.take());
            object.notice = Some(RestartNotice::new((id, cause), ranks, &object.clients, earlier));
        }
    }

    /// The object's states go to so many ranks, and the news that they were set back goes with them.
    pub fn spread_notice(&mut self, object: &StatefulObject, rank_count: usize) {
        if let Some(Object { notice: Some(notice), .. }) = self.by_id.get_mut(&object.id) {
            notice.spread(rank_count, |lost| object.layout == StateLayout::Sharded || lost.contains(&0));
        }
    }

    /// A caller has read an outcome with this notice. That tells nothing of a later restart.
    pub fn mark_told(&mut self, UnreadNotice { object, client, id }: UnreadNotice) {
        if let Some(Object { notice: Some(notice), .. }) = self.by_id.get_mut(&object)
            && notice.id == id
        {
            notice.settle_for(client);
        }
    }

    /// The program has put the object in a state that it knows, so no restart before now is news.
    pub fn settle_notice(&mut self, id: ObjectId) {
        if let Some(Object { notice: Some(notice), .. }) = self.by_id.get_mut(&id) {
            notice.settle_for_all();
        }
    }

    /// The processes are gone, and there is no restart.
    pub fn lose_all(&mut self, cause: &Report) {
        for object in self.by_id.values_mut().filter(|object| !object.is_lost()) {
            let (cause, was_built) = (Box::new(cause.clone()), object.is_live());
            object.life = Life::Lost { cause, was_built, awaits_resume: false };
        }
    }

    /// These have just been lost, because a checkpoint could not be read.
    pub fn await_resume(&mut self, ids: &[ObjectId]) {
        for id in ids {
            if let Some(Object { life: Life::Lost { awaits_resume, .. }, .. }) = self.by_id.get_mut(id) {
                *awaits_resume = true;
            }
        }
    }

    pub fn awaiting_resume(&self) -> Vec<ObjectId> {
        let awaits = |object: &Object<P>| matches!(object.life, Life::Lost { awaits_resume: true, .. });
        self.by_id.iter().filter(|(_, object)| awaits(object)).map(|(&id, _)| id).collect()
    }

    /// Why the oldest of those that had been built and are lost is so.
    pub fn first_loss(&self) -> Option<&Report> {
        self.by_id.values().find_map(|object| match &object.life {
            Life::Lost { cause, was_built: true, .. } => Some(&**cause),
            _ => None,
        })
    }

    /// Has a lost object built again by the next start, unless the processes are of another `language`.
    pub fn revive(&mut self, id: ObjectId, language: Option<Language>) {
        if let Some(object) = self.by_id.get_mut(&id).filter(|_| self.closed.is_none())
            && let Life::Lost { cause, was_built: true, .. } = &object.life
            && language.is_none_or(|language| language == object.blueprint.schema.language)
        {
            self.last_notice += 1;
            let id = NoticeId(self.last_notice);
            object.notice = Some(RestartNotice::new((id, cause), None, &object.clients, None));
            object.life = Life::Live;
        }
    }

    /// The call that builds an object again on `ranks`, which ascend.
    pub fn rebuild(&self, id: ObjectId, ranks: &[usize], world_size: usize) -> Option<Submission<P>> {
        Some(self.by_id.get(&id)?.blueprint.create(id, ranks, world_size, CallKind::Rebuild))
    }

    pub fn snapshot(&self, id: ObjectId) -> Option<&Snapshot<P>> {
        self.by_id.get(&id)?.snapshot.as_ref().map(|(_, snapshot)| snapshot)
    }

    /// Why the object's state can be neither taken nor set, if so.
    pub fn absence(&self, id: ObjectId) -> Option<Report> {
        match self.by_id.get(&id) {
            None => Some(self.stopped()),
            Some(Object { life: Life::Lost { cause, .. }, .. }) => Some(Report::clone(cause)),
            Some(_) => None,
        }
    }

    /// Whether a snapshot can still be kept: a restart since it was taken has already restored an older one.
    /// The error tells of that restart.
    pub fn check_snapshot(&mut self, id: ObjectId, is_outdated: bool) -> Result<(), Box<Report>> {
        if let Some(report) = self.absence(id) {
            return Err(Box::new(report));
        }
        match self.by_id.get_mut(&id) {
            Some(Object { notice: Some(notice), .. }) if is_outdated => {
                notice.settle_for(None);
                Err(Box::new(Report { kind: ErrorKind::WorkerLost, ..notice.cause.clone() }))
            }
            _ => Ok(()),
        }
    }

    /// One from a later call that was kept first stays.
    pub fn keep_snapshot(&mut self, id: ObjectId, sequence: u64, snapshot: Snapshot<P>) {
        if let Some(object) = self.by_id.get_mut(&id)
            && object.snapshot.as_ref().is_none_or(|(kept, _)| *kept < sequence)
        {
            object.snapshot = Some((sequence, snapshot));
        }
    }

    pub fn forget_snapshot(&mut self, id: ObjectId) {
        if let Some(object) = self.by_id.get_mut(&id) {
            object.snapshot = None;
        }
    }
}

#[cfg(test)]
mod tests;
