//! NCCL's communicators: made on first use, watched while they work, and aborted when a peer will not come.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::buffers::Stream;
use super::library::{Api, Handle, IN_PROGRESS, SUCCESS, Settings, Status, UniqueId};
use crate::comm::fabric::{Channel, Peer};
use crate::comm::signature::Signature;
use crate::comm::team::Session;
use crate::error::{Error, ErrorKind, error};
use crate::ids::ObjectId;

const ASK_EVERY: Duration = Duration::from_millis(50);

/// Dropping it aborts whatever it still has running.
struct Communicator {
    api: &'static Api,
    handle: Handle,
    id: UniqueId,
}

// SAFETY: NCCL allows any thread to use a communicator, one at a time, and a user takes it out of the pool.
unsafe impl Send for Communicator {}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the handle is live, and is never used again.
            unsafe { (self.api.abort)(self.handle) };
        }
    }
}

/// Calls share a communicator for each set of members. An object's own context has others, for its own thread.
type Key = (Vec<Peer>, Option<ObjectId>);

static POOL: Mutex<BTreeMap<Key, Communicator>> = Mutex::new(BTreeMap::new());

fn failed(session: &Session<'_>, cause: &str) -> Error {
    let deed = format!("failed in NCCL: {cause}");
    match session.fabric {
        Some(fabric) => fabric.blame(session.sequence, session.member(session.team.position).peer, &deed),
        None => error(ErrorKind::Collective, deed),
    }
}

fn check_peers(session: &Session<'_>) -> Result<(), Error> {
    let Some(fabric) = session.fabric else { return Ok(()) };
    session
        .others()
        .try_for_each(|at| fabric.check(&session.awaited(at, Channel::Collective(session.team.line))))
}

impl Communicator {
    /// Waits until `status` has come to an end and the stream is idle, unless a peer is gone.
    fn finish(&self, session: &Session<'_>, mut status: Status, stream: &impl Stream) -> Result<(), Error> {
        let (since, mut asked) = (Instant::now(), Instant::now());
        loop {
            if status != SUCCESS && status != IN_PROGRESS {
                // NCCL notices a peer's death before we do, and that peer is the one to blame.
                for _ in 0..4 {
                    check_peers(session)?;
                    std::thread::sleep(ASK_EVERY);
                }
                return Err(failed(session, &self.api.describe(status)));
            }
            // Work is on the stream only once NCCL no longer says "in progress".
            let is_done = status == SUCCESS && stream.is_idle().map_err(|cause| failed(session, &cause))?;
            // SAFETY: the handle is live.
            let asking = unsafe { (self.api.state)(self.handle, &raw mut status) };
            status = if asking == SUCCESS { status } else { asking };
            if is_done && status == SUCCESS {
                return Ok(());
            }
            if asked.elapsed() >= ASK_EVERY {
                asked = Instant::now();
                check_peers(session)?;
            }
            if since.elapsed() < Duration::from_millis(2) {
                std::thread::yield_now()
            } else {
                std::thread::sleep(Duration::from_micros(50))
            }
        }
    }

    fn create(api: &'static Api, session: &Session<'_>, stream: &impl Stream) -> Result<Self, Error> {
        let (mut id, position) = (UniqueId([0; 128]), session.team.position);
        // SAFETY: it only writes the id.
        let status = if position == 0 { unsafe { (api.unique_id)(&raw mut id) } } else { SUCCESS };
        if status != SUCCESS {
            return Err(failed(session, &api.describe(status)));
        }
        let shares = session.exchange(|_| &id.0)?;
        if position != 0 {
            crate::comm::algorithms::copy_in(&mut id.0, &shares[0])?;
        }
        let mut made = Self { api, handle: std::ptr::null_mut(), id };
        // SAFETY: every member calls it with the same id and size, and a rank of its own.
        let status = unsafe {
            (api.init)(
                &raw mut made.handle,
                session.size() as c_int,
                id,
                position as c_int,
                &mut Settings::non_blocking(),
            )
        };
        made.finish(session, status, stream).map(|()| made)
    }
}

/// Runs one NCCL operation to its end on all members, or fails on all.
///
/// The ranks first compare signatures on the CPU, so a mismatch never reaches NCCL, where it would hang. They meet
/// again afterwards: an aborted operation leaves its stream idle as if it had succeeded, and a rank that moved on
/// or exited early could strand a peer.
pub(super) fn run(
    api: &'static Api,
    session: &Session<'_>,
    signature: Signature,
    stream: &impl Stream,
    enqueue: impl FnOnce(Handle, *mut std::ffi::c_void) -> Status,
) -> Result<(), Error> {
    let key = ((0..session.size()).map(|at| session.member(at).peer).collect(), session.context.own_object());
    let kept = POOL.lock().remove(&key);
    // Ranks reuse a communicator only if all have the same one.
    let id = kept.as_ref().map_or(Vec::new(), |kept| kept.id.0.to_vec());
    let shares = session.agree(Signature { on_device: true, ..signature }, |_| &id)?;
    let handle = stream.enter().map_err(|cause| failed(session, &cause))?;
    let communicator = match kept.filter(|_| session.others().all(|at| shares[at].bytes() == id)) {
        Some(kept) => kept,
        None => Communicator::create(api, session, stream)?,
    };
    communicator.finish(session, enqueue(communicator.handle, handle), stream)?;
    session.exchange(|_| &[])?;
    let mut pool = POOL.lock();
    // One whose other group has since restarted holds device memory for nothing.
    pool.retain(|(members, _), _| {
        session.fabric.is_none_or(|fabric| {
            members.iter().all(|&peer| fabric.listing(peer).is_some()) || members.len() == 1
        })
    });
    pool.insert(key, communicator);
    Ok(())
}
