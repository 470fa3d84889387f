//! `rankwise run`: a stand-in for torchrun. Node 0 is the job's driver, and the others are its nodes.

mod flags;

use std::net::{ToSocketAddrs, UdpSocket};
use std::time::Duration;

use rankwise_node::agent::{AgentSpec, NodeLifetime, Script};
use rankwise_node::console::Console;
use rankwise_node::head::HeadMode;
use rankwise_node::keeper;
use rankwise_node::local::{self, LocalNode};
use rankwise_node::os::env::variable;
use rankwise_node::os::role::own_entry;
use rankwise_node::os::signals::TerminationSignals;
use rankwise_node::probe::probe_inventory;
use rankwise_node::programs::own_program;
use rankwise_proto::address::{HeadAddress, HostPort};
use rankwise_proto::env_names::{DEVICE_MASKS, MASTER_ADDR, MASTER_PORT};
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::agent::RankSetup;
use rankwise_proto::messages::head::NodeRank;
use rankwise_proto::resources::Device;
use rankwise_transport::runtime::CONTROL;

use self::flags::Meeting;
pub(super) use self::flags::Options;
use super::output::system;
use crate::config::mistake::suggest;
use crate::config::{Config, GroupConfig, Settings};
use crate::driver::exit;
use crate::driver::job::{self, Job};
use crate::driver::supervisor::ScriptEnd;
use crate::site::LaunchMode;

/// As long as torchrun waits for its nodes, and for a script to act on SIGTERM.
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);

const GRACE: Duration = Duration::from_secs(30);

fn refuse(problem: String) -> Error {
    error(ErrorKind::Config, problem)
}

/// The config, and the name of the group to run on.
fn config(options: &Options, script: &Script) -> Result<(Config, String), Error> {
    let (Some(file), Some(name)) = (&options.config, options.group.clone()) else {
        let group = GroupConfig::new(&options.role, Device::Cpu)
            .ranks(options.nnodes * script.processes.unwrap_or(1));
        let builder = Config::builder().group(group).placement_timeout(JOIN_TIMEOUT).shutdown_grace(GRACE);
        return Ok((builder.build()?, options.role.clone()));
    };
    let config = Config::load(file)?;
    let names: Vec<&str> = config.groups.iter().map(|group| group.name()).collect();
    if !names.contains(&name.as_str()) {
        return Err(refuse(format!("{} has no group `{name}`; {}", file.display(), suggest(&name, &names))));
    }
    Ok((config, name))
}

fn is_this_machine(head: &HostPort) -> bool {
    (head.host.as_str(), 0)
        .to_socket_addrs()
        .into_iter()
        .flatten()
        .any(|address| UdpSocket::bind(address).is_ok())
}

