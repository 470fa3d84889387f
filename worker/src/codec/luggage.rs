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

thread_local! {
    static CURRENT: RefCell<Option<Luggage>> = const { RefCell::new(None) };
}

/// Runs `work` with `luggage` as this thread's, and gives back what became of it.
pub(super) fn with<T>(luggage: Luggage, work: impl FnOnce() -> T) -> (T, Luggage) {
    struct Outer(Option<Luggage>);
    impl Drop for Outer {
        fn drop(&mut self) {
            CURRENT.replace(self.0.take());
        }
    }
    let _restored_even_by_a_panic = Outer(CURRENT.replace(Some(luggage)));
    (work(), CURRENT.take().unwrap_or_default())
}

pub(crate) fn is_open() -> bool {
    CURRENT.with_borrow(Option::is_some)
}

/// The block's index, if a call's value is being written.
pub(crate) fn check_in(block: &Block) -> Option<u32> {
    CURRENT.with_borrow_mut(|luggage| {
        let blocks = &mut luggage.as_mut()?.blocks;
        let index = u32::try_from(blocks.len()).ok()?;
        blocks.push(block.clone());
        Some(index)
    })
}

pub(crate) fn block(index: u32) -> Option<Block> {
    CURRENT.with_borrow(|luggage| luggage.as_ref()?.blocks.get(index as usize).cloned())
}

/// Takes a hold along. False unless a call's value is being written.
pub fn check_in_hold(hold: &Arc<Hold>) -> bool {
    CURRENT.with_borrow_mut(|luggage| {
        luggage.as_mut().map(|luggage| luggage.holds.insert(hold.id(), hold.clone())).is_some()
    })
}

/// The hold that came with the value that is being read.
pub fn hold(id: RemoteId) -> Option<Arc<Hold>> {
    CURRENT.with_borrow(|luggage| luggage.as_ref()?.holds.get(&id).cloned())
}
