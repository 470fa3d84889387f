//! A head in this process, with this machine as its first node.

use std::time::Duration;

use rankwise_worker::error::error;

use super::{address, token};
use crate::agent::{AgentSpec, Network, Script, Tenure};
use crate::head::protocol::{HeadAddress, HostPort, JobSeat};
use crate::head::{HeadHandle, Purpose};
use crate::inventory::{Inventory, variable};
use crate::process::keeper::Keeper;
use crate::{Error, ErrorKind};

/// Longer than a keeper ever needs, unless the kernel cannot kill a process.
const KEEPER_PATIENCE: Duration = Duration::from_secs(10);

fn offline_spec(head: HeadAddress, tenure: Tenure, seat: Option<JobSeat>) -> Result<AgentSpec, Error> {
    let name = variable("RANKWISE_NODE_NAME").or_else(|| variable("SLURMD_NODENAME"));
    let name = name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
    Ok(AgentSpec { name, head, tenure, seat, inventory: Inventory::probe()?, network: None, script: None })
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
pub(crate) fn node_spec(
    head: HeadAddress,
    tenure: Tenure,
    seat: Option<JobSeat>,
) -> Result<AgentSpec, Error> {
    Ok(AgentSpec { network: Some(network()?), ..offline_spec(head, tenure, seat)? })
}

pub(crate) struct Outpost {
    pub head: HeadHandle,
    pub keeper: Keeper,
}

impl Outpost {
    /// Call it on the control runtime. Without `listen`, nothing listens on the network.
    pub async fn start(
        purpose: Purpose,
        listen: Option<HostPort>,
        liveness: Duration,
        script: Option<Script>,
    ) -> Result<Self, Error> {
        let seat = if let Purpose::Job(seat) = &purpose { Some(seat.clone()) } else { None };
        let socket = listen.as_ref().map(address::listening);
        let mut network = socket.map(|_| network()).transpose()?;
        let head =
            HeadHandle::start(purpose, socket.zip(network.as_ref().map(|network| &network.token)), liveness)
                .await;
        let head = head.map_err(|cause| match &listen {
            Some(listen) => error(
                ErrorKind::Network,
                format!("the head cannot listen on {listen}: {cause}; choose another port"),
            ),
            None => error(ErrorKind::Spawn, format!("the head cannot start: {cause}")),
        })?;
        if let Some(network) = &mut network {
            network.listen = network.advertise.or(socket.map(|socket| socket.ip()));
        }
        let spec = AgentSpec {
            network,
            script,
            ..offline_spec(HeadAddress::Local(head.local.clone()), Tenure::Attached, seat)?
        };
        let keeper = Keeper::start(&spec)
            .map_err(|cause| error(ErrorKind::Spawn, format!("the agent cannot start: {cause}")))?;
        Ok(Self { head, keeper })
    }

    pub fn address(&self) -> HeadAddress {
        HeadAddress::Local(self.head.local.clone())
    }

    /// Resolves if this machine's agent goes away.
    pub async fn failure(&self) -> Error {
        let status = self.keeper.exited().await.map_or(String::new(), |status| format!(" ({status})"));
        error(
            ErrorKind::Spawn,
            format!(
                "this machine's agent ended{status}; `rankwise::init()` must be the first thing that `main` does"
            ),
        )
    }

    /// Returns when no process is left on this machine.
    pub async fn close(&self) {
        self.keeper.dismiss();
        let _ = tokio::time::timeout(KEEPER_PATIENCE, self.keeper.exited()).await;
    }
}
