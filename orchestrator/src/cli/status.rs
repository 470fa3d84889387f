//! `rankwise status`.

use std::io::{self, Write};

use bytesize::ByteSize;
use rankwise_worker::background::CONTROL;
use rankwise_worker::error::error;

use super::{print, print_json, system, table};
use crate::config::Settings;
use crate::head::HeadClient;
use crate::head::protocol::{FromHead, HeadAddress, HostPort, JobView, NodeView, Overview, ToHead};
use crate::site::token;
use crate::{Error, ErrorKind};

#[derive(clap::Args)]
pub(super) struct Options {
    /// The head's address
    #[arg(long, env = "RANKWISE_HEAD", value_name = "HOST:PORT")]
    head: HostPort,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(Options { head, json }: Options) -> Result<(), Error> {
    let (token, liveness) = (token::load()?, Settings::from_environment()?.liveness_timeout);
    let ask = async move {
        let (sender, mut inbox) =
            HeadClient::link(&HeadAddress::Remote(head.clone()), Some(&token), liveness).await?;
        sender.send(&ToHead::Describe);
        loop {
            let message = inbox
                .recv()
                .await
                .map_err(|closed| error(ErrorKind::Network, format!("the head at {head} {closed}")))?;
            if let FromHead::Overview(overview) = message {
                return Ok::<_, Error>(overview);
            }
        }
    };
    let overview = CONTROL.wait(ask).map_err(system)??;
    if json { print_json(&overview) } else { print(|out| write(out, &overview)) }
}

fn write(out: &mut dyn Write, Overview { nodes, jobs }: &Overview) -> io::Result<()> {
    let node = |node: &NodeView| {
        let devices = |reserved: bool| {
            let chosen: Vec<_> =
                node.devices.iter().filter(|device| device.job.is_some() == reserved).collect();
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
            [] => "running".to_owned(),
            waits => format!("waiting for {}", waits.join(", and for ")),
        };
        [job.name.clone(), groups.join(", "), state]
    };
    writeln!(out)?;
    table::write(out, ["JOB", "GROUPS", "STATE"], jobs.iter().map(job))
}
