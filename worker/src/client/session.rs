//! One connection to a gateway, which all threads of the process share.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::{CallNumber, ClientCall, ClientId, RemoteId};
use rankwise_proto::messages::call::{Export, RemoteRef};
use rankwise_proto::messages::gateway::{Description, FromGateway, HandleId, Submit, ToGateway};
use rankwise_proto::messages::worker::CallWait;
use rankwise_transport::lane::{Channel, Frame, SpinPolicy, Wakeups};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::Task;
use tokio::sync::mpsc;

use super::inbox::{Inbox, Slot};
use crate::invocation::WorkerLane;
use crate::peers::Fabric;
use crate::remote::{ReleaseGuard, RemoteHandle, attach_handles, handles_of};

type Link = Channel<FromGateway, ToGateway>;

/// Who is connected.
pub(super) enum Client {
    Rank {
        id: ClientId,
        fabric: Arc<Fabric>,
        lane: Arc<WorkerLane>,
    },
    /// With where its references are given up. A guard cannot send that itself, since it may be dropped under the lock.
    Program(mpsc::UnboundedSender<RemoteId>),
}

struct ProgramRef(RemoteId, mpsc::UnboundedSender<RemoteId>);

impl ReleaseGuard for ProgramRef {}

impl Drop for ProgramRef {
    fn drop(&mut self) {
        let _ = self.1.send(self.0);
    }
}

impl Client {
    fn keeps_bulk(&self) -> bool {
        matches!(self, Self::Rank { fabric, .. } if fabric.identity().listen.is_some())
    }

    fn borrow(&self, reference: RemoteRef) -> Arc<RemoteHandle> {
        match self {
            Self::Rank { lane, .. } => lane.borrow(reference),
            Self::Program(releases) => {
                let guard = ProgramRef(reference.id, releases.clone());
                Arc::new(RemoteHandle::Far(Box::new(reference), Box::new(guard)))
            }
        }
    }

    fn export(&self, handle: &Arc<RemoteHandle>) -> Result<Export, Box<Report>> {
        match (self, &**handle) {
            (Self::Rank { fabric, .. }, _) => Ok(handle.export(fabric.address())),
            (Self::Program(_), RemoteHandle::Far(..)) => Ok(Export::Lent(handle.id())),
            (Self::Program(_), RemoteHandle::Own(..)) => {
                let problem = "a `Remote` that was made in this program cannot be sent; pass the value";
                Err(Box::new(Report::new(ErrorKind::Argument, problem)))
            }
        }
    }

    fn disconnected(&self, cause: &io::Error) -> Report {
        match self {
            Self::Rank { .. } => Report::new(
                ErrorKind::Network,
                format!("the connection to the driver broke off ({cause}), and the call may have run"),
            ),
            Self::Program(_) => Report::new(
                ErrorKind::Stopped,
                "the job has ended, or the connection to it has broken off; attach again when it runs",
            ),
        }
    }
}

pub(super) struct State {
    /// Or why it has ended.
    link: Result<Link, Box<Report>>,
    pub inbox: Inbox,
    pub spin_policy: SpinPolicy,
    last_number: u64,
    /// How many calls are being cut, and have yet to be sent.
    cutting: usize,
}

impl State {
    pub fn link(&mut self) -> Option<&mut Link> {
        self.link.as_mut().ok()
    }

    pub fn send(&mut self, message: ToGateway) {
        if let Ok(link) = &mut self.link {
            link.send(message, Payload::default());
        }
    }

    fn close(&mut self, cause: Report) {
        if self.link.is_ok() {
            self.inbox.fail_all(&cause);
            self.link = Err(Box::new(cause));
        }
    }

    /// Takes in all that has come.
    pub fn receive(&mut self, client: &Client) {
        while let Ok(link) = &mut self.link {
            match link.receive() {
                Ok(Some(Frame { mut header, mut payload })) => {
                    if let FromGateway::Call(.., references) = &mut header {
                        attach_handles(&mut payload, references.drain(..).map(|one| client.borrow(one)));
                    }
                    self.inbox.take_in(header, payload);
                }
                Ok(None) => return,
                Err(cause) => self.close(client.disconnected(&cause)),
            }
        }
    }

