//! What stands behind a `Cluster`: its job, its links to the head and the agents, and its device groups.

mod agent_link;
mod agents;
mod calls;
pub(crate) mod checkpoint;
mod checkpoint_dir;
mod clients;
mod deadlocks;
pub(crate) mod device_group;
mod diagnosis;
mod directories;
pub(crate) mod exit;
pub(crate) mod gateway;
pub(crate) mod head_client;
pub(crate) mod hooks;
pub(crate) mod job;
mod pieces;
mod preemption;
mod published;
pub(crate) mod raw_call;
pub(crate) mod resize;
pub(crate) mod resume;
pub(crate) mod sent_call;
mod services;
pub(crate) mod spawn;
mod state_changes;
pub(crate) mod supervisor;
mod timeline;
