//! What a process does before `main`: it becomes a keeper, an agent, a worker or a node, if it was started as one.

use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rankwise_node::agent::{self, NodeLifetime};
use rankwise_node::head::HeadMode;
use rankwise_node::keeper;
use rankwise_node::local::{LocalNode, node_spec, set_job_node};
use rankwise_node::os::limits;
use rankwise_node::os::role::{Role, own_interpreter, program_name, set_own_entry};
use rankwise_node::programs::own_program;
use rankwise_proto::address::HeadAddress;
use rankwise_proto::error::{Error, ErrorKind, error};
use rankwise_proto::messages::head::NodeRank;
use rankwise_proto::program::EntryPoint;
use rankwise_transport::lane::LaneEnd;
use rankwise_transport::limits::{Shortage, explained};
use rankwise_transport::net::handover;
use rankwise_transport::runtime::CONTROL;
use rankwise_worker::registry::{FindType, find_linked};
use rankwise_worker::serve;
use serde::de::DeserializeOwned;

use crate::config::Settings;
use crate::driver::exit;
use crate::site::LaunchMode;

/// The instructions, their descriptors, and the socket to the parent.
fn instructions<T: DeserializeOwned>() -> io::Result<(T, Vec<OwnedFd>, UnixStream)> {
    let parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let (message, descriptors) = handover::receive(&parent)?;
    Ok((message, descriptors, parent))
}

fn run_as(role: Role, find_type: FindType) -> io::Result<i32> {
    // Started through /proc/self/exe, the process would be listed as `exe`.
    if own_interpreter().is_none()
        && let Ok(name) = std::ffi::CString::new(program_name())
    {
        let _ = rustix::thread::set_name(&name);
    }
    role.leave_terminal();
    match role {
        Role::Keeper | Role::Agent => {
            let (spec, input, parent) = instructions()?;
            input.into_iter().try_for_each(rustix::stdio::dup2_stdin)?;
            if role == Role::Keeper { keeper::keep(&spec, Some(parent)) } else { agent::run(spec, parent) }
        }
        Role::Worker => {
            let (identity, descriptors, agent) = instructions()?;
            let mut descriptors = descriptors.into_iter();
            let lane = LaneEnd::from_descriptors(&mut descriptors)?;
            io::stdout().flush()?;
            descriptors.try_for_each(rustix::stdio::dup2_stdout)?;
            serve::serve(identity, lane, agent, find_type).map(|()| 0)
        }
    }
}

/// Returns only in a process that the user started. True the first time.
pub(crate) fn assume_role(entry: EntryPoint) -> bool {
    let is_first = set_own_entry(entry);
    let Some(role) = Role::of_this_process() else { return is_first };
    std::process::exit(serve_as(role, find_linked))
}

/// Gives the process's exit status.
pub(crate) fn serve_as(role: Role, find_type: FindType) -> i32 {
    run_as(role, find_type).unwrap_or_else(|cause| {
        // A parent that went away has its own reasons, and has given them.
        if !matches!(
            cause.kind(),
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe
        ) {
            let _ = writeln!(io::stderr(), "{}: {}", role.name(), explained(&cause));
        }
        Shortage::of(&cause).map_or(1, limits::status_for)
    })
}

/// In one job on many machines, returns only on node 0. The others serve it, and exit with its status.
pub(crate) fn join_job() {
    match serve_unless_node_0() {
        Ok(None) => {}
        Ok(Some(status)) => std::process::exit(status),
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "rankwise: {error}");
            std::process::exit(if error.kind() == ErrorKind::Config { 2 } else { 1 });
        }
    }
}

/// On a further node of one job on many machines, serves node 0 to its end, and gives its status.
///
/// On node 0 the head starts now, so that nodes do not give up while `main` is busy before its first cluster.
pub(crate) fn serve_unless_node_0() -> Result<Option<i32>, Error> {
    let LaunchMode::Job { node_rank, nnodes, head } = LaunchMode::from_environment()? else {
        return Ok(None);
    };
    let trouble = |cause: io::Error| {
        error(ErrorKind::Spawn, format!("node {node_rank} cannot start: {}", explained(&cause)))
    };
    let program = own_program().map_err(trouble)?;
    let in_job = NodeRank { node_rank, nnodes, program, is_flexible: false, run_id: None };
    let settings = Settings::from_environment()?;
    if node_rank > 0 {
        let lifetime = NodeLifetime::Job(settings.placement_timeout);
        let spec = node_spec(HeadAddress::Remote(head), lifetime, Some(in_job))?;
        return keeper::keep(&spec, None).map(Some).map_err(trouble);
    }
    exit::install()?;
    let starting = LocalNode::start(HeadMode::Job(in_job), Some(head), settings.liveness_timeout, None);
    set_job_node(CONTROL.wait(starting).map_err(trouble)??);
    Ok(None)
}
