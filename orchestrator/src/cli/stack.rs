//! `rankwise stack`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rankwise_core::stacks::{lines, odd_ranks, whereabouts};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::stack::{GroupStacks, StackFilter};
use rankwise_proto::messages::status::{Inspection, JobView};
use rankwise_transport::runtime::CONTROL;

use super::output::{print, system};
use super::overview::{Heads, Inspector};
use crate::config::mistake::suggest;

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    heads: Heads,
    /// Only this device group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Only this rank
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
}

pub(super) fn run(Options { heads, group, rank }: Options) -> Result<(), Error> {
    let filter = StackFilter { job: None, group, rank };
    let wanted = Inspection { stacks: Some(filter.clone()), ..Inspection::default() };
    let asking = async move { Inspector::new(heads).overview(&wanted).await };
    let mut jobs = CONTROL.wait(asking).map_err(system)??.0.jobs;
    let has_stacks = |job: &JobView| job.detail.as_ref().is_some_and(|detail| !detail.stacks.is_empty());
    if !jobs.iter().any(has_stacks) {
        return Err(error(ErrorKind::Config, why_none(&jobs, &filter)));
    }
    jobs.retain(|job| has_stacks(job) || job.is_unresponsive());
    print(|out| jobs.iter().enumerate().try_for_each(|(at, job)| write_job(out, job, at == 0)))
}

fn why_none(jobs: &[JobView], filter: &StackFilter) -> String {
    let mut sizes = BTreeMap::<&str, usize>::new();
    for group in jobs.iter().flat_map(|job| &job.groups) {
        sizes.entry(&group.name).and_modify(|size| *size = group.ranks.max(*size)).or_insert(group.ranks);
    }
    let size = filter.group.as_deref().map_or(sizes.values().max(), |name| sizes.get(name));
    match (&filter.group, filter.rank, size) {
        _ if jobs.is_empty() => {
            "no job is running; for one whose head is elsewhere, add `--head HOST:PORT`".to_owned()
        }
        _ if let Some(job) = jobs
            .iter()
            .find(|job| job.is_unresponsive())
            .filter(|_| jobs.iter().all(|job| job.detail.is_none())) =>
        {
            format!("the driver of {} does not answer; it may be suspended", job.name)
        }
        (Some(name), _, None) if !sizes.is_empty() => {
            format!(
                "there is no group `{name}`; {}",
                suggest(name, &sizes.keys().copied().collect::<Vec<_>>())
            )
        }
        (_, Some(rank), Some(&size)) if rank >= size => {
            format!("there is no rank {rank}; choose one below {size}")
        }
        _ => "no such rank has started, or its driver does not answer; see `rankwise status`".to_owned(),
    }
}

fn write_job(out: &mut dyn Write, job: &JobView, is_first: bool) -> io::Result<()> {
    writeln!(out, "{}job {}", if is_first { "" } else { "\n" }, job.name)?;
    let Some(detail) = &job.detail else {
        return writeln!(out, "its driver does not answer; it may be suspended");
    };
    for GroupStacks { group, stacks } in &detail.stacks {
        let odd =
            odd_ranks(stacks).map_or(String::new(), |odd| format!(": {}, unlike the rest", whereabouts(odd)));
        writeln!(out, "\ngroup `{group}`{odd}")?;
        lines(stacks).iter().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(())
}
