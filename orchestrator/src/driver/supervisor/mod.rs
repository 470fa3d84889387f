//! Starts and stops a device group's processes through their agents. The group's state machine says when.

mod actor;
mod connect;
mod group_launch;
mod hangs;
mod inspect;
mod launch_specs;
mod node_launch;
mod nodes;
mod relays;
mod script;
mod script_attempt;
mod script_setup;
mod stacks;
mod worker_messages;

pub(super) use self::actor::{CurrentLaunch, Supervisor};
pub(super) use self::inspect::{activities, inspect, last_output};
pub use self::relays::limit_relays;
pub(crate) use self::script::{ScriptEnd, ScriptRunner};
pub(crate) use self::script_attempt::ErrorFile;
pub(crate) use self::script_setup::ScriptSettings;
pub(super) use self::stacks::stacks;
