//! `rankwise status`.

use std::io::{self, Write};
use std::time::Duration;

use bytesize::ByteSize;
use rankwise_proto::error::Error;
use rankwise_proto::messages::metric::{MetricView, Summary};
use rankwise_proto::messages::status::{
    DeviceView, Inspection, JobDetail, JobView, NodeView, Overview, RankState, RankView,
};
use rankwise_proto::resources::Usage;
use rankwise_transport::runtime::CONTROL;

use super::output::{print, print_json, system};
use super::overview::{Heads, Inspector};
use super::{json, table};

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    heads: Heads,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(Options { heads, json }: Options) -> Result<(), Error> {
    let asking = async move { Inspector::new(heads).overview(&Inspection::default()).await };
    let (overview, silent) = CONTROL.wait(asking).map_err(system)??;
    if silent > 0 {
        let _ = writeln!(
            io::stderr(),
            "warning: {silent} of the drivers on this machine did not answer; they may be suspended"
        );
    }
    match (json, overview.nodes.is_empty() && overview.jobs.is_empty()) {
        (true, _) => print_json(&json::status(overview)),
        (false, true) => print(|out| {
            writeln!(
                out,
                "none of your jobs has its head on this machine; for one elsewhere, add `--head HOST:PORT`"
            )
        }),
        (false, false) => print(|out| write(out, &overview)),
    }
}

