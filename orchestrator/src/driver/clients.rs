//! How the rest of the driver reaches the gateway's connections.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures::future::join_all;
use parking_lot::Mutex;
use rankwise_proto::ids::{CallId, ClientId};
use rankwise_proto::messages::call::Owner;
use rankwise_proto::messages::status::WaitView;
use tokio::sync::{mpsc, oneshot};

/// How long a resize waits for a client to send the calls that it is cutting. One that comes later does not run.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(2);

/// A timeout's diagnosis comes within this.
const CANCELLED_WAITS_KEPT: Duration = Duration::from_secs(2);

/// A rank that asks to be connected to.
pub(super) struct Applicant {
    pub rank: Owner,
    /// Tells it why that failed.
    pub refuse: Box<dyn FnOnce(String) + Send>,
}

/// For one connection.
pub(super) enum ClientEvent {
    /// The rank's own call is cancelled.
    Cancelled(CallId),
    /// This group's size changes. The sender is dropped once the client has sent what it had cut for the old one.
    Resizing(String, oneshot::Sender<()>),
    /// Descriptions can be given out again.
    Resumed,
    /// The job has ended.
    Close,
}

#[derive(Default)]
struct Connections {
    by_id: BTreeMap<ClientId, mpsc::UnboundedSender<ClientEvent>>,
    /// By group, and then by rank.
    of_ranks: BTreeMap<String, BTreeMap<usize, ClientId>>,
    is_closed: bool,
}

pub(crate) struct Clients {
    connections: Mutex<Connections>,
    applicants: mpsc::UnboundedSender<Applicant>,
    pauses: AtomicUsize,
    /// What each rank was waiting for when its function was cancelled, and when that was.
    cancelled_waits: Mutex<BTreeMap<(String, usize), (Instant, WaitView)>>,
    /// Until the gateway takes it.
    unserved: Mutex<Option<mpsc::UnboundedReceiver<Applicant>>>,
}

/// While it is held, no client learns a group's size.
pub(super) struct Pause<'a>(&'a Clients);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.pauses.fetch_sub(1, Ordering::SeqCst);
        self.0.tell_all(|| ClientEvent::Resumed);
    }
}

impl Clients {
    pub fn new() -> Self {
        let (applicants, unserved) = mpsc::unbounded_channel();
        Self {
            connections: Mutex::default(),
            applicants,
            pauses: AtomicUsize::new(0),
            cancelled_waits: Mutex::default(),
            unserved: Mutex::new(Some(unserved)),
        }
    }

    pub(super) fn apply(&self, applicant: Applicant) {
        let _ = self.applicants.send(applicant);
    }

    /// Only the first caller gets them.
    pub(super) fn take_applicants(&self) -> Option<mpsc::UnboundedReceiver<Applicant>> {
        self.unserved.lock().take()
    }

    /// `rank` is absent for a program that has attached.
    pub(super) fn add(
        &self,
        id: ClientId,
        rank: Option<(&str, usize)>,
    ) -> mpsc::UnboundedReceiver<ClientEvent> {
        let (events, received) = mpsc::unbounded_channel();
        let mut connections = self.connections.lock();
        if connections.is_closed {
            let _ = events.send(ClientEvent::Close);
        }
        connections.by_id.insert(id, events);
        if let Some((group, rank)) = rank {
            connections.of_ranks.entry(group.to_owned()).or_default().insert(rank, id);
        }
        received
    }

    pub(super) fn remove(&self, id: ClientId) {
        self.connections.lock().by_id.remove(&id);
    }

    fn tell_all(&self, mut event: impl FnMut() -> ClientEvent) {
        for events in self.connections.lock().by_id.values() {
            let _ = events.send(event());
        }
    }

    /// Has the calls cancelled that this rank has made for `call`. It may be called under a group's lock.
    pub(super) fn cancel_children(&self, group: &str, rank: usize, call: CallId) {
        let connections = self.connections.lock();
        let id = connections.of_ranks.get(group).and_then(|ranks| ranks.get(&rank));
        if let Some(events) = id.and_then(|id| connections.by_id.get(id)) {
            let _ = events.send(ClientEvent::Cancelled(call));
        }
    }

    /// Has the clients ask for the group's size again. The futures tell when they have sent what they were cutting.
    pub(super) fn announce_resize(&self, group: &str) -> Vec<oneshot::Receiver<()>> {
        let mut answers = Vec::new();
        self.tell_all(|| {
            let (paused, is_paused) = oneshot::channel();
            answers.push(is_paused);
            ClientEvent::Resizing(group.to_owned(), paused)
        });
        answers
    }

    /// Resolves when no client is cutting a call for the group's present size.
    pub(super) async fn pause(&self, group: &str) -> Pause<'_> {
        self.pauses.fetch_add(1, Ordering::SeqCst);
        let pause = Pause(self);
        let _ = tokio::time::timeout(PAUSE_TIMEOUT, join_all(self.announce_resize(group))).await;
        pause
    }

    pub(super) fn is_paused(&self) -> bool {
        self.pauses.load(Ordering::SeqCst) > 0
    }

    pub(super) fn close(&self) {
        self.connections.lock().is_closed = true;
        self.tell_all(|| ClientEvent::Close);
    }

    pub(super) fn note_cancelled_wait(&self, group: &str, rank: usize, wait: WaitView) {
        self.cancelled_waits.lock().insert((group.to_owned(), rank), (Instant::now(), wait));
    }

    /// A timeout cancels the calls that its ranks were waiting for, before anybody has looked at those.
    pub(super) fn cancelled_waits(&self) -> BTreeMap<(String, usize), WaitView> {
        let mut waits = self.cancelled_waits.lock();
        waits.retain(|_, (when, _)| when.elapsed() < CANCELLED_WAITS_KEPT);
        waits.iter().map(|(rank, (_, wait))| (rank.clone(), wait.clone())).collect()
    }
}
