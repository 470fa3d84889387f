//! The starts of a group's processes: how far each has come, and which start each replica's processes are of.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::schema::Language;

use super::io::{ProcessAction, StartId};
use super::rebuilds::Rebuilds;
use super::submission::Submission;
use super::table::CallTable;

/// What a start is of: one replica, or with `None` the whole group.
pub(super) type Extent = Option<usize>;

enum StartStage<P> {
    /// The replica's last processes, of the start `old`, are being ended.
    AwaitingStop {
        old: StartId,
        pause: Duration,
    },
    Pausing {
        until: Instant,
    },
    Launching,
    Rebuilding(Rebuilds<P>),
    /// Only the objects' hooks are left to run.
    Rebuilt,
    /// A rebuild failed. That becomes a loss once it has its rank's output.
    Failed,
}

struct Start<P> {
    id: StartId,
    restart_count: usize,
    stage: StartStage<P>,
}

/// How a start's rebuilds have ended.
pub(super) struct Rebuilt {
    pub start: StartId,
    pub extent: Extent,
    pub result: Result<(), Box<Report>>,
}

pub(super) struct Starts<P> {
    last_id: u64,
    under_way: BTreeMap<Extent, Start<P>>,
    /// The latest start of the whole group, and of each replica that has had one of its own since.
    latest: BTreeMap<Extent, StartId>,
    /// Of the latest start of the whole group.
    language: Language,
}

impl<P: Clone + Default> Starts<P> {
    pub fn new() -> Self {
        Self { last_id: 0, under_way: BTreeMap::new(), latest: BTreeMap::new(), language: Language::Rust }
    }

    pub fn language(&self) -> Language {
        self.language
    }

    pub fn is_any_under_way(&self) -> bool {
        !self.under_way.is_empty()
    }

    pub fn latest_of(&self, replica: usize) -> Option<StartId> {
        self.latest.get(&Some(replica)).or_else(|| self.latest.get(&None)).copied()
    }

    /// Later starts have greater ids.
    pub fn last_id(&self) -> StartId {
        StartId(self.last_id)
    }

    /// Whether the replica's processes are of this start, and have not been given up.
    pub fn is_current(&self, start: StartId, replica: usize) -> bool {
        self.latest_of(replica) == Some(start)
    }

    /// The starts that may have processes now.
    pub fn launched(&self) -> BTreeSet<StartId> {
        let is_waiting = |start: &Start<P>| {
            matches!(start.stage, StartStage::AwaitingStop { .. } | StartStage::Pausing { .. })
        };
        let launched =
            self.latest.iter().filter(|(extent, _)| !self.under_way.get(extent).is_some_and(is_waiting));
        launched.map(|(_, &id)| id).collect()
    }

    /// What `start` is of, if it waits for its processes.
    pub fn launching(&self, start: StartId) -> Option<Extent> {
        let is_it = |one: &Start<P>| one.id == start && matches!(one.stage, StartStage::Launching);
        self.under_way.iter().find(|(_, one)| is_it(one)).map(|(&extent, _)| extent)
    }

    /// What `start` is of, if it waits for hooks.
    pub fn rebuilt(&self, start: StartId) -> Option<Extent> {
        let is_it = |one: &Start<P>| one.id == start && matches!(one.stage, StartStage::Rebuilt);
        self.under_way.iter().find(|(_, one)| is_it(one)).map(|(&extent, _)| extent)
    }

    pub fn finish(&mut self, extent: Extent) {
        self.under_way.remove(&extent);
    }

    fn begin(&mut self, extent: Extent, restart_count: usize, stage: StartStage<P>) {
        self.last_id += 1;
        let id = StartId(self.last_id);
        self.latest.insert(extent, id);
        self.under_way.insert(extent, Start { id, restart_count, stage });
    }

    pub fn begin_group(&mut self, at: Instant, restart_count: usize, language: Language) {
        self.language = language;
        self.begin(None, restart_count, StartStage::Pausing { until: at });
    }

    pub fn add_replica(&mut self, now: Instant, replica: usize, restart_count: usize) {
        self.begin(Some(replica), restart_count, StartStage::Pausing { until: now });
    }

    /// The replica is not to start again, and whatever is still said of it is stale.
    pub fn remove_replica(&mut self, replica: usize, table: &mut CallTable<P>) {
        self.give_up(Some(replica), table);
        self.last_id += 1;
        self.latest.insert(Some(replica), StartId(self.last_id));
    }

    /// The replica starts again `pause` after its processes of the start `old` are gone.
    pub fn replace_replica(
        &mut self,
        (old, replica): (StartId, usize),
        pause: Duration,
        restart_count: usize,
        table: &mut CallTable<P>,
    ) {
        self.give_up(Some(replica), table);
        self.begin(Some(replica), restart_count, StartStage::AwaitingStop { old, pause });
    }

    pub fn on_replica_stopped(&mut self, now: Instant, stopped: StartId, replica: usize) {
        if let Some(start) = self.under_way.get_mut(&Some(replica))
            && let StartStage::AwaitingStop { old, pause } = start.stage
            && old == stopped
        {
            start.stage = StartStage::Pausing { until: now + pause };
        }
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        let pause_end = |start: &Start<P>| {
            if let StartStage::Pausing { until } = start.stage { Some(until) } else { None }
        };
        self.under_way.values().filter_map(pause_end).min()
    }

