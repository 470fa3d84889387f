//! A request that has not been answered yet.

use std::time::{Duration, Instant};

use rankwise_proto::ids::{JobId, RequestId};
use rankwise_proto::messages::head::Want;
use rankwise_proto::resources::{Demand, Placed};

/// A wait is first mentioned after this, and again at growing intervals.
const FIRST_NOTICE: Duration = Duration::from_secs(1);

pub(super) struct Waiter {
    pub job: JobId,
    pub(super) request_id: RequestId,
    pub(super) want: Want,
    pub(super) since: Instant,
    pub(super) timeout: Duration,
    pub(super) next_notice: Duration,
    pub why: String,
}

impl Waiter {
    pub fn new(job: JobId, request_id: RequestId, want: Want, timeout: Duration, since: Instant) -> Self {
        let timeout = timeout.min(Duration::from_secs(1 << 30));
        Self { job, request_id, want, since, timeout, next_notice: FIRST_NOTICE, why: String::new() }
    }

    pub(super) fn takes_nothing(&self, held_groups: &[Placed]) -> bool {
        match &self.want {
            Want::Groups(request) => request.groups.iter().all(reserves_nothing),
            Want::Nodes { .. } => true,
            Want::Resize { group, ranks, .. } => held_groups.iter().any(|held| {
                held.demand.name == *group
                    && (*ranks <= held.placements.len() || reserves_nothing(&held.demand))
            }),
            Want::Move { .. } | Want::ReplaceGpus { .. } => false,
        }
    }
}

pub(super) fn reserves_nothing(demand: &Demand) -> bool {
    demand.devices_per_rank == 0 && demand.cpus_per_rank.0 == 0 && demand.memory_per_rank == 0
}