    /// Answers what can be answered, and asks for the wake-ups that are needed.
    fn settle(&mut self, client: &Client) {
        loop {
            while self.cutting == 0 && self.inbox.pauses_owed > 0 {
                self.inbox.pauses_owed -= 1;
                self.send(ToGateway::Paused);
            }
            // Bulk results must be fetched although nobody waits for them yet.
            let wants_frames =
                self.inbox.sleepers > 0 || (client.keeps_bulk() && !self.inbox.calls.is_empty());
            if self.link.as_ref().map_or(true, |link| link.listen(wants_frames)) {
                return;
            }
            self.receive(client);
        }
    }
}

pub struct Session {
    pub(super) client: Client,
    state: Mutex<State>,
    described: Condvar,
    _tasks: Vec<Task>,
}

/// A call is being cut for a description's sizes, and no resize takes effect until it is sent or this is dropped.
pub struct Cutting<'a> {
    session: &'a Session,
    pub description: Arc<Description>,
}

impl Drop for Cutting<'_> {
    fn drop(&mut self) {
        self.session.turn(|state| state.cutting -= 1);
    }
}

impl Session {
    /// Call it on the data runtime. `further_task` runs for as long as the session is held.
    fn start<F: Future<Output = ()> + Send + 'static>(
        client: Client,
        (link, wakeups): (Link, Wakeups),
        further_task: impl FnOnce(Weak<Self>) -> F,
    ) -> Arc<Self> {
        let state = State {
            link: Ok(link),
            inbox: Inbox::default(),
            spin_policy: SpinPolicy::default(),
            last_number: 0,
            cutting: 0,
        };
        Arc::new_cyclic(|session| Self {
            client,
            state: Mutex::new(state),
            described: Condvar::new(),
            _tasks: vec![
                Task::spawn(answer_wakeups(session.clone(), wakeups)),
                Task::spawn(further_task(session.clone())),
            ],
        })
    }

    pub(super) fn of_rank(client: Client, channel: (Link, Wakeups)) -> Arc<Self> {
        Self::start(client, channel, |_| async {})
    }

    /// For a program that has attached. It ends when the driver is silent for `liveness`. Call it on the data runtime.
    pub fn of_program(channel: (Link, Wakeups), liveness: Duration) -> Arc<Self> {
        let (releases, released) = mpsc::unbounded_channel();
        Self::start(Client::Program(releases), channel, |session| async move {
            tokio::join!(send_releases(session.clone(), released), watch_heartbeats(session, liveness));
        })
    }

    /// `work` under the lock, and then all that it has caused.
    pub(super) fn turn<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = work(&mut state);
        self.finish_turn(&mut state);
        result
    }

    /// Returns whether the lock was let go meanwhile.
    fn finish_turn(&self, state: &mut MutexGuard<'_, State>) -> bool {
        state.settle(&self.client);
        let after_unlock = &mut state.inbox.after_unlock;
        if std::mem::take(&mut after_unlock.has_descriptions) {
            self.described.notify_all();
        }
        if after_unlock.wakers.is_empty() && after_unlock.handles.is_empty() {
            return false;
        }
        let after_unlock = std::mem::take(after_unlock);
        MutexGuard::unlocked(state, || {
            after_unlock.wakers.into_iter().for_each(std::task::Waker::wake);
            drop(after_unlock.handles);
        });
        true
    }

    pub fn is_open(&self) -> bool {
        self.state.lock().link.is_ok()
    }

    /// Whether large arguments are to stay here, until the ranks fetch them.
    pub fn keeps_bulk(&self) -> bool {
        self.client.keeps_bulk()
    }

    pub(super) fn close(&self, cause: Report) {
        self.turn(|state| state.close(cause));
    }

    /// Whether [`Self::begin_cutting`] would not have to ask.
    pub fn knows(&self, handle: &HandleId) -> bool {
        self.state.lock().inbox.spawns.get(&handle.object).is_some_and(|known| known.is_fresh)
    }

    /// Blocks while the driver is asked: the first time, and after a resize if the description `needs_sizes`.
    ///
    /// # Errors
    /// When the spawn has been stopped, or the connection has ended.
    pub fn begin_cutting(
        &self,
        handle: &HandleId,
        needs_sizes: impl Fn(&Description) -> bool,
    ) -> Result<Cutting<'_>, Box<Report>> {
        let mut state = self.state.lock();
        loop {
            state.link.as_ref().map_err(Box::clone)?;
            let known = state.inbox.spawns.entry(handle.object).or_default();
            match &known.answer {
                Some(Err(report)) => return Err(report.clone()),
                Some(Ok(description)) if known.is_fresh || !needs_sizes(description) => {
                    let description = description.clone();
                    state.cutting += 1;
                    return Ok(Cutting { session: self, description });
                }
                _ if known.is_asked_for => {}
                _ => {
                    known.is_asked_for = true;
                    state.send(ToGateway::Describe(Box::new(handle.clone())));
                }
            }
            state.inbox.sleepers += 1;
            let has_unlocked = self.finish_turn(&mut state);
            if !has_unlocked && state.link.is_ok() && state.inbox.spawns[&handle.object].is_asked_for {
                self.described.wait(&mut state);
            }
            state.inbox.sleepers -= 1;
        }
    }

    /// Gives the call its number and its references, and sends it.
    pub(super) fn submit(&self, call: Submit, arguments: Payload) -> Result<CallNumber, Box<Report>> {
        let handles = Vec::from_iter(handles_of(&arguments));
        self.turn(|state| {
            let link = state.link.as_mut().map_err(|cause| cause.clone())?;
            let exports =
                handles.iter().map(|handle| self.client.export(handle)).collect::<Result<_, _>>()?;
            state.last_number += 1;
            let number = CallNumber(state.last_number);
            link.send(ToGateway::Submit(Submit { number, exports, ..call }), arguments);
            state.inbox.calls.insert(number, Slot::default());
            if !handles.is_empty() {
                state.inbox.exported.insert(number, handles.clone());
            }
            Ok(number)
        })
    }

    pub(super) fn call_waits(&self) -> Vec<CallWait> {
        let Client::Rank { id, .. } = self.client else { return Vec::new() };
        let wait = |(&number, slot): (&CallNumber, &Slot)| {
            let wait = slot.wait?;
            Some(CallWait {
                waiter: wait.waiter.call,
                awaited: ClientCall(id, number),
                blocks_rank: wait.waiter.blocks_rank,
                length: wait.since.elapsed(),
                confirmed_length: wait.confirmed_length(),
            })
        };
        self.turn(|state| {
            state.inbox.wake_waiters();
            state.inbox.calls.iter().filter_map(wait).collect()
        })
    }
}

