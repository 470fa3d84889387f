//! A client's end of its connection to the gateway, in a rank or in an outside program.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_proto::ids::CallNumber;

use crate::wire::{Answer, Parent, ToGateway};

#[derive(Default)]
pub struct Client {
    last_number: u64,
    /// The calls that its program has neither read nor dropped.
    open: BTreeMap<CallNumber, Option<Answer>>,
    outbox: Vec<ToGateway>,
    has_hung_up: bool,
    /// How many its program has dropped before their answer came.
    pub given_up: usize,
}

impl Client {
    /// It takes no item of a stream before `reads_from`.
    pub fn call(&mut self, parent: Option<Parent>, reads_from: Duration) -> CallNumber {
        self.last_number += 1;
        let number = CallNumber(self.last_number);
        if self.has_hung_up {
            self.open.insert(number, Some(Answer::Failed));
            return number;
        }
        self.open.insert(number, None);
        self.outbox.push(ToGateway::Submit { number, parent, reads_from });
        number
    }

    pub fn on_answer(&mut self, number: CallNumber, answer: Answer) {
        if let Some(open) = self.open.get_mut(&number) {
            open.get_or_insert(answer);
        }
    }

    pub fn is_answered(&self, number: CallNumber) -> bool {
        matches!(self.open.get(&number), Some(Some(_)))
    }

    /// The program takes the answer, if it has come.
    pub fn read(&mut self, number: CallNumber) -> Option<Answer> {
        let answer = (*self.open.get(&number)?)?;
        self.open.remove(&number);
        if answer == Answer::Failed {
            self.outbox.push(ToGateway::Close { number, is_read: true });
        }
        Some(answer)
    }

    /// The program drops the call, and so never sees its answer.
    pub fn close(&mut self, number: CallNumber) {
        let Some(answer) = self.open.remove(&number) else { return };
        self.given_up += usize::from(answer.is_none());
        if answer != Some(Answer::Done) {
            self.outbox.push(ToGateway::Close { number, is_read: false });
        }
    }

    /// Its calls fail, now and from now on.
    pub fn hang_up(&mut self) {
        for answer in self.open.values_mut().filter(|answer| answer.is_none()) {
            *answer = Some(Answer::Failed);
            self.given_up += 1;
        }
        if !std::mem::replace(&mut self.has_hung_up, true) && self.last_number > 0 {
            self.outbox.push(ToGateway::Gone);
        }
    }

    pub fn take_outbox(&mut self) -> Vec<ToGateway> {
        std::mem::take(&mut self.outbox)
    }
}