    /// Launches the starts whose pause is over.
    pub fn launch_due(
        &mut self,
        now: Instant,
        world_size: impl Fn(Extent) -> usize,
        actions: &mut VecDeque<ProcessAction>,
    ) {
        for (&replica, start) in &mut self.under_way {
            if matches!(start.stage, StartStage::Pausing { until } if until <= now) {
                start.stage = StartStage::Launching;
                actions.push_back(ProcessAction::Start {
                    start: start.id,
                    replica,
                    world_size: world_size(replica),
                    restart_count: start.restart_count,
                    language: self.language,
                });
            }
        }
    }

    pub fn on_launched(&mut self, extent: Extent, rebuilds: Vec<Submission<P>>) {
        if let Some(start) = self.under_way.get_mut(&extent) {
            start.stage = StartStage::Rebuilding(Rebuilds::new(rebuilds));
        }
    }

    /// Moves the rebuilds on. Gives a start whose rebuilds have ended, if one has.
    pub fn advance(&mut self, table: &mut CallTable<P>) -> Option<Rebuilt> {
        for (&extent, start) in &mut self.under_way {
            if let StartStage::Rebuilding(rebuilds) = &mut start.stage
                && let Some(result) = rebuilds.advance(table)
            {
                start.stage = if result.is_ok() { StartStage::Rebuilt } else { StartStage::Failed };
                let result = result.map_err(|failure| Box::new(failed_restart(*failure)));
                return Some(Rebuilt { start: start.id, extent, result });
            }
        }
        None
    }

    fn give_up(&mut self, extent: Extent, table: &mut CallTable<P>) {
        if let Some(Start { stage: StartStage::Rebuilding(rebuilds), .. }) = self.under_way.remove(&extent) {
            rebuilds.give_up(table);
        }
    }

    /// The processes are being stopped.
    pub fn give_up_all(&mut self, table: &mut CallTable<P>) {
        while let Some((&extent, start)) = self.under_way.first_key_value() {
            // Processes that were never connected have no calls, so their end must not cut short the others' drain.
            if matches!(start.stage, StartStage::Launching) {
                self.last_id += 1;
                self.latest.insert(extent, StartId(self.last_id));
            }
            self.give_up(extent, table);
        }
    }

    /// The processes are gone, and whatever is still said of them is stale.
    pub fn forget_all(&mut self) {
        self.latest.clear();
    }
}

fn failed_restart(failure: Report) -> Report {
    let function = failure.function.as_deref().unwrap_or_default();
    let message = format!("failed in `{function}` during a restart: {}", failure.message);
    // The group treats a checkpoint that cannot be read in its own way, and only then makes it a loss.
    let kind = if failure.kind == ErrorKind::Checkpoint { failure.kind } else { ErrorKind::WorkerLost };
    Report { kind, message, function: None, ..failure }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{call_to, failure, open_table, seconds};
    use super::super::submission::CallKind;
    use super::*;

    fn launched(starts: &mut Starts<u32>, second: u64) -> Option<StartId> {
        let mut actions = VecDeque::new();
        starts.launch_due(seconds(second), |_| 2, &mut actions);
        if let ProcessAction::Start { start, .. } = actions.pop_front()? { Some(start) } else { None }
    }

    #[test]
    fn a_replica_starts_after_its_last_processes_are_gone_and_its_pause_is_over() {
        let mut starts = Starts::new();
        starts.begin_group(seconds(0), 0, Language::Rust);
        let first = launched(&mut starts, 0).unwrap();
        starts.replace_replica((first, 1), Duration::from_secs(2), 1, &mut open_table(2));
        assert!(starts.is_current(first, 0) && !starts.is_current(first, 1));

        starts.on_replica_stopped(seconds(1), StartId(77), 1);
        assert_eq!(launched(&mut starts, 9), None);
        starts.on_replica_stopped(seconds(10), first, 1);
        assert_eq!((launched(&mut starts, 11), starts.next_timeout()), (None, Some(seconds(12))));
        let second = launched(&mut starts, 12).unwrap();
        assert!(starts.is_current(second, 1) && starts.launching(second) == Some(Some(1)));
    }

    #[test]
    fn rebuilds_go_one_at_a_time_and_end_with_the_first_failure() {
        let mut table = open_table(1);
        let mut starts = Starts::new();
        starts.begin_group(seconds(0), 1, Language::Rust);
        starts.on_launched(None, vec![Submission { kind: CallKind::Rebuild, ..call_to(&[0]) }; 3]);
        for result in [Ok(0), Err(failure("no file"))] {
            assert!(starts.advance(&mut table).is_none() && starts.advance(&mut table).is_none());
            let [key] = table.admission.in_flight()[..] else { panic!("one rebuild should run") };
            table.on_reply(seconds(1), key, 0, result);
        }
        let Some(Rebuilt { extent: None, result: Err(cause), .. }) = starts.advance(&mut table) else {
            panic!("it should fail")
        };
        assert_eq!(cause.message, "failed in `W::f` during a restart: no file");
        assert!(starts.advance(&mut table).is_none() && table.len() == 0);
    }
}
