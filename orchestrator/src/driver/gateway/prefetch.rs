//! Has the ranks of a call fetch its large arguments before it is submitted.
//!
//! They stay with the caller, and if that died between two ranks' fetches, the call would run on only some.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::messages::call::RemoteRef;
use rankwise_proto::messages::directory::{Found, Listing};
use rankwise_proto::messages::peer::Greeting;
use rankwise_transport::limits::{Shortage, explained};
use rankwise_transport::net::{Connection, NetError, read_message, write_message};
use rankwise_transport::payload::Payload;
use rankwise_worker::lost_nodes;
use rankwise_worker::remote::{ReleaseGuard, RemoteHandle, bulk};

use crate::driver::sent_call::Callee;

/// Each rank keeps what it has fetched for as long as its connection is held.
struct Kept {
    stored: Arc<RemoteHandle>,
    _connections: Vec<Option<Connection>>,
}

impl ReleaseGuard for Kept {
    fn is_orphaned(&self) -> bool {
        matches!(&*self.stored, RemoteHandle::Far(_, guard) if guard.is_orphaned())
    }
}

/// It begins when it is first polled.
pub(super) struct Prefetching {
    /// Gives the handle that is to replace the payloads' own. The ranks' copies last until the last of them has
    /// released it.
    pub handle: BoxFuture<'static, Result<Arc<RemoteHandle>, Box<Report>>>,
    pub unfinished_ranks: Arc<Mutex<BTreeSet<usize>>>,
}

/// `payloads` are one for each taker, or one for all. `None` if there is nothing to do.
pub(super) fn prefetch(callee: &Callee, payloads: &[Payload], on_rank: Option<usize>) -> Option<Prefetching> {
    let stored = bulk::piece_of(payloads.first()?)?.handle;
    let RemoteHandle::Far(reference, _) = &*stored else { return None };
    let plan = callee.plan(on_rank).ok()?;
    let each = Vec::from_iter(payloads.iter().cycle().take(plan.division().takers()).map(bulk::piece_of));
    let call = plan.submission(callee.spawn.object, &each, 0, None);
    let group = callee.group();
    // A call that any replica may take changes no state that the others must share.
    if call.parts.len() == 1 || call.scheduling.any.is_some() {
        return None;
    }
    let ranks = Vec::from_iter(call.parts.iter().map(|part| part.rank));
    let Found::Running(directory) = group.services.directories.find(group.spec.name(), None, &ranks) else {
        return None;
    };
    let (mut fetches, unfinished_ranks) = (Vec::new(), Arc::<Mutex<BTreeSet<usize>>>::default());
    for part in call.parts {
        let (rank, unfinished) = (part.rank, unfinished_ranks.clone());
        let fetch =
            on_one_rank(directory.ranks.get(&rank)?.clone(), reference.clone(), part.payload?.items?.start);
        fetches.push(async move {
            unfinished.lock().insert(rank);
            let fetched = fetch.await;
            unfinished.lock().remove(&rank);
            fetched
        });
    }
    let reference = reference.clone();
    let handle = Box::pin(async move {
        let kept = Kept { stored, _connections: try_join_all(fetches).await? };
        Ok(Arc::new(RemoteHandle::Far(reference, Box::new(kept))))
    });
    Some(Prefetching { handle, unfinished_ranks })
}

/// A rank that cannot be reached is being lost, and its group decides what becomes of the call.
async fn on_one_rank(
    rank: Listing,
    reference: Box<RemoteRef>,
    position: usize,
) -> Result<Option<Connection>, Box<Report>> {
    let (token, liveness) = (reference.owner.token.clone(), reference.owner.liveness);
    let ask = async {
        let mut connection = Connection::dial_peer(&rank.address, rank.ip, &token, liveness).await?;
        connection.notice_silence(liveness)?;
        write_message(&mut connection, &Greeting::Prefetch(reference, position)).await?;
        let fetched: Result<(), Box<Report>> = read_message(&mut connection).await?;
        Ok::<_, NetError>(fetched.map(|()| Some(connection)))
    };
    tokio::select! {
        _ = lost_nodes::until_lost(rank.node_id) => Ok(None),
        asked = ask => match asked {
            Err(NetError::Io(cause)) if Shortage::of(&cause).is_some() => {
                let problem = format!("this call did not run, because the driver is {}", explained(&cause));
                Err(Box::new(Report::new(ErrorKind::Network, problem)))
            }
            asked => asked.unwrap_or(Ok(None)),
        },
    }
}
