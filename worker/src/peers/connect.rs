//! Connections between ranks: a lane within a machine, and TLS with the job's own token between machines.
//!
//! The higher of two ranks dials, on first use. So that the lower need not wait for that, it can ask to be dialled.

use std::io;
use std::sync::Arc;

use rankwise_proto::messages::directory::Listing;
use rankwise_proto::messages::peer::{Greeting, Peer, PeerProcess};
use rankwise_transport::lane::{self, FrameStream, Lane};
use rankwise_transport::limits::Shortage;
use rankwise_transport::net::{Connection, NetError, RemoteStream, read_message, write_message};
use rankwise_transport::runtime::{DATA, Task};
use tokio::net::UnixStream;

use super::fabric::Fabric;
use super::state::{PeerConnection, State};

impl Fabric {
    /// Makes sure that a connection to `peer` exists or is on its way.
    pub(super) fn connect_to(self: &Arc<Self>, state: &mut State, peer: Peer) {
        if !state.connections.contains_key(&peer) {
            let [theirs, ours] = [peer, state.own].map(|peer| state.listings.get(peer).cloned());
            self.start_connection(state, peer, theirs, ours);
        }
    }

    fn start_connection(
        self: &Arc<Self>,
        state: &mut State,
        peer: Peer,
        theirs: Option<Listing>,
        ours: Option<Listing>,
    ) {
        let (Some(theirs), Ok(data)) = (theirs, DATA.handle()) else {
            state.connections.insert(peer, PeerConnection::Broken("was restarted".to_owned()));
            return;
        };
        state.connections.insert(peer, PeerConnection::Connecting(Vec::new()));
        state.met.insert(peer, theirs.address.local.clone());
        let fabric = self.clone();
        let own = state.own;
        let connect = async move {
            let process = (peer, theirs.address.local.clone());
            let made = match ours.filter(|_| own < peer) {
                Some(ours) => fabric.ask_to_be_dialled(peer, &theirs, Greeting::DialMe(own, ours)).await,
                None => fabric.dial_connection(own, &process, &theirs).await,
            };
            if let Err(cause) = made {
                fabric.sever(&process, format!("could not be reached ({cause})"));
            }
        };
        state.tasks.insert(peer, Task::spawn_on(&data, connect));
    }

    async fn dial(&self, to: &Listing, greeting: &Greeting) -> Result<Connection, NetError> {
        let group = &self.identity.group;
        let mut connection =
            Connection::dial_peer(&to.address, to.ip, &group.token, group.liveness_timeout).await?;
        connection.notice_silence(group.liveness_timeout)?;
        write_message(&mut connection, greeting).await?;
        Ok(connection)
    }

    /// The request stays open until the peer has dialled, so that its death is noticed meanwhile.
    async fn ask_to_be_dialled(&self, peer: Peer, to: &Listing, greeting: Greeting) -> Result<(), NetError> {
        let ended = read_message::<()>(&mut self.dial(to, &greeting).await?).await;
        let is_waiting =
            matches!(self.state.lock().connections.get(&peer), Some(PeerConnection::Connecting(_)));
        if is_waiting { Ok(ended?) } else { Ok(()) }
    }

    async fn dial_connection(
        self: &Arc<Self>,
        own: Peer,
        peer: &PeerProcess,
        to: &Listing,
    ) -> Result<(), NetError> {
        match self.dial(to, &Greeting::Connect((own, self.address().local.clone()))).await? {
            Connection::Local(socket) => {
                let near = lane::offer_lane(&socket).await?;
                drop(socket);
                self.run_lane(peer, near.open_as_caller(u64::MAX)?).await?;
            }
            Connection::Remote(stream) => self.run_stream(peer, stream).await?,
        }
        Ok(())
    }

    /// Dials a lower rank that has asked for it, and holds its request open meanwhile.
    pub async fn dial_back(
        self: &Arc<Self>,
        peer: Peer,
        listing: Listing,
        mut request: Connection,
    ) -> io::Result<()> {
        self.change(|state| {
            if state.met.get(&peer) != Some(&listing.address.local) {
                self.start_connection(state, peer, Some(listing), None);
            }
        });
        read_message(&mut request).await
    }

    /// Serves the connection that a higher rank has made, until it ends.
    pub async fn accept(&self, peer: &PeerProcess, mut connection: Connection) -> io::Result<()> {
        let _ = connection.notice_silence(self.identity.group.liveness_timeout);
        let ran = match connection {
            Connection::Local(socket) => self.accept_lane(peer, socket).await,
            Connection::Remote(stream) => self.run_stream(peer, stream).await,
        };
        ran.inspect_err(|cause| self.sever(peer, format!("could not be connected to ({cause})")))
    }

    async fn accept_lane(&self, peer: &PeerProcess, socket: UnixStream) -> io::Result<()> {
        let end = lane::accept_lane(&socket).await?;
        drop(socket);
        self.run_lane(peer, end.open_as_worker(u64::MAX)?).await
    }

    fn install(&self, &(peer, ref name): &PeerProcess, connection: PeerConnection) {
        self.change(|state| {
            state.met.insert(peer, name.clone());
            if let Some(PeerConnection::Connecting(backlog)) = state.connections.insert(peer, connection) {
                for frame in &backlog {
                    state.write_payload(peer, &frame.header, &frame.payload);
                }
            }
            // This ends a request to be dialled. The higher rank's task is the connection itself.
            if state.own < peer {
                state.tasks.remove(&peer);
            }
            state.settle(peer);
        });
    }

    fn sever(&self, &(peer, ref name): &PeerProcess, reason: String) {
        self.change(|state| {
            if state.met.get(&peer).is_none_or(|met| met == name) {
                state.settle(peer);
                state.connections.insert(peer, PeerConnection::Broken(reason));
            }
        });
    }

    async fn run_lane(&self, peer: &PeerProcess, lane: Lane) -> io::Result<()> {
        let notifier = lane.notifier().listen()?;
        self.install(peer, PeerConnection::Lane(Box::new(lane)));
        while notifier.notified().await {
            self.change(|state| state.settle(peer.0));
        }
        self.sever(peer, "died or exited".to_owned());
        Ok(())
    }

    async fn run_stream(&self, peer: &PeerProcess, stream: RemoteStream) -> io::Result<()> {
        let (stream, task) = FrameStream::new(stream, u64::MAX)?;
        self.install(peer, PeerConnection::Stream(stream.clone()));
        let deliver = |state: &mut State| {
            while let Some(frame) = stream.receive() {
                state.deliver(peer.0, frame);
            }
        };
        let cause = task.serve(|| self.change(deliver)).await;
        let reason = match Shortage::of(&cause) {
            Some(shortage) => format!("sent what its peer could not take in, being {shortage},"),
            None => "died or was cut off".to_owned(),
        };
        self.sever(peer, reason);
        Ok(())
    }
}
