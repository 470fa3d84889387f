//! A job's link to the agent of one node.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use rankwise_node::console::Console;
use rankwise_proto::exit_cause::signal_name;
use rankwise_proto::ids::{LaunchId, RemoteId};
use rankwise_proto::messages::agent::{Answer, Ask, FromAgent, Hello, LeaveCause, RankEnded, ToAgent};
use rankwise_proto::messages::head::NodeContact;
use rankwise_proto::messages::worker::{FromWorker, ToWorker};
use rankwise_proto::token::Token;
use rankwise_transport::link::{self, Closed, PendingRequests, Sender};
use rankwise_transport::net::{
    Connection, HANDSHAKE_TIMEOUT, NetError, keep_trying, read_message, write_message,
};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::preemption::Preemption;

/// What the owner of a launch hears from a node.
pub(crate) enum NodeEvent {
    Ended(RankEnded),
    Said(usize, FromWorker),
    /// With what the node did, as in "closed its connection".
    Lost(String),
    Leaving(LeaveCause),
}

/// How many values one message frees. The next waits for its receipt, so that heartbeats never queue behind many.
const FREED_AT_ONCE: usize = 4096;

type Watcher = Box<dyn Fn(NodeEvent) + Send>;

pub(crate) struct AgentLink {
    pub contact: NodeContact,
    /// Where it was reached, unless it is on this machine.
    pub address: Option<SocketAddr>,
    token: Option<Token>,
    liveness: Duration,
    sender: Sender<ToAgent>,
    requests: PendingRequests<Answer, String>,
    watchers: Mutex<HashMap<LaunchId, Watcher>>,
    gpu_faults: Mutex<BTreeMap<usize, String>>,
    gone: tokio::sync::watch::Sender<bool>,
    leaving: OnceLock<LeaveCause>,
    /// Set before the link is lost, if that is because the head is.
    head_loss: OnceLock<String>,
    /// By launch and rank.
    unfreed: Mutex<BTreeMap<(LaunchId, usize), Vec<RemoteId>>>,
    has_unfreed: Notify,
}

impl AgentLink {
    pub(super) fn new(
        (contact, address): (NodeContact, Option<SocketAddr>),
        token: Option<Token>,
        liveness: Duration,
        sender: Sender<ToAgent>,
    ) -> Self {
        Self {
            contact,
            address,
            token,
            liveness,
            sender,
            requests: PendingRequests::default(),
            watchers: Mutex::default(),
            gpu_faults: Mutex::default(),
            gone: tokio::sync::watch::Sender::new(false),
            leaving: OnceLock::new(),
            head_loss: OnceLock::new(),
            unfreed: Mutex::default(),
            has_unfreed: Notify::new(),
        }
    }

    /// Sends now. The error says what the node did.
    pub fn ask(
        &self,
        launch: LaunchId,
        ask: Ask,
    ) -> impl Future<Output = Result<Answer, String>> + Send + use<> {
        let sender = self.sender.clone();
        self.requests.ask(move |request_id| sender.send(&ToAgent::Ask(request_id, launch, ask)))
    }

    pub fn watch(&self, launch: LaunchId, watcher: impl Fn(NodeEvent) + Send + 'static) {
        self.watchers.lock().insert(launch, Box::new(watcher));
    }

    pub fn unwatch(&self, launch: LaunchId) {
        self.watchers.lock().remove(&launch);
    }

    /// What the node did, if it is lost or leaving.
    pub fn loss(&self) -> Option<String> {
        self.leaving
            .get()
            .map(|cause| format!("got {}", signal_name(cause.signal)))
            .or_else(|| self.requests.closed())
    }

    /// The signal for which the node is leaving.
    pub fn signal(&self) -> Option<i32> {
        self.leaving.get().map(|cause| cause.signal)
    }

    /// What became of the head, if the node is out of reach for that.
    pub fn head_loss(&self) -> Option<String> {
        let signalled = self.leaving.get().filter(|cause| cause.is_of_head);
        signalled
            .map(|cause| format!("the head got {}", signal_name(cause.signal)))
            .or(self.head_loss.get().cloned())
    }

    pub fn free(&self, launch: LaunchId, rank: usize, id: RemoteId) {
        self.unfreed.lock().entry((launch, rank)).or_default().push(id);
        self.has_unfreed.notify_one();
    }

