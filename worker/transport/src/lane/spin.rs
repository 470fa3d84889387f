//! When to poll a lane before sleeping on it.
//!
//! A poller yields between looks, so it takes a core from nobody. But a yield that lets another thread run a whole
//! time slice is far slower than being woken, so polling pauses when the cores turn out to be busy.

use std::time::{Duration, Instant};

/// The longest that one spin lasts.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

const LONGEST_REST: Duration = Duration::from_millis(200);

/// What earlier spins have taught.
#[derive(Debug, Default)]
pub struct SpinPolicy {
    rest_until: Option<Instant>,
    /// After spins that found nothing, so many waits go straight to sleep.
    skips: u32,
    failures: u32,
}

/// One spin.
#[derive(Clone, Copy)]
pub struct Spin {
    start: Instant,
    last_look: Instant,
}

impl SpinPolicy {
    /// A spin, if polling is worth a try.
    #[inline]
    pub fn begin(&mut self, now: Instant) -> Option<Spin> {
        if self.skips > 0 {
            self.skips -= 1;
            return None;
        }
        self.rest_until.is_none_or(|end| now >= end).then_some(Spin { start: now, last_look: now })
    }

    /// Learns from a spin.
    #[inline]
    pub fn end(&mut self, Spin { start, last_look }: Spin, has_found: bool) {
        let length = last_look - start;
        if length > 3 * LONGEST_SPIN {
            self.rest_until = Some(last_look + (10 * length).min(LONGEST_REST));
        }
        self.failures = if has_found { 0 } else { (self.failures + 1).min(7) };
        self.skips = (1 << self.failures) / 2 - u32::from(self.failures > 0);
    }
}

impl Spin {
    #[inline]
    pub fn is_over(&self) -> bool {
        self.last_look - self.start >= LONGEST_SPIN
    }

    /// Gives way to other threads. Returns false, without doing so, once the spin is over.
    pub fn pause(&mut self) -> bool {
        let goes_on = !self.is_over();
        if goes_on {
            std::thread::yield_now();
            self.last_look = Instant::now();
        }
        goes_on
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_core_and_fruitless_spells_both_put_polling_off() {
        let mut spin_policy = SpinPolicy::default();
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        spin_policy.end(Spin { start, last_look: at(3) }, true);
        assert!(spin_policy.begin(at(32)).is_none() && spin_policy.begin(at(33)).is_some());

        let mut tries =
            |_: &usize| spin_policy.begin(at(40)).map(|spin| spin_policy.end(spin, false)).is_some();
        assert_eq!((0..16).filter(&mut tries).collect::<Vec<_>>(), [0, 1, 3, 7, 15]);
    }
}
