//! Connections between ranks: a lane within a machine, and TLS with the job's own token between machines.
//!
//! The higher of two ranks dials, on first use. So that the lower need not wait for that, it can knock.

use crate::remote::{self, RemoteId};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::io::{BufReader, Interest};
use tokio::sync::mpsc;

use super::state::{State, Wire};
use super::{Fabric, Peer};
use crate::background::{DATA, Task};
use crate::comm::directory::{Doorway, Listing};
use crate::handover;
use crate::lane::{self, Frame, Lane, LaneEnd};
use crate::net::{Connection, Listener, LocalName, NetError, read_message, write_message};

/// Opens a connection to a worker.
#[derive(Serialize, Deserialize)]
pub(crate) enum Greeting {
    /// This connection is the pair's wire.
    Wire(Process),
    /// Asks the higher rank to dial this listing.
    Knock(Peer, Listing),
    /// Asks for these items of a stored value, or all of it.
    Fetch(RemoteId, Option<std::ops::Range<usize>>),
}

/// A peer, and the name that tells its process from an earlier one of a replica that was restarted.
type Process = (Peer, LocalName);

/// Starts to accept peers, on `ip` too if there are other nodes. Call it on the data runtime.
pub(crate) fn listen(fabric: &Arc<Fabric>, ip: Option<IpAddr>) -> io::Result<(Doorway, Listener)> {
    let admitting = fabric.clone();
    let mut listener =
        Listener::new(move |connection| drop(tokio::spawn(admitting.clone().admit(connection))));
    let local = listener.listen_locally("worker")?;
    let port = ip
        .map(|ip| listener.listen((ip, 0).into(), &fabric.identity.group.token))
        .transpose()?
        .map(|address| address.port());
    Ok((remote::DOORWAY.get_or_init(|| Doorway { local, port }).clone(), listener))
}

impl Fabric {
    /// Makes sure that a wire to `peer` exists or is on its way.
    pub(super) fn reach(self: &Arc<Self>, state: &mut State, peer: Peer) {
        if !state.wires.contains_key(&peer) {
            let listing = |peer: Peer| {
                state
                    .directories
                    .get(&peer.launch)
                    .and_then(|directory| directory.ranks.get(peer.rank).cloned())
            };
            let (theirs, ours) = (listing(peer), listing(state.own));
            self.start_wire(state, peer, theirs, ours);
        }
    }

    fn start_wire(
        self: &Arc<Self>,
        state: &mut State,
        peer: Peer,
        theirs: Option<Listing>,
        ours: Option<Listing>,
    ) {
        let (Some(theirs), Ok(data)) = (theirs, DATA.handle()) else {
            return drop(state.wires.insert(peer, Wire::Broken("was restarted".to_owned())));
        };
        state.wires.insert(peer, Wire::Connecting(Vec::new()));
        state.met.insert(peer, theirs.doorway.local.clone());
        let (fabric, own) = (self.clone(), state.own);
        let connect = async move {
            let process = (peer, theirs.doorway.local.clone());
            let made = match ours.filter(|_| own < peer) {
                Some(ours) => fabric.knock(peer, &theirs, Greeting::Knock(own, ours)).await,
                None => fabric.dial_wire(own, &process, &theirs).await,
            };
            if let Err(cause) = made {
                fabric.sever(&process, format!("could not be reached ({cause})"));
            }
        };
        state.tasks.insert(peer, Task::spawn_on(&data, connect));
    }

    async fn dial(&self, to: &Listing, greeting: &Greeting) -> Result<Connection, NetError> {
        let mut connection = to.doorway.dial(to.ip, &self.identity.group.token).await?;
        connection.notice_silence(self.identity.group.liveness_timeout)?;
        write_message(&mut connection, greeting).await?;
        Ok(connection)
    }

    /// The knock stays open until the peer has dialled, so that its death is noticed meanwhile.
    async fn knock(&self, peer: Peer, to: &Listing, greeting: Greeting) -> Result<(), NetError> {
        let ended = read_message::<()>(&mut self.dial(to, &greeting).await?).await;
        let is_waiting = matches!(self.state.lock().wires.get(&peer), Some(Wire::Connecting(_)));
        if is_waiting { Ok(ended?) } else { Ok(()) }
    }

