//! Looks for calls that wait for each other in a circle, while any call from a worker or a hook takes long.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::join_all;
use rankwise_core::deadlock::{Circle, WaitGraph, find_circles};
use rankwise_proto::ids::ClientCall;
use rankwise_proto::messages::worker::Activity;

use super::device_group::DeviceGroup;
use super::job::Job;

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Until the job ends. Call it on the control runtime.
pub(super) async fn watch(job: Weak<Job>) {
    let mut earlier = BTreeSet::new();
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let Some(Ok(groups)) = job.upgrade().map(|job| job.groups()) else { return };
        let suspects = suspects(&groups, &mut earlier);
        if !suspects.is_empty() {
            break_circles(&groups, inspect(&groups, suspects).await);
        }
    }
}

/// The groups that still have one of the calls from clients that they had `earlier`, or may have one from a hook.
fn suspects(groups: &[Arc<DeviceGroup>], earlier: &mut BTreeSet<ClientCall>) -> Vec<Arc<DeviceGroup>> {
    let is_hook_running = groups.iter().any(|group| group.hooks.is_running());
    let (before, mut suspects) = (std::mem::take(earlier), Vec::new());
    for group in groups.iter().filter(|group| group.shared.with_state(|state| state.has_nested_calls())) {
        let held = group.shared.with_state(|state| state.held_calls());
        if is_hook_running || held.iter().any(|held| before.contains(&held.call)) {
            suspects.push(group.clone());
        }
        earlier.extend(held.iter().map(|held| held.call));
    }
    suspects
}

type Inspected = Vec<(Arc<DeviceGroup>, Vec<(usize, Activity)>)>;

/// Asks the ranks of `asked`, and of every group that those wait for in a collective.
///
/// All are asked again when a group is added. Answers that lie far apart could show a circle that never was.
async fn inspect(groups: &[Arc<DeviceGroup>], mut asked: Vec<Arc<DeviceGroup>>) -> Inspected {
    loop {
        let activities = join_all(asked.iter().map(|group| group.activities())).await;
        let waits = activities.iter().flatten().filter_map(|(_, activity)| activity.wait.as_ref());
        let awaited = BTreeSet::from_iter(waits.map(|wait| &*wait.peer.0));
        let is_new = |group: &&Arc<DeviceGroup>| {
            awaited.contains(group.spec.name()) && asked.iter().all(|known| !Arc::ptr_eq(known, group))
        };
        let new: Vec<_> = groups.iter().filter(is_new).cloned().collect();
        if new.is_empty() {
            return asked.into_iter().zip(activities).collect();
        }
        asked.extend(new);
    }
}

fn break_circles(groups: &[Arc<DeviceGroup>], inspected: Inspected) {
    if !inspected.iter().flat_map(|(_, ranks)| ranks).any(|(_, activity)| WaitGraph::is_waiting(activity)) {
        return;
    }
    let mut graph = WaitGraph::default();
    for (group, _) in &inspected {
        group.shared.with_state(|state| state.add_waits(&mut graph));
    }
    for (group, ranks) in inspected {
        for (rank, activity) in ranks {
            graph.add_rank(group.spec.name(), rank, &activity);
        }
    }
    for Circle { group: name, sequence, report } in find_circles(&graph) {
        if let Some(group) = groups.iter().find(|group| group.spec.name() == name) {
            group.shared.with_state(|state| state.break_circle(sequence, report));
        }
    }
}
