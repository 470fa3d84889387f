//! torchrun's command line, and what it means for this node.

use std::ffi::OsString;
use std::io::Read;
use std::path::PathBuf;
use std::str::FromStr;

use rankwise_node::agent::{Script, StreamSelection};
use rankwise_node::os::env::variable;
use rankwise_node::os::role::own_interpreter;
use rankwise_proto::address::HostPort;
use rankwise_proto::resources::{Inventory, MAX_RANKS};

/// torchrun's flags that have no counterpart here, each with what to do instead.
const UNSUPPORTED: [(&str, &str); 14] = [
    ("rdzv-conf", "set RANKWISE_PLACEMENT_TIMEOUT for the time that nodes get to join"),
    ("monitor-interval", "leave it out, since an exit is noticed at once"),
    ("start-method", "leave it out, since every rank is a new process"),
    ("event-log-handler", "leave it out"),
    ("run-path", "leave it out, and give the script's path"),
    ("local-ranks-filter", "use `--redirects` for the other ranks"),
    ("duplicate-stdout-filters", "filter the output of `rankwise logs`"),
    ("duplicate-stderr-filters", "filter the output of `rankwise logs`"),
    ("local-addr", "set RANKWISE_ADDRESS"),
    ("logs-specs", "leave it out"),
    ("numa-binding", "start the script through `numactl`, with `--no-python`"),
    ("signals-to-handle", "leave it out; SIGINT, SIGTERM and SIGHUP end the job"),
    ("shutdown-timeout", "set RANKWISE_SHUTDOWN_GRACE"),
    ("virtual-local-rank", "use `--config`, where each rank sees only its own device"),
];

const MASTER_PORT: u16 = 29500;

const RENDEZVOUS_PORT: u16 = 29400;

#[derive(Clone, Copy)]
enum Processes {
    Count(usize),
    Gpu,
    Cpu,
    Auto,
}

impl FromStr for Processes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.parse()) {
            (_, Ok(count @ 1..=MAX_RANKS)) => Ok(Self::Count(count)),
            ("gpu", _) => Ok(Self::Gpu),
            ("cpu", _) => Ok(Self::Cpu),
            ("auto", _) => Ok(Self::Auto),
            _ => Err("write a number above 0, `gpu`, `cpu` or `auto`"),
        }
    }
}

fn node_count(text: &str) -> Result<usize, &'static str> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    match (least.parse(), most.parse::<usize>()) {
        (Ok(least @ 1..=MAX_RANKS), Ok(most)) if least == most => Ok(least),
        (Ok(1..=MAX_RANKS), Ok(_)) => Err("an elastic range of nodes is not supported; give one number"),
        _ => Err("write a number above 0"),
    }
}

fn endpoint(text: &str) -> Result<Option<HostPort>, String> {
    // Launch scripts pass an empty one when they have none.
    Some(text)
        .filter(|text| !text.is_empty())
        .map(|text| {
            text.parse().or_else(|fault| format!("{text}:{RENDEZVOUS_PORT}").parse().map_err(|_| fault))
        })
        .transpose()
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Backend {
    /// Each node has its `--node-rank`
    Static,
    /// The node at `--rdzv-endpoint` is node 0, and the others are numbered as they join
    C10d,
}

/// Each flag may have underscores for its hyphens. As for torchrun, `PET_` and its name in capitals gives its default.
#[derive(clap::Args)]
#[command(args_override_self = true)]
pub(crate) struct Options {
    /// Processes on each node: a number, `gpu`, `cpu` or `auto` [default: 1]
    #[arg(long, aliases = ["nproc_per_node", "nproc"], env = "PET_NPROC_PER_NODE", conflicts_with = "config")]
    nproc_per_node: Option<Processes>,
    /// How many nodes run this command
    #[arg(long, env = "PET_NNODES", default_value = "1", value_parser = node_count)]
    pub nnodes: usize,
    /// This node's number, with the static backend
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", default_value_t = 0)]
    node_rank: usize,
    /// Node 0's address, with the static backend [default: 127.0.0.1]
    #[arg(long, alias = "master_addr", env = "PET_MASTER_ADDR")]
    master_addr: Option<String>,
    /// The script's MASTER_PORT. Nodes meet at the port 1000 above it [default: a free one, or 29500 for several nodes]
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT")]
    master_port: Option<u16>,
    /// One node, on a free port
    #[arg(long, env = "PET_STANDALONE", value_parser = clap::builder::FalseyValueParser::new())]
    standalone: bool,
    /// Where the nodes meet
    #[arg(long, alias = "rdzv_endpoint", env = "PET_RDZV_ENDPOINT", value_name = "HOST[:PORT]", default_value = "", hide_default_value = true, value_parser = endpoint)]
    rdzv_endpoint: std::option::Option<HostPort>,
    /// How nodes get their numbers
    #[arg(long, alias = "rdzv_backend", env = "PET_RDZV_BACKEND", default_value = "static")]
    rdzv_backend: Backend,
    /// Names the job. A node with another is refused
    #[arg(long, alias = "rdzv_id", env = "PET_RDZV_ID", default_value = "none")]
    pub rdzv_id: String,
    /// How often all ranks are started again after a failure [default: 0, or the device group's]
    #[arg(long, alias = "max_restarts", env = "PET_MAX_RESTARTS")]
    pub max_restarts: Option<usize>,
    /// The ranks' ROLE_NAME
    #[arg(long, env = "PET_ROLE", default_value = "default")]
    pub role: String,
    /// Where the files of `--tee` and `--redirects` go [default: the run's folder]
    #[arg(long, alias = "log_dir", env = "PET_LOG_DIR")]
    log_dir: Option<PathBuf>,
    /// Streams that are marked with their rank, and also go to files: 1 stdout, 2 stderr, 3 both, or like `0:1,1:3`
    #[arg(short, long, env = "PET_TEE", default_value = "0")]
    tee: StreamSelection,
    /// Streams that go only to files, written as for `--tee`
    #[arg(short, long, env = "PET_REDIRECTS", default_value = "0")]
    redirects: StreamSelection,
    /// Run the script as `python -m`
    #[arg(short, long, conflicts_with = "no_python")]
    module: bool,
    /// Run the script as a program of its own
    #[arg(long, alias = "no_python")]
    no_python: bool,
    /// Take the ranks and their devices from this config
    #[arg(long, value_name = "FILE", requires = "group")]
    pub config: Option<PathBuf>,
    /// The config's device group to run on
    #[arg(long, value_name = "NAME", requires = "config")]
    pub group: Option<String>,
    /// The script, and its arguments
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    script: Vec<OsString>,
}

/// How this node finds the others.
pub(super) enum Meeting {
    Alone,
    Numbered { head: HostPort, node_rank: usize },
    Unnumbered { head: HostPort },
}

fn python() -> OsString {
    let is_there = |name: &&str| {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(name).is_file())
    };
    // The command from the Python package runs scripts in its own environment, as torchrun does.
    let own = || own_interpreter().map(|interpreter| interpreter.executable.clone());
    let on_path = || ["python3", "python"].into_iter().find(is_there).unwrap_or("python3").into();
    variable("PYTHON_EXEC").map(OsString::from).or_else(own).unwrap_or_else(on_path)
}

