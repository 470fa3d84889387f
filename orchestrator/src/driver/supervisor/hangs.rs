//! Explains a hang: names the rank behind it, and shows where each rank is.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_core::group::RankBacklog;
use rankwise_core::stacks::{lines, odd_ranks, whereabouts};
use rankwise_proto::error::{RankLocation, Report};
use rankwise_proto::resources::GroupSpec;

use super::group_launch::GroupLaunch;
use super::inspect::inspect;
use super::stacks::stacks;
use crate::driver::services::JobServices;

/// A rank is blamed for its stack only if that stands out at each of so many looks.
const LOOKS: usize = 3;

const BETWEEN_LOOKS: Duration = Duration::from_millis(150);

/// The ranks that hang, and what is known of them. Its methods must be called on the control runtime.
pub(super) struct Hang<'a> {
    pub services: &'a JobServices,
    pub group: &'a GroupSpec,
    pub launch: &'a GroupLaunch,
    pub backlogs: Vec<RankBacklog>,
    /// Ascending.
    pub ranks: Vec<usize>,
}

impl Hang<'_> {
    /// Blames the rank at the end of the chain of waits, if that is one of the same group's. Where Rankwise knows of no
    /// wait, as in PyTorch's collectives, it blames the rank that is elsewhere than the rest.
    pub async fn explain(self, cause: Report) -> Report {
        let Self { services, group, launch, backlogs, ranks } = self;
        let traced = services.diagnosis.trace(cause.clone()).await;
        let is_traced = traced.notes.len() > cause.notes.len();
        let mut report =
            if traced.group == cause.group { traced } else { Report { notes: traced.notes, ..cause } };

        let views = inspect(services, group, &backlogs, Some(launch), &BTreeMap::new(), false).await;
        let is_meant = |rank| ranks.binary_search(&rank).is_ok() || report.rank == Some(rank);
        let meant: Vec<_> = views.iter().filter(|view| is_meant(view.rank)).collect();
        let first_look = stacks(Some(launch), &meant).await;
        let mut odd = odd_ranks(&first_look);
        // Among ranks that all go round one loop, any may be elsewhere for a moment.
        for _ in 1..LOOKS {
            if let Some(first) = odd.filter(|_| !is_traced) {
                tokio::time::sleep(BETWEEN_LOOKS).await;
                let later = stacks(Some(launch), &meant).await;
                odd = odd.filter(|_| odd_ranks(&later).is_some_and(|again| again.ranks == first.ranks));
            }
        }
        match odd {
            Some(odd) => {
                if !is_traced && report.rank != Some(odd.ranks[0]) {
                    (report.rank, report.place) = (Some(odd.ranks[0]), None);
                }
                report.notes.push(format!("{}, unlike the rest", whereabouts(odd)));
            }
            None if !is_traced && meant.len() > 1 => {
                report.notes.push("no rank's stack stands out".to_owned())
            }
            None => {}
        }
        report.notes.extend(lines(&first_look));
        let blamed = views.iter().find(|view| Some(view.rank) == report.rank);
        let place = blamed.map(|view| RankLocation { node: view.node.clone(), pid: view.pid, log: None });
        report.place = report.place.or(place);
        launch.with_last_output(report).await
    }
}
