//! The way from a relay to each of its ranks, and what goes back and forth on it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::Instant;

use rankwise_core::relay::{HeldReplies, Urgency};
use rankwise_proto::ids::{LaunchId, NodeId};
use rankwise_proto::messages::call::{EXPORT_SIZE, Reply, Request, Signal};
use rankwise_proto::messages::relay::{Attachment, Delivery, Down, Up};
use rankwise_transport::lane::{AsyncNotifier, Frame, FrameStream, Lane};
use rankwise_transport::limits::explained;
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::Task;
use tokio::sync::mpsc;

use super::event::{Event, RelaySetup};
use super::forwarding::Forwarding;
use crate::agent::lanes::{ALREADY_STOPPED, Lanes};

/// How many replies are taken from one lane before the others get a turn.
const REPLIES_AT_ONCE: usize = 256;

enum Way {
    Lane {
        lane: Box<Lane>,
        _listening: Task,
    },
    Forwarded(NodeId),
    /// It is kept open, or the rank would exit and be blamed for that.
    Damaged(Box<Lane>),
}

struct Attached {
    ranks: Vec<usize>,
    /// Absent for a launch of this node.
    node: Option<NodeId>,
    _taking_lanes: Option<Task>,
}

type RankReply = (usize, Frame<Reply>);

pub(super) struct Ways {
    setup: RelaySetup,
    driver: FrameStream<Down>,
    events: mpsc::Sender<Event>,
    launches: BTreeMap<LaunchId, Attached>,
    by_rank: BTreeMap<usize, (LaunchId, Way)>,
    forwardings: BTreeMap<NodeId, Forwarding>,
    /// The lanes that are being polled. All others notify.
    polled: BTreeSet<usize>,
    pub held: HeldReplies<RankReply>,
}

fn invalid() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

async fn listen(rank: usize, notifier: AsyncNotifier, events: mpsc::Sender<Event>) {
    while notifier.notified().await && events.send(Event::Notified(rank)).await.is_ok() {}
    let _ = events.send(Event::LaneClosed(rank)).await;
}

impl Ways {
    pub fn new(setup: RelaySetup, driver: FrameStream<Down>, events: mpsc::Sender<Event>) -> Self {
        Self {
            setup,
            driver,
            events,
            launches: BTreeMap::new(),
            by_rank: BTreeMap::new(),
            forwardings: BTreeMap::new(),
            polled: BTreeSet::new(),
            held: HeldReplies::default(),
        }
    }

    fn forward(&self, node: NodeId, header: Down, payload: Payload) {
        if let Some(forwarding) = self.forwardings.get(&node) {
            forwarding.send(header, payload);
        }
    }

    pub fn on_frame(&mut self, Frame { header, payload }: Frame<Down>) -> io::Result<()> {
        match header {
            Down::Attach(attachment) => self.attach(attachment),
            Down::Detach(launch) => self.detach(launch),
            Down::Call(request, deliveries) => return self.deliver(request, deliveries, &payload),
            Down::Signal(rank, call, signal) => {
                let begun = match self.by_rank.get(&rank) {
                    Some((_, Way::Forwarded(node))) => {
                        self.forward(*node, header, payload);
                        return Ok(());
                    }
                    Some((_, Way::Lane { lane, .. })) => lane.signal(call, signal),
                    Some((_, Way::Damaged(_))) | None => 0,
                };
                if signal == Signal::Halt {
                    self.tell_driver(&Up::Halted(rank, call, begun));
                }
            }
            Down::Close(rank) => match self.by_rank.get(&rank) {
                Some((_, Way::Forwarded(node))) => self.forward(*node, header, payload),
                Some((_, Way::Lane { lane, .. } | Way::Damaged(lane))) => lane.notifier().close(),
                None => {}
            },
        }
        Ok(())
    }