impl Options {
    pub(super) fn script_name(&self) -> String {
        let script = &self.script[0];
        std::path::Path::new(script).file_name().unwrap_or(script).to_string_lossy().into_owned()
    }

    pub(super) fn script(&self, inventory: &Inventory) -> Result<Script, String> {
        // What clap does not know ends up in the script's place.
        if let Some(flag) = self.script[0]
            .to_str()
            .filter(|word| word.starts_with('-'))
            .and_then(|word| word.split('=').next())
        {
            let fix =
                UNSUPPORTED.iter().find(|(name, _)| *name == flag.trim_start_matches('-').replace('_', "-"));
            return Err(fix
                .map_or(format!("there is no flag `{flag}`; see `rankwise run --help`"), |(_, fix)| {
                    format!("torchrun's `{flag}` is not supported; {fix}")
                }));
        }
        let file = std::path::Path::new(&self.script[0]);
        let mut start = [0; 4];
        let is_binary = std::fs::File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == *b"\x7fELF";
        if is_binary && !self.no_python && !self.module {
            return Err(format!("{} is no Python script; add `--no-python`", file.display()));
        }
        let gpus = inventory.gpus.ids.len();
        let cores = (inventory.cores.0 as usize / 1000).max(1);
        let processes = match self.nproc_per_node.unwrap_or(Processes::Count(1)) {
            Processes::Count(count) => count,
            Processes::Gpu if gpus == 0 => {
                return Err(format!("`--nproc-per-node gpu` found no GPU: {}", inventory.gpus.explanation()));
            }
            Processes::Gpu => gpus,
            Processes::Cpu => cores,
            Processes::Auto => {
                [gpus, inventory.npus.ids.len()].into_iter().find(|count| *count > 0).unwrap_or(cores)
            }
        };
        let interpreter = (!self.no_python)
            .then(|| [python(), "-u".into()])
            .into_iter()
            .flatten()
            .chain(self.module.then(|| "-m".into()));
        Ok(Script {
            command: interpreter.chain(self.script.iter().cloned()).collect(),
            processes: self.config.is_none().then_some(processes),
            role: self.role.clone(),
            run_id: self.rdzv_id.clone(),
            log_dir: self.log_dir.clone(),
            tee: self.tee.clone(),
            redirects: self.redirects.clone(),
        })
    }

    /// The `MASTER_ADDR` and `MASTER_PORT` that the user has fixed.
    pub(super) fn master(&self) -> (Option<String>, Option<u16>) {
        let (address, port) = match &self.rdzv_endpoint {
            _ if self.standalone || self.rdzv_backend == Backend::C10d => (None, None),
            Some(endpoint) => (Some(endpoint.host.clone()), Some(endpoint.port)),
            None => (self.master_addr.clone(), self.master_port.or((self.nnodes > 1).then_some(MASTER_PORT))),
        };
        (address, port.filter(|port| *port != 0))
    }

    pub(super) fn meeting(&self) -> Result<Meeting, String> {
        let Self { nnodes, node_rank, .. } = *self;
        let is_static = self.rdzv_backend == Backend::Static && !self.standalone;
        if is_static && node_rank >= nnodes {
            return Err(format!(
                "`--node-rank` is {node_rank}, and must be below `--nnodes`, which is {nnodes}"
            ));
        }
        match (self.master(), self.rdzv_endpoint.clone().filter(|endpoint| endpoint.port != 0)) {
            _ if nnodes == 1 => Ok(Meeting::Alone),
            _ if self.standalone => Err("`--standalone` means one node; remove it, or `--nnodes`".to_owned()),
            // The script's rank 0 needs the port itself.
            ((host, Some(port)), _) => {
                let head = HostPort {
                    host: host.unwrap_or_else(|| "127.0.0.1".to_owned()),
                    port: port.checked_add(1000).unwrap_or_else(|| port - 1000),
                };
                Ok(Meeting::Numbered { head, node_rank })
            }
            (_, Some(head)) if !is_static => Ok(Meeting::Unnumbered { head }),
            _ => Err(
                "several nodes need a place to meet; give `--rdzv-endpoint HOST:PORT`, with a port above 0"
                    .to_owned(),
            ),
        }
    }
}
