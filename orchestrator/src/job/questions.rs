//! Matches answers to questions on a link, and fails them all when the link ends.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::agent::protocol::Question;

pub(crate) struct Questions<A, E>(Mutex<State<A, E>>);

struct State<A, E> {
    next: u64,
    open: HashMap<Question, oneshot::Sender<Result<A, E>>>,
    closed: Option<E>,
}

impl<A, E> Default for Questions<A, E> {
    fn default() -> Self {
        Self(Mutex::new(State { next: 0, open: HashMap::new(), closed: None }))
    }
}

impl<A, E: Clone> Questions<A, E> {
    /// Sends now, whenever the result is awaited.
    pub fn ask<S: FnOnce(Question)>(&self, send: S) -> impl Future<Output = Result<A, E>> + use<A, E, S> {
        let (answer, answered) = oneshot::channel();
        let mut state = self.0.lock();
        if let Some(why) = state.closed.clone() {
            let _ = answer.send(Err(why));
        } else {
            state.next += 1;
            let question = Question(state.next);
            state.open.insert(question, answer);
            send(question);
        }
        // Every sender is used before it is dropped, unless the whole table is, and then nobody is asking.
        async { if let Ok(answer) = answered.await { answer } else { std::future::pending().await } }
    }

    pub fn answer(&self, question: Question, answer: A) {
        let _ = self.0.lock().open.remove(&question).map(|asker| asker.send(Ok(answer)));
    }

    /// Returns whether this was the first reason.
    pub fn close(&self, why: E) -> bool {
        let mut state = self.0.lock();
        let is_first = state.closed.is_none();
        let why = state.closed.get_or_insert(why).clone();
        state.open.drain().for_each(|(_, asker)| drop(asker.send(Err(why.clone()))));
        is_first
    }

    pub fn closed(&self) -> Option<E> {
        self.0.lock().closed.clone()
    }
}
