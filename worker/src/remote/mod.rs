//! Values that stay on the worker that made them, and what keeps them there.
//!
//! References pass only through the driver, so it does the counting. It frees a value when it has no hold on it left,
//! and it keeps a hold for every claim that it has given to a worker, until that is released or the worker is gone.

pub(crate) mod fetch;

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::codec::Payload;
use crate::comm::directory::Doorway;
use crate::error::{ErrorKind, Report};
use crate::net::Token;

/// Names one stored value: its process, and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RemoteId(u64, u64);

/// The rank that has a value, and how to reach it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Owner {
    /// Its device group.
    pub group: String,
    /// Its number there.
    pub rank: usize,
    /// Where it listens.
    pub doorway: Doorway,
    /// Its node's address.
    pub ip: IpAddr,
    /// The job's.
    pub token: Token,
    /// How long its node may be silent.
    pub liveness: Duration,
}

impl Owner {
    /// For a value that cannot be had any more.
    pub fn loss(&self, cause: impl fmt::Display) -> Report {
        let Self { group, rank, .. } = self;
        Report::new(
            ErrorKind::WorkerLost,
            format!(
                "a `Remote` is gone with its owner, rank {rank} of group `{group}`, {cause}; compute it again"
            ),
        )
    }
}

/// A reference, from the driver to a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    /// The value.
    pub id: RemoteId,
    /// Where it is.
    pub owner: Owner,
}

/// A reference, from a worker to the driver.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Export {
    /// To a value of its own, which it keeps until it is told to free it.
    Own(RemoteId, Doorway),
    /// One that it has a claim for.
    Lent(RemoteId),
}

/// A value on its owner.
pub trait Stored: Send + Sync {
    /// These of its items, or all of it.
    ///
    /// # Errors
    /// When it cannot be cut or sent.
    fn encode(&self, items: Option<Range<usize>>) -> Result<Payload, String>;
}

/// Gives a claim up when it is dropped.
pub trait Keeper: Send + Sync {
    /// Whether the owner's process is known to be gone.
    fn is_orphaned(&self) -> bool {
        false
    }
}

/// Keeps one value alive.
pub enum Hold {
    /// In the process that made it.
    Own(RemoteId, Box<dyn Stored>),
    /// In any other.
    Far(Box<Claim>, Box<dyn Keeper>),
}

/// This process's values that the driver knows of, and how often it was told of each.
static EXPORTED: Mutex<BTreeMap<RemoteId, (Arc<Hold>, usize)>> = Mutex::new(BTreeMap::new());
pub(crate) static DOORWAY: OnceLock<Doorway> = OnceLock::new();

impl Hold {
    /// Stores a value in this process.
    pub fn store(value: impl Stored + 'static) -> Arc<Self> {
        static PROCESS: LazyLock<u64> =
            LazyLock::new(|| crate::ids::random_u64().unwrap_or_else(|_| crate::timeline::now()));
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self::Own(RemoteId(*PROCESS, NEXT.fetch_add(1, Ordering::Relaxed)), Box::new(value)))
    }

    /// The value's name.
    pub fn id(&self) -> RemoteId {
        match self {
            Self::Own(id, _) => *id,
            Self::Far(claim, _) => claim.id,
        }
    }

    /// For a hold that is about to go to the driver.
    pub(crate) fn export(self: &Arc<Self>) -> Export {
        let Self::Own(id, _) = **self else { return Export::Lent(self.id()) };
        EXPORTED.lock().entry(id).or_insert_with(|| (self.clone(), 0)).1 += 1;
        Export::Own(id, DOORWAY.wait().clone())
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(..) => f.write_str("here"),
            Self::Far(claim, _) => write!(f, "on rank {} of group `{}`", claim.owner.rank, claim.owner.group),
        }
    }
}

/// Undoes one export. If that was the last, gives the hold, whose drop may take a while.
pub(crate) fn free(id: RemoteId) -> Option<Arc<Hold>> {
    let mut exported = EXPORTED.lock();
    let (_, count) = exported.get_mut(&id)?;
    *count -= 1;
    (*count == 0).then(|| exported.remove(&id))?.map(|(hold, _)| hold)
}
