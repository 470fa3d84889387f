//! A connection to the owner of stored values. It is kept for a moment, since fetches come in runs.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_proto::address::LocalName;
use rankwise_proto::messages::call::Owner;
use rankwise_proto::messages::peer::{Greeting, WantedItems};
use rankwise_transport::lane::{AsyncNotifier, Frame, Lane, accept_lane};
use rankwise_transport::net::{Connection, NetError, write_message};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::Task;
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::time::Instant;

use super::serve::FetchReply;

const KEPT_FOR: Duration = Duration::from_millis(250);
const MOST_KEPT: usize = 16;

pub(super) struct OwnerConnection {
    owner: LocalName,
    connection: Connection,
    /// Within a machine, the replies come by this.
    lane: Option<(Lane, AsyncNotifier)>,
}

struct Idle {
    /// The oldest first, each with the end of its time.
    connections: VecDeque<(Instant, OwnerConnection)>,
    closing: Option<Task>,
}

static IDLE: Mutex<Idle> = Mutex::new(Idle { connections: VecDeque::new(), closing: None });

async fn close_unused() {
    let next_end = || {
        let (mut idle, now) = (IDLE.lock(), Instant::now());
        idle.connections.retain(|(end, _)| now < *end);
        idle.connections.front().map(|(end, _)| *end)
    };
    while let Some(end) = next_end() {
        tokio::time::sleep_until(end).await;
    }
}

/// All of it runs on the data runtime.
impl OwnerConnection {
    pub async fn dial(owner: &Owner) -> Result<Connection, NetError> {
        let mut connection =
            Connection::dial_peer(&owner.address, owner.ip, &owner.token, owner.liveness).await?;
        connection.notice_silence(owner.liveness)?;
        Ok(connection)
    }

    pub async fn greet(owner: &Owner, mut connection: Connection) -> io::Result<Self> {
        write_message(&mut connection, &Greeting::Fetch).await?;
        let mut lane = None;
        if let Connection::Local(socket) = &connection {
            let opened = accept_lane(socket).await?.open_as_worker(u64::MAX)?;
            let notifier = opened.notifier().listen()?;
            lane = Some((opened, notifier));
        }
        Ok(Self { owner: owner.address.local.clone(), connection, lane })
    }

    /// It may have broken meanwhile.
    pub fn kept_for(owner: &Owner) -> Option<Self> {
        let connections = &mut IDLE.lock().connections;
        let at = connections.iter().rposition(|(_, kept)| kept.owner == owner.address.local)?;
        connections.remove(at).map(|(_, kept)| kept)
    }

    fn keep(self) {
        let mut idle = IDLE.lock();
        if idle.connections.len() == MOST_KEPT {
            idle.connections.pop_front();
        }
        idle.connections.push_back((Instant::now() + KEPT_FOR, self));
        if idle.closing.as_ref().is_none_or(Task::is_finished) {
            idle.closing = Some(Task::spawn(close_unused()));
        }
    }

    /// Asks for those of `wanted` that are not in `replies` yet, and adds them as they come.
    pub async fn ask(mut self, wanted: &[WantedItems], replies: &mut Vec<FetchReply>) -> io::Result<()> {
        let mut writer = BufWriter::new(&mut self.connection);
        Frame { header: &wanted[replies.len()..], payload: Payload::default() }.write(&mut writer).await?;
        writer.flush().await?;
        while replies.len() < wanted.len() {
            replies.push(self.receive().await?);
        }
        self.keep();
        Ok(())
    }

    async fn receive(&mut self) -> io::Result<FetchReply> {
        let Some((lane, notifier)) = &mut self.lane else {
            return Frame::read(&mut self.connection, u64::MAX).await;
        };
        let mut is_open = true;
        loop {
            match lane.receive()? {
                Some(reply) => return Ok(reply),
                None if !lane.await_bytes() => tokio::task::yield_now().await,
                None if is_open => is_open = notifier.notified().await,
                None => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    }
}
