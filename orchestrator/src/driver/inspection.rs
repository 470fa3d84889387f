//! What a driver tells of its job: for `rankwise status`, the dashboard, and its own diagnosis of a wait.

use std::sync::Arc;

use rankwise_core::diagnosis::diagnose;
use rankwise_proto::messages::status::{ChosenRank, Inspection, JobDetail};
use rankwise_worker::timeline;

use super::device_group::DeviceGroup;
use super::services::JobServices;

/// Call it on the control runtime.
pub(super) async fn inspect(
    services: Arc<JobServices>,
    groups: Vec<Arc<DeviceGroup>>,
    wanted: Inspection,
) -> JobDetail {
    let chosen = wanted.chosen.filter(|chosen| chosen.job == services.id);
    let is_chosen =
        |group: &str, rank| chosen.as_ref().is_some_and(|one| one.group == group && one.rank == rank);
    let held = groups.iter().flat_map(|group| group.held_calls()).collect();
    let output = async {
        let ChosenRank { group: name, rank, .. } = chosen.as_ref()?;
        groups.iter().find(|group| group.spec.name() == name)?.last_output(*rank).await
    };
    let views = futures::future::join_all(groups.iter().map(|group| group.inspect(&held, wanted.watch)));
    let (views, output) = tokio::join!(views, output);
    let mut ranks = views.concat();
    diagnose(&mut ranks);
    if wanted.watch {
        services.recent_spans.lock().complete(timeline::now(), &mut ranks);
    }
    if let Some(view) = ranks.iter_mut().find(|view| is_chosen(&view.group, view.rank)) {
        view.output = output;
    }
    let mut metrics = services.metric_views(wanted.with_history);
    if wanted.with_history {
        for metric in &mut metrics {
            metric.latest.retain(|&(rank, _)| is_chosen(&metric.group, rank));
        }
    }
    JobDetail { ranks, failures: services.failure_views(), published: services.published.names(), metrics }
}
