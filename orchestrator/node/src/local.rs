//! A head in this process, with this machine as its first node.

use std::sync::OnceLock;
use std::time::Duration;

use rankwise_proto::address::{HeadAddress, HostPort};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::head::NodeRank;
use rankwise_transport::limits::{Shortage, check_spare_descriptors, explained};

use crate::agent::{AgentSpec, Network, NodeLifetime, Script};
use crate::head::{HeadHandle, HeadMode};
use crate::keeper::Keeper;
use crate::os::env::variable;
use crate::os::limits::shortage_behind;
use crate::os::{address, token};
use crate::probe::probe_inventory;

/// Longer than a keeper ever needs, unless the kernel cannot kill a process.
const KEEPER_TIMEOUT: Duration = Duration::from_secs(10);
/// How many descriptors a head opens to accept an agent.
const DESCRIPTORS_PER_AGENT: usize = 8;

fn offline_spec(
    head: HeadAddress,
    lifetime: NodeLifetime,
    in_job: Option<NodeRank>,
) -> Result<AgentSpec, Error> {
    let name = variable("RANKWISE_NODE_NAME").or_else(|| variable("SLURMD_NODENAME"));
    let name = name.unwrap_or_else(address::host_name);
    Ok(AgentSpec { name, head, lifetime, in_job, inventory: probe_inventory()?, network: None, script: None })
}

fn network() -> Result<Network, Error> {
    Ok(Network {
        token: token::load()?,
        listen: None,
        port: address::node_port()?,
        advertise: address::chosen()?,
    })
}

/// This machine, as a node of a head on another.
pub fn node_spec(
    head: HeadAddress,
    lifetime: NodeLifetime,
    in_job: Option<NodeRank>,
) -> Result<AgentSpec, Error> {
    Ok(AgentSpec { network: Some(network()?), ..offline_spec(head, lifetime, in_job)? })
}

pub struct LocalNode {
    pub head: HeadHandle,
    pub keeper: Keeper,
}

impl LocalNode {
    /// Call it on the control runtime. Without `listen`, nothing listens on the network.
    pub async fn start(
        head_mode: HeadMode,
        listen: Option<HostPort>,
        liveness: Duration,
        script: Option<Script>,
    ) -> Result<Self, Error> {
        let in_job = if let HeadMode::Job(in_job) = &head_mode { Some(in_job.clone()) } else { None };
        let socket = listen.as_ref().map(address::listening);
        let mut network = socket.map(|_| network()).transpose()?;
        let head = HeadHandle::start(
            head_mode,
            socket.zip(network.as_ref().map(|network| &network.token)),
            liveness,
        )
        .await;
        let head = head.map_err(|cause| match &listen {
            Some(listen) if Shortage::of(&cause).is_none() => error(
                ErrorKind::Network,
                format!("the head cannot listen on {listen}: {cause}; choose another port"),
            ),
            _ => error(ErrorKind::Spawn, format!("the head cannot start: {}", explained(&cause))),
        })?;
        if let Some(network) = &mut network {
            network.listen = network.advertise.or(socket.map(|socket| socket.ip()));
        }
        let spec = AgentSpec {
            network,
            script,
            ..offline_spec(HeadAddress::Local(head.local.clone()), NodeLifetime::Attached, in_job)?
        };
        let room = check_spare_descriptors(DESCRIPTORS_PER_AGENT);
        let keeper = room.and_then(|()| Keeper::start(&spec)).map_err(|cause| {
            error(ErrorKind::Spawn, format!("the agent cannot start: {}", explained(&cause)))
        })?;
        Ok(Self { head, keeper })
    }

    pub fn address(&self) -> HeadAddress {
        HeadAddress::Local(self.head.local.clone())
    }

    /// Resolves if this machine's agent goes away.
    pub async fn failure(&self) -> Error {
        let status = self.keeper.exited().await;
        let cause = match status.and_then(|status| Some((status, status.code()?))) {
            Some((_, code)) if let Some(shortage) = shortage_behind(code) => format!(": it is {shortage}"),
            // An agent ends when its head turns it away.
            _ if let Err(cause) = check_spare_descriptors(DESCRIPTORS_PER_AGENT) => {
                format!(": the head is {}", explained(&cause))
            }
            // Beyond these, it was ended by a signal.
            Some((status, ..128)) => {
                format!(" ({status}); check that `rankwise::init()` is the first thing that `main` does")
            }
            _ => status.map_or(String::new(), |status| format!(" ({status})")),
        };
        error(ErrorKind::Spawn, format!("this machine's agent ended{cause}"))
    }

    /// Returns when no process is left on this machine.
    pub async fn close(&self) {
        self.keeper.dismiss();
        let _ = tokio::time::timeout(KEEPER_TIMEOUT, self.keeper.exited()).await;
    }
}

/// The head and node of this process, when it is node 0 of a job. They serve every cluster that `main` starts.
static JOB_NODE: OnceLock<LocalNode> = OnceLock::new();

pub fn set_job_node(local_node: LocalNode) {
    JOB_NODE.get_or_init(|| local_node);
}

pub fn job_node() -> Option<&'static LocalNode> {
    JOB_NODE.get()
}

pub async fn finish_job(status: i32) {
    if let Some(local_node) = job_node() {
        local_node.head.finish(status).await;
        local_node.close().await;
    }
}
