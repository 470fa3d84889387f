//! This machine's name, and the addresses that a user chooses for a node.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};

use rankwise_proto::address::HostPort;
use rankwise_proto::error::{Error, ErrorKind, error};

use super::env::variable;

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// `RANKWISE_ADDRESS`: an address, or an interface's name.
pub fn chosen() -> Result<Option<IpAddr>, Error> {
    let Some(text) = variable("RANKWISE_ADDRESS") else { return Ok(None) };
    let mut interfaces = local_ip_address::list_afinet_netifas().unwrap_or_default();
    interfaces.retain(|(_, ip)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    interfaces.sort_by_key(|(_, ip)| ip.is_ipv6());
    let named = || interfaces.iter().find(|(name, _)| *name == text).map(|(_, ip)| *ip);
    text.parse().ok().or_else(named).map(Some).ok_or_else(|| {
        let known: Vec<String> = interfaces.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        error(
            ErrorKind::Config,
            format!(
                "RANKWISE_ADDRESS is `{text}`, which is no address or interface; this machine has {}",
                known.join(", ")
            ),
        )
    })
}

/// The interface that has the address which `RANKWISE_ADDRESS` chooses.
pub fn chosen_interface() -> Option<String> {
    let address = chosen().ok()??;
    let interfaces = local_ip_address::list_afinet_netifas().ok()?;
    interfaces.into_iter().find(|(_, ip)| *ip == address).map(|(name, _)| name)
}

/// `RANKWISE_NODE_PORT`, or 0 for any.
pub fn node_port() -> Result<u16, Error> {
    let unreadable =
        |text| error(ErrorKind::Config, format!("RANKWISE_NODE_PORT is `{text}`; write a port number"));
    variable("RANKWISE_NODE_PORT").map_or(Ok(0), |text| text.parse().map_err(|_| unreadable(text)))
}

/// Where a head listens: on its address if that is one of this machine's, and else everywhere.
pub fn listening(head: &HostPort) -> SocketAddr {
    let own = head.literal().filter(|&ip| UdpSocket::bind((ip, 0)).is_ok());
    (own.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), head.port).into()
}
