//! The way to each rank: its lane if it is on this machine, and else a stream to its node's agent.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use rankwise_core::group::Part;
use rankwise_proto::ids::CallId;
use rankwise_proto::messages::call::{MAX_REFERENCES_SIZE, RemoteRef, Reply, Request, Signal};
use rankwise_proto::messages::relay::{Delivery, Down};
use rankwise_transport::lane::{Frame, Lane};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::Task;

use super::references::{OwnerHandle, References};
use super::relay::{Attached, Relay};

type OnDamage = Box<dyn FnOnce(io::Error) + Send>;

enum Way {
    /// Without `on_damage`, the lane is damaged, and is read no further.
    Lane {
        lane: Box<Lane>,
        on_damage: Option<OnDamage>,
        _task: Task,
    },
    Relay(Arc<Attached>),
}

pub(crate) struct Route {
    rank: usize,
    way: Way,
    references: References,
}

impl Route {
    /// `task` answers the lane's notifications, and ends with the route.
    pub(super) fn by_lane(
        rank: usize,
        owner: Arc<dyn OwnerHandle>,
        lane: Lane,
        on_damage: OnDamage,
        task: Task,
    ) -> Self {
        let way = Way::Lane { lane: Box::new(lane), on_damage: Some(on_damage), _task: task };
        Self { rank, way, references: References::new(owner) }
    }

    pub fn by_relay(rank: usize, owner: Arc<dyn OwnerHandle>, attached: Arc<Attached>) -> Self {
        Self { rank, way: Way::Relay(attached), references: References::new(owner) }
    }

    pub(super) fn is_relayed(&self) -> bool {
        matches!(self.way, Way::Relay(_))
    }
}

/// A route that has failed takes nothing, and is reported by its task or its agent.
pub(super) struct Routes {
    by_rank: Vec<Option<Route>>,
    /// The ranks on this machine.
    with_lanes: BTreeSet<usize>,
}

type RelayedPart<'a> = (Arc<Relay>, &'a Part<Payload>, Vec<RemoteRef>);

impl Routes {
    pub fn new(world_size: usize) -> Self {
        Self { by_rank: (0..world_size).map(|_| None).collect(), with_lanes: BTreeSet::new() }
    }

    pub fn connect(&mut self, route: Route) {
        let rank = route.rank;
        self.disconnect(rank);
        self.with_lanes.extend((!route.is_relayed()).then_some(rank));
        self.by_rank.resize_with(self.by_rank.len().max(rank + 1), || None);
        self.by_rank[rank] = Some(route);
    }

    pub fn disconnect(&mut self, rank: usize) {
        self.with_lanes.remove(&rank);
        if let Some(route) = self.by_rank.get_mut(rank) {
            *route = None;
        }
    }

    pub fn lane_count(&self) -> usize {
        self.with_lanes.len()
    }

    /// The first rank on this machine, from `rank` on.
    pub fn next_lane(&self, rank: usize) -> Option<usize> {
        self.with_lanes.range(rank..).next().copied()
    }

    pub fn relay_of(&self, rank: usize) -> Option<&Arc<Relay>> {
        let Way::Relay(attached) = &self.by_rank.get(rank)?.as_ref()?.way else { return None };
        Some(&attached.relay)
    }

    /// `None` for a rank that is not connected, or that the group does not have.
    pub fn references(&mut self, rank: usize) -> Option<&mut References> {
        Some(&mut self.by_rank.get_mut(rank)?.as_mut()?.references)
    }

