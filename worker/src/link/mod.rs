//! An ordered, typed, two-way channel between two processes, carried by ractor_cluster.
//!
//! Links carry membership, control and heartbeats. The stream must be authenticated already.
//! A message sent just before the sender goes away may be lost: [`Sender::flush`] first where it matters.

mod endpoint;
mod session;
mod severable;

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use ractor::ActorRef;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Interval, MissedTickBehavior};

use self::endpoint::{Arrival, Content, LinkId, Packet, Registration};
use self::session::Session;
use crate::background::Task;
use crate::codec::{decode_message, encode_message};

/// Any byte stream that can carry a link.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

/// Which end of the stream this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The end that dialled, or the child.
    Client,
    /// The end that accepted, or the parent.
    Server,
}

/// Why a link ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Closed {
    /// The stream ended.
    Hangup,
    /// The peer answered no heartbeat within this limit.
    Silent(Duration),
    /// The peer sent something that is not a message.
    Garbled(String),
}

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hangup => f.write_str("closed its connection"),
            Self::Silent(limit) => {
                write!(
                    f,
                    "answered no heartbeat within `liveness_timeout` ({})",
                    humantime::format_duration(*limit)
                )
            }
            Self::Garbled(cause) => write!(f, "sent a message that cannot be read ({cause})"),
        }
    }
}

/// Makes a link of `stream`. Call it on the control runtime, under a deadline.
///
/// # Errors
/// When the peer goes away first.
pub async fn establish<Out, In>(mut stream: impl Stream, side: Side) -> io::Result<(Sender<Out>, Inbox<In>)> {
    let (registration, arrivals) = Registration::new().await?;
    stream.write_u64(registration.id().0).await?;
    stream.flush().await?;
    let peer = LinkId(stream.read_u64().await?);
    let session = Session::start(stream, side, registration.id()).await?;
    let wire = Arc::new(Wire { session, peer, registration });
    wire.registration.answer_through(&wire);
    Ok((
        Sender { wire: wire.clone(), sends: PhantomData },
        Inbox { wire, arrivals, pulse: None, yields: PhantomData },
    ))
}

/// What both halves share. The stream closes when the last half is dropped.
struct Wire {
    session: Session,
    peer: LinkId,
    registration: Registration,
}

impl Wire {
    fn cast(&self, content: Content) {
        // A dead session is reported to the inbox, which is where the owner deals with it.
        let _ = self.session.remote().cast(Packet { link: self.peer, content });
    }
}

/// The sending half of a link.
pub struct Sender<Out> {
    wire: Arc<Wire>,
    sends: PhantomData<fn(Out)>,
}

impl<Out> Clone for Sender<Out> {
    fn clone(&self) -> Self {
        Self { wire: self.wire.clone(), sends: PhantomData }
    }
}

impl<Out: Serialize> Sender<Out> {
    /// Queues `message`. If it cannot be delivered, the inbox reports the link closed.
    pub fn send(&self, message: &Out) {
        match encode_message(message) {
            Ok(bytes) if bytes.len() <= session::MAX_MESSAGE => self.wire.cast(Content::Message(bytes)),
            _ => self.close(),
        }
    }

    /// Waits until the peer has everything sent so far, or the link has ended.
    pub async fn flush(&self) {
        let delivered = self.wire.registration.expect_receipt();
        self.wire.cast(Content::Flush);
        let _ = delivered.await;
    }

    /// Ends the link within `limit` of the peer falling silent. ractor_cluster alone never would.
    pub fn watch(&self, limit: Duration) {
        self.wire.registration.deliver(Arrival::Watch(limit));
    }

    /// Ends the link now, in both directions.
    pub fn close(&self) {
        self.wire.session.sever();
    }
}

/// Heartbeats are counted, not timed, so that a pause of this process is never blamed on the peer.
struct Pulse {
    ticks: Interval,
    limit: Duration,
    missed: u32,
}

