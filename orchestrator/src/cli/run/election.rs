//! Finds out whether this node has the head, where no `--node-rank` says so.

use std::fs::{File, TryLockError};
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::path::Path;
use std::time::{Duration, Instant};

use rankwise_node::os::address::host_name;
use rankwise_proto::address::HostPort;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_transport::runtime::BlockingThread;

use crate::cli::output::warn;

const LOOK_EVERY: Duration = Duration::from_millis(200);

const WARN_AFTER: Duration = Duration::from_secs(5);

/// Under Kubernetes, a pod's name may resolve only some seconds after the pod has started.
pub(super) async fn is_this_machine(head: &HostPort, limit: Duration) -> Result<bool, Error> {
    if head.host == host_name() {
        return Ok(true);
    }
    let (began, resolver, mut has_warned) = (Instant::now(), BlockingThread::new("rankwise-names"), false);
    loop {
        let host = head.host.clone();
        let resolved =
            resolver.run(move || std::net::ToSocketAddrs::to_socket_addrs(&(host, 0))).await.flatten();
        let cause = match resolved {
            Ok(mut addresses) => {
                return Ok(addresses.any(|address: SocketAddr| UdpSocket::bind(address).is_ok()));
            }
            Err(cause) => format!("`--rdzv-endpoint` names `{}`, which does not resolve: {cause}", head.host),
        };
        if began.elapsed() >= limit {
            return Err(error(
                ErrorKind::Network,
                format!("{cause}; give the name or the address of one of the nodes"),
            ));
        }
        if began.elapsed() >= WARN_AFTER && !std::mem::replace(&mut has_warned, true) {
            warn(format_args!("{cause}; still trying"));
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

pub(super) enum FileRole {
    /// It is empty, and stays locked for as long as it is open.
    Head(File),
    Node(HostPort),
}

/// For `store_type=file`.
pub(super) async fn meet_at_file(path: &Path, limit: Duration) -> Result<FileRole, Error> {
    let look = || {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        match file.try_lock() {
            Ok(())
                if file.metadata()?.len() > 0 && io::read_to_string(&file)?.parse::<HostPort>().is_err() =>
            {
                Err(io::Error::other("it has something else in it"))
            }
            Ok(()) => file.set_len(0).map(|()| Some(FileRole::Head(file))),
            Err(TryLockError::WouldBlock) => Ok(io::read_to_string(file)?.parse().ok().map(FileRole::Node)),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    };
    let unusable = |cause: io::Error| {
        let fix = "give a file that all nodes can write and lock, and that no other job uses";
        error(ErrorKind::Config, format!("the nodes cannot meet at {}: {cause}; {fix}", path.display()))
    };
    let began = Instant::now();
    loop {
        if let Some(role) = look().map_err(unusable)? {
            return Ok(role);
        }
        if began.elapsed() >= limit {
            return Err(unusable(io::Error::other("whoever has locked it has written no address")));
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