    /// A call that `is_alone` in flight is written to the network at once. Others go together, which takes fewer writes.
    pub fn send(&mut self, mut request: Request, parts: &[Part<Payload>], is_alone: bool) {
        let mut relayed: Vec<RelayedPart<'_>> = Vec::new();
        for part in parts {
            let Some(route) = &mut self.by_rank[part.rank] else { continue };
            let references = route.references.lend(&part.payload);
            match &mut route.way {
                Way::Lane { lane, .. } => {
                    request.answer = part.answer;
                    request.references = references;
                    // Every request can be encoded.
                    let _ = lane.send(&request, &part.payload);
                }
                Way::Relay(attached) => relayed.push((attached.relay.clone(), part, references)),
            }
        }
        request.references.clear();
        // Whatever ranks share crosses each stream once.
        relayed.sort_by_key(|(relay, ..)| Arc::as_ptr(relay));
        for mut through_one in relayed.chunk_by_mut(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            while !through_one.is_empty() {
                let in_one_frame;
                (in_one_frame, through_one) = through_one.split_at_mut(fitting_one_header(through_one));
                send_relayed(&request, in_one_frame, is_alone);
            }
        }
    }

    /// What [`Lane::signal`] gives, or `None` if that has to come from another machine.
    pub fn signal(&self, rank: usize, call: CallId, signal: Signal) -> Option<u64> {
        match self.by_rank[rank].as_ref().map(|route| &route.way) {
            Some(Way::Lane { lane, .. }) => Some(lane.signal(call, signal)),
            Some(Way::Relay(attached)) => {
                attached.relay.stream.send(&Down::Signal(rank, call, signal), &Payload::default());
                None
            }
            None => Some(0),
        }
    }

    /// Tells the ranks to exit.
    pub fn close_lanes(&self) {
        for route in self.by_rank.iter().flatten() {
            match &route.way {
                Way::Lane { lane, .. } => lane.notifier().close(),
                Way::Relay(attached) => {
                    attached.relay.stream.send(&Down::Close(route.rank), &Payload::default())
                }
            }
        }
    }

    /// Whether [`Self::receive`] would do anything.
    #[inline]
    pub fn has_work(&self, rank: usize) -> bool {
        let Some(Route { way: Way::Lane { lane, .. }, .. }) = &self.by_rank[rank] else { return false };
        lane.has_unread() || lane.has_backlog()
    }

    /// The next reply in a rank's lane. It also moves on what waits to be written there.
    pub fn receive(&mut self, rank: usize) -> Option<Frame<Reply>> {
        let Way::Lane { lane, on_damage: on_damage @ Some(_), .. } = &mut self.by_rank[rank].as_mut()?.way
        else {
            return None;
        };
        lane.flush();
        match lane.receive() {
            Ok(frame) => frame,
            Err(damage) => {
                on_damage.take()?(damage);
                None
            }
        }
    }

    /// Asks a rank's lane to notify when there is room for its backlog, and with `of_replies` when a reply comes.
    /// Returns false if that has happened already.
    pub fn ask_to_be_notified(&self, rank: usize, of_replies: bool) -> bool {
        match self.by_rank[rank].as_ref().map(|route| &route.way) {
            Some(Way::Lane { lane, on_damage: Some(_), .. }) => {
                lane.await_room() && (!of_replies || lane.await_bytes())
            }
            _ => true,
        }
    }
}

/// How many of the first parts' references do. Those of any one part are known to.
fn fitting_one_header(parts: &[RelayedPart<'_>]) -> usize {
    let sizes = parts.iter().scan(0, |total, (.., references)| {
        *total += references.iter().map(RemoteRef::encoded_size).sum::<u64>();
        Some(*total)
    });
    sizes.take_while(|total| *total <= MAX_REFERENCES_SIZE).count().max(1)
}

/// They all have one relay.
fn send_relayed(request: &Request, parts: &mut [RelayedPart<'_>], is_alone: bool) {
    let (bundle, places) = Payload::bundle(parts.iter().map(|(_, part, _)| &part.payload));
    let delivery = |((_, part, references), place): (&mut RelayedPart<'_>, _)| Delivery {
        rank: part.rank,
        answer: part.answer,
        references: std::mem::take(references),
        place,
    };
    let call = Down::Call(request.clone(), parts.iter_mut().zip(places).map(delivery).collect());
    let stream = &parts[0].0.stream;
    if is_alone { stream.send_now(&call, &bundle) } else { stream.send(&call, &bundle) }
}
