//! A job's links to the agents of its nodes: how they are made, and who is told when one is lost.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use rankwise_node::console::Console;
use rankwise_node::programs;
use rankwise_proto::error::{Error, ErrorKind, Report, error};
use rankwise_proto::ids::{JobNode, LaunchId, NodeId};
use rankwise_proto::messages::agent::{Ask, FromAgent, Hello, JobSpec};
use rankwise_proto::messages::head::NodeContact;
use rankwise_proto::messages::worker::ToWorker;
use rankwise_proto::token::Token;
use rankwise_transport::link::{self, Side};
use rankwise_transport::net::{HANDSHAKE_TIMEOUT, NetError, write_message};
use rankwise_transport::runtime::{DATA, on_panic};
use rankwise_worker::lost_nodes;
use tokio::time::timeout;

use super::agent_link::{AgentLink, dial, greet};
use super::preemption::Preemption;

/// Resolves once the head is known to be there, or has been reported lost.
type ConfirmHead = Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;

type Linking = Shared<BoxFuture<'static, Result<Arc<AgentLink>, Error>>>;

pub(crate) struct Agents {
    /// The same for every node, but for `node`.
    spec: JobSpec,
    token: Option<Token>,
    console: Console,
    preemption: Preemption,
    links: Mutex<HashMap<NodeId, Linking>>,
    latest_ips: Mutex<HashMap<NodeId, IpAddr>>,
    confirm_head: OnceLock<ConfirmHead>,
}

impl Agents {
    pub fn new(spec: JobSpec, token: Option<Token>, console: Console, preemption: Preemption) -> Arc<Self> {
        Arc::new(Self {
            spec,
            token,
            console,
            preemption,
            links: Mutex::default(),
            latest_ips: Mutex::default(),
            confirm_head: OnceLock::new(),
        })
    }

    pub fn token(&self) -> Option<&Token> {
        self.token.as_ref()
    }

    /// Nodes close their links when they lose the head. So before one is blamed for that, `confirm` is awaited.
    pub fn confirm_head_by(&self, confirm: impl Fn() -> BoxFuture<'static, ()> + Send + Sync + 'static) {
        self.confirm_head.get_or_init(|| Box::new(confirm));
    }

    /// Gives the nodes that could not be linked to another chance. One that was linked and lost has given the job up.
    pub fn forget_failed_dials(&self) {
        self.links.lock().retain(|_, linking| !matches!(linking.clone().now_or_never(), Some(Err(_))));
    }

    /// The head only guesses its own node's address, until another machine has joined.
    pub fn latest_ip(&self, node: &NodeContact) -> IpAddr {
        self.latest_ips.lock().get(&node.id).copied().unwrap_or(node.ip)
    }

    /// Links to the nodes that are new, all at once.
    pub async fn connect(self: &Arc<Self>, contacts: Vec<NodeContact>) -> Result<(), Error> {
        self.latest_ips.lock().extend(contacts.iter().map(|contact| (contact.id, contact.ip)));
        let start = |contact: NodeContact| {
            let mut links = self.links.lock();
            let linking = links.entry(contact.id).or_insert_with(|| {
                let task = tokio::spawn(self.clone().link(contact));
                task.map(|joined| {
                    joined.unwrap_or_else(|cause| Err(error(ErrorKind::Network, cause.to_string())))
                })
                .boxed()
                .shared()
            });
            linking.clone()
        };
        let linked = futures::future::join_all(contacts.into_iter().map(start).collect::<Vec<_>>()).await;
        linked.into_iter().try_for_each(|link| link.map(drop))
    }

