//! Drives Rankwise's real decisions through faults, on a simulated clock.
//!
//! A run is a series of episodes. Each is one job with one device group, on a few nodes that other jobs also want,
//! and follows from its seed alone. Each module below uses only those before it:
//!
//! | Module | Holds |
//! |---|---|
//! | `check`, `tally` | What is checked, and what is counted |
//! | `wire`, `event`, `context` | What can happen, and the clock, the random numbers and the trace |
//! | `scenario`, `functions`, `states` | The shape of an episode, the worker's functions, and its snapshots |
//! | `records` | What really happened, against which the core's words are checked |
//! | `client`, `cluster`, `outsiders` | One end of a connection to the gateway; nodes, agents and ranks; attached programs |
//! | `head`, `rivals` | The real ledger, and the other jobs |
//! | `driver` | What surrounds the real group: the program, its callers and hooks, connections, the gateway, the search for circles and the supervisor |
//! | `elastic` | A script's nodes, which each episode also has come and go |
//! | `faults`, `episode`, `run` | What goes wrong, one episode, and many |
//! | `scale` | No episode: one very large job, whose messages and work are counted |

mod check;
mod client;
mod cluster;
mod context;
mod driver;
mod elastic;
mod episode;
mod event;
mod faults;
mod functions;
mod head;
mod outsiders;
mod records;
mod rivals;
mod run;
mod scale;
mod scenario;
mod states;
mod tally;
mod wire;

pub use self::run::{FailedEpisode, replay, run};
pub use self::scale::{Counts, run_at_scale};
pub use self::tally::{Section, Tally};
