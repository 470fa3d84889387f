//! The one actor in each process that peers cast to. It sorts packets onto their links.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ractor::message::{BoxedDowncastErr, SerializedMessage};
use ractor::{Actor, ActorProcessingErr, ActorRef};
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, mpsc, oneshot};

use super::Wire;
use crate::codec::{decode_message, encode_message};

/// The process group through which a peer finds the endpoint.
pub(super) const GROUP: &str = "rankwise-endpoint";

/// ractor_cluster does not say who sent a cast, so each packet names its link. Only the peer knows the id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct LinkId(pub u64);

#[derive(Serialize, Deserialize)]
pub(super) enum Content {
    Message(#[serde(with = "serde_bytes")] Vec<u8>),
    Ping,
    Pong,
    Flush,
    Flushed,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Packet {
    pub link: LinkId,
    pub content: Content,
}

impl ractor::Message for Packet {
    fn serializable() -> bool {
        true
    }

    fn serialize(self) -> Result<SerializedMessage, BoxedDowncastErr> {
        let args = encode_message(&self).map_err(|_| BoxedDowncastErr)?;
        Ok(SerializedMessage::Cast { variant: String::new(), args, metadata: None })
    }

    fn deserialize(message: SerializedMessage) -> Result<Self, BoxedDowncastErr> {
        let packet = match message {
            SerializedMessage::Cast { args, .. } => decode_message(&args).ok(),
            _ => None,
        };
        // An error here could stop the endpoint, and with it every link. This packet goes nowhere instead.
        Ok(packet.unwrap_or(Self { link: LinkId(0), content: Content::Pong }))
    }
}

pub(super) enum Arrival {
    Message(Vec<u8>),
    Pong,
    /// From this end's own sender.
    Watch(std::time::Duration),
}

struct Route {
    arrivals: mpsc::UnboundedSender<Arrival>,
    wire: Weak<Wire>,
    receipts: VecDeque<oneshot::Sender<()>>,
    /// Flushes that came before this end had finished its handshake.
    early_flushes: usize,
}

static ROUTES: Mutex<BTreeMap<LinkId, Route>> = Mutex::new(BTreeMap::new());

/// Closes a link's inbox, after what has already arrived.
pub(super) fn close(link: LinkId) {
    ROUTES.lock().remove(&link);
}

/// A link's place in the endpoint's table.
pub(super) struct Registration(LinkId);

impl Registration {
    pub async fn new() -> io::Result<(Self, mpsc::UnboundedReceiver<Arrival>)> {
        static STARTED: OnceCell<()> = OnceCell::const_new();
        STARTED
            .get_or_try_init(|| async {
                let (endpoint, _) = Actor::spawn(None, Endpoint, ()).await.map_err(io::Error::other)?;
                ractor::pg::join(GROUP.to_owned(), vec![endpoint.get_cell()]);
                io::Result::Ok(())
            })
            .await?;
        let id = LinkId(crate::ids::random_u64()?);
        let (arrivals, inbox) = mpsc::unbounded_channel();
        ROUTES
            .lock()
            .insert(id, Route { arrivals, wire: Weak::new(), receipts: VecDeque::new(), early_flushes: 0 });
        Ok((Self(id), inbox))
    }

    pub fn id(&self) -> LinkId {
        self.0
    }

    pub fn answer_through(&self, wire: &Arc<Wire>) {
        if let Some(route) = ROUTES.lock().get_mut(&self.0) {
            route.wire = Arc::downgrade(wire);
            (0..std::mem::take(&mut route.early_flushes)).for_each(|_| wire.cast(Content::Flushed));
        }
    }

    pub fn deliver(&self, arrival: Arrival) {
        if let Some(route) = ROUTES.lock().get(&self.0) {
            let _ = route.arrivals.send(arrival);
        }
    }

    pub fn expect_receipt(&self) -> oneshot::Receiver<()> {
        let (receipt, delivered) = oneshot::channel();
        if let Some(route) = ROUTES.lock().get_mut(&self.0) {
            route.receipts.push_back(receipt);
        }
        delivered
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        close(self.0);
    }
}

struct Endpoint;

impl Actor for Endpoint {
    type Msg = Packet;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Packet>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Packet>,
        packet: Packet,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let mut routes = ROUTES.lock();
        let Some(route) = routes.get_mut(&packet.link) else { return Ok(()) };
        let wire = route.wire.upgrade();
        match (packet.content, &wire) {
            (Content::Message(bytes), _) => drop(route.arrivals.send(Arrival::Message(bytes))),
            (Content::Pong, _) => drop(route.arrivals.send(Arrival::Pong)),
            (Content::Flushed, _) => drop(route.receipts.pop_front()),
            (Content::Ping, Some(wire)) => wire.cast(Content::Pong),
            (Content::Ping, None) => {}
            (Content::Flush, Some(wire)) => wire.cast(Content::Flushed),
            (Content::Flush, None) => route.early_flushes += 1,
        }
        // This may be the last reference to the wire, whose drop takes the lock.
        drop(routes);
        Ok(())
    }
}