    async fn link(self: Arc<Self>, contact: NodeContact) -> Result<Arc<AgentLink>, Error> {
        let liveness = self.spec.liveness_timeout;
        let unreachable = |failure: NetError| {
            let at = contact
                .port
                .map_or(String::new(), |port| format!(" at {}", SocketAddr::new(contact.ip, port)));
            Error::from(failure.report(format_args!("node {}{at}", contact.name)))
        };
        if let Some(program) = self.spec.program.clone() {
            let mut connection = dial(&contact, self.token(), liveness).await.map_err(unreachable)?;
            let sending = DATA.run(async move {
                write_message(&mut connection, &Hello::Program(program)).await?;
                programs::send_if_wanted(connection).await
            });
            let sent = timeout(self.spec.start_timeout, sending)
                .await
                .map_err(|_| io::Error::other("sending it took longer than `placement_timeout`"));
            let refused = |cause| {
                Report::new(
                    ErrorKind::Spawn,
                    format!("node {} cannot run this program: {cause}", contact.name),
                )
            };
            sent.flatten().flatten().map_err(refused)?;
        }
        let linking = async {
            let hello = Hello::Control(Box::new(JobSpec { node: contact.id, ..self.spec.clone() }));
            let connection = greet(dial(&contact, self.token(), liveness).await?, &hello).await?;
            let address = connection.peer_ip().zip(contact.port).map(SocketAddr::from);
            let linked = timeout(HANDSHAKE_TIMEOUT, link::establish(connection, Side::Client)).await;
            Ok((linked.map_err(io::Error::from)??, address))
        };
        let ((sender, inbox), address) = linking.await.map_err(unreachable)?;
        sender.watch(self.spec.liveness_timeout);
        let link = Arc::new(AgentLink::new((contact, address), self.token.clone(), liveness, sender));
        let served = link.clone();
        tokio::spawn(async move {
            on_panic(self.serve(&served, inbox), || {
                self.declare_lost(&served, "is out of reach: its link has panicked")
            })
            .await
        });
        Ok(link)
    }

    async fn serve(&self, link: &AgentLink, inbox: link::Inbox<FromAgent>) {
        let closed = tokio::select! {
            closed = link.listen(inbox, &self.console, &self.preemption) => closed,
            never = link.send_frees() => match never {},
        };
        if let Some(confirm_head) = self.confirm_head.get() {
            confirm_head().await;
        }
        self.declare_lost(link, &closed.to_string());
    }

    /// Tells all who may be waiting on that node, in this process and in every rank.
    fn declare_lost(&self, link: &AgentLink, why: &str) {
        if link.lose(why) {
            let node = JobNode(self.spec.job, link.contact.id);
            lost_nodes::note(node, why);
            for other in self.all() {
                other.tell_all(ToWorker::NodeLost(node, why.to_owned()));
            }
        }
    }

    /// The link to a node, lost or not, if it was ever made.
    pub fn get(&self, node: NodeId) -> Option<Arc<AgentLink>> {
        self.links.lock().get(&node).cloned()?.now_or_never()?.ok()
    }

    pub fn all(&self) -> Vec<Arc<AgentLink>> {
        let nodes: Vec<NodeId> = self.links.lock().keys().copied().collect();
        nodes.into_iter().filter_map(|node| self.get(node)).collect()
    }

    /// The nodes that are lost, or that could not be linked to.
    pub fn unreachable(&self) -> Vec<NodeId> {
        let links = self.links.lock();
        let has_failed = |linking: &Linking| {
            linking.clone().now_or_never().is_some_and(|link| !link.is_ok_and(|link| link.loss().is_none()))
        };
        links.iter().filter(|(_, linking)| has_failed(linking)).map(|(&node, _)| node).collect()
    }

    /// For a node that the head has lost.
    pub fn lose(&self, node: NodeId, why: &str) {
        if let Some(link) = self.get(node) {
            self.declare_lost(&link, why);
        }
    }

    pub fn lose_with_head(&self, cause: &str) {
        for link in self.all() {
            link.note_head_loss(cause);
            self.declare_lost(&link, &format!("is out of reach: {cause}"));
        }
    }

    /// Waits until the nodes have written and shown their ranks' output. Each gives up by itself on what is stuck.
    pub async fn flush_output(&self) {
        futures::future::join_all(self.all().iter().map(|link| link.ask(LaunchId(0), Ask::FlushOutput)))
            .await;
    }

    /// The job is over.
    pub fn release(&self) {
        for link in self.all() {
            link.lose("was released");
        }
    }
}
