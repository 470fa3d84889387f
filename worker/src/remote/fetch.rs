//! Gets stored values straight from their owners, over one connection to each.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use futures::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use rankwise_proto::error::{ErrorKind, Report};
use rankwise_proto::messages::call::Owner;
use rankwise_proto::messages::peer::WantedItems;
use rankwise_transport::lane::Frame;
use rankwise_transport::net::NetError;
use rankwise_transport::payload::Payload;
use rankwise_transport::runtime::DATA;
use tokio::sync::Semaphore;

use super::connection::OwnerConnection;
use super::handle::RemoteHandle;
use super::serve::{FetchReply, answer};
use crate::lost_nodes;

/// How many fetches this process has open to one owner. Further ones wait.
const FETCHES_PER_OWNER: usize = 4;

/// Some items of one stored value, or all of one that has no items.
#[derive(Clone, Debug)]
pub struct Piece {
    pub handle: Arc<RemoteHandle>,
    pub items: Option<Range<usize>>,
}

fn permits_for(owner: &Owner) -> Arc<Semaphore> {
    static PERMITS: Mutex<BTreeMap<String, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());
    let mut all = PERMITS.lock();
    if let Some(permits) = all.get(&owner.address.local.0).and_then(Weak::upgrade) {
        return permits;
    }
    all.retain(|_, permits| permits.strong_count() > 0);
    let permits = Arc::new(Semaphore::new(FETCHES_PER_OWNER));
    all.insert(owner.address.local.0.clone(), Arc::downgrade(&permits));
    permits
}

/// A connection that breaks is made again. That goes on where it was, or else shows whether the owner is gone.
async fn ask(owner: &Owner, wanted: &[WantedItems]) -> Result<Vec<FetchReply>, NetError> {
    let permits = permits_for(owner);
    let _permit = permits.acquire().await;
    let mut replies = Vec::with_capacity(wanted.len());
    if let Some(kept) = OwnerConnection::kept_for(owner)
        && kept.ask(wanted, &mut replies).await.is_ok()
    {
        return Ok(replies);
    }
    let mut had_at_last_break = None;
    loop {
        let connection = OwnerConnection::dial(owner).await?;
        let asked =
            async { OwnerConnection::greet(owner, connection).await?.ask(wanted, &mut replies).await };
        let Err(cause) = asked.await.map_err(NetError::from) else { return Ok(replies) };
        if !cause.may_pass() || had_at_last_break.replace(replies.len()) == Some(replies.len()) {
            return Err(cause);
        }
    }
}

fn failure(owner: &Owner, cause: &NetError) -> Report {
    if let Some(shortage) = cause.shortage() {
        return Report::new(
            ErrorKind::Method,
            format!("a `Remote` cannot be fetched: this process is {shortage}"),
        );
    }
    let report = if cause.is_refusal() {
        owner.loss("whose process has ended")
    } else {
        let problem =
            format!("has a `Remote` that cannot be fetched, though it is not known to be lost: {cause}");
        Report::new(ErrorKind::Network, problem).note("check the network between the nodes, and its MTU")
    };
    report.in_group(&owner.group).on_rank(owner.rank)
}

async fn fetch_from(owner: Owner, wanted: Vec<WantedItems>) -> Result<Vec<FetchReply>, Box<Report>> {
    let report = tokio::select! {
        biased;
        why = lost_nodes::until_lost(owner.node) => {
            owner.loss(format_args!("whose node's agent {why}")).in_group(&owner.group).on_rank(owner.rank)
        }
        replies = ask(&owner, &wanted) => match replies {
            Ok(replies) => return Ok(replies),
            Err(cause) => failure(&owner, &cause),
        },
    };
    Err(Box::new(report))
}

/// See [`WantedItems::takes_fewer`].
pub(super) async fn fetch_unboxed(
    pieces: Vec<Piece>,
    takes_fewer: bool,
) -> Result<Vec<Payload>, Box<Report>> {
    let mut replies = Vec::with_capacity(pieces.len());
    let mut by_owner = BTreeMap::<&str, (&Owner, Vec<usize>, Vec<WantedItems>)>::new();
    for (position, Piece { handle, items }) in pieces.iter().enumerate() {
        let items = WantedItems { id: handle.id(), items: items.clone(), takes_fewer };
        let RemoteHandle::Far(reference, _) = &**handle else {
            replies.push((position, answer(Some(handle), items)));
            continue;
        };
        let owner = &reference.owner;
        let (_, positions, wanted) =
            by_owner.entry(&owner.address.local.0).or_insert((owner, vec![], vec![]));
        positions.push(position);
        wanted.push(items);
    }
    let mut fetches = Vec::new();
    for (owner, positions, wanted) in by_owner.into_values() {
        fetches.push(async move {
            let fetched = DATA.run(fetch_from(owner.clone(), wanted)).await;
            let fetched = fetched.map_err(|cause| Box::new(failure(owner, &cause.into())))??;
            Ok::<_, Box<Report>>(positions.into_iter().zip(fetched))
        });
    }
    replies.extend(try_join_all(fetches).await?.into_iter().flatten());
    replies.sort_by_key(|(position, _)| *position);
    let mut payloads = Vec::with_capacity(replies.len());
    for (position, Frame { header, payload }) in replies {
        if let Err(cause) = header {
            let problem = format!("the `Remote` {:?} cannot be fetched: {cause}", pieces[position].handle);
            return Err(Box::new(Report::new(ErrorKind::Method, problem)));
        }
        payloads.push(payload);
    }
    Ok(payloads)
}

/// The pieces' values, in their order. It can be awaited on any executor.
///
/// # Errors
/// When an owner is gone, or cannot send its value.
pub fn fetch(pieces: Vec<Piece>) -> BoxFuture<'static, Result<Vec<Payload>, Box<Report>>> {
    // Boxed, or a user's crate would compile the networking again.
    Box::pin(fetch_unboxed(pieces, false))
}
