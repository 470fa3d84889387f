//! A series of episodes, or one of them alone.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::context::Context;
use crate::elastic::run_elastic_job;
use crate::episode::run_episode;
use crate::tally::{Section, Tally};

/// An episode in which a promise was broken, or something panicked.
#[derive(Debug)]
pub struct FailedEpisode {
    seed: u64,
    faults: u64,
    message: String,
}

impl fmt::Display for FailedEpisode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seed, faults, message } = self;
        let headline = message.lines().next().unwrap_or_default();
        write!(f, "FAILED after {faults} faults: {headline}; replay it with `--episode {seed}`")
    }
}

/// Runs whole episodes until at least `faults` faults have hit something.
///
/// # Errors
/// With the first episode that fails.
pub fn run(faults: u64, seed: u64) -> Result<Tally, FailedEpisode> {
    let (mut seeds, mut tally) = (fastrand::Rng::with_seed(seed), Tally::default());
    while tally.total(Section::Fault) < faults {
        attempt(seeds.u64(..), false, &mut tally)?;
    }
    Ok(tally)
}

/// Runs the one episode that has this seed, and prints every event of it.
///
/// # Errors
/// When it fails.
pub fn replay(seed: u64) -> Result<Tally, FailedEpisode> {
    let mut tally = Tally::default();
    attempt(seed, true, &mut tally)?;
    Ok(tally)
}

fn attempt(seed: u64, prints_trace: bool, tally: &mut Tally) -> Result<(), FailedEpisode> {
    let episode = AssertUnwindSafe(|| {
        run_elastic_job(Context::new(seed, prints_trace, tally));
        run_episode(Context::new(seed, prints_trace, tally))
    });
    let Err(panic) = catch_unwind(episode) else { return Ok(()) };
    let message = match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().copied().unwrap_or("a panic").to_owned(),
    };
    Err(FailedEpisode { seed, faults: tally.total(Section::Fault), message })
}
