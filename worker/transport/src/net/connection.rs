//! A connection whose other end has proved itself.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rankwise_proto::address::{HeadAddress, HostPort, LocalName, PeerAddress};
use rankwise_proto::messages::head::Opening;
use rankwise_proto::token::Token;
use rankwise_proto::version::Version;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsStream;

use super::error::NetError;
use super::polled::{self, PolledTls, Readiness, Socket};
use super::stream::{Stream, read_message, write_message};
use super::{tcp, tls};
use crate::limits::check_spare_descriptors;

/// How long a peer gets to prove itself.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A stream whose other end has proved itself and runs the same protocol.
pub enum Connection {
    /// Within the machine.
    Local(UnixStream),
    /// Over the network.
    Remote(RemoteStream),
}

/// A connection to another machine.
pub struct RemoteStream {
    /// Absent only while it is being taken apart.
    tls: Option<Box<TlsStream<TcpStream>>>,
    silence: Option<Box<tcp::SilenceWatch>>,
}

impl From<Box<TlsStream<TcpStream>>> for RemoteStream {
    fn from(tls: Box<TlsStream<TcpStream>>) -> Self {
        Self { tls: Some(tls), silence: None }
    }
}

const IS_WHOLE: &str = "it should not have been taken apart";

impl RemoteStream {
    fn socket(&self) -> &TcpStream {
        self.tls.as_ref().expect(IS_WHOLE).get_ref().0
    }

    /// For use from any thread. The current runtime serves the second half.
    pub(crate) fn into_polled(mut self) -> io::Result<(Socket, PolledTls, Readiness)> {
        polled::split(*self.tls.take().expect(IS_WHOLE), self.silence.take())
    }
}

impl Drop for RemoteStream {
    fn drop(&mut self) {
        if let Some(tls) = &self.tls {
            tcp::hand_to_kernel(tls.get_ref().0);
        }
    }
}

pub(super) async fn in_time<T>(work: impl Future<Output = Result<T, NetError>>) -> Result<T, NetError> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, "the handshake was not answered in time");
    tokio::time::timeout(HANDSHAKE_TIMEOUT, work).await.map_err(late)?
}

/// Repeats `attempt` after each failure that `may_pass`, until `limit` is over. A busy listener drops handshakes.
///
/// # Errors
/// With the last failure.
pub async fn keep_trying<T, F: Future<Output = Result<T, NetError>>>(
    limit: Duration,
    attempt: impl Fn() -> F,
    may_pass: impl Fn(&NetError) -> bool,
) -> Result<T, NetError> {
    let start = Instant::now();
    let mut first_failure = None;
    let mut pause = Duration::from_millis(5);
    loop {
        let failure = match attempt().await {
            Err(failure) if may_pass(&failure) => failure,
            outcome => return outcome,
        };
        // A frozen process keeps a handshake waiting until it is killed, and only the next try shows that it is gone.
        let since =
            if failure.is_timeout() { start } else { *first_failure.get_or_insert_with(Instant::now) };
        if since.elapsed() >= limit {
            return Err(failure);
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(500));
    }
}

impl Connection {
    /// Connects within this machine.
    ///
    /// # Errors
    /// When nothing of this user's listens under that name here.
    pub async fn dial_local(name: &LocalName) -> Result<Self, NetError> {
        let stream = UnixStream::connect(format!("\0{}", name.0)).await?;
        let secured = in_time(Self::secure_local(stream)).await;
        // The listener may be this process's own, and unable to accept.
        secured.map_err(|failure| check_spare_descriptors(2).err().map_or(failure, NetError::Io))
    }

    /// Connects to the first of `addresses` that answers.
    ///
    /// # Errors
    /// When none does, or it does not prove `token`.
    pub async fn dial(addresses: impl tokio::net::ToSocketAddrs, token: &Token) -> Result<Self, NetError> {
        Self::dial_within(addresses, token, HANDSHAKE_TIMEOUT).await
    }

    /// `limit` is for the other machine's kernel, which answers however busy the listener is.
    async fn dial_within(
        addresses: impl tokio::net::ToSocketAddrs,
        token: &Token,
        limit: Duration,
    ) -> Result<Self, NetError> {
        in_time(async {
            let stream = tokio::time::timeout(limit, TcpStream::connect(addresses)).await;
            Self::Remote(tls::connect(stream.map_err(io::Error::from)??, token).await?.into()).agreed().await
        })
        .await
    }

