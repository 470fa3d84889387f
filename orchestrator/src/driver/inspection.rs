//! What a driver tells of its job: for `rankwise status`, the dashboard, and its own diagnosis of a wait.

use std::sync::Arc;

use rankwise_core::diagnosis::diagnose;
use rankwise_proto::messages::stack::{GroupStacks, StackFilter};
use rankwise_proto::messages::status::{ChosenRank, Inspection, JobDetail, RankView};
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
    let stacks = match wanted.stacks.filter(|filter| filter.job.is_none_or(|job| job == services.id)) {
        Some(filter) => stacks(&groups, &ranks, &filter).await,
        None => Vec::new(),
    };
    JobDetail {
        ranks,
        failures: services.failure_views(),
        published: services.published.names(),
        metrics,
        stacks,
    }
}

async fn stacks(groups: &[Arc<DeviceGroup>], ranks: &[RankView], filter: &StackFilter) -> Vec<GroupStacks> {
    let mut asked = Vec::new();
    for group in
        groups.iter().filter(|group| filter.group.as_ref().is_none_or(|name| name == group.spec.name()))
    {
        let is_wanted = |view: &&RankView| {
            view.group == group.spec.name() && filter.rank.is_none_or(|rank| rank == view.rank)
        };
        let views: Vec<_> = ranks.iter().filter(is_wanted).collect();
        if !views.is_empty() {
            asked.push(async move {
                GroupStacks { group: group.spec.name().to_owned(), stacks: group.stacks(&views).await }
            });
        }
    }
    futures::future::join_all(asked).await
}
