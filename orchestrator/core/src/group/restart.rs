//! Whether and when a group is restarted.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A group that ran this long before a loss is not in a crash loop, so its pause starts afresh.
const HEALTHY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct RestartPolicy {
    budget: usize,
    used: usize,
    /// The restarts that the program has asked for, which the budget does not limit.
    requested: usize,
    last_pause: Duration,
    next_pause: Duration,
    serving_since: Option<Instant>,
}

impl RestartPolicy {
    pub fn new(budget: usize) -> Self {
        Self {
            budget,
            used: 0,
            requested: 0,
            last_pause: FIRST_PAUSE,
            next_pause: FIRST_PAUSE,
            serving_since: None,
        }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn request(&mut self) {
        self.requested += 1;
    }

    /// Of all restarts, whatever they were for.
    pub fn count(&self) -> usize {
        self.used + self.requested
    }

    pub fn serving(&mut self, now: Instant) {
        self.serving_since = Some(now);
    }

    /// The pause before the restart for the latest loss.
    pub fn last_pause(&self) -> Duration {
        self.last_pause
    }

    /// The pause before the restart, or `None` if the budget is spent.
    pub fn lost(&mut self, now: Instant) -> Option<Duration> {
        if self.used == self.budget {
            return None;
        }
        self.used += 1;
        if self.serving_since.take().is_some_and(|since| now.saturating_duration_since(since) >= HEALTHY) {
            self.next_pause = FIRST_PAUSE;
        }
        self.last_pause = self.next_pause;
        self.next_pause = (self.last_pause * 2).min(LONGEST_PAUSE);
        Some(self.last_pause)
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::seconds;
    use super::*;

    /// The pause in milliseconds after each life, which is given in seconds. `None` is a start that failed.
    fn pauses(budget: usize, lives: &[Option<u64>]) -> Vec<Option<u128>> {
        let mut policy = RestartPolicy::new(budget);
        let mut now = seconds(0);
        let live = |life: &Option<u64>| {
            if life.is_some() {
                policy.serving(now);
            }
            now += Duration::from_secs(life.unwrap_or(600));
            policy.lost(now).map(|pause| pause.as_millis())
        };
        lives.iter().map(live).collect()
    }

    #[test]
    fn a_crash_loop_backs_off_up_to_a_limit() {
        let expected = [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000].map(Some);
        assert_eq!(pauses(9, &[Some(1); 9]), expected);
    }

    #[test]
    fn a_healthy_life_resets_the_pause_but_not_the_budget() {
        assert_eq!(
            pauses(3, &[Some(1), Some(59), Some(60), Some(3600)]),
            [Some(100), Some(200), Some(100), None]
        );
    }

    #[test]
    fn a_slow_start_that_fails_is_not_health() {
        assert_eq!(pauses(3, &[Some(3600), None, None]), [Some(100), Some(200), Some(400)]);
    }

    #[test]
    fn without_a_budget_nothing_restarts() {
        assert_eq!(pauses(0, &[Some(1), Some(1)]), [None, None]);
    }
}
