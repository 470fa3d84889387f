//! When to poll a lane before sleeping on it.
//!
//! A poller yields between looks, so it takes a core from nobody. But a yield that lets another thread run a whole
//! time slice is far slower than being woken, so polling pauses when the cores turn out to be busy.

use std::time::{Duration, Instant};

/// The longest that one spell of polling lasts.
const SPELL: Duration = Duration::from_micros(200);
const LONGEST_REST: Duration = Duration::from_millis(200);

/// What earlier spells have taught.
#[derive(Debug, Default)]
pub struct Patience {
    rest_until: Option<Instant>,
    /// After spells that found nothing, so many waits go straight to sleep.
    skips: u32,
    failures: u32,
}

/// One spell of polling.
#[derive(Clone, Copy)]
pub struct Spell {
    start: Instant,
    last_look: Instant,
}

impl Patience {
    /// A spell, if polling is worth a try.
    pub fn begin(&mut self, now: Instant) -> Option<Spell> {
        if self.skips > 0 {
            self.skips -= 1;
            return None;
        }
        self.rest_until.is_none_or(|end| now >= end).then_some(Spell { start: now, last_look: now })
    }

    /// Learns from a spell.
    pub fn end(&mut self, Spell { start, last_look }: Spell, has_found: bool) {
        let length = last_look - start;
        if length > 3 * SPELL {
            self.rest_until = Some(last_look + (10 * length).min(LONGEST_REST));
        }
        self.failures = if has_found { 0 } else { (self.failures + 1).min(7) };
        self.skips = (1 << self.failures) / 2 - u32::from(self.failures > 0);
    }
}

impl Spell {
    /// Gives way to other threads. Returns false, without doing so, once the spell is over.
    pub fn pause(&mut self) -> bool {
        let goes_on = self.last_look - self.start < SPELL;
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
        let (mut patience, start) = (Patience::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        patience.end(Spell { start, last_look: at(3) }, true);
        assert!(patience.begin(at(32)).is_none() && patience.begin(at(33)).is_some());

        let mut tries = |_: &usize| patience.begin(at(40)).map(|spell| patience.end(spell, false)).is_some();
        assert_eq!((0..16).filter(&mut tries).collect::<Vec<_>>(), [0, 1, 3, 7, 15]);
    }
}
