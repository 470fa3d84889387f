//! The driver's process around the real [`GroupState`](rankwise_core::group::GroupState).

mod behaviours;
mod callers;
mod checkpoints;
mod connections;
mod gateway;
mod hangs;
mod hooks;
mod launches;
mod news;
mod program;
mod resizer;
mod shell;
mod snapshots;
mod standstills;
mod supervisor;
mod trials;
mod watch;
mod workload;
mod world;

pub use self::program::schedule_program;
pub use self::shell::Driver;
pub use self::world::World;
