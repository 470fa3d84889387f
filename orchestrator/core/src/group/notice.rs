//! The news of a restart, which each of a spawn's callers must get once.
//!
//! It is owed until the caller has read an outcome that tells it. Until then none of its other calls may run, or it
//! could go back to a snapshot and do that work a second time. The driver is one caller, and each client another.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{ClientId, ObjectId};

use super::submission::{CallKind, Submission};

/// Names one restart's notice to one spawn's callers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NoticeId(pub u64);

/// An outcome has told this notice to a caller that has yet to read it.
#[derive(Clone, Copy, Debug)]
pub struct UnreadNotice {
    pub(super) object: ObjectId,
    pub(super) client: Option<ClientId>,
    pub(super) id: NoticeId,
}

/// The ranks that lost their state, unless all did.
type LostRanks = Option<BTreeSet<usize>>;

pub(super) struct RestartNotice {
    pub id: NoticeId,
    pub cause: Report,
    is_of_replica: bool,
    /// By client, with `None` for the driver. One that has been told is absent.
    owed: BTreeMap<Option<ClientId>, LostRanks>,
}

impl RestartNotice {
    /// For the driver, and for `clients`. What an `earlier` one still owes is taken over.
    pub fn new(
        (id, cause): (NoticeId, &Report),
        ranks: Option<&[usize]>,
        clients: &BTreeSet<ClientId>,
        earlier: Option<Self>,
    ) -> Self {
        let mut owed = earlier.map(|earlier| earlier.owed).unwrap_or_default();
        for caller in clients.iter().copied().map(Some).chain([None]) {
            match (owed.entry(caller).or_insert_with(|| Some(BTreeSet::new())), ranks) {
                (Some(lost), Some(ranks)) => lost.extend(ranks),
                (lost, _) => *lost = None,
            }
        }
        Self { id, cause: cause.clone(), is_of_replica: ranks.is_some(), owed }
    }

    /// Whether the call relies on state of whose loss its caller has not been told. One that any replica may take
    /// relies on the state of none.
    pub fn concerns<P>(&self, call: &Submission<P>) -> bool {
        let relies_on = |ranks: &BTreeSet<usize>| {
            call.scheduling.any.is_none() && call.parts.iter().any(|part| ranks.contains(&part.rank))
        };
        call.kind == CallKind::Once
            && !call.scheduling.is_from_hook
            && self.owed.get(&call.issuer.client()).is_some_and(|lost| lost.as_ref().is_none_or(relies_on))
    }

    /// For a call that did not run.
    pub fn restarted(&self) -> Report {
        let what = if self.is_of_replica { "a replica" } else { "the group" };
        let message =
            format!("this call did not run, because {what} was restarted: the rank {}", self.cause.message);
        Report { kind: ErrorKind::Restarted, message, ..self.cause.clone() }
    }

    /// Where the lost state `reaches` other ranks, it now concerns all up to `rank_count`.
    pub fn spread(&mut self, rank_count: usize, reaches: impl Fn(&BTreeSet<usize>) -> bool) {
        for lost in self.owed.values_mut().flatten().filter(|lost| reaches(lost)) {
            lost.extend(0..rank_count);
        }
    }

    pub fn settle_for(&mut self, caller: Option<ClientId>) {
        self.owed.remove(&caller);
    }

    pub fn settle_for_all(&mut self) {
        self.owed.clear();
    }
}
