//! What user code knows about the rank that it runs on.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rankwise_proto::error::Error;
use rankwise_proto::ids::{JobId, LaunchId, ObjectId};
use rankwise_proto::mesh::Mesh;
use rankwise_proto::messages::call::CollectiveScope;
use rankwise_proto::messages::worker::{GroupIdentity, Identity, RankPosition};
use rankwise_proto::token::Token;

use crate::collectives::Comm;
use crate::metrics;
use crate::nccl::Nccl;
use crate::scope::{CallScope, ObjectScope, RankScope};

/// The `seed` of a config that names none.
pub const DEFAULT_SEED: u64 = 42;

/// A rank's place in its group. `new` and any function may take `ctx: &Context` first.
///
/// Each call has a context of its own. The one given to `new` lives as long as the object, so a
/// background thread can keep a clone.
///
/// ```
/// # use rankwise_worker::context::Context;
/// fn own_shards(ctx: &Context, shards: usize) -> Vec<usize> {
///     (ctx.rank()..shards).step_by(ctx.world_size()).collect()
/// }
///
/// assert_eq!(own_shards(&Context::solo(), 3), [0, 1, 2]);
/// ```
#[derive(Clone)]
pub struct Context(pub(crate) CallScope);

impl Context {
    /// A world of one CPU rank that plays every role, for using a worker in this process.
    pub fn solo() -> Self {
        let group = GroupIdentity {
            job: JobId(0),
            name: "solo".to_owned(),
            world_size: 1,
            restart_count: 0,
            seed: DEFAULT_SEED,
            max_message: u64::MAX,
            driver_args: own_args(),
            launch: LaunchId(0),
            mesh: Mesh::default(),
            straggler_warning: std::time::Duration::MAX,
            liveness_timeout: std::time::Duration::MAX,
            nccl_timeout: std::time::Duration::MAX,
            has_timeline: false,
            token: Token::from_secret("unused"),
        };
        let identity = Identity {
            group,
            listen: None,
            position: RankPosition { rank: 0, local_rank: 0, node_rank: 0, device_index: None },
        };
        let rank = Arc::new(RankScope {
            identity,
            lane: None,
            fabric: None,
            stopping: AtomicBool::new(false),
            world_size: AtomicUsize::new(1),
        });
        let object = ObjectScope { rank, id: ObjectId(0), roles: None, dropped: AtomicBool::new(false) };
        Self(CallScope::new(Arc::new(object), None, CollectiveScope::All))
    }

    /// This rank's number in its device group, from 0.
    pub fn rank(&self) -> usize {
        self.0.identity().position.rank
    }

    /// How many ranks the device group has. A call keeps the number that it was cut for.
    pub fn world_size(&self) -> usize {
        self.0.world_size()
    }

    /// This rank's position among the group's ranks on its node, whatever `LOCAL_RANK` says.
    pub fn local_rank(&self) -> usize {
        self.0.identity().position.local_rank
    }

    /// This node's position among the group's nodes.
    pub fn node_rank(&self) -> usize {
        self.0.identity().position.node_rank
    }

    /// This rank's position along an axis of the group's `mesh`, if it has that axis.
    pub fn coordinate(&self, axis: &str) -> Option<usize> {
        self.0.axis(axis).ok().map(|axis| axis.coordinate(self.rank()))
    }

    /// How many ranks lie along an axis of the group's `mesh`, if it has that axis.
    pub fn axis_size(&self, axis: &str) -> Option<usize> {
        self.0.axis(axis).ok().map(|axis| axis.size)
    }

    /// Collectives on host memory, among the group's ranks. They pair only with this same context's on the others.
    pub fn comm(&self) -> Comm {
        Comm::of_group(&self.0)
    }

    /// Collectives on device memory, among the group's ranks. NCCL's communicator is made on first use.
    ///
    /// # Errors
    /// When this rank has no GPU, or CUDA or NCCL is not installed. It says which.
    pub fn nccl(&self) -> Result<Nccl, Error> {
        self.comm().nccl()
    }

    /// How often the device group has been restarted.
    pub fn restart_count(&self) -> usize {
        self.0.identity().group.restart_count
    }

    /// The ordinal under which this process sees the rank's first device. `None` on a CPU rank.
    pub fn device_index(&self) -> Option<usize> {
        self.0.identity().position.device_index
    }

    /// The config's `seed`, which is equal on all ranks.
    pub fn seed(&self) -> u64 {
        self.0.identity().group.seed
    }

    /// A seed that differs from rank to rank, and is the same in every run with this `seed`.
    pub fn rank_seed(&self) -> u64 {
        // SplitMix64: unlike `seed + rank`, runs with neighbouring seeds share no streams.
        let mut mixed =
            self.seed().wrapping_add((self.rank() as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// Whether this object plays `role` in this device group.
    pub fn has_role(&self, role: &str) -> bool {
        self.0.object.roles.as_ref().is_none_or(|roles| roles.iter().any(|own| own == role))
    }

    /// The driver's command line, with the program's name first. A worker's own is the framework's.
    pub fn driver_args(&self) -> &[String] {
        &self.0.identity().group.driver_args
    }

    /// Whether the work should end early: the call was dropped, timed out or failed on another rank, or the
    /// object is being stopped. It may turn true at a different moment on each rank.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }

    /// Records a number for `rankwise status`, the dashboard, `/metrics` and the timeline. It never waits for them.
    ///
    /// A device group keeps 256 names of up to 128 bytes, and drops others with one warning.
    ///
    /// ```
    /// # use rankwise_worker::context::Context;
    /// fn report(ctx: &Context, loss: f32, tokens: usize) {
    ///     ctx.metric("loss", loss);
    ///     ctx.metric("tokens", tokens as f64);
    /// }
    /// ```
    pub fn metric(&self, name: &str, value: impl Into<f64>) {
        if let Some(fabric) = &self.0.object.rank.fabric {
            metrics::record(fabric, name, value.into());
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("group", &self.0.identity().group.name)
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .finish_non_exhaustive()
    }
}

/// This process's command line.
pub fn own_args() -> Vec<String> {
    std::env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect()
}