    fn attach(&mut self, Attachment { launch, ranks, elsewhere }: Attachment) {
        let events = self.events.clone();
        let Some((node, address)) = elsewhere else {
            let taken = (self.setup.take_lanes)(launch);
            let taking =
                Task::spawn(async move { _ = events.send(Event::LanesTaken(launch, taken.await)).await });
            self.launches.insert(launch, Attached { ranks, node: None, _taking_lanes: Some(taking) });
            return;
        };
        let start = || Forwarding::start(&self.setup, (node, address), events);
        let attachment = Attachment { launch, ranks: ranks.clone(), elsewhere: None };
        self.forwardings.entry(node).or_insert_with(start).send(Down::Attach(attachment), Payload::default());
        self.by_rank.extend(ranks.iter().map(|&rank| (rank, (launch, Way::Forwarded(node)))));
        self.launches.insert(launch, Attached { ranks, node: Some(node), _taking_lanes: None });
    }

    fn open_lanes(&mut self, launch: LaunchId, Lanes { ends, max_payload }: Lanes) -> io::Result<()> {
        for (rank, end) in ends {
            let lane = Box::new(end.open_as_caller(max_payload)?);
            let listening = Task::spawn(listen(rank, lane.notifier().listen()?, self.events.clone()));
            self.by_rank.insert(rank, (launch, Way::Lane { lane, _listening: listening }));
            self.polled.insert(rank);
        }
        Ok(())
    }

    fn detach(&mut self, launch: LaunchId) {
        let Some(Attached { mut ranks, node, .. }) = self.launches.remove(&launch) else { return };
        ranks.retain(|rank| self.by_rank.get(rank).is_some_and(|(of, _)| *of == launch));
        for rank in &ranks {
            self.by_rank.remove(rank);
        }
        self.held.forget(&ranks);
        if let Some(node) = node {
            self.forward(node, Down::Detach(launch), Payload::default());
        }
    }

    fn deliver(
        &mut self,
        mut request: Request,
        deliveries: Vec<Delivery>,
        bundle: &Payload,
    ) -> io::Result<()> {
        let mut forwarded = BTreeMap::<NodeId, (Vec<Delivery>, Vec<Payload>)>::new();
        for delivery in deliveries {
            let payload = bundle.unbundle(&delivery.place).ok_or_else(invalid)?;
            self.held.on_sent(request.call, delivery.rank);
            match &mut self.by_rank.get_mut(&delivery.rank).ok_or_else(invalid)?.1 {
                Way::Lane { lane, .. } => {
                    lane.stop_awaiting_bytes();
                    (request.answer, request.references) = (delivery.answer, delivery.references);
                    lane.send(&request, &payload)?;
                    self.polled.insert(delivery.rank);
                }
                Way::Forwarded(node) => {
                    let (deliveries, payloads) = forwarded.entry(*node).or_default();
                    deliveries.push(delivery);
                    payloads.push(payload);
                }
                Way::Damaged(_) => {}
            }
        }
        request.references.clear();
        for (node, (mut deliveries, payloads)) in forwarded {
            let (bundle, places) = Payload::bundle(payloads.iter());
            for (delivery, place) in deliveries.iter_mut().zip(places) {
                delivery.place = place;
            }
            self.forward(node, Down::Call(request.clone(), deliveries), bundle);
        }
        Ok(())
    }