async fn supervise(
    options: Options,
    (config, name): (Config, String),
    settings: Settings,
    mode: LaunchMode,
    mut signals: TerminationSignals,
) -> Result<i32, Error> {
    // A script hears of a signal itself, and saves within `shutdown_grace`.
    let settings = Settings { preemption_grace: None, ..settings };
    let console = Console::start(own_entry()?).map_err(system)?;
    let title = config.experiment.clone().unwrap_or_else(|| options.script_name());
    let job_name = job::name(&title, Some(&*options.rdzv_id).filter(|id| *id != "none"));
    let starting = Job::start(job_name, config, settings, mode, console, exit::register);
    let job = tokio::select! {
        job = starting => job?,
        number = signals.next() => return Ok(128 + number),
    };
    let group = job
        .groups()?
        .into_iter()
        .find(|group| group.spec.name() == name)
        .ok_or_else(|| refuse(format!("there is no group `{name}`")))?;
    let max_restarts = options.max_restarts.unwrap_or(group.spec.max_restarts);
    let (address, port) = options.master();
    let prepare = |setup: &mut RankSetup, restart_count: usize| {
        if options.config.is_none() {
            setup.unset.clear();
            setup.env.retain(|name, _| {
                !DEVICE_MASKS.contains(&name.as_str()) && !name.ends_with("_NAME") && name != "NODE_RANK"
            });
        }
        let torchruns = [
            ("ROLE_RANK", Some(setup.position.rank.to_string())),
            ("ROLE_WORLD_SIZE", Some(group.world_size().to_string())),
            ("TORCHELASTIC_RESTART_COUNT", Some(restart_count.to_string())),
            ("TORCHELASTIC_MAX_RESTARTS", Some(max_restarts.to_string())),
            // No store is hosted here, so rank 0 must make it.
            ("TORCHELASTIC_USE_AGENT_STORE", Some("False".to_owned())),
            (MASTER_ADDR, address.clone()),
            (MASTER_PORT, port.map(|port| port.to_string())),
        ];
        setup.env.extend(torchruns.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    };
    let end = group.script_runner().run(max_restarts, &mut signals, prepare).await;
    job.shut_down("the script has ended").await?;
    end.map(|end| if let ScriptEnd::Interrupted(number) = end { 128 + number } else { 0 })
}

/// Node 0's part. Gives `None` if `may_yield`, and another process has the head's port already.
async fn drive(
    options: Options,
    script: Script,
    job: Option<(NodeRank, HostPort)>,
    may_yield: bool,
) -> Result<Option<i32>, Error> {
    let config = config(&options, &script)?;
    let signals = TerminationSignals::listen().map_err(system)?;
    let settings = config.0.settings()?;
    let (head_mode, listen, mode) = match job {
        Some((in_job, head)) => (
            HeadMode::Job(in_job),
            Some(head.clone()),
            LaunchMode::Job { node_rank: 0, nnodes: options.nnodes, head },
        ),
        None => (HeadMode::OneMachine, None, LaunchMode::OneMachine),
    };
    match LocalNode::start(head_mode, listen, settings.liveness_timeout, Some(script)).await {
        Err(taken) if may_yield && taken.kind() == ErrorKind::Network => return Ok(None),
        local_node => local::set_job_node(local_node?),
    }
    let status = supervise(options, config, settings, mode, signals).await;
    exit::finish(*status.as_ref().unwrap_or(&1)).await;
    status.map(Some)
}

pub(super) fn run(options: Options) -> Result<i32, Error> {
    let script = options.script(&probe_inventory()?).map_err(refuse)?;
    let meeting = options.meeting().map_err(refuse)?;
    let (head, node_rank) = match meeting {
        Meeting::Alone => {
            return Ok(CONTROL.wait(drive(options, script, None, false)).map_err(system)??.unwrap_or(1));
        }
        Meeting::Numbered { head, node_rank } => (head, Some(node_rank)),
        Meeting::Unnumbered { head } => (head, None),
    };
    let program = own_program().map_err(system)?;
    let run_id = Some(options.rdzv_id.clone());
    let in_job = NodeRank {
        node_rank: node_rank.unwrap_or(0),
        nnodes: options.nnodes,
        program,
        is_flexible: false,
        run_id,
    };
    if node_rank.map_or_else(|| is_this_machine(&head), |rank| rank == 0) {
        let driving =
            drive(options, script.clone(), Some((in_job.clone(), head.clone())), node_rank.is_none());
        if let Some(status) = CONTROL.wait(driving).map_err(system)?? {
            return Ok(status);
        }
    }
    let chosen = variable("RANKWISE_PLACEMENT_TIMEOUT").map(|_| Settings::from_environment()).transpose()?;
    let lifetime = NodeLifetime::Job(chosen.map_or(JOIN_TIMEOUT, |settings| settings.placement_timeout));
    let node = local::node_spec(
        HeadAddress::Remote(head),
        lifetime,
        Some(NodeRank { is_flexible: node_rank.is_none(), ..in_job }),
    )?;
    let status = keeper::keep(&AgentSpec { script: Some(script), ..node }, None).map_err(system)?;
    if status == 1 {
        Err(error(ErrorKind::WorkerLost, "the job failed; node 0 reports the first cause"))
    } else {
        Ok(status)
    }
}
