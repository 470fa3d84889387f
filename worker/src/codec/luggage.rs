//! What travels beside a value: its buffers, and its claims on values that stay elsewhere.
//!
//! Serde passes no context down, so the luggage of the value that this thread is writing or reading is kept here.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::buffer::Block;
use crate::remote::{Hold, RemoteId};

#[derive(Clone, Debug, Default)]
pub(crate) struct Luggage {
    pub blocks: Vec<Block>,
    pub holds: BTreeMap<RemoteId, Arc<Hold>>,
}

/// Most values have none, and then it costs nothing.
pub(super) type Bag = Option<Box<Luggage>>;

thread_local! {
    /// Absent unless a call's value is being written or read.
    static CURRENT: RefCell<Option<Bag>> = const { RefCell::new(None) };
}

/// Runs `work` with `bag` as this thread's, and gives back what became of it.
#[inline]
pub(super) fn with<T>(bag: Bag, work: impl FnOnce() -> T) -> (T, Bag) {
    struct Outer<'a>(&'a RefCell<Option<Bag>>, Option<Bag>);
    impl Drop for Outer<'_> {
        #[inline]
        fn drop(&mut self) {
            self.0.replace(self.1.take());
        }
    }
    CURRENT.with(|current| {
        let _restored_even_by_a_panic = Outer(current, current.replace(Some(bag)));
        (work(), current.take().flatten())
    })
}

pub(crate) fn is_open() -> bool {
    CURRENT.with_borrow(Option::is_some)
}

/// The block's index, if a call's value is being written.
pub(crate) fn check_in(block: &Block) -> Option<u32> {
    CURRENT.with_borrow_mut(|bag| {
        let blocks = &mut bag.as_mut()?.get_or_insert_default().blocks;
        let index = u32::try_from(blocks.len()).ok()?;
        blocks.push(block.clone());
        Some(index)
    })
}

pub(crate) fn block(index: u32) -> Option<Block> {
    CURRENT.with_borrow(|bag| bag.as_ref()?.as_ref()?.blocks.get(index as usize).cloned())
}

/// Takes a hold along. False unless a call's value is being written.
pub fn check_in_hold(hold: &Arc<Hold>) -> bool {
    CURRENT.with_borrow_mut(|bag| {
        bag.as_mut().map(|bag| bag.get_or_insert_default().holds.insert(hold.id(), hold.clone())).is_some()
    })
}

/// The hold that came with the value that is being read.
pub fn hold(id: RemoteId) -> Option<Arc<Hold>> {
    CURRENT.with_borrow(|bag| bag.as_ref()?.as_ref()?.holds.get(&id).cloned())
}
