//! Accepts other processes, and passes each to the part that it asks for.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use rankwise_proto::address::PeerAddress;
use rankwise_proto::messages::peer::Greeting;
use rankwise_transport::net::{Connection, Listener, read_message};

use crate::peers::Fabric;
use crate::{client, remote};

/// Starts to accept peers, on `ip` too if there are other nodes. Call it on the data runtime.
pub(crate) fn listen_for_peers(
    fabric: &Arc<Fabric>,
    ip: Option<IpAddr>,
) -> io::Result<(PeerAddress, Listener)> {
    let admitting = fabric.clone();
    let mut listener = Listener::new(move |connection| {
        tokio::spawn(route(admitting.clone(), connection));
    });
    let local = listener.listen_locally("worker")?;
    let port = ip
        .map(|ip| listener.listen((ip, 0).into(), &fabric.identity().group.token))
        .transpose()?
        .map(|address| address.port());
    let address = PeerAddress { local, port };
    fabric.set_address(address.clone());
    Ok((address, listener))
}

async fn route(fabric: Arc<Fabric>, mut connection: Connection) -> io::Result<()> {
    match read_message(&mut connection).await? {
        Greeting::DialMe(peer, listing) => fabric.dial_back(peer, listing, connection).await,
        Greeting::Connect(peer) => fabric.accept(&peer, connection).await,
        Greeting::Fetch => remote::serve_fetch(connection, fabric.identity().group.liveness_timeout).await,
        Greeting::Prefetch(reference, position) => {
            remote::bulk::prefetch(connection, reference, position).await
        }
        Greeting::Gateway(id) => client::of_rank::accept(id, connection).await,
    }
}
