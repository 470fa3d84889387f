//! Finds out what each rank of a group is doing, from the driver, its agent and the rank itself.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use rankwise_core::group::RankBacklog;
use rankwise_proto::ids::ClientCall;
use rankwise_proto::messages::agent::{Answer, Ask, Vitals};
use rankwise_proto::messages::status::{FunctionView, RankState, RankView, WaitView};
use rankwise_proto::messages::worker::Activity;
use rankwise_proto::resources::GroupSpec;
use tokio::time::timeout;

use super::group_launch::GroupLaunch;
use super::node_launch::NodeLaunch;
use super::worker_messages::device_names;
use crate::driver::services::JobServices;

/// A rank or a node that takes longer to answer is shown as unresponsive.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// A rank that takes longer is left out of a search for circles, which must not wait for it.
const ACTIVITY_TIMEOUT: Duration = Duration::from_millis(300);
/// Later ranks keep no recent spans, which would make the report too long for a link.
const WATCHED_RANKS: usize = 256;

/// What one rank's node and process say.
struct Observation {
    rank: usize,
    restarts: usize,
    has_node_answered: bool,
    /// Absent for a rank with no process.
    vitals: Option<Vitals>,
    activity: Option<Activity>,
}

impl Observation {
    fn state(&self, is_serving: bool) -> RankState {
        match (self.vitals, &self.activity) {
            _ if !self.has_node_answered => RankState::Unresponsive,
            (None, _) => RankState::Stopped,
            (Some(Vitals { is_frozen: true, .. }), _) => RankState::Unresponsive,
            (Some(Vitals { is_script: true, .. }), _) => RankState::Running,
            _ if !is_serving => RankState::Starting,
            (_, None) => RankState::Unresponsive,
            (_, Some(activity)) if activity.wait.is_some() || !activity.call_waits.is_empty() => {
                RankState::Waiting
            }
            (_, Some(activity)) if activity.functions.is_empty() => RankState::Idle,
            (_, Some(_)) => RankState::Running,
        }
    }

    fn fill_in(self, view: &mut RankView, is_serving: bool, held: &BTreeMap<ClientCall, WaitView>) {
        view.state = self.state(is_serving);
        view.restarts = self.restarts;
        view.pid = self.vitals.map(|vitals| vitals.pid);
        view.memory = self.vitals.map(|vitals| vitals.memory);
        let Activity { functions, wait, call_waits, recent } = self.activity.unwrap_or_default();
        let known_waits = call_waits.iter().filter_map(|wait| Some((wait.length, held.get(&wait.awaited)?)));
        view.call = known_waits
            .max_by_key(|(length, _)| *length)
            .map(|(length, view)| WaitView { seconds: length.as_secs_f64(), ..view.clone() });
        view.function = functions
            .into_iter()
            .next()
            .map(|(name, time)| FunctionView { name, seconds: time.as_secs_f64() });
        view.collective = wait.map(|wait| WaitView {
            name: wait.collective,
            seconds: wait.length.as_secs_f64(),
            group: wait.peer.0,
            rank: wait.peer.1,
            inside_nccl: wait.is_inside_nccl,
            is_meeting: wait.is_meeting,
        });
        view.recent = recent;
    }
}

async fn observe(group: &GroupLaunch, node: &NodeLaunch, watch: bool) -> Vec<Observation> {
    let (has_node_answered, all_vitals) = match timeout(ANSWER_TIMEOUT, node.ask(Ask::Vitals)).await {
        Ok(Ok(Answer::Vitals(all))) => (true, all),
        Ok(Ok(_)) => (true, BTreeMap::new()),
        _ => (false, BTreeMap::new()),
    };
    let mut observations = Vec::new();
    for &rank in &node.ranks {
        let vitals = all_vitals.get(&rank).copied();
        observations.push(async move {
            let mut activity = None;
            if vitals.is_some_and(|vitals| !vitals.is_script && !vitals.is_frozen) {
                let answer = group.worker_messages.ask_activity(node, rank, watch && rank < WATCHED_RANKS);
                activity = timeout(ANSWER_TIMEOUT, answer).await.ok().and_then(Result::ok);
            }
            Observation { rank, restarts: node.restart_count, has_node_answered, vitals, activity }
        });
    }
    join_all(observations).await
}

pub(crate) async fn last_output(launch: &GroupLaunch, rank: usize) -> Option<Vec<String>> {
    match timeout(ANSWER_TIMEOUT, launch.ask(rank, Ask::LastOutput(rank))).await {
        Ok(Some(Answer::LastOutput { lines, .. })) => Some(lines),
        _ => None,
    }
}

/// Of the ranks that answer soon.
pub(crate) async fn activities(launch: &GroupLaunch) -> Vec<(usize, Activity)> {
    let mut answers = Vec::new();
    for node in launch.node_launches() {
        for &rank in &node.ranks {
            let answer = timeout(ACTIVITY_TIMEOUT, launch.worker_messages.ask_activity(&node, rank, false));
            answers.push(async move { Some((rank, answer.await.ok()?.ok()?)) });
        }
    }
    join_all(answers).await.into_iter().flatten().collect()
}

/// In rank order. `held` has the whole job's calls from clients. With `watch` the ranks keep their recent spans. Call it on the control runtime.
pub(crate) async fn inspect(
    services: &JobServices,
    group: &GroupSpec,
    backlogs: &[RankBacklog],
    launch: Option<&GroupLaunch>,
    held: &BTreeMap<ClientCall, WaitView>,
    watch: bool,
) -> Vec<RankView> {
    let mut views = Vec::new();
    for (rank, (placement, backlog)) in services.placements(group.name()).iter().zip(backlogs).enumerate() {
        let agent = services.agents.get(placement.node);
        views.push(RankView {
            group: group.name().to_owned(),
            rank,
            node: agent.as_ref().map(|agent| agent.contact.name.clone()).unwrap_or_default(),
            devices: agent.map(|agent| device_names(group, placement, &agent.contact)).unwrap_or_default(),
            pid: None,
            state: RankState::Stopped,
            restarts: 0,
            memory: None,
            queue: backlog.calls,
            function: None,
            collective: None,
            call: None,
            awaited: backlog.behind_by.map(|time| time.as_secs_f64()),
            recent: Vec::new(),
            output: None,
        });
    }
    let Some(launch) = launch else { return views };
    let nodes = launch.node_launches();
    let observing: Vec<_> = nodes.iter().map(|node| observe(launch, node, watch)).collect();
    for observation in join_all(observing).await.into_iter().flatten() {
        let rank = observation.rank;
        if let Some(view) = views.get_mut(rank) {
            observation.fill_in(view, backlogs[rank].is_serving, held);
        }
    }
    views
}
