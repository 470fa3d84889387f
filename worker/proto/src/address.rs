//! Where processes listen.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The name of a Unix socket in the abstract namespace, which leaves no file behind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LocalName(pub String);

/// Where a rank listens for its peers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerAddress {
    /// Within its machine.
    pub local: LocalName,
    /// On its node's address, if the job has other nodes.
    pub port: Option<u16>,
}

/// `host:port`, where the host is a name or an address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.trim().rsplit_once(':').and_then(|(host, port)| {
            let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            let is_name = |host: &&str| !host.is_empty() && !host.contains([':', '/', ' ']);
            Some(Self {
                host: bracketed.or(Some(host).filter(is_name))?.to_owned(),
                port: port.parse().ok()?,
            })
        });
        parsed
            .ok_or_else(|| format!("`{text}` is not an address; write `host:port`, or `[::1]:port` for IPv6"))
    }
}

impl HostPort {
    /// The address, if the host is one. A name may well resolve to loopback on its own machine only.
    pub fn literal(&self) -> Option<IpAddr> {
        if self.host == "localhost" { Some([127, 0, 0, 1].into()) } else { self.host.parse().ok() }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HeadAddress {
    Local(LocalName),
    Remote(HostPort),
}

impl HeadAddress {
    pub fn is_loopback(&self) -> bool {
        matches!(self, Self::Remote(address) if address.literal().is_some_and(|ip| ip.is_loopback()))
    }
}

impl fmt::Display for HeadAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("this machine"),
            Self::Remote(address) => address.fmt(f),
        }
    }
}
