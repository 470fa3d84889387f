//! The calls that one running function has made.

use std::time::Duration;

use rankwise_proto::ids::CallNumber;

use crate::client::Client;
use crate::context::Context;
use crate::event::{Event, ProcessEvent};
use crate::tally::Section;
use crate::wire::{Answer, Nesting, Parent, ProcessNumber, Request, Waiting};

#[derive(Default)]
pub(super) struct Children {
    /// Those that it has yet to read, oldest first. It waits for one at a time.
    unread: Vec<CallNumber>,
    waits_since: Duration,
    gives_up_at: Option<Duration>,
    pub has_seen_a_failure: bool,
}

impl Children {
    /// Gives those that outlive the function.
    pub fn make(
        &mut self,
        cx: &mut Context<'_>,
        client: &mut Client,
        (process, request): (ProcessNumber, &Request),
        nesting: Nesting,
    ) -> Vec<CallNumber> {
        let id = request.id;
        let parent = Parent { id, object: request.object, work: request.work, depth: nesting.depth };
        let made = Vec::from_iter((0..nesting.count).map(|_| client.call(Some(parent), Duration::ZERO)));
        self.waits_since = cx.now();
        let how = match nesting.waiting {
            Waiting::Awaits => "awaited",
            Waiting::Blocks => "awaited with a blocked thread",
            Waiting::GivesUpAfter(patience) => {
                self.gives_up_at = Some(cx.now() + patience);
                cx.after(patience, Event::Process(process, ProcessEvent::Step(id)));
                "awaited for a while"
            }
            Waiting::Never => "not awaited",
        };
        cx.count(Section::Client, how);
        if nesting.waiting == Waiting::Never {
            return made;
        }
        self.unread = made;
        Vec::new()
    }

    /// Reads the answers that have come. Returns whether the wait is over.
    pub fn read(&mut self, now: Duration, client: &mut Client) -> bool {
        while let Some(answer) = self.unread.first().and_then(|&number| client.read(number)) {
            self.unread.remove(0);
            self.waits_since = now;
            self.has_seen_a_failure |= answer == Answer::Failed;
        }
        if self.gives_up_at.is_some_and(|time| time <= now) {
            for number in self.unread.drain(..) {
                client.close(number);
            }
        }
        self.unread.is_empty()
    }

    /// The one that the function waits for, and since when.
    pub fn awaited(&self) -> Option<(CallNumber, Duration)> {
        Some((*self.unread.first()?, self.waits_since))
    }
}
