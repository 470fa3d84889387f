//! Faults for your own tests. They work on any node, and mean the ranks of the worker's first role.
//!
//! ```no_run
//! # async fn example(trainer: rankwise::Group) -> Result<(), rankwise::Error> {
//! rankwise::testing::kill(&trainer, 1).await?;
//! # Ok(()) }
//! ```

use rankwise_proto::error::Error;
use rankwise_proto::messages::agent::Fault;

use super::group::Group;

/// Sends SIGKILL to a rank. It returns once the signal is sent, which may be before the driver knows of the loss.
///
/// # Errors
/// When the rank is not running.
pub async fn kill(group: &Group, rank: usize) -> Result<(), Error> {
    group.own_spawn_for("kill")?.inject(rank, Fault::Kill).await
}

/// Stops a rank with SIGSTOP. Unless it is thawed, it counts as lost within `liveness_timeout`.
///
/// # Errors
/// When the rank is not running.
pub async fn freeze(group: &Group, rank: usize) -> Result<(), Error> {
    group.own_spawn_for("freeze")?.inject(rank, Fault::Freeze).await
}

/// Lets a frozen rank go on.
///
/// # Errors
/// When the rank is not running.
pub async fn thaw(group: &Group, rank: usize) -> Result<(), Error> {
    group.own_spawn_for("thaw")?.inject(rank, Fault::Thaw).await
}
