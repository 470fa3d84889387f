//! Which `on_restart` hooks each restarted rank has yet to wait for.

use std::collections::BTreeMap;

use rankwise_proto::ids::ObjectId;

use super::io::StartId;

/// The group's objects do not tell: a hook runs on after its object is stopped, and one that is added later does not run.
#[derive(Default)]
pub(super) struct HookRuns {
    by_rank: BTreeMap<usize, (StartId, Vec<ObjectId>)>,
}

impl HookRuns {
    pub fn begin(&mut self, start: StartId, ranks: &[usize], objects: &[ObjectId]) {
        for &rank in ranks {
            self.by_rank.insert(rank, (start, objects.to_vec()));
        }
    }

    pub fn end(&mut self, start: StartId, object: ObjectId) {
        for (_, left) in self.by_rank.values_mut().filter(|(own, _)| *own == start) {
            left.retain(|&other| other != object);
        }
    }

    /// Only for a rank that takes no calls but the hooks'.
    pub fn awaited_by(&self, rank: usize) -> &[ObjectId] {
        self.by_rank.get(&rank).map_or(&[], |(_, left)| left)
    }
}
