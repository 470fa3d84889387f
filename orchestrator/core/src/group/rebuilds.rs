//! The calls that build and restore objects in new processes. They run one at a time, up to the first that fails.

use std::collections::VecDeque;

use rankwise_proto::error::Report;

use super::submission::{CallKey, Submission};
use super::table::CallTable;

pub(super) struct Rebuilds<P> {
    running: Option<CallKey>,
    rest: VecDeque<Submission<P>>,
}

impl<P: Clone + Default> Rebuilds<P> {
    pub fn new(calls: Vec<Submission<P>>) -> Self {
        Self { running: None, rest: calls.into() }
    }

    /// Submits the next once the one before it has succeeded. Gives how they have ended, if they have.
    pub fn advance(&mut self, table: &mut CallTable<P>) -> Option<Result<(), Box<Report>>> {
        if let Some(key) = self.running {
            let (outcome, _) = table.take_outcome(key)?;
            self.running = None;
            if let Err(failure) = outcome {
                return Some(Err(failure));
            }
        }
        let Some(next) = self.rest.pop_front() else { return Some(Ok(())) };
        let key = table.insert(next);
        table.offer(key);
        self.running = Some(key);
        None
    }

    pub fn give_up(self, table: &mut CallTable<P>) {
        if let Some(key) = self.running {
            table.abandon(key);
        }
    }
}