    async fn dial_wire(self: &Arc<Self>, own: Peer, peer: &Process, to: &Listing) -> Result<(), NetError> {
        match self.dial(to, &Greeting::Wire((own, remote::DOORWAY.wait().local.clone()))).await? {
            Connection::Local(socket) => {
                let (near, far) = LaneEnd::pair()?;
                socket
                    .async_io(Interest::WRITABLE, || handover::send_descriptors(&socket, &far.descriptors()))
                    .await?;
                drop((socket, far));
                self.run_lane(peer, near.open_as_caller(u64::MAX)?).await?;
            }
            stream @ Connection::Remote(_) => self.run_stream(peer, stream).await,
        }
        Ok(())
    }

    async fn admit(self: Arc<Self>, mut connection: Connection) -> io::Result<()> {
        match (read_message(&mut connection).await?, connection) {
            (Greeting::Knock(peer, listing), mut connection) => {
                self.change(|state| {
                    if state.met.get(&peer) != Some(&listing.doorway.local) {
                        self.start_wire(state, peer, Some(listing), None);
                    }
                });
                read_message(&mut connection).await
            }
            (Greeting::Wire(peer), Connection::Local(socket)) => {
                let descriptors =
                    socket.async_io(Interest::READABLE, || handover::receive_descriptors(&socket)).await;
                drop(socket);
                let lane = descriptors.and_then(|descriptors| {
                    LaneEnd::from_descriptors(&mut descriptors.into_iter())?.open_as_worker(u64::MAX)
                });
                let ran = async { self.run_lane(&peer, lane?).await }.await;
                ran.inspect_err(|cause| self.sever(&peer, format!("could not be connected to ({cause})")))
            }
            (Greeting::Wire(peer), stream @ Connection::Remote(_)) => {
                self.run_stream(&peer, stream).await;
                Ok(())
            }
            (Greeting::Fetch(id, items), connection) => remote::fetch::serve(connection, id, items).await,
        }
    }

    fn install(&self, &(peer, ref name): &Process, wire: Wire) {
        self.change(|state| {
            state.met.insert(peer, name.clone());
            if let Some(Wire::Connecting(backlog)) = state.wires.insert(peer, wire) {
                backlog.iter().for_each(|frame| state.write_payload(peer, &frame.header, &frame.payload));
            }
            // This ends a knock. The higher rank's task is the wire itself.
            if state.own < peer {
                state.tasks.remove(&peer);
            }
            state.settle(peer);
        });
    }

    fn sever(&self, &(peer, ref name): &Process, deed: String) {
        self.change(|state| {
            if state.met.get(&peer).is_none_or(|met| met == name) {
                state.settle(peer);
                state.wires.insert(peer, Wire::Broken(deed));
            }
        });
    }

    async fn run_lane(&self, peer: &Process, lane: Lane) -> io::Result<()> {
        let doorbell = lane.bell().listen()?;
        self.install(peer, Wire::Lane(Box::new(lane)));
        while doorbell.rang().await {
            self.change(|state| state.settle(peer.0));
        }
        self.sever(peer, "died or exited".to_owned());
        Ok(())
    }

    async fn run_stream(&self, peer: &Process, stream: Connection) {
        // The driver tells this rank nothing of another group's losses.
        let _ = stream.notice_silence(self.identity.group.liveness_timeout);
        let (outbox, mut frames) = mpsc::unbounded_channel();
        self.install(peer, Wire::Stream(outbox));
        let (reader, writer) = tokio::io::split(stream);
        let read = async {
            let mut reader = BufReader::with_capacity(lane::STREAM_BUFFER, reader);
            while let Ok(frame) = Frame::read(&mut reader, u64::MAX).await {
                self.change(|state| state.deliver(peer.0, frame));
            }
        };
        // What the peer sent before it went is still read, even if writing to it fails.
        let write = async {
            let _ = lane::write_frames(writer, futures::stream::poll_fn(|cx| frames.poll_recv(cx))).await;
            std::future::pending().await
        };
        tokio::select! {
            () = read => {}
            () = write => {}
        }
        self.sever(peer, "died or was cut off".to_owned());
    }
}
