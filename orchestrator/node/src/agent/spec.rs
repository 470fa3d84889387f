//! What an agent is told when it starts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use rankwise_proto::address::HeadAddress;
use rankwise_proto::env_names::Variables;
use rankwise_proto::messages::agent::OutputChannel;
use rankwise_proto::messages::head::{NodeRank, Share};
use rankwise_proto::resources::Inventory;
use rankwise_proto::token::Token;
use serde::{Deserialize, Serialize};

/// What one node's own `rankwise run` was told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Script {
    /// The program, and its arguments.
    pub command: Vec<OsString>,
    /// Absent if a config decides.
    pub processes: Option<usize>,
    pub role: String,
    /// If it is empty, the job's id stands for it.
    pub run_id: String,
    pub local_addr: Option<String>,
    /// For every rank, beyond those of its place.
    pub env: Variables,
    /// What its ranks are passed as they are. For any other signal that ends the job, they get SIGTERM.
    pub signals: Vec<i32>,
    /// With `--virtual-local-rank`, the one GPU that each local rank sees.
    pub own_gpus: Vec<String>,
    /// With `--numa-binding`, the CPUs of each local rank.
    pub cpus: Vec<Vec<usize>>,
    pub logs: ScriptLogs,
}

/// Where a script's output goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScriptLogs {
    #[serde(with = "rankwise_proto::encoding::any_path")]
    pub log_dir: Option<PathBuf>,
    pub tee: StreamSelection,
    pub redirects: StreamSelection,
    /// The local ranks that reach the console. If there are none, all do.
    pub shown_ranks: Vec<usize>,
    /// What stands before a line of `tee`, with `${role_name}`, `${rank}` and `${local_rank}` in it.
    pub prefix: String,
    /// For the standard output and the error: a line of `tee` that has one of these also goes to a file of the node's.
    pub duplicated: [Vec<String>; 2],
}

/// How long a node stays.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum NodeLifetime {
    /// For as long as the head that started it.
    Attached,
    /// For one job, whose head may take this long to appear.
    Job(Duration),
    /// For good: it joins again whenever the head comes back.
    Standing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentSpec {
    pub name: String,
    pub head: HeadAddress,
    pub lifetime: NodeLifetime,
    pub in_job: Option<NodeRank>,
    pub inventory: Inventory,
    /// Absent on a single machine, where nothing listens on the network.
    pub network: Option<Network>,
    /// What its ranks run in place of the driver's executable.
    pub script: Option<Script>,
}

impl AgentSpec {
    pub(crate) fn forwarded_signals(&self) -> &[i32] {
        self.script.as_ref().map_or(&[], |script| &script.signals)
    }

    pub(super) fn share(&self) -> Option<Share> {
        let Script { processes, role, local_addr, .. } = self.script.as_ref()?;
        Some(Share { processes: *processes, role: role.clone(), address: local_addr.clone() })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    pub token: Token,
    /// Where to listen. If absent, wherever the connection to the head suggests.
    pub listen: Option<IpAddr>,
    pub port: u16,
    /// The address that the user chose for this node.
    pub advertise: Option<IpAddr>,
}

/// Which streams of which local ranks, in torchrun's notation: 1 is the standard output, 2 the error and 3 both.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StreamSelection {
    OfAll(u8),
    ByLocalRank(BTreeMap<usize, u8>),
}

impl FromStr for StreamSelection {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bits = |text: &str| text.parse().ok().filter(|bits| *bits <= 3);
        let pair = |pair: &str| {
            pair.split_once(':').and_then(|(rank, streams)| Some((rank.parse().ok()?, bits(streams)?)))
        };
        let streams = bits(text)
            .map(Self::OfAll)
            .or_else(|| text.split(',').map(pair).collect::<Option<_>>().map(Self::ByLocalRank));
        streams.ok_or(
            "write 0 (none), 1 (stdout), 2 (stderr) or 3 (both), or one for each local rank, like `0:1,1:3`",
        )
    }
}

impl StreamSelection {
    pub(super) fn has(&self, local_rank: usize, channel: OutputChannel) -> bool {
        let bits = match self {
            Self::OfAll(bits) => *bits,
            Self::ByLocalRank(ranks) => ranks.get(&local_rank).copied().unwrap_or(0),
        };
        bits & if channel == OutputChannel::Stdout { 1 } else { 2 } != 0
    }
}