impl Pulse {
    const BEATS_PER_LIMIT: u32 = 10;

    fn new(limit: Duration) -> Self {
        let period =
            (limit / Self::BEATS_PER_LIMIT).clamp(Duration::from_millis(1), Duration::from_secs(1 << 30));
        let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + period, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { ticks, limit, missed: 0 }
    }
}

/// The receiving half of a link.
pub struct Inbox<In> {
    wire: Arc<Wire>,
    arrivals: mpsc::UnboundedReceiver<Arrival>,
    pulse: Option<Pulse>,
    yields: PhantomData<fn() -> In>,
}

impl<In: DeserializeOwned + 'static> Inbox<In> {
    /// The next message. Safe to cancel.
    ///
    /// # Errors
    /// When the link has ended.
    pub async fn recv(&mut self) -> Result<In, Closed> {
        let closed = loop {
            let arrival = match &mut self.pulse {
                None => self.arrivals.recv().await,
                Some(pulse) => tokio::select! {
                    biased;
                    arrival = self.arrivals.recv() => {
                        pulse.missed = 0;
                        arrival
                    }
                    _ = pulse.ticks.tick() => {
                        pulse.missed += 1;
                        if pulse.missed == Pulse::BEATS_PER_LIMIT - 1 {
                            break Closed::Silent(pulse.limit);
                        }
                        self.wire.cast(Content::Ping);
                        continue;
                    }
                },
            };
            match arrival {
                None => break Closed::Hangup,
                Some(Arrival::Pong) => {}
                Some(Arrival::Watch(limit)) => self.pulse = Some(Pulse::new(limit)),
                Some(Arrival::Message(bytes)) => match decode_message(&bytes) {
                    Ok(message) => return Ok(message),
                    Err(error) => break Closed::Garbled(error.to_string()),
                },
            }
        };
        self.wire.session.sever();
        Err(closed)
    }

    /// Casts each message, and then the reason for the end, to `actor`.
    pub fn forward<M: ractor::Message>(
        mut self,
        actor: ActorRef<M>,
        wrap: impl Fn(Result<In, Closed>) -> M + Send + 'static,
    ) -> Task {
        Task::spawn(async move {
            loop {
                let next = self.recv().await;
                let ended = next.is_err();
                if actor.cast(wrap(next)).is_err() || ended {
                    return;
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::background::CONTROL;

    type End = (Sender<u32>, Inbox<u32>);

    async fn pair(client: impl Stream, server: impl Stream) -> (End, End) {
        tokio::try_join!(establish(client, Side::Client), establish(server, Side::Server)).unwrap()
    }

    #[test]
    fn flushed_messages_arrive_in_order_before_the_hangup() {
        let received = CONTROL.wait(async {
            let (left, right) = tokio::net::UnixStream::pair().unwrap();
            let (client, (_sender, mut inbox)) = pair(left, right).await;
            (0..500).for_each(|number| client.0.send(&number));
            client.0.flush().await;
            drop(client);
            let mut received = vec![];
            while let Ok(number) = inbox.recv().await {
                received.push(number);
            }
            received
        });
        assert_eq!(received.unwrap(), (0..500).collect::<Vec<_>>());
    }

    #[test]
    fn a_peer_that_is_cut_off_is_reported_silent() {
        let limit = Duration::from_millis(50);
        let closed = CONTROL.wait(async move {
            let (left, mut near) = tokio::io::duplex(4096);
            let (mut far, right) = tokio::io::duplex(4096);
            let ((sender, mut inbox), _server) = tokio::select! {
                ends = pair(left, right) => ends,
                _ = tokio::io::copy_bidirectional(&mut near, &mut far) => unreachable!("both ends are open"),
            };
            sender.watch(limit);
            inbox.recv().await
        });
        assert_eq!(closed.unwrap(), Err(Closed::Silent(limit)));
    }
}
