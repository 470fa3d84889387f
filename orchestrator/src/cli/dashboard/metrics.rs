//! The overview in Prometheus's text format.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;

use rankwise_proto::messages::status::{
    DeviceView, FailedJob, JobView, Overview, RankState, RankView, title_of,
};

use crate::cli::json;

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n"))
}

fn gauge(text: &mut String, name: &str, help: &str, samples: impl Iterator<Item = (String, f64)>) {
    // Two clusters of one program may have the same labels, and Prometheus refuses a series twice.
    let mut seen = HashSet::new();
    let _ = writeln!(text, "# HELP rankwise_{name} {help}\n# TYPE rankwise_{name} gauge");
    for (labels, value) in samples.filter(|(labels, _)| seen.insert(labels.clone())) {
        let sign = if value == f64::INFINITY { "+" } else { "" };
        let _ =
            writeln!(text, "rankwise_{name}{{{labels}}} {sign}{}", value.to_string().replace("inf", "Inf"));
    }
}

/// Prometheus keeps the label `job` for itself. `program` differs from run to run, and `experiment` does not.
fn job_labels(name: &str) -> String {
    [label("program", name), label("experiment", title_of(name))].join(",")
}

fn rank_labels(job: &JobView, rank: &RankView) -> String {
    let own = [label("group", &rank.group), label("rank", &rank.rank.to_string()), label("node", &rank.node)];
    format!("{},{}", job_labels(&job.name), own.join(","))
}

/// What the job's ranks have recorded.
fn own_metrics(job: &JobView) -> Vec<(String, f64)> {
    let Some(detail) = &job.detail else { return Vec::new() };
    let ranks: HashMap<_, _> = detail.ranks.iter().map(|rank| ((&rank.group, rank.rank), rank)).collect();
    let mut samples = Vec::new();
    for metric in &detail.metrics {
        for &(rank, value) in &metric.latest {
            if let Some(rank) = ranks.get(&(&metric.group, rank)) {
                samples.push((format!("{},{}", rank_labels(job, rank), label("name", &metric.name)), value));
            }
        }
    }
    samples
}

type Measure = (&'static str, &'static str, fn(&RankView) -> f64);

const OF_RANKS: [Measure; 6] = [
    ("rank_restarts", "The restart count of the rank's process.", |rank| rank.restarts as f64),
    ("rank_memory_bytes", "The resident memory of the rank's process and its descendants.", |rank| {
        rank.memory.unwrap_or(0) as f64
    }),
    ("rank_queued_calls", "Calls that the rank has, or that are queued for it.", |rank| rank.queue as f64),
    ("rank_function_seconds", "How long its oldest running function has run.", |rank| {
        rank.function.as_ref().map_or(0.0, |function| function.seconds)
    }),
    ("rank_waiting_seconds", "How long it has waited in its collective.", |rank| {
        rank.collective.as_ref().map_or(0.0, |wait| wait.seconds)
    }),
    ("rank_awaited_seconds", "How long other ranks have waited for it.", |rank| rank.awaited.unwrap_or(0.0)),
];

/// A figure that is not known has no sample.
type DeviceMeasure = (&'static str, &'static str, fn(&DeviceView) -> Option<f64>);

const OF_DEVICES: [DeviceMeasure; 6] = [
    ("device_reserved", "Whether a job has the device.", |device| Some(f64::from(device.job.is_some()))),
    ("device_faulty", "Whether an error has taken the device out of use.", |device| {
        Some(f64::from(device.fault.is_some()))
    }),
    ("device_memory_used_bytes", "The device's memory that any process uses.", |device| {
        Some(device.usage.memory_used? as f64)
    }),
    ("device_memory_total_bytes", "All of the device's memory.", |device| {
        Some(device.usage.memory_total? as f64)
    }),
    ("device_utilization_ratio", "The share of the time in which the device ran a kernel.", |device| {
        Some(device.usage.utilization? as f64 / 100.0)
    }),
    ("device_temperature_celsius", "The device's temperature.", |device| {
        Some(device.usage.temperature? as f64)
    }),
];

/// There is no `overview` if the head did not answer.
pub(super) fn text(overview: Option<&Overview>, failed: &[Arc<FailedJob>]) -> String {
    let (mut text, nothing) = (String::new(), Overview::default());
    let silence = std::iter::once((String::new(), f64::from(overview.is_none())));
    gauge(&mut text, "head_unresponsive", "Whether the head did not answer.", silence);
    let Overview { nodes, jobs } = overview.unwrap_or(&nothing);
    let devices = nodes.iter().flat_map(|node| node.devices.iter().map(move |device| (node, device))).map(
        |(node, device)| {
            let labels = [
                label("node", &node.name),
                label("kind", &device.kind.to_string()),
                label("device", &device.id),
            ];
            (labels.join(","), device)
        },
    );
    for (name, help, measure) in OF_DEVICES {
        let samples = devices.clone().filter_map(|(labels, device)| Some((labels, measure(device)?)));
        gauge(&mut text, name, help, samples);
    }
    gauge(
        &mut text,
        "node_free_cores",
        "Cores that are not reserved.",
        nodes.iter().map(|node| (label("node", &node.name), node.free_cores)),
    );
    gauge(
        &mut text,
        "node_free_memory_bytes",
        "Memory that is not reserved.",
        nodes.iter().map(|node| (label("node", &node.name), node.free_memory as f64)),
    );

    let silences = jobs.iter().map(|job| (job_labels(&job.name), f64::from(job.is_unresponsive())));
    gauge(&mut text, "job_unresponsive", "Whether the job's driver did not answer.", silences);
    let ends = failed.iter().map(|job| (job_labels(&job.name), (job.time / 1_000_000) as f64));
    gauge(&mut text, "job_failed_timestamp_seconds", "When the job ended by a failure.", ends);

    let ranks = jobs.iter().flat_map(|job| {
        job.detail.iter().flat_map(|detail| &detail.ranks).map(move |rank| (rank_labels(job, rank), rank))
    });
    let states = ranks.clone().flat_map(|(labels, rank)| {
        RankState::ALL.map(|state| {
            (format!("{labels},{}", label("state", json::state(state))), f64::from(state == rank.state))
        })
    });
    gauge(&mut text, "rank_state", "1 for the state that the rank is in.", states);
    for (name, help, measure) in OF_RANKS {
        gauge(&mut text, name, help, ranks.clone().map(|(labels, rank)| (labels, measure(rank))));
    }
    gauge(&mut text, "metric", "The rank's latest value of `ctx.metric`.", jobs.iter().flat_map(own_metrics));
    text
}
