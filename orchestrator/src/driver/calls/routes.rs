//! The way to each rank: its lane if it is on this machine, and else a stream to its node's agent.

use std::io;
use std::sync::Arc;

use rankwise_core::group::Part;
use rankwise_proto::ids::CallId;
use rankwise_proto::messages::call::{RemoteRef, Reply, Request, Signal};
use rankwise_proto::messages::relay::{Delivery, Down};
use rankwise_transport::lane::{Frame, Lane};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::Task;
use tokio::sync::mpsc;

use super::references::{OwnerHandle, References};

/// The sending end of the stream to one agent.
pub(super) struct Relay {
    frames: mpsc::UnboundedSender<Frame<Down>>,
    _task: Task,
}

impl Relay {
    /// `task` serves the stream, and ends with the last route through it.
    pub fn new(frames: mpsc::UnboundedSender<Frame<Down>>, task: Task) -> Arc<Self> {
        Arc::new(Self { frames, _task: task })
    }

    fn send(&self, header: Down, payload: Payload) {
        let _ = self.frames.send(Frame { header, payload });
    }
}

type OnDamage = Box<dyn FnOnce(io::Error) + Send>;

enum Way {
    /// Without `on_damage`, the lane is damaged, and is read no further.
    Lane {
        lane: Box<Lane>,
        on_damage: Option<OnDamage>,
        _task: Task,
    },
    Relay(Arc<Relay>),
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

    pub(super) fn by_relay(rank: usize, owner: Arc<dyn OwnerHandle>, relay: Arc<Relay>) -> Self {
        Self { rank, way: Way::Relay(relay), references: References::new(owner) }
    }

    pub(super) fn is_relayed(&self) -> bool {
        matches!(self.way, Way::Relay(_))
    }
}

/// By rank. A route that has failed takes nothing, and is reported by its task or its agent.
pub(super) struct Routes(Vec<Option<Route>>);

impl Routes {
    pub fn new(world_size: usize) -> Self {
        Self((0..world_size).map(|_| None).collect())
    }

    /// The most ranks that the group has had.
    pub fn rank_count(&self) -> usize {
        self.0.len()
    }

    pub fn connect(&mut self, route: Route) {
        let rank = route.rank;
        self.0.resize_with(self.0.len().max(rank + 1), || None);
        self.0[rank] = Some(route);
    }

    pub fn disconnect(&mut self, rank: usize) {
        if let Some(route) = self.0.get_mut(rank) {
            *route = None;
        }
    }

    pub fn is_relayed(&self, rank: usize) -> bool {
        self.0[rank].as_ref().is_some_and(Route::is_relayed)
    }

    /// `None` for a rank that is not connected, or that the group does not have.
    pub fn references(&mut self, rank: usize) -> Option<&mut References> {
        Some(&mut self.0.get_mut(rank)?.as_mut()?.references)
    }

    pub fn send(&mut self, mut request: Request, parts: &[Part<Payload>]) {
        let mut relayed: Vec<(Arc<Relay>, &Part<Payload>, Vec<RemoteRef>)> = Vec::new();
        for part in parts {
            let Some(route) = &mut self.0[part.rank] else { continue };
            let references = route.references.lend(&part.payload);
            match &mut route.way {
                Way::Lane { lane, .. } => {
                    request.answer = part.answer;
                    request.references = references;
                    // Every request can be encoded.
                    let _ = lane.send(&request, &part.payload);
                }
                Way::Relay(relay) => relayed.push((relay.clone(), part, references)),
            }
        }
        request.references.clear();
        // Whatever ranks share crosses each stream once.
        relayed.sort_by_key(|(relay, ..)| Arc::as_ptr(relay));
        for through_one in relayed.chunk_by_mut(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            let (bundle, places) = Payload::bundle(through_one.iter().map(|(_, part, _)| &part.payload));
            let mut deliveries = Vec::with_capacity(places.len());
            for ((_, part, references), place) in through_one.iter_mut().zip(places) {
                let references = std::mem::take(references);
                deliveries.push(Delivery { rank: part.rank, answer: part.answer, references, place });
            }
            through_one[0].0.send(Down::Call(request.clone(), deliveries), bundle);
        }
    }

    /// What [`Lane::signal`] gives, or `None` if that has to come from another machine.
    pub fn signal(&self, rank: usize, call: CallId, signal: Signal) -> Option<u64> {
        match self.0[rank].as_ref().map(|route| &route.way) {
            Some(Way::Lane { lane, .. }) => Some(lane.signal(call, signal)),
            Some(Way::Relay(relay)) => {
                relay.send(Down::Signal(rank, call, signal), Payload::default());
                None
            }
            None => Some(0),
        }
    }

    /// Tells the ranks to exit.
    pub fn close_lanes(&self) {
        for route in self.0.iter().flatten() {
            match &route.way {
                Way::Lane { lane, .. } => lane.notifier().close(),
                Way::Relay(relay) => relay.send(Down::Close(route.rank), Payload::default()),
            }
        }
    }

    /// Whether [`Self::receive`] would do anything.
    #[inline]
    pub fn has_work(&self, rank: usize) -> bool {
        let Some(Route { way: Way::Lane { lane, .. }, .. }) = &self.0[rank] else { return false };
        lane.has_unread() || lane.has_backlog()
    }

    /// The next reply in a rank's lane. It also moves on what waits to be written there.
    pub fn receive(&mut self, rank: usize) -> Option<Frame<Reply>> {
        let Way::Lane { lane, on_damage: on_damage @ Some(_), .. } = &mut self.0[rank].as_mut()?.way else {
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
        match self.0[rank].as_ref().map(|route| &route.way) {
            Some(Way::Lane { lane, on_damage: Some(_), .. }) => {
                lane.await_room() && (!of_replies || lane.await_bytes())
            }
            _ => true,
        }
    }
}