fn roughly(seconds: f64) -> String {
    match seconds {
        ..60.0 => format!("{seconds:.1}s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64)).to_string(),
    }
}

/// What a rank is doing, in words.
fn doing(rank: &RankView) -> String {
    let function =
        rank.function.iter().map(|function| format!("{} for {}", function.name, roughly(function.seconds)));
    let collective = rank.collective.iter().map(|wait| {
        if wait.inside_nccl {
            return format!("waiting {} in {}", roughly(wait.seconds), wait.name);
        }
        let group = if wait.group == rank.group { String::new() } else { format!(" of `{}`", wait.group) };
        format!("waiting {} for rank {}{group} in {}", roughly(wait.seconds), wait.rank, wait.name)
    });
    let call = rank.call.iter().map(|wait| {
        format!(
            "waiting {} for its call of {} on rank {} of `{}`",
            roughly(wait.seconds),
            wait.name,
            wait.rank,
            wait.group
        )
    });
    function.chain(collective).chain(call).collect::<Vec<_>>().join(", ")
}

/// With five significant digits at most.
fn short(value: f64) -> String {
    let rounded = format!("{value:.4e}").parse().unwrap_or(value);
    match value.abs() {
        1e-4..1e5 => rounded.to_string(),
        0.0 | 1e5..1e15 => format!("{value:.0}"),
        _ => format!("{rounded:e}"),
    }
}

/// Over the latest value of each rank.
fn write_metrics(out: &mut dyn Write, metrics: &[MetricView]) -> io::Result<()> {
    let row = |metric: &MetricView| {
        let all = metric.latest.iter().map(|&(_, value)| Summary::of(value)).reduce(Summary::followed_by)?;
        let [mean, min, max] = [all.mean(), all.min, all.max].map(short);
        Some([metric.group.clone(), metric.name.clone(), all.count.to_string(), mean, min, max])
    };
    if metrics.is_empty() {
        return Ok(());
    }
    writeln!(out)?;
    table::write(out, ["GROUP", "METRIC", "RANKS", "MEAN", "MIN", "MAX"], metrics.iter().filter_map(row))
}

fn write_ranks(out: &mut dyn Write, name: &str, job: &JobDetail) -> io::Result<()> {
    let is_suspect = |rank: &RankView| matches!(rank.state, RankState::Straggling | RankState::Unresponsive);
    let row = |rank: &RankView| {
        [
            rank.group.clone(),
            rank.rank.to_string(),
            rank.node.clone(),
            rank.devices.join(","),
            rank.pid.map(|pid| pid.to_string()).unwrap_or_default(),
            if is_suspect(rank) {
                json::state(rank.state).to_uppercase()
            } else {
                json::state(rank.state).to_owned()
            },
            rank.restarts.to_string(),
            rank.memory.map(|bytes| ByteSize(bytes).to_string()).unwrap_or_default(),
            rank.queue.to_string(),
            doing(rank),
        ]
    };
    writeln!(out, "\n{}:", table::harmless(name))?;
    table::write(
        out,
        ["GROUP", "RANK", "NODE", "DEVICES", "PID", "STATE", "RESTARTS", "MEMORY", "QUEUE", "DOING"],
        job.ranks.iter().map(row),
    )?;
    for rank in job.ranks.iter().filter(|rank| is_suspect(rank)) {
        let reason = match (rank.state, rank.awaited) {
            (RankState::Straggling, Some(seconds)) => {
                format!("has kept the others waiting for {}", roughly(seconds))
            }
            _ => "does not answer".to_owned(),
        };
        writeln!(
            out,
            "{}",
            table::harmless(&format!(
                "=> rank {} of group `{}`, on {}, {reason}",
                rank.rank, rank.group, rank.node
            ))
        )?;
    }
    write_metrics(out, &job.metrics)?;
    if !job.published.is_empty() {
        writeln!(out, "published: {}", table::harmless(&job.published.join(", ")))?;
    }
    job.failures.last().map_or(Ok(()), |last| {
        writeln!(out, "last failure: {}", table::harmless(last.report.lines().next().unwrap_or_default()))
    })
}

/// Those of which anything is known, and those that are left out.
fn write_gpus(out: &mut dyn Write, nodes: &[NodeView]) -> io::Result<()> {
    let row = |(node, device): (&NodeView, &DeviceView)| {
        let Usage { memory_used, memory_total, utilization, temperature } = device.usage;
        let memory = |(used, total)| format!("{} of {}", ByteSize(used), ByteSize(total));
        [
            node.name.clone(),
            device.id.clone(),
            memory_used.zip(memory_total).map(memory).unwrap_or_default(),
            utilization.map(|percent| format!("{percent}%")).unwrap_or_default(),
            temperature.map(|degrees| format!("{degrees} C")).unwrap_or_default(),
            if device.fault.is_some() { "FAULTY".to_owned() } else { device.job.clone().unwrap_or_default() },
        ]
    };
    let all = nodes.iter().flat_map(|node| node.devices.iter().map(move |device| (node, device)));
    let known = all.filter(|(_, device)| device.usage != Usage::default() || device.fault.is_some());
    if known.clone().next().is_some() {
        writeln!(out)?;
        table::write(out, ["NODE", "GPU", "MEMORY", "UTILIZATION", "TEMPERATURE", "JOB"], known.map(row))?;
    }
    for node in nodes {
        let unwatched = node.devices.iter().filter_map(|device| {
            Some(format!("the errors of GPU {} are not watched: {}", device.id, device.unwatched.as_ref()?))
        });
        for reason in node.left_out.iter().cloned().chain(unwatched) {
            writeln!(out, "{}", table::harmless(&format!("=> on {}, {reason}", node.name)))?;
        }
    }
    Ok(())
}

fn write(out: &mut dyn Write, Overview { nodes, jobs }: &Overview) -> io::Result<()> {
    let node = |node: &NodeView| {
        let devices = |reserved: bool| {
            let chosen: Vec<_> = node
                .devices
                .iter()
                .filter(|device| device.fault.is_none() && device.job.is_some() == reserved)
                .collect();
            let of_one_kind = chosen.chunk_by(|a, b| a.kind == b.kind);
            of_one_kind
                .map(|same| {
                    format!(
                        "{} {}",
                        same[0].kind,
                        same.iter().map(|device| &*device.id).collect::<Vec<_>>().join(",")
                    )
                })
                .collect::<Vec<_>>()
                .join(" ")
        };
        [
            node.name.clone(),
            node.address.map(|address| address.to_string()).unwrap_or_default(),
            devices(false),
            devices(true),
            format!("{} of {}", node.free_cores, node.cores),
            format!("{} of {}", ByteSize(node.free_memory), ByteSize(node.memory)),
            node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","),
        ]
    };
    table::write(
        out,
        ["NODE", "ADDRESS", "FREE", "RESERVED", "FREE CORES", "FREE MEMORY", "LABELS"],
        nodes.iter().map(node),
    )?;
    write_gpus(out, nodes)?;
    if jobs.is_empty() {
        return writeln!(out, "\nno jobs");
    }
    let job = |job: &JobView| {
        let groups: Vec<_> = job
            .groups
            .iter()
            .map(|group| format!("{} ({} on {})", group.name, group.ranks, group.nodes.join(",")))
            .collect();
        let state = match &job.waiting[..] {
            _ if job.ending => "ending".to_owned(),
            _ if job.is_unresponsive() => "its driver does not answer".to_owned(),
            [] => "running".to_owned(),
            waits => format!("waiting for {}", waits.join(", and for ")),
        };
        [job.name.clone(), groups.join(", "), state]
    };
    writeln!(out)?;
    table::write(out, ["JOB", "GROUPS", "STATE"], jobs.iter().map(job))?;
    for job in jobs {
        if let Some(detail) = job.detail.as_ref().filter(|detail| !detail.ranks.is_empty()) {
            write_ranks(out, &job.name, detail)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_counts_are_whole() {
        let values = [0.0, 2.0, -0.123_456_7, 1_234_567.0, 3e-5, 1.5e20, f64::NAN, f64::INFINITY];
        assert_eq!(values.map(short), ["0", "2", "-0.12346", "1234567", "3e-5", "1.5e20", "NaN", "inf"]);
    }
}
