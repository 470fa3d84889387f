//! The machines: nodes with their agents and networks, and ranks that behave as real workers do.

mod children;
mod collectives;
mod hindrance;
mod nodes;
mod process;
mod rank;
mod task;

pub use self::hindrance::{Held, Hindrance};
pub use self::nodes::Cluster;
