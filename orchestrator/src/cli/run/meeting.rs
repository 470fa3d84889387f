//! What the flags say of how this node finds the others.

use std::path::PathBuf;
use std::time::Duration;

use rankwise_core::rendezvous::RendezvousSettings;
use rankwise_proto::address::HostPort;

use super::flags::Options;
use crate::cli::output::warn;

const MASTER_PORT: u16 = 29500;

const RENDEZVOUS_PORT: u16 = 29400;

const LAST_CALL: Duration = Duration::from_secs(30);

pub(super) enum Meeting {
    /// With the `MASTER_ADDR` and `MASTER_PORT` that the user has fixed.
    Alone(Option<HostPort>),
    /// With the same, beside which node 0 listens.
    Static { master: HostPort, node_rank: usize },
    /// A node that is at this endpoint has the head.
    Endpoint(HostPort),
    /// The first node to lock this file has the head, and writes its address there.
    File(PathBuf),
}

/// The script's rank 0 needs the master's port itself, so this is 1000 above it, or below where there is no room.
pub(super) fn head_beside(master: &HostPort) -> HostPort {
    HostPort {
        host: master.host.clone(),
        port: master.port.checked_add(1000).unwrap_or_else(|| master.port - 1000),
    }
}

fn endpoint(text: &str) -> Result<HostPort, String> {
    let text = Some(text.trim()).filter(|text| !text.is_empty()).unwrap_or("localhost");
    let with_port = |fault| {
        format!("{text}:{RENDEZVOUS_PORT}").parse().map_err(|_| format!("`--rdzv-endpoint`: {fault}"))
    };
    text.parse().or_else(with_port)
}

impl Options {
    /// Whether torchrun would make a rendezvous of its own, with a random id.
    pub(super) fn is_standalone(&self) -> bool {
        let is_unsaid =
            self.rdzv_backend == "static" && self.rdzv_endpoint.is_empty() && self.master_port.is_none();
        self.standalone || (is_unsaid && self.nnodes.1 == 1)
    }

    pub(super) fn meeting(&self) -> Result<Meeting, String> {
        let (least, most) = self.nnodes;
        if self.config.is_some() && least < most && self.rdzv_backend != "static" {
            return Err("`--config` has a fixed number of ranks; give `--nnodes` one number".to_owned());
        }
        let nowhere = || {
            "several nodes need a place to meet; give `--rdzv-endpoint HOST:PORT`, with a port above 0"
                .to_owned()
        };
        match self.rdzv_backend.as_str() {
            _ if self.standalone && least > 1 => {
                Err("`--standalone` means one node; remove it, or `--nnodes`".to_owned())
            }
            _ if self.is_standalone() => Ok(Meeting::Alone(None)),
            "static" => {
                if least < most {
                    warn(format_args!(
                        "the static backend waits for all {most} nodes; a range needs `--rdzv-backend c10d`"
                    ));
                }
                let node_rank = usize::try_from(self.node_rank).ok().filter(|node_rank| *node_rank < most);
                let node_rank = node_rank.ok_or_else(|| {
                    format!("`--node-rank` is {}, and must be 0 or more, and must be below `--nnodes`, which is {most}", self.node_rank)
                })?;
                let master = if self.rdzv_endpoint.is_empty() {
                    let host = self.master_addr.trim().trim_start_matches('[').trim_end_matches(']');
                    if host.is_empty() {
                        return Err("`--master-addr` is empty; give node 0's name or address".to_owned());
                    }
                    HostPort { host: host.to_owned(), port: self.master_port.unwrap_or(MASTER_PORT) }
                } else {
                    endpoint(&self.rdzv_endpoint)?
                };
                match (most, master.port) {
                    (1, _) => Ok(Meeting::Alone(Some(master))),
                    (_, 0) => Err(nowhere()),
                    _ => Ok(Meeting::Static { master, node_rank }),
                }
            }
            "c10d" if most == 1 => Ok(Meeting::Alone(None)),
            "c10d" => {
                if self.node_rank != 0 {
                    warn("`--node-rank` has no effect with c10d, where nodes are numbered by their names");
                }
                let meeting = if self.rdzv_conf.has_file_store {
                    Some(&self.rdzv_endpoint)
                        .filter(|path| !path.is_empty())
                        .map(|path| Meeting::File(path.into()))
                } else {
                    Some(endpoint(&self.rdzv_endpoint)?).filter(|head| head.port != 0).map(Meeting::Endpoint)
                };
                meeting.or((least == 1).then_some(Meeting::Alone(None))).ok_or_else(nowhere)
            }
            other => Err(format!(
                "`--rdzv-backend {other}` is neither `static` nor `c10d`, and others need code in torchrun's own process; use `c10d`, with one of the nodes as `--rdzv-endpoint`"
            )),
        }
    }

    /// How long nodes wait for each other, if the flags say.
    pub(super) fn join_timeout(&self) -> Option<Duration> {
        if self.rdzv_backend == "static" { self.rdzv_conf.timeout } else { self.rdzv_conf.join_timeout }
    }

    pub(super) fn rendezvous(
        &self,
        meeting: &Meeting,
        join_timeout: Duration,
        max_restarts: usize,
    ) -> RendezvousSettings {
        let (min_nodes, max_nodes) = match meeting {
            Meeting::Alone(_) => (1, 1),
            Meeting::Static { .. } => (self.nnodes.1, self.nnodes.1),
            Meeting::Endpoint(_) | Meeting::File(_) => self.nnodes,
        };
        let is_static = matches!(meeting, Meeting::Static { .. });
        let last_call = self.rdzv_conf.last_call_timeout.unwrap_or(LAST_CALL);
        RendezvousSettings { min_nodes, max_nodes, is_static, join_timeout, last_call, max_restarts }
    }
}
