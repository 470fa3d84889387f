//! The one order in which processes are ended: a grace, then SIGTERM, then SIGKILL.

use std::time::{Duration, Instant};

use rustix::process::Signal;

/// From SIGTERM to SIGKILL.
const TERM_TO_KILL: Duration = Duration::from_millis(500);

/// The longest grace once the driver or the agent is gone, which keeps the whole clean-up under 3 s.
pub(crate) const ORPHAN_GRACE: Duration = Duration::from_millis(1500);

/// How often a ladder is looked at.
pub(crate) const STEP: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ladder {
    term_at: Instant,
    kill_at: Option<Instant>,
}

impl Ladder {
    pub fn new(now: Instant, grace: Duration) -> Self {
        Self { term_at: now.checked_add(grace).unwrap_or(now), kill_at: None }
    }

    /// A second request to stop can shorten the grace, but never lengthen it.
    pub fn hasten(&mut self, now: Instant, grace: Duration) {
        self.term_at = self.term_at.min(Self::new(now, grace).term_at);
    }

    /// Whether SIGKILL has had all the time that a process with a large device to free can need.
    pub fn has_failed(&self, now: Instant) -> bool {
        self.kill_at.is_some_and(|kill_at| now >= kill_at + Duration::from_secs(20))
    }

    pub fn is_forcing(&self) -> bool {
        self.kill_at.is_some()
    }

    /// The signal that is due. SIGKILL is due again at every step, for descendants that fork meanwhile.
    pub fn step(&mut self, now: Instant) -> Option<Signal> {
        match self.kill_at {
            Some(kill_at) => (now >= kill_at).then_some(Signal::KILL),
            None if now >= self.term_at => {
                self.kill_at = Some(now + TERM_TO_KILL);
                Some(Signal::TERM)
            }
            None => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grace_only_shrinks_and_the_signals_come_in_order() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut ladder = Ladder::new(start, Duration::from_secs(5));
        ladder.hasten(at(1000), Duration::from_secs(1));
        ladder.hasten(at(1500), Duration::from_secs(9));
        let signals = [1999, 2000, 2499, 2500, 2510].map(|millis| ladder.step(at(millis)));
        assert_eq!(signals, [None, Some(Signal::TERM), None, Some(Signal::KILL), Some(Signal::KILL)]);
    }
}
