//! One event of a call, with the values that have come for it.

use std::task::{Context, Poll, ready};

use futures::FutureExt;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::messages::gateway::CallEvent;
use rankwise_transport::limits::explained;
use rankwise_transport::payload::{Indirect, Payload};
use rankwise_transport::runtime::{DATA, Task};
use tokio::sync::oneshot;

use crate::remote::bulk;

type Fetched = Result<Vec<Payload>, Box<Report>>;

/// A call's results, or one item of a stream.
pub enum Values {
    Here(Fetched),
    /// They are fetched whether or not the caller waits, since their ranks may soon be stopped.
    Fetching(oneshot::Receiver<Fetched>, Task),
}

fn failure(problem: String) -> Fetched {
    Err(Box::new(Report::new(ErrorKind::Network, problem)))
}

impl Values {
    fn of(payloads: Vec<Payload>) -> Self {
        if payloads.iter().all(|payload| Indirect::of(payload).is_none()) {
            return Self::Here(Ok(payloads));
        }
        match DATA.handle() {
            Ok(data) => {
                let (done, fetched) = oneshot::channel();
                Self::Fetching(
                    fetched,
                    Task::spawn_on(&data, async { _ = done.send(bulk::resolve(payloads).await) }),
                )
            }
            Err(cause) => {
                Self::Here(failure(format!("its results cannot be fetched: {}", explained(&cause))))
            }
        }
    }

    /// They can be taken once.
    pub fn poll_take(&mut self, cx: &mut Context<'_>) -> Poll<Fetched> {
        Poll::Ready(match self {
            Self::Here(values) => std::mem::replace(values, Ok(Vec::new())),
            Self::Fetching(fetched, _) => ready!(fetched.poll_unpin(cx))
                .unwrap_or_else(|_| failure("its fetch has panicked".to_owned())),
        })
    }
}

pub struct Delivery {
    pub event: CallEvent,
    pub values: Values,
}

impl Delivery {
    pub(super) fn new(event: CallEvent, payload: Payload) -> Self {
        let values = match &event {
            CallEvent::Item { .. } => Values::of(vec![payload]),
            CallEvent::Done { packed, .. } => match payload.unpack(packed) {
                Some(payloads) => Values::of(payloads),
                None => Values::Here(failure("the driver's answer makes no sense".to_owned())),
            },
            _ => Values::Here(Ok(Vec::new())),
        };
        Self { event, values }
    }
}
