//! The worker's end of its lane. Only the main thread reads it, and any thread may write.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use rankwise_proto::ids::RemoteId;
use rankwise_proto::messages::call::{RemoteRef, Reply, ReplyKind, Request};
use rankwise_transport::lane::{Frame, Lane, LaneMemory, Notifier, SpinPolicy};
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::DATA;
use tokio::sync::Notify;

use crate::peers::Fabric;
use crate::remote::{ReleaseGuard, RemoteHandle, attach_handles, handles_of};

pub(crate) struct WorkerLane {
    lane: Mutex<Lane>,
    pub memory: Arc<LaneMemory>,
    notifier: Notifier,
    fabric: Arc<Fabric>,
    is_closed: AtomicBool,
    notified: Notify,
}

/// On the lane, so that it follows every reply in which the reference went back.
struct WorkerRef(RemoteId, Arc<WorkerLane>);

impl ReleaseGuard for WorkerRef {}

impl Drop for WorkerRef {
    fn drop(&mut self) {
        self.1.send(ReplyKind::Released(self.0), &Payload::default());
        // The caller may not be listening, since it expects nothing.
        self.1.notifier.notify();
    }
}

impl WorkerLane {
    pub fn new(lane: Lane, fabric: Arc<Fabric>) -> Arc<Self> {
        let memory = lane.memory().clone();
        let notifier = lane.notifier().clone();
        Arc::new(Self {
            lane: Mutex::new(lane),
            memory,
            notifier,
            fabric,
            is_closed: AtomicBool::new(false),
            notified: Notify::new(),
        })
    }

    /// No further call begins.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.notifier.close();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    pub fn send(&self, kind: ReplyKind, payload: &Payload) {
        let exports = handles_of(payload).map(|handle| handle.export(self.fabric.address())).collect();
        let reply = Reply { kind, exports };
        // Every reply can be encoded.
        let _ = self.lane.lock().send(&reply, payload);
    }

    /// Whether all that was sent is in the ring. If not, the notifier fires when more can be.
    pub fn flush(&self) -> bool {
        let mut lane = self.lane.lock();
        while !lane.flush() {
            if lane.await_room() {
                return false;
            }
        }
        true
    }

    fn receive(self: &Arc<Self>) -> io::Result<Option<Frame<Request>>> {
        let Some(mut frame) = self.lane.lock().receive::<Request>()? else { return Ok(None) };
        attach_handles(
            &mut frame.payload,
            frame.header.references.drain(..).map(|reference| self.borrow(reference)),
        );
        Ok(Some(frame))
    }

    /// For a reference that the driver has lent to this rank, here or through its gateway.
    pub fn borrow(self: &Arc<Self>, reference: RemoteRef) -> Arc<RemoteHandle> {
        let guard = WorkerRef(reference.id, self.clone());
        Arc::new(RemoteHandle::Far(Box::new(reference), Box::new(guard)))
    }

    /// The next request, if it is there. If not, the notifier fires for it.
    pub fn try_next(self: &Arc<Self>) -> io::Result<Option<Frame<Request>>> {
        loop {
            match self.receive()? {
                None if !self.lane.lock().await_bytes() => {}
                received => return Ok(received),
            }
        }
    }

    /// Blocks until the last reply is out and the next request is there. `None` once the lane is closed.
    pub fn next(self: &Arc<Self>, spin_policy: &mut SpinPolicy) -> io::Result<Option<Frame<Request>>> {
        let mut may_poll = true;
        while !self.is_closed() {
            if self.flush() {
                let mut request = self.receive()?;
                if request.is_none()
                    && std::mem::take(&mut may_poll)
                    && let Some(mut spin) = spin_policy.begin(Instant::now())
                {
                    while request.is_none() && spin.pause() {
                        request = self.receive()?;
                    }
                    spin_policy.end(spin, request.is_some());
                }
                if let Some(request) = request.map_or_else(|| self.try_next(), |request| Ok(Some(request)))? {
                    return Ok(Some(request));
                }
            }
            if !self.notifier.sleep() {
                break;
            }
        }
        Ok(None)
    }

    /// Runs `work`, and takes notifications meanwhile. Poll it on the main thread, which otherwise sleeps on it.
    pub async fn attend<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        // Not the user's runtime, whose one thread a task may be keeping busy.
        let data = DATA.handle()?;
        let notifier = {
            let _entered = data.enter();
            self.notifier.listen()?
        };
        let answer = async {
            while notifier.notified().await {
                self.flush();
                self.notified.notify_waiters();
            }
            self.close();
            self.notified.notify_waiters();
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = answer => Err(io::ErrorKind::BrokenPipe.into()),
            outcome = work => Ok(outcome),
        }
    }

    /// Within [`Self::attend`], waits until `look` finds something. `None` once the lane is closed.
    pub async fn until<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        while !self.is_closed() {
            if let Some(found) = look() {
                return Some(found);
            }
            // Notifications are taken on this same thread, so none falls between the look and the wait.
            self.notified.notified().await;
        }
        None
    }
}
