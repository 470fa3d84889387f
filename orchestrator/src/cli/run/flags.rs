//! torchrun's flags.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::FalseyValueParser;
use rankwise_node::agent::StreamSelection;

use super::values::{Processes, RendezvousConf, local_ranks, node_counts};
use crate::config::{parse_duration, parse_period_or_off};

/// As for torchrun, a flag may be shortened, and may have underscores for its hyphens.
#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Options {
    /// Processes on this node: a number, `gpu`, `npu`, `xpu`, `cpu` or `auto` [default: 1]
    #[arg(long, env = "PET_NPROC_PER_NODE", conflicts_with = "config")]
    pub(super) nproc_per_node: Option<Processes>,
    /// How many nodes run this command. With a range and c10d, the job restarts at the new size when one is lost or joins
    #[arg(long, env = "PET_NNODES", value_name = "N|MIN:MAX", default_value = "1", value_parser = node_counts)]
    pub(super) nnodes: (usize, usize),
    /// This node's number, with the static backend
    #[arg(long, env = "PET_NODE_RANK", default_value_t = 0)]
    pub(super) node_rank: i64,
    /// Node 0's address, with the static backend
    #[arg(long, env = "PET_MASTER_ADDR", default_value = "127.0.0.1")]
    pub(super) master_addr: String,
    /// The script's MASTER_PORT. Nodes meet at the port 1000 above it [default: a free one, or 29500 for several nodes]
    #[arg(long, env = "PET_MASTER_PORT")]
    pub(super) master_port: Option<u16>,
    /// One node, on a free port
    #[arg(long, env = "PET_STANDALONE", value_parser = FalseyValueParser::new())]
    pub(super) standalone: bool,
    /// `static`, where each node has its `--node-rank`, or `c10d`, where nodes are numbered by their names
    #[arg(long, env = "PET_RDZV_BACKEND", default_value = "static")]
    pub(super) rdzv_backend: String,
    /// Where the nodes meet
    #[arg(
        long,
        env = "PET_RDZV_ENDPOINT",
        value_name = "HOST[:PORT]",
        default_value = "",
        hide_default_value = true
    )]
    pub(super) rdzv_endpoint: String,
    /// Names the job. A node with another is refused
    #[arg(long, env = "PET_RDZV_ID", default_value = "none")]
    pub(super) rdzv_id: String,
    /// Such as `join_timeout=600,last_call_timeout=30,is_host=1`
    #[arg(
        long,
        env = "PET_RDZV_CONF",
        value_name = "KEY=VALUE,…",
        default_value = "",
        hide_default_value = true
    )]
    pub(super) rdzv_conf: RendezvousConf,
    /// With c10d, this node's name, and the MASTER_ADDR if it has rank 0
    #[arg(long, env = "PET_LOCAL_ADDR")]
    pub(super) local_addr: Option<String>,
    /// How often all ranks are started again after a failure [default: 0, or the device group's]
    #[arg(long, env = "PET_MAX_RESTARTS")]
    pub(super) max_restarts: Option<usize>,
    /// Fail, and show the stacks, when no rank has printed for this long, like `10min`
    #[arg(long, env = "PET_HANG_TIMEOUT", value_name = "TIME", default_value = "off", value_parser = parse_period_or_off)]
    pub(super) hang_timeout: std::option::Option<Duration>,
    /// How long ranks get from the signal to SIGKILL [default: 30]
    #[arg(long, env = "PET_SHUTDOWN_TIMEOUT", value_name = "SECONDS", value_parser = parse_duration)]
    pub(super) shutdown_timeout: Option<Duration>,
    /// The signals that ranks are passed as they are
    #[arg(
        long,
        env = "PET_SIGNALS_TO_HANDLE",
        value_name = "NAMES",
        default_value = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
    )]
    pub(super) signals_to_handle: String,
    /// The ROLE_NAME of this node's ranks
    #[arg(long, env = "PET_ROLE", default_value = "default")]
    pub(super) role: String,
    /// Where the files of `--tee` and `--redirects` go [default: the run's folder]
    #[arg(long, env = "PET_LOG_DIR")]
    pub(super) log_dir: Option<OsString>,
    /// Streams that are marked with their rank, and also go to files: 1 stdout, 2 stderr, 3 both, or like `0:1,1:3`
    #[arg(long, env = "PET_TEE", short, default_value = "0")]
    pub(super) tee: StreamSelection,
    /// Streams that go only to files, written as for `--tee`
    #[arg(long, env = "PET_REDIRECTS", short, default_value = "0")]
    pub(super) redirects: StreamSelection,
    /// Show only these local ranks, like `0,1`
    #[arg(long, env = "PET_LOCAL_RANKS_FILTER", value_name = "RANKS", default_value = "", hide_default_value = true, value_parser = local_ranks)]
    pub(super) local_ranks_filter: std::vec::Vec<usize>,
    /// Lines of `--tee` with one of these texts also go to filtered_stdout.log
    #[arg(long, env = "PET_DUPLICATE_STDOUT_FILTERS", value_name = "TEXT,…")]
    pub(super) duplicate_stdout_filters: Option<String>,
    /// The same for filtered_stderr.log
    #[arg(long, env = "PET_DUPLICATE_STDERR_FILTERS", value_name = "TEXT,…")]
    pub(super) duplicate_stderr_filters: Option<String>,
    /// Run the script as `python -m`
    #[arg(long, env = "PET_MODULE", short, value_parser = FalseyValueParser::new())]
    pub(super) module: bool,
    /// Run the script as a program of its own
    #[arg(long, env = "PET_NO_PYTHON", value_parser = FalseyValueParser::new())]
    pub(super) no_python: bool,
    /// Run the script with `runpy.run_path`
    #[arg(long, env = "PET_RUN_PATH", value_parser = FalseyValueParser::new())]
    pub(super) run_path: bool,
    /// Give each rank LOCAL_RANK=0, and show it only its own GPU
    #[arg(long, env = "PET_VIRTUAL_LOCAL_RANK", value_parser = FalseyValueParser::new())]
    pub(super) virtual_local_rank: bool,
    /// Keep each rank on the CPUs near its GPU
    #[arg(long, value_parser = ["node", "socket", "exclusive", "core-complex"])]
    pub(super) numa_binding: Option<String>,
    /// No effect: an exit is noticed at once
    #[arg(long, env = "PET_MONITOR_INTERVAL")]
    pub(super) monitor_interval: Option<f64>,
    /// No effect: every rank is a new process
    #[arg(long, env = "PET_START_METHOD", value_parser = ["spawn", "fork", "forkserver"])]
    pub(super) start_method: Option<String>,
    /// No effect. A plug-in is refused
    #[arg(long, env = "PET_EVENT_LOG_HANDLER")]
    pub(super) event_log_handler: Option<String>,
    /// Only `default`. A plug-in is refused
    #[arg(long)]
    pub(super) logs_specs: Option<String>,
    /// Take the ranks and their devices from this config
    #[arg(long, value_name = "FILE", requires = "group")]
    pub(super) config: Option<PathBuf>,
    /// The config's device group to run on
    #[arg(long, value_name = "NAME", requires = "config")]
    pub(super) group: Option<String>,
    /// The script, and its arguments. In those, `${local_rank}` stands for that number, and `$$` for `$`
    #[arg(required = true)]
    pub(super) script: Vec<OsString>,
}
