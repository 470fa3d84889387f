//! The way to each rank: its lane if it is on this machine, and else a stream to its node's agent.

use std::io;

use rankwise_worker::background::Task;
use rankwise_worker::codec::Payload;
use rankwise_worker::ids::CallId;
use rankwise_worker::lane::{Frame, Lane};
use rankwise_worker::protocol::{Reply, Request};
use tokio::sync::mpsc;

use super::relay::Down;
use super::table::Table;
use super::{Part, Submission};

enum Route {
    Lane(Box<Lane>),
    /// An index into the relays.
    Relay(usize),
}

#[derive(Default)]
pub(crate) struct Routes {
    /// By rank.
    routes: Vec<Option<Route>>,
    relays: Vec<mpsc::UnboundedSender<Frame<Down>>>,
    /// The tasks that bring the replies in.
    pumps: Vec<Task>,
    is_closed: bool,
}

impl Routes {
    fn set(&mut self, rank: usize, route: Route) {
        if self.routes.len() <= rank {
            self.routes.resize_with(rank + 1, || None);
        }
        self.routes[rank] = Some(route);
    }

    pub(super) fn add_lane(&mut self, rank: usize, lane: Lane, pump: Task) {
        self.set(rank, Route::Lane(Box::new(lane)));
        self.pumps.push(pump);
    }

    pub(super) fn add_relay(
        &mut self,
        ranks: &[usize],
        relay: mpsc::UnboundedSender<Frame<Down>>,
        pump: Task,
    ) {
        ranks.iter().for_each(|&rank| self.set(rank, Route::Relay(self.relays.len())));
        self.relays.push(relay);
        self.pumps.push(pump);
    }

    pub(super) fn is_relayed(&self) -> bool {
        !self.relays.is_empty()
    }

    pub(super) fn lane(&mut self, rank: usize) -> Option<&mut Lane> {
        if let Some(Some(Route::Lane(lane))) = self.routes.get_mut(rank) { Some(lane) } else { None }
    }

    fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.routes
            .iter()
            .filter_map(|route| if let Some(Route::Lane(lane)) = route { Some(&**lane) } else { None })
    }

    /// A route that has failed takes nothing, and is reported by its pump or its agent.
    pub(super) fn send(&mut self, call: CallId, submission: &Submission) {
        let mut request = Request {
            call,
            object: submission.object,
            action: submission.action.clone(),
            answer: false,
            is_everywhere: submission.parts.len() == self.routes.len(),
        };
        let mut relayed: Vec<(usize, &Part)> = Vec::new();
        for part in &submission.parts {
            match self.routes.get_mut(part.rank) {
                Some(Some(Route::Lane(lane))) => {
                    request.answer = part.answer;
                    let _ = lane.send_and_await_room(&request, &part.payload);
                }
                Some(Some(Route::Relay(relay))) => relayed.push((*relay, part)),
                _ => {}
            }
        }
        // A payload that ranks share crosses the network once for each node.
        relayed.sort_by_key(|(relay, _)| *relay);
        for same in relayed.chunk_by(|a, b| a.0 == b.0 && a.1.payload.is_same(&b.1.payload)) {
            let ranks = same.iter().map(|(_, part)| (part.rank, part.answer)).collect();
            let header = Down::Call { request: request.clone(), ranks };
            let _ = self.relays[same[0].0].send(Frame { header, payload: same[0].1.payload.clone() });
        }
    }

    fn tell_relays(&self, header: &Down) {
        for relay in &self.relays {
            let _ = relay.send(Frame { header: header.clone(), payload: Payload::default() });
        }
    }

    pub(super) fn cancel(&self, call: CallId) {
        self.lanes().for_each(|lane| lane.memory().cancel(call));
        self.tell_relays(&Down::Cancel(call));
    }

    /// Tells the ranks to exit.
    pub(super) fn close(&mut self) {
        if !std::mem::replace(&mut self.is_closed, true) {
            self.lanes().for_each(|lane| lane.closer().close());
            self.tell_relays(&Down::Close);
        }
    }
}

impl Table {
    /// Moves one turn's worth of a lane's bytes, both ways. Returns whether its doorbell can be waited for.
    pub(super) fn pump(&mut self, rank: usize) -> io::Result<bool> {
        for _ in 0..rankwise_worker::ids::MAX_IN_FLIGHT {
            let Some(lane) = self.routes.lane(rank) else { return Ok(true) };
            let Some(Frame::<Reply> { header, payload }) = lane.receive()? else { break };
            self.reply(rank, header, payload);
        }
        Ok(self.routes.lane(rank).is_none_or(Lane::settle))
    }

    /// Takes in the replies that are already in the lanes. A damaged lane is reported by its pump.
    pub(super) fn receive_all(&mut self) {
        for rank in 0..self.world_size {
            while self.pump(rank).is_ok_and(|is_quiet| !is_quiet) {}
        }
    }
}