    /// Connects within the machine if `local` is there, and else to `remote`, whose machine gets `limit` to answer.
    pub async fn dial_nearest(
        local: &LocalName,
        remote: Option<(SocketAddr, &Token)>,
        limit: Duration,
    ) -> Result<Self, NetError> {
        match (Self::dial_local(local).await, remote) {
            (Err(_), Some((address, token))) => Self::dial_within(address, token, limit).await,
            (local, _) => local,
        }
    }

    /// Connects to a rank, at `ip` if it is on another machine. It tries for `limit`, unless the rank is gone.
    pub async fn dial_peer(
        address: &PeerAddress,
        ip: IpAddr,
        token: &Token,
        limit: Duration,
    ) -> Result<Self, NetError> {
        let remote = address.port.map(|port| (SocketAddr::new(ip, port), token));
        let dial = || Self::dial_nearest(&address.local, remote, limit);
        keep_trying(limit, dial, |failure| failure.may_pass() && !failure.is_refusal()).await
    }

    /// Connects to a head, and says what for. One on another machine needs the token.
    pub async fn dial_head(
        address: &HeadAddress,
        token: Option<&Token>,
        opening: &Opening,
    ) -> Result<Self, NetError> {
        let mut connection = match address {
            HeadAddress::Local(name) => Self::dial_local(name).await?,
            HeadAddress::Remote(HostPort { host, port }) => {
                Self::dial((host.as_str(), *port), token.ok_or(NetError::Token)?).await?
            }
        };
        write_message(&mut connection, opening).await?;
        Ok(connection)
    }

    pub(super) async fn secure_local(stream: UnixStream) -> Result<Self, NetError> {
        // An abstract name has no permissions, so both ends ask the kernel who the other is.
        if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(NetError::OtherUser);
        }
        Self::Local(stream).agreed().await
    }

    pub(super) async fn agreed(mut self) -> Result<Self, NetError> {
        agree_on_version(Version::ours(), &mut self).await.map(|()| self)
    }

    /// Makes it fail when the other node has been cut off for about `limit`, where it has no heartbeats of its own.
    pub fn notice_silence(&mut self, limit: Duration) -> io::Result<()> {
        let Self::Remote(stream) = self else { return Ok(()) };
        stream.silence = Some(Box::new(tcp::SilenceWatch::new(stream.socket(), limit)?));
        Ok(())
    }

    /// This end's address, as the peer reached it. `None` within the machine.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.address(TcpStream::local_addr)
    }

    /// The peer's address. `None` within the machine.
    pub fn peer_ip(&self) -> Option<IpAddr> {
        self.address(TcpStream::peer_addr)
    }

    fn address(&self, end: fn(&TcpStream) -> io::Result<SocketAddr>) -> Option<IpAddr> {
        match self {
            Self::Local(_) => None,
            Self::Remote(stream) => end(stream.socket()).ok().map(|address| address.ip().to_canonical()),
        }
    }

    fn poll_stream<T>(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut dyn Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match self.get_mut() {
            Self::Local(stream) => poll(Pin::new(stream), cx),
            Self::Remote(RemoteStream { tls, silence }) => {
                let tls = tls.as_mut().expect(IS_WHOLE);
                match (poll(Pin::new(&mut **tls), cx), silence) {
                    (Poll::Pending, Some(silence)) => silence.poll(tls.get_ref().0, cx).map(Err),
                    (outcome, _) => outcome,
                }
            }
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll_stream(cx, |stream, cx| stream.poll_read(cx, buf))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_stream(cx, |stream, cx| stream.poll_write(cx, buf))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_stream(cx, |stream, cx| stream.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_stream(cx, |stream, cx| stream.poll_shutdown(cx))
    }
}

pub(super) async fn agree_on_version(ours: Version, stream: &mut impl Stream) -> Result<(), NetError> {
    write_message(stream, &ours).await?;
    let theirs: Version = read_message(stream).await?;
    if theirs.protocol == ours.protocol { Ok(()) } else { Err(NetError::Version { ours, theirs }) }
}
