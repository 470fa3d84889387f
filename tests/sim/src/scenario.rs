//! The shape of one episode: its group, its nodes and its settings.

use std::time::Duration;

use rankwise_core::group::GroupSettings;
use rankwise_proto::ids::JobId;
use rankwise_proto::mesh::Mesh;
use rankwise_proto::resources::{Demand, Device, Ranks, Strategy};
use rankwise_proto::state::StateLayout;

use crate::context::{Context, millis};

/// The job whose driver is simulated in full.
pub const JOB: JobId = JobId(0);
pub const GROUP: &str = "g";
/// Along `dp`, after any resize.
pub const MOST_REPLICAS: usize = 4;

/// Where `dp` is in the group's mesh, whose other axis is `tp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Layout {
    NoMesh,
    DpFirst,
    DpLast,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    layout: Layout,
    dp: usize,
    tp: usize,
    pub restarts_replicas: bool,
    pub max_restarts: usize,
    pub nodes: usize,
    pub gpus_per_node: usize,
    /// Whether node 0 is the driver's own machine.
    pub has_local_node: bool,
    pub liveness: Duration,
    pub placement_timeout: Duration,
    shutdown_grace: Duration,
    pub hang_timeout: Option<Duration>,
    pub max_message: u64,
    /// Whether the program resizes the group.
    pub resizes: bool,
    /// Whether it makes checkpoints, goes back to them, and restarts the group.
    pub goes_back: bool,
    pub has_hooks: bool,
    /// Whether ranks and outside programs make calls.
    pub has_clients: bool,
    /// Whether most calls are concurrent or go to one rank, and make further ones. Otherwise a rank's call is mostly
    /// behind its own caller, and long chains and circles seldom form.
    pub nests_deeply: bool,
    /// What most of its workers have.
    pub state_layout: StateLayout,
    /// For how long the user's program makes calls.
    pub duration: Duration,
}

impl Scenario {
    pub fn draw(cx: &mut Context<'_>) -> Self {
        // So much must come together for replicas to be added or removed that chance alone would seldom bring it.
        let is_elastic = cx.one_in(5);
        let last = if is_elastic { Layout::DpFirst } else { Layout::DpLast };
        let layout = cx.pick(&[Layout::NoMesh, Layout::NoMesh, Layout::DpFirst, last]);
        let has_clients = cx.one_in(4);
        let nests_deeply = has_clients && cx.one_in(2);
        let dp = cx.pick(if nests_deeply { &[2, 3, 3, 4] } else { &[1, 2, 2, 3] });
        let tp = if layout == Layout::NoMesh { 1 } else { cx.pick(&[1, 2, 2]) };
        let nodes = 1 + cx.below(4);
        let resizes = is_elastic || cx.one_in(3);
        let third_layout = if resizes { StateLayout::Sharded } else { StateLayout::PerRank };
        let room = if resizes && !cx.one_in(4) { MOST_REPLICAS } else { dp };
        Self {
            hang_timeout: cx.one_in(4).then(|| millis(cx.pick(&[1500, 5000]))),
            max_message: if cx.one_in(8) { 3 } else { u64::MAX },
            resizes,
            goes_back: cx.one_in(2),
            has_hooks: nests_deeply || cx.one_in(2),
            has_clients,
            nests_deeply,
            state_layout: if is_elastic {
                StateLayout::Replicated
            } else {
                cx.pick(&[StateLayout::Replicated, StateLayout::Sharded, third_layout])
            },
            layout,
            dp,
            tp,
            restarts_replicas: is_elastic || (nests_deeply && cx.one_in(2)) || cx.one_in(2),
            max_restarts: cx.pick(&[0, 1, 3, 8, 30, 30]),
            nodes,
            gpus_per_node: (room * tp).div_ceil(nodes) + cx.below(3),
            has_local_node: !cx.one_in(4),
            liveness: millis(cx.pick(&[300, 1000, 3000])),
            placement_timeout: millis(cx.pick(&[2000, 20_000])),
            shutdown_grace: millis(cx.pick(&[100, 2000, 5000])),
            duration: millis(cx.pick(&[500, 3000, 10_000])),
        }
    }

    pub fn world_size(&self) -> usize {
        self.dp * self.tp
    }

    pub fn replica_width(&self) -> usize {
        self.tp
    }

    pub fn most_ranks(&self) -> usize {
        MOST_REPLICAS * self.tp
    }

    /// The same, with a group of this size.
    pub fn resized(&self, world_size: usize) -> Self {
        Self { dp: world_size / self.tp, ..*self }
    }

    /// Whether ranks keep their replicas when the size changes.
    pub fn is_dp_outermost(&self) -> bool {
        self.layout != Layout::DpLast
    }

    /// Until a rank that hangs is stopped. Another may be blamed first, and the network may be slow each time.
    pub fn longest_hang(&self) -> Duration {
        3 * (self.hang_timeout.unwrap_or_default() + self.liveness) + millis(3000)
    }

    pub fn has_mesh(&self) -> bool {
        self.layout != Layout::NoMesh
    }

    pub fn mesh(&self) -> Mesh {
        let (dp, tp) = (("dp".to_owned(), self.dp), ("tp".to_owned(), self.tp));
        Mesh(match self.layout {
            Layout::NoMesh => Vec::new(),
            Layout::DpFirst => vec![dp, tp],
            Layout::DpLast => vec![tp, dp],
        })
    }

    /// Worked out without the mesh's own arithmetic, which is under test.
    pub fn dp_of(&self, rank: usize) -> usize {
        if self.layout == Layout::DpLast { rank % self.dp } else { rank / self.tp }
    }

    pub fn replica_of(&self, rank: usize) -> usize {
        if self.restarts_replicas { self.dp_of(rank) } else { 0 }
    }

    pub fn settings(&self) -> GroupSettings {
        GroupSettings {
            name: GROUP.to_owned(),
            world_size: self.world_size(),
            mesh: self.mesh(),
            restarts_replicas: self.restarts_replicas,
            max_message: self.max_message,
            hang_timeout: self.hang_timeout,
            max_restarts: self.max_restarts,
            shutdown_grace: self.shutdown_grace,
            straggler_warning: Duration::from_secs(20),
        }
    }
}

/// One GPU for each rank, laid out in any way that always fits idle nodes with enough of them.
pub fn draw_demand(cx: &mut Context<'_>, name: &str, ranks: usize) -> Demand {
    let strategy = cx.pick(&[None, Some(Strategy::Pack), Some(Strategy::Spread)]);
    Demand { strategy, ..Demand::new(name, Device::Gpu, Ranks::Count(ranks)) }
}