    pub fn on_event(&mut self, event: Event) -> io::Result<()> {
        match event {
            Event::LanesTaken(launch, _) if !self.launches.contains_key(&launch) => {}
            Event::LanesTaken(launch, lanes) => {
                let opened =
                    lanes.map(|lanes| self.open_lanes(launch, lanes).map_err(|cause| explained(&cause)));
                let refusal = opened.map_or(Some(ALREADY_STOPPED.to_owned()), Result::err);
                self.tell_driver(&Up::Attached(launch, refusal));
            }
            Event::Notified(rank) => _ = self.polled.insert(rank),
            // What it has answered should reach the driver before the news of its end does.
            Event::LaneClosed(rank) => {
                self.polled.insert(rank);
                self.poll_lanes();
                self.tell_driver(&Up::Flush);
            }
            Event::Forwarded(node, Frame { header: Up::Replies(replies), payload: bundle }) => {
                for (rank, header, place) in replies {
                    if matches!(self.by_rank.get(&rank), Some((_, Way::Forwarded(own))) if *own == node) {
                        let payload = bundle.unbundle(&place).ok_or_else(invalid)?;
                        hold(&mut self.held, &self.driver, (rank, Frame { header, payload }));
                    }
                }
            }
            Event::Forwarded(_, Frame { header, .. }) => self.tell_driver(&header),
            Event::ForwardingEnded(node, cause) => {
                self.forwardings.remove(&node);
                self.tell_driver(&Up::Broken(node, cause));
            }
        }
        Ok(())
    }

    /// Takes one turn's worth of replies. Returns whether there were any.
    pub fn poll_lanes(&mut self) -> bool {
        let (mut has_taken, mut damaged) = (false, Vec::new());
        for &rank in &self.polled {
            let Some((_, Way::Lane { lane, .. })) = self.by_rank.get_mut(&rank) else { continue };
            lane.flush();
            for reply in std::iter::from_fn(|| lane.receive().transpose()).take(REPLIES_AT_ONCE) {
                has_taken = true;
                match reply {
                    Ok(reply) => hold(&mut self.held, &self.driver, (rank, reply)),
                    Err(cause) => {
                        damaged.push((rank, explained(&cause)));
                        break;
                    }
                }
            }
        }
        for (rank, cause) in damaged {
            if let Some((launch, Way::Lane { lane, .. })) = self.by_rank.remove(&rank) {
                self.by_rank.insert(rank, (launch, Way::Damaged(lane)));
                self.tell_driver(&Up::Damaged(launch, rank, cause));
            }
        }
        has_taken
    }

    /// Ends the streams. The lanes stay open for as long as the result is held.
    pub fn into_lanes(self) -> impl Send {
        self.by_rank
    }

    /// Has all lanes notify. Returns false if one has more to do already.
    pub fn settle(&mut self) -> bool {
        self.polled.retain(|rank| match self.by_rank.get_mut(rank) {
            Some((_, Way::Lane { lane, .. })) => !lane.settle(),
            _ => false,
        });
        self.polled.is_empty()
    }

    /// Returns whether any were due.
    pub fn send_due(&mut self) -> bool {
        let due = self.held.next_timeout().and_then(|_| self.held.take_due(Instant::now()));
        due.map(|replies| send_replies(&self.driver, replies)).is_some()
    }

    fn send_all_held(&mut self) {
        if let Some(replies) = self.held.take_all() {
            send_replies(&self.driver, replies);
        }
    }

    /// It follows the replies that have been taken.
    fn tell_driver(&mut self, message: &Up) {
        self.send_all_held();
        self.driver.send(message, &Payload::default());
    }
}

fn hold(held: &mut HeldReplies<RankReply>, driver: &FrameStream<Down>, (rank, reply): RankReply) {
    // The header of a reply without references counts as much as one reference.
    let size = reply.payload.size() + (reply.header.exports.len() as u64 + 1) * EXPORT_SIZE;
    if let Some(earlier) =
        held.add(Instant::now(), rank, Urgency::of(&reply.header.kind), size, (rank, reply))
    {
        send_replies(driver, earlier);
    }
}

fn send_replies(driver: &FrameStream<Down>, replies: Vec<RankReply>) {
    let (bundle, places) = Payload::bundle(replies.iter().map(|(_, reply)| &reply.payload));
    let replies = replies.into_iter().zip(places).map(|((rank, reply), place)| (rank, reply.header, place));
    driver.send_now(&Up::Replies(replies.collect()), &bundle);
}
