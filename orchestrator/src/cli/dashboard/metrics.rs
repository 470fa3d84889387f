//! The overview in Prometheus's text format.

use std::fmt::Write;

use crate::head::protocol::Overview;
use crate::status::{RankState, RankView};

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n"))
}

fn gauge(text: &mut String, name: &str, help: &str, samples: impl Iterator<Item = (String, f64)>) {
    let _ = writeln!(text, "# HELP rankwise_{name} {help}\n# TYPE rankwise_{name} gauge");
    samples.for_each(|(labels, value)| _ = writeln!(text, "rankwise_{name}{{{labels}}} {value}"));
}

type Measure = (&'static str, &'static str, fn(&RankView) -> f64);

const OF_RANKS: [Measure; 6] = [
    ("rank_restarts", "The restart count of the rank's process.", |rank| rank.restarts as f64),
    ("rank_memory_bytes", "The resident memory of the rank's process.", |rank| {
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

pub(super) fn text(Overview { nodes, jobs }: &Overview) -> String {
    let mut text = String::new();
    let devices = nodes.iter().flat_map(|node| node.devices.iter().map(move |device| (node, device))).map(
        |(node, device)| {
            let labels = [
                label("node", &node.name),
                label("kind", &device.kind.to_string()),
                label("device", &device.id),
            ];
            (labels.join(","), f64::from(device.job.is_some()))
        },
    );
    gauge(&mut text, "device_reserved", "Whether a job has the device.", devices);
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

    // Prometheus keeps the label `job` for itself.
    let ranks =
        jobs.iter().flat_map(|job| job.ranks.iter().map(move |rank| (job, rank))).map(|(job, rank)| {
            let labels = [
                label("program", &job.name),
                label("group", &rank.group),
                label("rank", &rank.rank.to_string()),
                label("node", &rank.node),
            ];
            (labels.join(","), rank)
        });
    let states = ranks.clone().flat_map(|(labels, rank)| {
        RankState::ALL.map(|state| {
            (format!("{labels},{}", label("state", &state.word())), f64::from(state == rank.state))
        })
    });
    gauge(&mut text, "rank_state", "1 for the state that the rank is in.", states);
    for (name, help, measure) in OF_RANKS {
        gauge(&mut text, name, help, ranks.clone().map(|(labels, rank)| (labels, measure(rank))));
    }
    text
}
