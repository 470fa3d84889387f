//! The JSON of `rankwise status --json` and of the dashboard. Users' scripts read it, so it has types of its own,
//! and does not change when the messages do.

use std::collections::BTreeMap;
use std::net::IpAddr;

use rankwise_proto::ids::JobId;
use rankwise_proto::messages::metric::MetricView;
use rankwise_proto::messages::span::{self, SpanKind};
use rankwise_proto::messages::status::{
    self as views, DeviceView, FailureView, FunctionView, GroupView, JobDetail, JobView, NodeView, Overview,
    RankState, RankView, WaitView,
};
use rankwise_proto::resources;
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Status {
    pub nodes: Vec<Node>,
    pub jobs: Vec<Job>,
}

#[derive(Serialize)]
pub(super) struct Node {
    name: String,
    address: Option<IpAddr>,
    labels: BTreeMap<String, String>,
    devices: Vec<Device>,
    left_out: Vec<String>,
    cores: f64,
    free_cores: f64,
    memory: u64,
    free_memory: u64,
}

#[derive(Serialize)]
struct Device {
    /// Its serde form is part of the public API.
    kind: resources::Device,
    id: String,
    job: Option<String>,
    usage: Usage,
    fault: Option<String>,
    unwatched: Option<String>,
}

#[derive(Serialize)]
struct Usage {
    memory_used: Option<u64>,
    memory_total: Option<u64>,
    utilization: Option<u64>,
    temperature: Option<u64>,
}

#[derive(Serialize)]
pub(super) struct Job {
    name: String,
    ending: bool,
    groups: Vec<Group>,
    waiting: Vec<String>,
    ranks: Vec<Rank>,
    failures: Vec<Failure>,
    published: Vec<String>,
    metrics: Vec<Metric>,
    unresponsive: bool,
    id: String,
}

#[derive(Serialize)]
pub(super) struct FailedJob {
    name: String,
    id: String,
    time: u64,
    cause: String,
    failures: Vec<Failure>,
    metrics: Vec<Metric>,
}

/// A number that is not finite becomes `null`.
#[derive(Serialize)]
struct Metric {
    group: String,
    name: String,
    /// By rank.
    latest: BTreeMap<usize, f64>,
    mean: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    history: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    time: u64,
    mean: f64,
    min: f64,
    max: f64,
}

#[derive(Serialize)]
struct Group {
    name: String,
    ranks: usize,
    nodes: Vec<String>,
}

#[derive(Serialize)]
struct Rank {
    group: String,
    rank: usize,
    node: String,
    devices: Vec<String>,
    pid: Option<u32>,
    state: &'static str,
    restarts: usize,
    memory: Option<u64>,
    queue: usize,
    function: Option<Function>,
    collective: Option<Wait>,
    awaited: Option<f64>,
    recent: Vec<Span>,
    call: Option<CallWait>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<Vec<String>>,
}

#[derive(Serialize)]
struct CallWait {
    name: String,
    seconds: f64,
    group: String,
    rank: usize,
}

#[derive(Serialize)]
struct Function {
    name: String,
    seconds: f64,
}

#[derive(Serialize)]
struct Wait {
    name: String,
    seconds: f64,
    group: String,
    rank: usize,
    inside_nccl: bool,
}

#[derive(Serialize)]
struct Span {
    kind: &'static str,
    name: String,
    detail: String,
    start: u64,
    length: u64,
    thread: u32,
    count: u64,
}

#[derive(Serialize)]
struct Failure {
    time: u64,
    report: String,
    lost: Option<LostRank>,
}

#[derive(Serialize)]
struct LostRank {
    group: String,
    rank: usize,
}

fn each<T, U>(items: Vec<T>, convert: fn(T) -> U) -> Vec<U> {
    items.into_iter().map(convert).collect()
}

pub(super) fn status(Overview { nodes, jobs }: Overview) -> Status {
    Status { nodes: each(nodes, node), jobs: each(jobs, job) }
}

fn node(view: NodeView) -> Node {
    let NodeView { name, address, labels, devices, left_out, cores, free_cores, memory, free_memory } = view;
    Node {
        name,
        address,
        labels,
        devices: each(devices, device),
        left_out,
        cores,
        free_cores,
        memory,
        free_memory,
    }
}

fn device(DeviceView { kind, id, job, usage, fault, unwatched }: DeviceView) -> Device {
    let resources::Usage { memory_used, memory_total, utilization, temperature } = usage;
    Device {
        kind,
        id,
        job,
        usage: Usage { memory_used, memory_total, utilization, temperature },
        fault,
        unwatched,
    }
}

/// As text, since JavaScript's numbers have 53 bits.
pub(super) fn job_id(id: JobId) -> String {
    id.0.to_string()
}

