//! Accepts connections, and passes on only those that prove themselves.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rankwise_proto::address::LocalName;
use rankwise_proto::token::Token;
use tokio::net::{TcpListener, TcpSocket, UnixListener};

use super::connection::{Connection, in_time};
use super::error::NetError;
use super::local::socket_address;
use super::tls;
use crate::limits::Shortage;
use crate::random;
use crate::runtime::Task;

/// When this many handshakes are open, a new one ends the oldest, so idle connections keep nobody out.
pub(super) const MAX_HANDSHAKES: usize = 256;

type Sink = Arc<dyn Fn(Connection) + Send + Sync>;

/// Listens until it is dropped.
pub struct Listener {
    sink: Sink,
    tasks: Vec<Task>,
}

impl Listener {
    /// A listener that gives each proved connection to `sink`. It listens nowhere yet.
    pub fn new(sink: impl Fn(Connection) + Send + Sync + 'static) -> Self {
        Self { sink: Arc::new(sink), tasks: Vec::new() }
    }

    /// Listens within this machine, under a fresh name that tells what `kind` of process this is.
    ///
    /// # Errors
    /// When the process is out of descriptors.
    pub fn listen_locally(&mut self, kind: &str) -> io::Result<LocalName> {
        let name = LocalName(format!("rankwise-{kind}-{:016x}", random::random_u64()?));
        self.listen_as(&name).map(|()| name)
    }

    /// Listens within this machine, under a name that others can work out.
    ///
    /// # Errors
    /// When another has it, or the process is out of descriptors.
    pub fn listen_as(&mut self, name: &LocalName) -> io::Result<()> {
        let listener = std::os::unix::net::UnixListener::bind_addr(&socket_address(name)?)?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        let mut handshakes = Handshakes::new(&self.sink);
        self.tasks.push(Task::spawn(async move {
            loop {
                handshakes
                    .admit(listener.accept().await.map(|(stream, _)| Connection::secure_local(stream)))
                    .await;
            }
        }));
        Ok(())
    }

    /// Stops at once, as a drop does. The future tells when its names and ports are free again.
    pub fn close(self) -> impl Future<Output = ()> {
        let ended = futures::future::join_all(self.tasks.into_iter().map(Task::end));
        async { _ = ended.await }
    }

    /// Listens on the network, and returns the address with its real port. `::` means both IP versions.
    ///
    /// # Errors
    /// When the address cannot be bound.
    pub fn listen(&mut self, address: SocketAddr, token: &Token) -> io::Result<SocketAddr> {
        let listener = bind(address).or_else(|error| match address.ip() == Ipv6Addr::UNSPECIFIED {
            true => bind((Ipv4Addr::UNSPECIFIED, address.port()).into()),
            false => Err(error),
        })?;
        let address = listener.local_addr()?;
        // Made for the first peer, since most workers never have one.
        let acceptor = Arc::new(tokio::sync::OnceCell::new());
        let token = token.clone();
        let mut handshakes = Handshakes::new(&self.sink);
        self.tasks.push(Task::spawn(async move {
            loop {
                let accepted = listener.accept().await;
                let acceptor = acceptor.clone();
                let token = token.clone();
                let secure = |(stream, _)| async move {
                    let acceptor = acceptor.get_or_try_init(|| async { tls::acceptor() }).await?;
                    Connection::Remote(tls::accept(acceptor, stream, &token).await?.into()).agreed().await
                };
                handshakes.admit(accepted.map(secure)).await;
            }
        }));
        Ok(address)
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    if address.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

struct Handshakes {
    sink: Sink,
    open: VecDeque<Task>,
    has_warned: bool,
}

impl Handshakes {
    fn new(sink: &Sink) -> Self {
        Self { sink: sink.clone(), open: VecDeque::new(), has_warned: false }
    }

    async fn admit(
        &mut self,
        accepted: io::Result<impl Future<Output = Result<Connection, NetError>> + Send + 'static>,
    ) {
        self.open.retain(|handshake| !handshake.is_finished());
        if self.open.len() == MAX_HANDSHAKES || accepted.is_err() {
            self.open.pop_front();
        }
        let handshake = match accepted {
            Ok(handshake) => handshake,
            Err(cause) => {
                // The peer sees only that it is not answered.
                if let Some(shortage) =
                    Shortage::of(&cause).filter(|_| !std::mem::replace(&mut self.has_warned, true))
                {
                    let pid = std::process::id();
                    let _ = writeln!(
                        io::stderr(),
                        "rankwise: warning: process {pid} cannot accept a connection: it is {shortage}"
                    );
                }
                // A tight loop would not mend that.
                return tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        let sink = self.sink.clone();
        self.open.push_back(Task::spawn(async move {
            if let Ok(connection) = in_time(handshake).await {
                sink(connection);
            }
        }));
        // Open handshakes get a turn before a flood can push them out.
        tokio::task::yield_now().await;
    }
}
