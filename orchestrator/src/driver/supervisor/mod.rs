//! Starts and stops a device group's processes through their agents. The group's state machine says when.

mod actor;
mod connect;
mod group_launch;
mod inspect;
mod launch_specs;
mod node_launch;
mod nodes;
mod script;
mod worker_messages;

pub(super) use self::actor::{CurrentLaunch, Supervisor};
pub(super) use self::inspect::{activities, inspect, last_output};
pub(crate) use self::script::{ScriptEnd, ScriptRunner};
