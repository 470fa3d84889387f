//! What keeps a stored value alive.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rankwise_proto::address::PeerAddress;
use rankwise_proto::ids::RemoteId;
use rankwise_proto::messages::call::{Export, RemoteRef};
use rankwise_transport::payload::Payload;
use rankwise_transport::random;
use rankwise_transport::runtime::BlockingThread;

use crate::timeline;

/// A value on its owner.
pub trait Stored: Send + Sync {
    /// These of its items, or all of it.
    ///
    /// # Errors
    /// When it cannot be cut or sent.
    fn encode(&self, items: Option<Range<usize>>) -> Result<Payload, String>;

    /// The size of an item, if it is a `Vec` of numbers.
    fn number_size(&self) -> Option<usize> {
        None
    }
}

/// Gives a reference up when it is dropped.
pub trait ReleaseGuard: Send + Sync {
    /// Whether the owner's process is known to be gone.
    fn is_orphaned(&self) -> bool {
        false
    }
}

/// Keeps one value alive.
pub enum RemoteHandle {
    /// In the process that made it.
    Own(RemoteId, Box<dyn Stored>),
    /// In any other.
    Far(Box<RemoteRef>, Box<dyn ReleaseGuard>),
}

/// This process's values that the driver knows of, and how often it was told of each.
pub(super) static EXPORTED: Mutex<BTreeMap<RemoteId, (Arc<RemoteHandle>, usize)>> =
    Mutex::new(BTreeMap::new());

impl RemoteHandle {
    /// Stores a value in this process.
    pub fn store(value: impl Stored + 'static) -> Arc<Self> {
        static PROCESS: LazyLock<u64> =
            LazyLock::new(|| random::random_u64().unwrap_or_else(|_| timeline::now()));
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self::Own(RemoteId(*PROCESS, NEXT.fetch_add(1, Ordering::Relaxed)), Box::new(value)))
    }

    /// The value's name.
    pub fn id(&self) -> RemoteId {
        match self {
            Self::Own(id, _) => *id,
            Self::Far(reference, _) => reference.id,
        }
    }

    /// For a handle that is about to go to the driver.
    pub(crate) fn export(self: &Arc<Self>, own_address: &PeerAddress) -> Export {
        let Self::Own(id, _) = **self else { return Export::Lent(self.id()) };
        EXPORTED.lock().entry(id).or_insert_with(|| (self.clone(), 0)).1 += 1;
        Export::Own(id, own_address.clone())
    }
}

impl fmt::Debug for RemoteHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(..) => f.write_str("here"),
            Self::Far(reference, _) => {
                write!(f, "on rank {} of group `{}`", reference.owner.rank, reference.owner.group)
            }
        }
    }
}

/// Undoes one export of each. A value's drop is the user's code, and may take a while.
pub(crate) fn free(ids: Vec<RemoteId>) -> std::io::Result<()> {
    static FREEING: BlockingThread = BlockingThread::new("rankwise-free");
    let take_if_last = |id| {
        let mut exported = EXPORTED.lock();
        let (_, count) = exported.get_mut(&id)?;
        *count -= 1;
        (*count == 0).then(|| exported.remove(&id))
    };
    FREEING.start(move || drop(Vec::from_iter(ids.into_iter().filter_map(take_if_last))))
}

/// The handles that a payload carries.
pub fn handles_of(payload: &Payload) -> impl Iterator<Item = Arc<RemoteHandle>> {
    payload.handles().filter_map(|handle| handle.clone().downcast().ok())
}

/// Gives a payload the handles that this end made of its header's references.
pub fn attach_handles(payload: &mut Payload, handles: impl IntoIterator<Item = Arc<RemoteHandle>>) {
    for handle in handles {
        payload.attach_handle(handle.id(), handle);
    }
}
