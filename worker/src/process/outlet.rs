//! The worker's end of its lane. Only the main thread reads it, and any thread may write.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::background::DATA;
use crate::codec::Payload;
use crate::lane::{Bell, Frame, Lane, LaneMemory, Patience};
use crate::protocol::{News, Reply, Request};
use crate::remote::{Claim, Hold, Keeper, RemoteId};

pub(crate) struct Outlet {
    lane: Mutex<Lane>,
    pub memory: Arc<LaneMemory>,
    bell: Bell,
    is_closed: AtomicBool,
    rang: Notify,
}

/// On the lane, so that it follows every reply in which the reference went back.
struct Loan(RemoteId, Arc<Outlet>);

impl Keeper for Loan {}

impl Drop for Loan {
    fn drop(&mut self) {
        self.1.send(News::Released(self.0), &Payload::default());
        // The caller may not be listening, since it expects nothing.
        self.1.bell.ring();
    }
}

impl Outlet {
    pub fn new(lane: Lane) -> Arc<Self> {
        let (memory, bell) = (lane.memory().clone(), lane.bell().clone());
        Arc::new(Self {
            lane: Mutex::new(lane),
            memory,
            bell,
            is_closed: AtomicBool::new(false),
            rang: Notify::new(),
        })
    }

    /// No further call begins.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        self.bell.close();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    pub fn send(&self, news: News, payload: &Payload) {
        let reply = Reply { news, exports: payload.holds().map(Hold::export).collect() };
        // Every reply can be encoded.
        let _ = self.lane.lock().send(&reply, payload);
    }

    /// Whether all that was sent is in the ring. If not, the doorbell rings when more can be.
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
        let hold = |claim: Claim| {
            let loan = Loan(claim.id, self.clone());
            Arc::new(Hold::Far(Box::new(claim), Box::new(loan)))
        };
        frame.payload.hold(frame.header.claims.drain(..).map(hold));
        Ok(Some(frame))
    }

    /// The next request, if it is there. If not, the doorbell rings for it.
    pub fn try_next(self: &Arc<Self>) -> io::Result<Option<Frame<Request>>> {
        loop {
            match self.receive()? {
                None if !self.lane.lock().await_bytes() => {}
                received => return Ok(received),
            }
        }
    }

    /// Blocks until the last reply is out and the next request is there. `None` once the lane is closed.
    pub fn next(self: &Arc<Self>, patience: &mut Patience) -> io::Result<Option<Frame<Request>>> {
        let mut may_poll = true;
        while !self.is_closed() {
            if self.flush() {
                let mut request = self.receive()?;
                if request.is_none()
                    && std::mem::take(&mut may_poll)
                    && let Some(mut spell) = patience.begin(Instant::now())
                {
                    while request.is_none() && spell.pause() {
                        request = self.receive()?;
                    }
                    patience.end(spell, request.is_some());
                }
                if let Some(request) = request.map_or_else(|| self.try_next(), |request| Ok(Some(request)))? {
                    return Ok(Some(request));
                }
            }
            if !self.bell.sleep() {
                break;
            }
        }
        Ok(None)
    }

    /// Runs `work`, and answers the doorbell meanwhile. Poll it on the main thread, which otherwise sleeps on it.
    pub async fn attend<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        // Not the user's runtime, whose one thread a task may be keeping busy.
        let data = DATA.handle()?;
        let doorbell = {
            let _entered = data.enter();
            self.bell.listen()?
        };
        let answer = async {
            while doorbell.rang().await {
                self.flush();
                self.rang.notify_waiters();
            }
            self.close();
            self.rang.notify_waiters();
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
            // The doorbell is answered on this same thread, so no ring falls between the look and the wait.
            self.rang.notified().await;
        }
        None
    }
}
