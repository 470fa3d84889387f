//! Bounds the output that is on its way to a console or a disk.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use tokio::sync::Notify;

use crate::console::STALL_TIMEOUT;

const SIZE: usize = 512 << 10;

#[derive(Default)]
pub struct Window {
    on_the_way: AtomicUsize,
    is_stalled: AtomicBool,
    moved: Notify,
}

impl Window {
    /// Waits until less than `size` is on the way, or nothing has moved for `limit`.
    async fn below(&self, size: usize, limit: Duration) {
        loop {
            let moved = self.moved.notified();
            if self.on_the_way.load(Relaxed) < size || self.is_stalled.load(Relaxed) {
                return;
            }
            if tokio::time::timeout(limit, moved).await.is_err() {
                self.is_stalled.store(true, Relaxed);
            }
        }
    }

    /// Waits until more output can be taken or dropped.
    pub(super) async fn room(&self, limit: Duration) {
        self.below(SIZE, limit).await;
    }

    /// For output that must not be dropped.
    pub(super) async fn room_however_late(&self) {
        loop {
            let moved = self.moved.notified();
            if self.on_the_way.load(Relaxed) < SIZE {
                return;
            }
            moved.await;
        }
    }

    /// Resolves only if what is on the way now stops moving.
    pub(super) async fn stalled(&self) {
        self.below(1, STALL_TIMEOUT).await;
        if !self.is_stalled.load(Relaxed) {
            std::future::pending().await
        }
    }

    /// Waits for as long as it moves, and gives how much is left.
    pub(super) async fn drained(&self) -> usize {
        self.below(1, STALL_TIMEOUT).await;
        self.on_the_way.load(Relaxed)
    }

    /// Whether further output is to be dropped.
    pub(super) fn is_stuck(&self) -> bool {
        self.is_stalled.load(Relaxed) && self.on_the_way.load(Relaxed) >= SIZE
    }

    pub(super) fn add(&self, bytes: usize) {
        self.on_the_way.fetch_add(bytes, Relaxed);
    }

    pub fn remove(&self, bytes: usize) {
        let _ = self.on_the_way.fetch_update(Relaxed, Relaxed, |count| Some(count.saturating_sub(bytes)));
        self.is_stalled.store(false, Relaxed);
        self.moved.notify_waiters();
    }

    /// The driver is gone, so nobody waits for it.
    pub fn close(&self) {
        self.is_stalled.store(true, Relaxed);
        self.moved.notify_waiters();
    }
}
