//! The relay by which a group's calls reach each other machine.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rankwise_core::relay::{MOST_RELAYS, nodes_by_relay};
use rankwise_proto::ids::NodeId;
use rankwise_proto::messages::agent::Hello;
use rankwise_transport::net::{Connection, NetError};
use rankwise_transport::runtime::DATA;

use super::node_launch::NodeLaunch;
use crate::driver::agent_link::AgentLink;
use crate::driver::calls::{Relay, SharedGroup};
use crate::driver::services::JobServices;

static RELAY_LIMIT: AtomicUsize = AtomicUsize::new(MOST_RELAYS);

/// For Rankwise's own tests, which have a few nodes forward as hundreds would.
pub fn limit_relays(most: usize) {
    RELAY_LIMIT.store(most, Ordering::Relaxed);
}

/// The node that a relay leads to.
struct FirstHop {
    agent: Arc<AgentLink>,
    /// Absent until it is first opened.
    relay: tokio::sync::Mutex<Option<Weak<Relay>>>,
}

impl FirstHop {
    fn to(agent: &Arc<AgentLink>) -> Arc<Self> {
        Arc::new(Self { agent: agent.clone(), relay: tokio::sync::Mutex::new(None) })
    }

    async fn open(&self, services: &JobServices, group: &Arc<SharedGroup>) -> Result<Arc<Relay>, NetError> {
        let (agent, group, job) = (self.agent.clone(), group.clone(), services.id);
        let (liveness, max_message) = (services.settings.liveness_timeout, services.settings.max_message);
        // On the data runtime, which then owns the socket.
        let opening = async move {
            let mut connection = agent.open(&Hello::Relay(job, liveness)).await?;
            connection.notice_silence(liveness)?;
            let Connection::Remote(stream) = connection else {
                return Err(io::Error::from(io::ErrorKind::InvalidData).into());
            };
            Ok(group.open_relay(stream, max_message, async move { agent.lost().await })?)
        };
        DATA.run(opening).await?
    }
}

#[derive(Default)]
pub(super) struct Relays(Mutex<HashMap<NodeId, Arc<FirstHop>>>);

impl Relays {
    /// For a start of the whole group. A node that it gets later has a relay of its own.
    pub fn plan(&self, launches: &[Arc<NodeLaunch>]) {
        let mut seen = HashSet::new();
        let agents = launches.iter().map(|launch| &launch.agent);
        let agents =
            Vec::from_iter(agents.filter(|agent| agent.address.is_some() && seen.insert(agent.contact.id)));
        for served in nodes_by_relay(&agents, RELAY_LIMIT.load(Ordering::Relaxed)) {
            let first = FirstHop::to(served[0]);
            self.0.lock().extend(served.iter().map(|agent| (agent.contact.id, first.clone())));
        }
    }

    /// The relay for a launch on this node, and the agent that it leads to.
    pub async fn to(
        &self,
        agent: &Arc<AgentLink>,
        services: &JobServices,
        group: &Arc<SharedGroup>,
    ) -> (Arc<AgentLink>, Result<Arc<Relay>, NetError>) {
        let node = agent.contact.id;
        loop {
            let first = self.0.lock().entry(node).or_insert_with(|| FirstHop::to(agent)).clone();
            let mut slot = first.relay.lock().await;
            let open = slot.as_ref().and_then(Weak::upgrade).filter(|relay| relay.reaches(node));
            let has_failed = first.agent.loss().is_some() || (slot.is_some() && open.is_none());
            if has_failed && first.agent.contact.id != node {
                // Another of the node's launches may have done this already.
                let direct = |known: &mut Arc<FirstHop>| {
                    if Arc::ptr_eq(known, &first) {
                        *known = FirstHop::to(agent);
                    }
                };
                self.0.lock().entry(node).and_modify(direct);
                continue;
            }
            let relay = match open {
                Some(open) => Ok(open),
                None => first.open(services, group).await,
            };
            *slot = Some(relay.as_ref().map_or(Weak::new(), Arc::downgrade));
            return (first.agent.clone(), relay);
        }
    }
}
