//! The agent's process, from its start to its exit status.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use rankwise_transport::runtime::{exit_on_own_panic, spawn_supervised};
use rankwise_transport::signals::ENDING;
use rustix::process::{Signal, getppid, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use super::actor::{Agent, Message};
use super::membership;
use super::spec::{AgentSpec, NodeLifetime};
use crate::os::limits::raise_descriptor_limit;
use crate::os::signals::TerminationSignals;
use crate::os::{lifeline, tree};
use crate::probe::Monitor;

/// The agent process's whole life. Returns its exit status.
pub fn run(spec: AgentSpec, keeper: UnixStream) -> io::Result<i32> {
    tree::adopt_orphans()?;
    raise_descriptor_limit();
    exit_on_own_panic(Some(std::thread::current().id()));
    let parent = getppid();
    let status = serve(spec, keeper);
    // A keeper that was stopped would never see this process end.
    if let Some(keeper) = parent.filter(|_| getppid() == parent) {
        let _ = kill_process(keeper, Signal::CONT);
    }
    status
}

/// Whether a signal to this node ends its ranks. If not, it is the driver's to act on.
fn ends_node(spec: &AgentSpec, number: i32) -> bool {
    let is_standing = matches!(spec.lifetime, NodeLifetime::Standing);
    ENDING.contains(&number) || spec.script.is_some() || (number == libc::SIGQUIT && is_standing)
}

fn serve(spec: AgentSpec, keeper: UnixStream) -> io::Result<i32> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut child_ended = signal(SignalKind::child())?;
        // So that a log which reaches `ulimit -f` fails as a full disk does.
        let _file_too_large = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
        let mut signals = TerminationSignals::listen_also(spec.forwarded_signals())?;
        let (exit, mut exited) = tokio::sync::mpsc::unbounded_channel();
        let gpus = spec.inventory.gpus.clone();
        let monitor = Monitor::start(&spec.inventory.gpus)?;
        let mut health = monitor.health.clone();
        let for_head = health.clone();
        let (name, is_standing) = (spec.name.clone(), matches!(spec.lifetime, NodeLifetime::Standing));
        let exit_on_failure = exit.clone();
        // The workers then fall to the keeper, which ends them.
        let on_failure = move |why| {
            let _ = writeln!(io::stderr(), "rankwise: node {name} is ending its workers, because {why}");
            let _ = exit_on_failure.send(1);
        };
        let agent = spawn_supervised("its agent", Agent { gpus, monitor, is_standing }, exit, on_failure)
            .await
            .map_err(io::Error::other)?;
        let (signalled, is_signalled) = tokio::sync::watch::channel(false);
        let dismissed = async {
            tokio::select! {
                () = lifeline::severed(keeper) => 0,
                status = membership::serve(spec.clone(), agent.clone(), for_head, is_signalled) => status,
            }
        };
        let mut dismissed = std::pin::pin!(dismissed);
        let mut is_leaving = false;
        loop {
            let message = tokio::select! {
                status = exited.recv() => return Ok(status.unwrap_or(1)),
                _ = child_ended.recv() => Message::Sweep,
                signal = signals.next() => {
                    let ends_node = ends_node(&spec, signal);
                    if ends_node {
                        signalled.send_replace(true);
                    }
                    Message::Signalled { signal, ends_node }
                }
                Ok(()) = health.changed() => Message::Sweep,
                status = &mut dismissed, if !is_leaving => {
                    is_leaving = true;
                    Message::Leave(status)
                }
            };
            let _ = agent.cast(message);
        }
    })
}
