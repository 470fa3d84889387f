//! Finds a node's devices, cores and memory, and watches the health of its GPUs.

mod amd;
mod ascend;
mod capacity;
mod inventory;
pub mod mask;
mod monitor;
pub mod numa;
mod nvidia;
mod sensors;
mod stand_in;

pub(crate) use self::capacity::oom_kills;
pub use self::inventory::probe_inventory;
pub(crate) use self::monitor::Monitor;
pub use self::stand_in::StandIn;
