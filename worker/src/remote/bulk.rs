//! Large arguments and results of calls between workers, in a job on several machines.
//!
//! They are stored as a `Remote`'s value is, and the driver passes on only where they are. On one machine they are in
//! shared memory, which it passes on without a copy.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::{Condvar, Mutex};
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::ids::RemoteId;
use rankwise_proto::messages::call::RemoteRef;
use rankwise_transport::net::{Connection, write_message};
use rankwise_transport::payload::{Encoder, Indirect, Payload};
use tokio::io::AsyncReadExt;

use super::fetch::{Piece, fetch};
use super::handle::{ReleaseGuard, RemoteHandle, Stored, attach_handles, handles_of};

/// Below this many bytes, the way through the driver costs less than a fetch's connection.
pub const BULK_FROM: u64 = 128 << 10;

/// Each item is a payload, in parts that several may share.
struct Payloads {
    items: Vec<Vec<Payload>>,
    _unfetched: Option<UnfetchedResult>,
}

/// How long a rank that ends in order waits for its callers to fetch its results.
const LAST_FETCH_TIMEOUT: Duration = Duration::from_secs(2);

static UNFETCHED_RESULTS: Mutex<usize> = Mutex::new(0);
static RESULT_FREED: Condvar = Condvar::new();

/// Counts among those for as long as it is held.
struct UnfetchedResult;

impl UnfetchedResult {
    fn new() -> Self {
        *UNFETCHED_RESULTS.lock() += 1;
        Self
    }
}

impl Drop for UnfetchedResult {
    fn drop(&mut self) {
        *UNFETCHED_RESULTS.lock() -= 1;
        RESULT_FREED.notify_all();
    }
}

/// Blocks until no caller needs a result of this process's, or for a short while.
pub(crate) fn await_last_fetches() {
    RESULT_FREED.wait_while_for(&mut UNFETCHED_RESULTS.lock(), |count| *count > 0, LAST_FETCH_TIMEOUT);
}

impl Stored for Payloads {
    fn encode(&self, items: Option<Range<usize>>) -> Result<Payload, String> {
        let parts = items.and_then(|items| self.items.get(items.start)).ok_or("it has no such item")?;
        let mut encoder = Encoder::default();
        for part in parts {
            encoder.append(&part.without_handles());
        }
        Ok(encoder.finish())
    }
}

/// Keeps payloads, each given as its parts, and gives one that stands for each.
pub fn keep(payloads: Vec<Vec<Payload>>) -> Vec<Payload> {
    store(payloads, None)
}

fn store(payloads: Vec<Vec<Payload>>, unfetched: Option<UnfetchedResult>) -> Vec<Payload> {
    let handle = RemoteHandle::store(Payloads { items: payloads.clone(), _unfetched: unfetched });
    let stand_in = |(position, parts): (usize, &Vec<Payload>)| {
        let size = parts.iter().map(Payload::size).sum();
        let mut payload = Indirect { id: handle.id(), position, size }.to_payload();
        payload.attach_handle(handle.id(), handle.clone());
        for part in parts {
            payload.share_handles(part);
        }
        payload
    };
    payloads.iter().enumerate().map(stand_in).collect()
}

/// What [`keep`] gives, for a large result.
pub fn keep_if_large(payload: Payload) -> Payload {
    if payload.size() < BULK_FROM {
        payload
    } else {
        store(vec![vec![payload]], Some(UnfetchedResult::new())).swap_remove(0)
    }
}

/// The piece that a payload stands for, if it does.
pub fn piece_of(payload: &Payload) -> Option<Piece> {
    let Indirect { id, position, .. } = Indirect::of(payload)?;
    Some(Piece { handle: payload.handle(id)?.clone().downcast().ok()?, items: Some(position..position + 1) })
}

static PREFETCHED: Mutex<BTreeMap<(RemoteId, usize), Weak<Payload>>> = Mutex::new(BTreeMap::new());

/// Replaces those of `payloads` that stand for others. It can be awaited on any executor.
pub fn resolve(mut payloads: Vec<Payload>) -> BoxFuture<'static, Result<Vec<Payload>, Box<Report>>> {
    let replace = |payload: &mut Payload, mut real: Payload| {
        let stored = Indirect::of(payload).map(|indirect| indirect.id);
        let others = handles_of(payload).filter(|handle| Some(handle.id()) != stored);
        attach_handles(&mut real, others);
        *payload = real;
    };
    Box::pin(async move {
        let (mut missing, mut pieces) = (Vec::new(), Vec::new());
        for payload in &mut payloads {
            let Some(Indirect { id, position, .. }) = Indirect::of(payload) else { continue };
            let prefetched = PREFETCHED.lock().get(&(id, position)).and_then(Weak::upgrade);
            if let Some(real) = prefetched {
                replace(payload, Payload::clone(&real));
                continue;
            }
            let gone = || Report::new(ErrorKind::WorkerLost, "the rank that kept its data for it is gone");
            pieces.push(piece_of(payload).ok_or_else(gone)?);
            missing.push(payload);
        }
        let fetched = fetch(pieces).await.map_err(as_bulk_failure)?;
        missing.into_iter().zip(fetched).for_each(|(payload, real)| replace(payload, real));
        Ok(payloads)
    })
}

/// The user has made no `Remote`, and is not to read of one.
fn as_bulk_failure(mut report: Box<Report>) -> Box<Report> {
    if report.kind == ErrorKind::WorkerLost {
        "was lost before the large value that it had kept for this call was fetched"
            .clone_into(&mut report.message);
    }
    report
}

/// The driver holds the value for as long as it holds the connection.
struct HeldByDriver;

impl ReleaseGuard for HeldByDriver {}

/// Fetches a call's arguments ahead of it, so that it runs on all its ranks even if its caller dies meanwhile.
pub(crate) async fn prefetch(
    mut connection: Connection,
    reference: Box<RemoteRef>,
    position: usize,
) -> io::Result<()> {
    let key = (reference.id, position);
    connection.notice_silence(reference.owner.liveness)?;
    let handle = Arc::new(RemoteHandle::Far(reference, Box::new(HeldByDriver)));
    let fetched = fetch(vec![Piece { handle, items: Some(position..position + 1) }]).await;
    let kept = fetched.map(|mut payloads| Arc::new(payloads.swap_remove(0))).map_err(as_bulk_failure);
    if let Ok(payload) = &kept {
        let mut all = PREFETCHED.lock();
        all.retain(|_, earlier| earlier.strong_count() > 0);
        all.insert(key, Arc::downgrade(payload));
    }
    write_message(&mut connection, &kept.as_ref().map(drop)).await?;
    connection.read_u8().await.map(drop)
}
