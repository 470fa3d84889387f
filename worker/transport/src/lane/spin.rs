//! When to poll a lane before sleeping on it.
//!
//! A poller first keeps its core for a moment, for as long as answers come within that. Then it yields between looks, so
//! it takes a core from nobody. But a yield that lets another thread run a whole
//! time slice is far slower than being woken, so polling pauses when the cores turn out to be busy.

use std::time::{Duration, Instant};

/// The longest that one spin lasts.
const LONGEST_SPIN: Duration = Duration::from_micros(200);

/// About what two switches between threads cost.
const LINGER: Duration = Duration::from_micros(6);

const LONGEST_REST: Duration = Duration::from_millis(200);

/// What earlier spins have taught.
#[derive(Debug, Default)]
pub struct SpinPolicy {
    rest_until: Option<Instant>,
    spinning: Backoff,
    lingering: Backoff,
}

/// Skips more and more tries of something that keeps failing.
#[derive(Debug, Default)]
struct Backoff {
    skips: u32,
    failures: u32,
}

impl Backoff {
    #[inline]
    fn should_try(&mut self) -> bool {
        let should = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        should
    }

    #[inline]
    fn learn(&mut self, has_succeeded: bool) {
        self.failures = if has_succeeded { 0 } else { (self.failures + 1).min(7) };
        self.skips = (1 << self.failures) / 2 - u32::from(self.failures > 0);
    }
}

/// One spin.
#[derive(Clone, Copy)]
pub struct Spin {
    start: Instant,
    limit: Duration,
    last_look: Instant,
    /// Whether it keeps its core at first.
    lingers: bool,
    has_yielded: bool,
}

impl SpinPolicy {
    /// A spin, if polling is worth a try.
    #[inline]
    pub fn begin(&mut self, now: Instant) -> Option<Spin> {
        if !self.spinning.should_try() || self.rest_until.is_some_and(|end| now < end) {
            return None;
        }
        let lingers = self.lingering.should_try();
        Some(Spin { start: now, limit: LONGEST_SPIN, last_look: now, lingers, has_yielded: false })
    }

    /// Learns from a spin.
    #[inline]
    pub fn end(&mut self, Spin { start, last_look, lingers, has_yielded, .. }: Spin, has_found: bool) {
        let length = last_look - start;
        if length > 3 * LONGEST_SPIN {
            self.rest_until = Some(last_look + (10 * length).min(LONGEST_REST));
        }
        self.spinning.learn(has_found);
        if lingers {
            self.lingering.learn(!has_yielded);
        }
    }
}

impl Spin {
    /// For a message that another process is known to be working on. No policy learns from it.
    pub fn up_to(limit: Duration) -> Self {
        let now = Instant::now();
        Self { start: now, limit, last_look: now, lingers: false, has_yielded: false }
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.last_look - self.start >= self.limit
    }

    /// Gives way to other threads. Returns false, without doing so, once the spin is over.
    pub fn pause(&mut self) -> bool {
        let goes_on = !self.is_over();
        if goes_on {
            if self.lingers && self.last_look - self.start < LINGER {
                std::hint::spin_loop();
            } else {
                std::thread::yield_now();
                self.has_yielded = true;
            }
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
        spin_policy.end(
            Spin { start, limit: LONGEST_SPIN, last_look: at(3), lingers: false, has_yielded: true },
            true,
        );
        assert!(spin_policy.begin(at(32)).is_none() && spin_policy.begin(at(33)).is_some());

        let mut tries =
            |_: &usize| spin_policy.begin(at(40)).map(|spin| spin_policy.end(spin, false)).is_some();
        assert_eq!((0..16).filter(&mut tries).collect::<Vec<_>>(), [0, 1, 3, 7, 15]);
    }

    #[test]
    fn it_lingers_for_as_long_as_that_saves_the_yield() {
        let (mut spin_policy, now) = (SpinPolicy::default(), Instant::now());
        let mut lingers = |has_yielded| {
            let spin = spin_policy.begin(now).unwrap();
            spin_policy.end(Spin { has_yielded, ..spin }, true);
            spin.lingers
        };
        assert!((0..8).all(|_| lingers(false)));
        assert_eq!((0..16).filter(|_| lingers(true)).collect::<Vec<_>>(), [0, 1, 3, 7, 15]);
    }
}
