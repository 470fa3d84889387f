//! One node, and one process on it with the lanes that lead there and back.

use std::collections::VecDeque;
use std::time::Duration;

use rankwise_proto::ids::NodeId;

use super::rank::Rank;
use crate::context::{Context, millis};
use crate::event::{Event, ProcessEvent};
use crate::wire::{FromRank, ProcessNumber, ToGateway, ToRank, client_of};

const NETWORK_LATENCY: Duration = millis(5);
/// How long a reply may lie in a local lane before the driver looks.
const READ_LATENCY: Duration = millis(2);

pub(super) struct Node {
    pub is_local: bool,
    /// False once it has died or been cut off.
    pub is_reachable: bool,
    delayed_until: Duration,
    /// A delay is a fault only once it has held up a message.
    is_delay_counted: bool,
}

impl Node {
    pub fn new(is_local: bool) -> Self {
        Self { is_local, is_reachable: true, delayed_until: Duration::ZERO, is_delay_counted: false }
    }

    pub fn delay_until(&mut self, time: Duration) {
        self.delayed_until = time;
        self.is_delay_counted = false;
    }

    pub fn is_delayed(&self, now: Duration) -> bool {
        now < self.delayed_until
    }

    /// When a message to or from its agent arrives, if it leaves now.
    pub fn arrival(&mut self, cx: &mut Context<'_>) -> Duration {
        let usual = cx.now() + cx.delay(NETWORK_LATENCY);
        if usual < self.delayed_until && !std::mem::replace(&mut self.is_delay_counted, true) {
            cx.count_fault("delay");
        }
        usual.max(self.delayed_until)
    }
}

pub(super) struct Process {
    pub node: NodeId,
    pub rank: Rank,
    pub has_ended: bool,
    pub frozen_since: Option<Duration>,
    number: ProcessNumber,
    /// Of the latest message to it, which the next must not pass.
    last_arrival: Duration,
    /// Each with the time from which the driver can read it.
    replies: VecDeque<(Duration, FromRank)>,
    is_read: bool,
    /// Of its latest message to the gateway, if it has ever called.
    last_at_gateway: Option<Duration>,
}

impl Process {
    pub fn new(number: ProcessNumber, rank: usize, node: NodeId) -> Self {
        Self {
            node,
            rank: Rank::new(rank, number),
            has_ended: false,
            frozen_since: None,
            number,
            last_arrival: Duration::ZERO,
            replies: VecDeque::new(),
            is_read: true,
            last_at_gateway: None,
        }
    }

    pub fn send(&mut self, cx: &mut Context<'_>, node: &mut Node, message: ToRank) {
        let arrival = if node.is_local { cx.now() } else { node.arrival(cx) };
        self.last_arrival = self.last_arrival.max(arrival);
        cx.at(self.last_arrival, Event::Process(self.number, ProcessEvent::Arrive(message)));
    }

    /// Sends off what the rank has written.
    pub fn flush(&mut self, cx: &mut Context<'_>, node: &mut Node) {
        for message in self.rank.client.take_outbox() {
            if node.is_reachable {
                let arrival = node.arrival(cx);
                self.tell_gateway(cx, arrival, message);
            }
        }
        let outbox = self.rank.take_outbox();
        if outbox.is_empty() || !node.is_reachable || !self.is_read {
            return;
        }
        let arrival = if node.is_local { cx.now() } else { node.arrival(cx) };
        let arrival = self.replies.back().map_or(arrival, |(last, _)| arrival.max(*last));
        self.replies.extend(outbox.into_iter().map(|reply| (arrival, reply)));
        let read_at = arrival + cx.delay(READ_LATENCY);
        cx.at(read_at, Event::Replies(self.number));
    }

    /// That connection keeps no order with the lane.
    fn tell_gateway(&mut self, cx: &mut Context<'_>, arrival: Duration, message: ToGateway) {
        let arrival = arrival.max(self.last_at_gateway.unwrap_or_default());
        self.last_at_gateway = Some(arrival);
        cx.at(arrival, Event::Gateway(client_of(self.number), message));
    }

    /// The gateway notices at that time.
    pub fn leave_gateway(&mut self, cx: &mut Context<'_>, time: Duration) {
        if self.last_at_gateway.is_some() {
            self.tell_gateway(cx, time, ToGateway::Gone);
        }
    }

    pub fn take_reply(&mut self, now: Duration) -> Option<FromRank> {
        self.replies.pop_front_if(|(arrival, _)| *arrival <= now).map(|(_, reply)| reply)
    }

    /// Returns whether there were any.
    pub fn lose_replies_in_transit(&mut self, now: Duration) -> bool {
        let before = self.replies.len();
        self.replies.retain(|(arrival, _)| *arrival <= now);
        self.replies.len() < before
    }

    pub fn disconnect(&mut self) {
        self.is_read = false;
        self.replies.clear();
    }
}
