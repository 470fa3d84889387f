//! The caller's ends of a launch's lanes, until a driver or a relay takes them.

use std::io;

use rankwise_transport::lane::LaneEnd;
use rankwise_transport::net::{Connection, handover};
use tokio::io::{AsyncReadExt, Interest};

pub(super) struct Lanes {
    /// In rank order.
    pub ends: Vec<(usize, LaneEnd)>,
    pub max_payload: u64,
}

pub(super) const ALREADY_STOPPED: &str = "the ranks have already been stopped";

impl Lanes {
    /// To a driver on this machine.
    pub async fn hand_over(self, connection: Connection) -> io::Result<()> {
        let Connection::Local(mut socket) = connection else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        for (_, end) in self.ends {
            socket
                .async_io(Interest::WRITABLE, || handover::send_descriptors(&socket, &end.descriptors()))
                .await?;
        }
        socket.read(&mut [0]).await.map(drop)
    }
}
