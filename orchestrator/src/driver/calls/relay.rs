//! The driver's end of the stream to one agent, which the launches of a group on that node share, and those behind it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rankwise_proto::ids::{LaunchId, NodeId};
use rankwise_proto::messages::relay::{Attachment, Down, Up};
use rankwise_transport::lane::FrameStream;
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::Task;
use tokio::sync::oneshot;

/// Why calls no longer reach a launch.
#[derive(Clone)]
pub(crate) enum RelayEnd {
    /// The driver's own stream has ended.
    Own(Arc<io::Error>),
    /// The one from the node that forwards has.
    Forwarded(String),
    /// Its agent cannot take in what this rank has sent.
    Damaged(usize, String),
}

struct Listener {
    /// Absent for a launch of the relay's own node.
    node: Option<NodeId>,
    /// Gets the agent's refusal, if it has one.
    on_attached: Option<oneshot::Sender<Option<String>>>,
    on_end: Box<dyn FnOnce(RelayEnd) + Send>,
}

#[derive(Default)]
struct Launches {
    listeners: HashMap<LaunchId, Listener>,
    /// The nodes that its agent has failed to forward to.
    unreachable: HashSet<NodeId>,
    has_ended: bool,
}

pub(crate) struct Relay {
    pub(super) stream: FrameStream<Up>,
    launches: Mutex<Launches>,
    /// It serves the stream, and ends with the last launch.
    pub(super) task: OnceLock<Task>,
}

/// A launch's hold on a relay. Dropping it closes the launch's lanes.
pub(crate) struct Attached {
    pub(super) relay: Arc<Relay>,
    launch: LaunchId,
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.relay.launches.lock().listeners.remove(&self.launch);
        self.relay.stream.send(&Down::Detach(self.launch), &Payload::default());
    }
}

impl Relay {
    pub(super) fn new(stream: FrameStream<Up>) -> Arc<Self> {
        Arc::new(Self { stream, launches: Mutex::default(), task: OnceLock::new() })
    }

    /// Whether it is worth a try for a launch on that node.
    pub fn reaches(&self, node: NodeId) -> bool {
        let launches = self.launches.lock();
        !launches.has_ended && !launches.unreachable.contains(&node)
    }

    /// `on_end` may be called under the group's lock. The error says why calls cannot reach the launch.
    pub async fn attach(
        self: Arc<Self>,
        attachment: Attachment,
        on_end: impl FnOnce(RelayEnd) + Send + 'static,
    ) -> Result<Arc<Attached>, String> {
        let (on_attached, answer) = oneshot::channel();
        let (launch, node) = (attachment.launch, attachment.elsewhere.map(|(node, _)| node));
        let listener = Listener { node, on_attached: Some(on_attached), on_end: Box::new(on_end) };
        if let Launches { listeners, has_ended: false, .. } = &mut *self.launches.lock() {
            listeners.insert(launch, listener);
        } else {
            drop(listener);
        }
        self.stream.send(&Down::Attach(attachment), &Payload::default());
        let attached = Arc::new(Attached { relay: self, launch });
        answer
            .await
            .unwrap_or_else(|_| Some("the stream of calls has ended".to_owned()))
            .map_or(Ok(attached), Err)
    }

    pub(super) fn on_attached(&self, launch: LaunchId, refusal: Option<String>) {
        let waiting = self.launches.lock().listeners.get_mut(&launch).and_then(|one| one.on_attached.take());
        if let Some(waiting) = waiting {
            let _ = waiting.send(refusal);
        }
    }

    pub(super) fn on_forwarding_ended(&self, node: NodeId, cause: String) {
        self.launches.lock().unreachable.insert(node);
        self.tell(&RelayEnd::Forwarded(cause), |_, listener| listener.node == Some(node));
    }

    pub(super) fn on_damaged(&self, launch: LaunchId, rank: usize, cause: String) {
        self.tell(&RelayEnd::Damaged(rank, cause), |other, _| other == launch);
    }

    pub(super) fn on_end(&self, cause: io::Error) {
        self.launches.lock().has_ended = true;
        self.tell(&RelayEnd::Own(Arc::new(cause)), |_, _| true);
    }

    fn tell(&self, end: &RelayEnd, is_hit: impl Fn(LaunchId, &Listener) -> bool) {
        let hit = Vec::from_iter(
            self.launches.lock().listeners.extract_if(|launch, listener| is_hit(*launch, listener)),
        );
        for (_, Listener { on_attached, on_end, .. }) in hit {
            match (on_attached, end) {
                (Some(waiting), RelayEnd::Own(cause)) => _ = waiting.send(Some(cause.to_string())),
                (Some(waiting), RelayEnd::Forwarded(cause) | RelayEnd::Damaged(_, cause)) => {
                    _ = waiting.send(Some(cause.clone()))
                }
                (None, _) => on_end(end.clone()),
            }
        }
    }
}
