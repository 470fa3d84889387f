//! Programs that have attached to the job. Each makes some calls, may stop reading for a while, and ends in their midst.

use std::time::Duration;

use rankwise_proto::ids::ClientId;

use crate::client::Client;
use crate::context::{Context, millis};
use crate::event::{Event, OutsiderEvent};
use crate::scenario::Scenario;
use crate::tally::Section;
use crate::wire::{FIRST_OUTSIDER, ToGateway};

const LATENCY: Duration = millis(5);

#[derive(Default)]
struct Outsider {
    client: Client,
    stalled_until: Duration,
    /// Of its latest message, which the next must not pass.
    last_arrival: Duration,
    has_ended: bool,
}

#[derive(Default)]
pub struct Outsiders(Vec<Outsider>);

impl Outsiders {
    pub fn schedule(cx: &mut Context<'_>, scenario: &Scenario) -> Self {
        let count = if scenario.has_clients { cx.below(4) } else { 0 };
        for outsider in 0..count {
            let mut events = vec![OutsiderEvent::Call; 2 + cx.below(7)];
            events.extend(cx.one_in(3).then_some(OutsiderEvent::Stall));
            events.extend(cx.one_in(3).then_some(OutsiderEvent::End));
            for event in events {
                let start = cx.up_to(scenario.duration);
                if cx.one_in(2) {
                    cx.after(start, Event::Outsider(outsider, OutsiderEvent::Call));
                }
                let delay = start + cx.delay(millis(50));
                cx.after(delay, Event::Outsider(outsider, event));
            }
            cx.after(scenario.duration + millis(10_000), Event::Outsider(outsider, OutsiderEvent::End));
        }
        Self((0..count).map(|_| Outsider::default()).collect())
    }

    pub fn handle(&mut self, cx: &mut Context<'_>, index: usize, event: OutsiderEvent) {
        let outsider = &mut self.0[index];
        if outsider.has_ended {
            return;
        }
        match event {
            OutsiderEvent::Call => {
                let number = outsider.client.call(None, outsider.stalled_until);
                if cx.one_in(10) {
                    cx.within(millis(500), Event::Outsider(index, OutsiderEvent::Drop(number)));
                }
            }
            OutsiderEvent::Answer(number, answer) => {
                outsider.client.on_answer(number, answer);
                let read_at = outsider.stalled_until.max(cx.now()) + cx.delay(millis(300));
                cx.at(read_at, Event::Outsider(index, OutsiderEvent::Read(number)));
            }
            OutsiderEvent::Read(number) => {
                outsider.client.read(number);
            }
            OutsiderEvent::Drop(number) => outsider.client.close(number),
            OutsiderEvent::Stall => {
                cx.count(Section::Client, "stopped reading");
                outsider.stalled_until = cx.now() + millis(cx.pick(&[500, 4000, 20_000]));
                for _ in 0..3 {
                    cx.within(millis(300), Event::Outsider(index, OutsiderEvent::Call));
                }
            }
            OutsiderEvent::End => outsider.has_ended = true,
        }
        let (client, last) = (ClientId(FIRST_OUTSIDER + index as u64), outsider.has_ended);
        for message in outsider.client.take_outbox().into_iter().chain(last.then_some(ToGateway::Gone)) {
            outsider.last_arrival = outsider.last_arrival.max(cx.now() + cx.delay(LATENCY));
            cx.at(outsider.last_arrival, Event::Gateway(client, message));
        }
    }
}
