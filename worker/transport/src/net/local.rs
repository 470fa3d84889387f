//! The names of Unix sockets in the abstract namespace.

use std::io;
use std::os::linux::net::SocketAddrExt;

use rankwise_proto::address::LocalName;
use rustix::process::Pid;

use super::error::NetError;

/// The names under which processes of this kind listen on this machine, whoever owns them.
pub fn local_names(kind: &str) -> Vec<LocalName> {
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let prefix = format!("rankwise-{kind}-");
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets
        .lines()
        // By its flags. A connection is listed under its listener's name, even when that is gone.
        .filter(|line| line.split_whitespace().nth(3) == Some("00010000"))
        .filter_map(|line| line.rsplit_once(" @"))
        .map(|(_, name)| name)
        .filter(|name| name.starts_with(&prefix));
    std::collections::BTreeSet::from_iter(names).into_iter().map(|name| LocalName(name.to_owned())).collect()
}

/// The process that listens under `name`, even if it is suspended. `None` if it is in another pid namespace.
///
/// # Errors
/// When nothing of this user's listens under that name.
pub async fn listening_process(name: &LocalName) -> Result<Option<Pid>, NetError> {
    let peer = tokio::net::UnixStream::connect(format!("\0{}", name.0)).await?.peer_cred()?;
    if peer.uid() != rustix::process::geteuid().as_raw() {
        return Err(NetError::OtherUser);
    }
    Ok(peer.pid().and_then(Pid::from_raw))
}

pub(super) fn socket_address(name: &LocalName) -> io::Result<std::os::unix::net::SocketAddr> {
    std::os::unix::net::SocketAddr::from_abstract_name(&name.0)
}
