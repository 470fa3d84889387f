//! Every loss that the group was told of. Each cause carries its number, so that an error can be traced back.

use std::collections::BTreeMap;

use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::NodeId;

use crate::check::{check, violation};
use crate::event::StartNumber;

/// Counts losses in the order in which the group was told of them.
pub type LossNumber = usize;

const MARK: &str = " #";

/// What a report says has happened to processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Loss(LossNumber),
    /// The core words this itself, so it has no number.
    RequestedRestart,
    Other,
}

impl Cause {
    pub fn of(report: &Report) -> Self {
        match number_in(&report.message) {
            Some(number) => Self::Loss(number),
            None if report.message.contains("the program restarted its group") => Self::RequestedRestart,
            None => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LossRecord {
    /// False for a rank that only did as it was told, and for the news of processes that were given up before.
    pub is_real: bool,
    /// Whether there is anywhere to restart, and anyone to do it.
    pub allows_restart: bool,
    /// For a fault of a whole node: that node, and the start of the process that it hit.
    pub node: Option<(NodeId, StartNumber)>,
}

struct Entry {
    record: LossRecord,
    rank: Option<usize>,
    is_warned_of: bool,
    /// Whether the budget had room for it, once the group has acted on it.
    is_within_budget: Option<bool>,
}

pub(super) struct Losses {
    entries: Vec<Entry>,
    /// Those of them that are restarts which the program has asked for.
    requests: Vec<LossNumber>,
    /// The latest that has taken states away.
    last_accepted: Option<LossNumber>,
    budget: usize,
    used: usize,
    /// The nodes whose fault has been charged, each with the number of starts before that.
    charged_nodes: BTreeMap<NodeId, usize>,
}

/// The loss that a message is about.
fn number_in(message: &str) -> Option<LossNumber> {
    let (_, rest) = message.split_once(MARK)?;
    rest.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

impl Losses {
    pub fn new(budget: usize) -> Self {
        Self {
            entries: Vec::new(),
            requests: Vec::new(),
            last_accepted: None,
            budget,
            used: 0,
            charged_nodes: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, mut cause: Report, record: LossRecord) -> Report {
        cause.message = format!("{}{MARK}{}", cause.message, self.entries.len());
        self.entries.push(Entry { record, rank: cause.rank, is_warned_of: false, is_within_budget: None });
        cause
    }

    pub fn add_request(&mut self) -> LossNumber {
        let record = LossRecord { is_real: true, allows_restart: true, node: None };
        self.requests.push(self.entries.len());
        self.entries.push(Entry { record, rank: None, is_warned_of: true, is_within_budget: Some(true) });
        self.entries.len() - 1
    }

    pub fn requests(&self) -> &[LossNumber] {
        &self.requests
    }

    /// States are gone for this loss, at no cost to the budget.
    pub fn accept_for_free(&mut self, number: LossNumber) {
        self.last_accepted = self.last_accepted.max(Some(number));
    }

    pub fn last_accepted(&self) -> Option<LossNumber> {
        self.last_accepted
    }

    /// The loss that a report tells of, which must be a real one. Of requested restarts, that is the latest.
    pub fn trace_back(&self, report: &Report) -> LossNumber {
        let number = match (Cause::of(report), self.requests.last()) {
            (Cause::Loss(number), _) => number,
            (Cause::RequestedRestart, Some(&number)) => return number,
            _ => violation!(RealLoss, "no loss led to: {report}"),
        };
        let entry = &self.entries[number];
        check!(RealLoss, entry.record.is_real, "no rank was lost, or not just now: {report}");
        // When the grace runs out, the busy ranks are named, whichever was ended first.
        let may_name_another = report.kind == ErrorKind::Stopped;
        // A failed hook is no one rank's fault.
        let may_name_another = may_name_another || report.message.contains("`on_restart` failed");
        check!(RealLoss, may_name_another || report.rank == entry.rank, "the wrong rank is named: {report}");
        number
    }

    pub fn rule_out_restart(&mut self, number: LossNumber) {
        self.entries[number].record.allows_restart = false;
    }

    /// The group has acted on this loss. Returns whether it is to restart.
    pub fn accept(&mut self, number: LossNumber, is_after_drain: bool, starts: usize) -> bool {
        let LossRecord { allows_restart, node, .. } = self.entries[number].record;
        let is_charged = |(node, start)| self.charged_nodes.get(&node).is_some_and(|&before| start < before);
        let is_free = !is_after_drain && node.is_some_and(is_charged);
        let is_within_budget = allows_restart && (is_free || self.used < self.budget);
        if is_within_budget && !is_free {
            self.used += 1;
            self.charged_nodes.extend(node.map(|(node, _)| (node, starts)));
        }
        self.entries[number].is_within_budget = Some(is_within_budget);
        self.accept_for_free(number);
        is_within_budget
    }

    /// Those that the group has acted on.
    pub fn accepted(&self) -> impl Iterator<Item = LossNumber> {
        (0..self.entries.len()).filter(|&number| self.entries[number].is_within_budget.is_some())
    }

    pub fn is_any_accepted(&self) -> bool {
        self.entries.iter().any(|entry| entry.is_within_budget.is_some())
    }

    pub fn calls_for_restart(&self, number: LossNumber) -> bool {
        self.entries[number].is_within_budget == Some(true)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn renew_budget(&mut self) {
        self.used = 0;
        self.charged_nodes.clear();
    }

    pub fn on_warning(&mut self, warning: &str) {
        if let Some(number) = number_in(warning) {
            check!(
                RealLoss,
                self.entries[number].record.is_real,
                "no rank was lost, or not just now: {warning}"
            );
            self.entries[number].is_warned_of = true;
        }
    }

    /// For a restart of an object that was built before the loss `first`.
    pub fn check_warned_since(&self, first: LossNumber) {
        for (number, entry) in self.entries.iter().enumerate().skip(first) {
            let is_silent = entry.is_within_budget.is_some() && !entry.is_warned_of;
            check!(LossIsTold, !is_silent, "the restart for loss {number} has no warning");
        }
    }
}