async fn answer_wakeups(session: Weak<Session>, wakeups: Wakeups) {
    loop {
        let is_open = wakeups.next().await;
        let Some(session) = session.upgrade() else { return };
        session.turn(|state| {
            state.receive(&session.client);
            if !is_open {
                state.close(session.client.disconnected(&io::ErrorKind::UnexpectedEof.into()));
            }
        });
        if !session.is_open() {
            return;
        }
    }
}

async fn send_releases(session: Weak<Session>, mut released: mpsc::UnboundedReceiver<RemoteId>) {
    while let Some(id) = released.recv().await
        && let Some(session) = session.upgrade()
    {
        session.turn(|state| state.send(ToGateway::Released(id)));
    }
}

/// It counts looks and not time, so a program that was suspended itself does not blame the driver.
async fn watch_heartbeats(session: Weak<Session>, liveness: Duration) {
    const LOOKS: u32 = 4;
    let mut silent_looks = 0;
    while silent_looks < LOOKS {
        tokio::time::sleep(liveness / LOOKS).await;
        let Some(session) = session.upgrade() else { return };
        let has_heard = session.turn(|state| {
            state.receive(&session.client);
            state.link().is_some_and(|link| link.take_heard())
        });
        silent_looks = if has_heard { 0 } else { silent_looks + 1 };
    }
    if let Some(session) = session.upgrade() {
        let silence = humantime::format_duration(liveness);
        let problem =
            format!("the job's driver has not answered for {silence}; it may be suspended or cut off");
        session.close(Report::new(ErrorKind::Network, problem).note("attach again when it is back"));
    }
}