    pub(super) async fn send_frees(&self) -> Infallible {
        loop {
            self.has_unfreed.notified().await;
            let unfreed = std::mem::take(&mut *self.unfreed.lock());
            let mut unconfirmed = 0;
            for ((launch, rank), ids) in unfreed {
                for some in ids.chunks(FREED_AT_ONCE) {
                    if unconfirmed >= FREED_AT_ONCE {
                        self.sender.flush().await;
                        unconfirmed = 0;
                    }
                    self.tell(launch, rank, ToWorker::Free(some.to_vec()));
                    unconfirmed += some.len();
                }
            }
            self.sender.flush().await;
        }
    }

    /// The error for which the GPU at this position must not be used again, if it has had one.
    pub fn gpu_fault(&self, position: usize) -> Option<String> {
        self.gpu_faults.lock().get(&position).cloned()
    }

    pub async fn lost(&self) {
        let _ = self.gone.subscribe().wait_for(|gone| *gone).await;
    }

    /// A further connection to the agent, for `hello`.
    pub async fn open(&self, hello: &Hello) -> Result<Connection, NetError> {
        greet(dial(&self.contact, self.token.as_ref(), self.liveness).await?, hello).await
    }

    pub fn tell(&self, launch: LaunchId, rank: usize, message: ToWorker) {
        self.sender.send(&ToAgent::Forward(launch, rank, message));
    }

    pub fn tell_all(&self, message: ToWorker) {
        self.sender.send(&ToAgent::ForwardToAll(message));
    }

    pub(super) fn note_head_loss(&self, cause: &str) {
        self.head_loss.get_or_init(|| cause.to_owned());
    }

    fn pass_on(&self, launch: LaunchId, event: NodeEvent) {
        if let Some(watcher) = self.watchers.lock().get(&launch) {
            watcher(event);
        }
    }

    /// Returns whether it was not lost before.
    pub(super) fn lose(&self, why: &str) -> bool {
        let is_news = self.requests.close(why.to_owned());
        if is_news {
            self.sender.close();
            self.watchers.lock().drain().for_each(|(_, watcher)| watcher(NodeEvent::Lost(why.to_owned())));
            self.gone.send_replace(true);
        }
        is_news
    }

    pub(super) async fn listen(
        &self,
        mut inbox: link::Inbox<FromAgent>,
        console: &Console,
        preemption: &Preemption,
    ) -> Closed {
        loop {
            match inbox.recv().await {
                Ok(FromAgent::Answer(request_id, answer)) => self.requests.answer(request_id, answer),
                Ok(FromAgent::Ended(launch, ended)) => self.pass_on(launch, NodeEvent::Ended(ended)),
                Ok(FromAgent::Forwarded(launch, rank, message)) => {
                    self.pass_on(launch, NodeEvent::Said(rank, message))
                }
                Ok(FromAgent::Output(output)) => {
                    let sender = self.sender.clone();
                    console.output(output, move |bytes| sender.send(&ToAgent::Shown(bytes)));
                }
                Ok(FromAgent::GpuFaults(faults)) => *self.gpu_faults.lock() = faults,
                Ok(FromAgent::Warning(text)) => console.warn(text),
                Ok(FromAgent::Leaving(cause)) => {
                    self.leaving.get_or_init(|| cause);
                    self.watchers.lock().values().for_each(|watcher| watcher(NodeEvent::Leaving(cause)));
                }
                Ok(FromAgent::Preempted(signal)) => {
                    preemption.note_signal(signal, format_args!("node {}", self.contact.name));
                }
                Err(closed) => return closed,
            }
        }
    }
}

/// Within the machine if the agent is there, so that calls can take the lanes directly.
pub(super) async fn dial(
    contact: &NodeContact,
    token: Option<&Token>,
    limit: Duration,
) -> Result<Connection, NetError> {
    let remote = contact.port.map(|port| SocketAddr::new(contact.ip, port)).zip(token);
    // A name within the machine that is refused is gone for good.
    keep_trying(
        limit,
        || Connection::dial_nearest(&contact.local, remote, limit),
        |failure| failure.may_pass() && remote.is_some(),
    )
    .await
}

pub(super) async fn greet(mut connection: Connection, hello: &Hello) -> Result<Connection, NetError> {
    write_message(&mut connection, hello).await?;
    let welcome = timeout(HANDSHAKE_TIMEOUT, read_message::<Result<(), String>>(&mut connection)).await;
    welcome.map_err(io::Error::from)??.map_err(io::Error::other)?;
    Ok(connection)
}