fn job(view: JobView) -> Job {
    let unresponsive = view.is_unresponsive();
    let JobView { id, name, ending, groups, waiting, detail } = view;
    let JobDetail { ranks, failures, published, metrics, .. } = detail.unwrap_or_default();
    Job {
        name,
        ending,
        groups: each(groups, |GroupView { name, ranks, nodes }| Group { name, ranks, nodes }),
        waiting,
        ranks: each(ranks, rank),
        failures: each(failures, failure),
        published,
        metrics: each(metrics, metric),
        unresponsive,
        id: job_id(id),
    }
}

pub(super) fn failed_job(job: views::FailedJob) -> FailedJob {
    let views::FailedJob { id, name, time, cause, failures, metrics } = job;
    FailedJob {
        name,
        id: job_id(id),
        time,
        cause,
        failures: each(failures, failure),
        metrics: each(metrics, metric),
    }
}

fn failure(FailureView { time, report, lost }: FailureView) -> Failure {
    Failure { time, report, lost: lost.map(|(group, rank)| LostRank { group, rank }) }
}

fn metric(MetricView { group, name, latest, mean, history }: MetricView) -> Metric {
    Metric {
        group,
        name,
        latest: latest.into_iter().collect(),
        mean,
        history: each(history, |(time, all)| Point { time, mean: all.mean(), min: all.min, max: all.max }),
    }
}

fn rank(view: RankView) -> Rank {
    let wait = |WaitView { name, seconds, group, rank, inside_nccl, .. }| Wait {
        name,
        seconds,
        group,
        rank,
        inside_nccl,
    };
    Rank {
        group: view.group,
        rank: view.rank,
        node: view.node,
        devices: view.devices,
        pid: view.pid,
        state: state(view.state),
        restarts: view.restarts,
        memory: view.memory,
        queue: view.queue,
        function: view.function.map(|FunctionView { name, seconds }| Function { name, seconds }),
        collective: view.collective.map(wait),
        awaited: view.awaited,
        recent: each(view.recent, span),
        call: view.call.map(|WaitView { name, seconds, group, rank, .. }| CallWait {
            name,
            seconds,
            group,
            rank,
        }),
        output: view.output,
    }
}

/// The word for it, in the table and the metrics too.
pub(super) fn state(state: RankState) -> &'static str {
    match state {
        RankState::Stopped => "stopped",
        RankState::Starting => "starting",
        RankState::Idle => "idle",
        RankState::Running => "running",
        RankState::Waiting => "waiting",
        RankState::Straggling => "straggling",
        RankState::Unresponsive => "unresponsive",
    }
}

fn span(span::Span { kind, name, detail, start, length, thread, count }: span::Span) -> Span {
    let kind = match kind {
        SpanKind::Call => "call",
        SpanKind::Concurrent => "concurrent",
        SpanKind::Collective => "collective",
        SpanKind::User => "user",
        SpanKind::Metric(_) => "metric",
    };
    Span { kind, name, detail, start, length, thread, count }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// With every key, in its order.
    const RELEASED: &str = r#"{"nodes": [{"name": "n", "address": "10.0.0.1", "labels": {"zone": "a"},
        "devices": [{"kind": "Gpu", "id": "0", "job": "j",
            "usage": {"memory_used": 1, "memory_total": 2, "utilization": 3, "temperature": 4},
            "fault": "f", "unwatched": "u"}],
        "left_out": ["l"], "cores": 8.0, "free_cores": 0.5, "memory": 5, "free_memory": 6}],
        "jobs": [{"name": "j", "ending": false, "groups": [{"name": "g", "ranks": 7, "nodes": ["n"]}],
            "waiting": ["w"],
            "ranks": [{"group": "g", "rank": 8, "node": "n", "devices": ["d"], "pid": 9, "state": "waiting",
                "restarts": 10, "memory": null, "queue": 11, "function": {"name": "step", "seconds": 1.5},
                "collective": {"name": "barrier", "seconds": 2.5, "group": "h", "rank": 12, "inside_nccl": true},
                "awaited": 3.5,
                "recent": [{"kind": "call", "name": "s", "detail": "t", "start": 13, "length": 14, "thread": 15,
                    "count": 16}],
                "call": null}],
            "failures": [{"time": 17, "report": "r", "lost": null}], "published": ["p"],
            "metrics": [{"group": "g", "name": "m", "latest": {"8": 0.25}, "mean": 0.25}], "unresponsive": false, "id": "18"}]}"#;

    #[test]
    fn the_json_has_the_released_keys_in_their_order() {
        let mut views: serde_json::Value = serde_json::from_str(RELEASED).unwrap();
        let job = &mut views["jobs"][0];
        job["id"] = json!(18);
        job["ranks"][0]["collective"]["is_meeting"] = json!(false);
        job["metrics"][0]["latest"] = json!([[8, 0.25]]);
        job["metrics"][0]["history"] = json!([]);
        job["stacks"] = json!([]);
        job["detail"] = job.clone();
        let overview: Overview = serde_json::from_value(views).unwrap();
        assert_eq!(serde_json::to_string(&status(overview)).unwrap(), RELEASED.replace([' ', '\n'], ""));
    }
}
