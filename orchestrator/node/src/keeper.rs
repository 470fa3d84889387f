//! The keeper: the agent's parent, which does nothing until one of the two processes around it dies.
//!
//! If the agent is killed, its workers and their descendants fall to the keeper, which ends them. If the keeper
//! is killed, the agent sees their socket close and ends them itself. So no single SIGKILL leaves an orphan.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rankwise_core::node::{Escalation, ORPHAN_GRACE, STEP, StopSignal};
use rankwise_transport::limits;
use rankwise_transport::net::handover;
use rustix::process::{Pid, Signal, getpid, getppid};
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::AgentSpec;
use crate::os::lifeline::severed;
use crate::os::role::{Role, executable_of, own_entry, program_name, role_command};
use crate::os::signals::TerminationSignals;
use crate::os::tree::{self, ProcessTree};

/// An agent that was told to leave and has not, is frozen.
const AGENT_GRACE: Duration = ORPHAN_GRACE.saturating_add(Duration::from_millis(700));

/// Starts `role` from this executable, and hands it `spec`. It stays for as long as the socket is open.
fn start<C>(
    role: Role,
    spec: &AgentSpec,
    spawn: impl FnOnce(Command) -> io::Result<C>,
) -> io::Result<(C, UnixStream)> {
    let entry = own_entry().map_err(io::Error::other)?;
    let (mut command, lifeline) = role_command(entry, executable_of(entry), role, &program_name())?;
    // A script has the launcher's own input and output, as under torchrun.
    let input = io::stdin();
    let mut descriptors = Vec::new();
    if spec.script.is_some() {
        command.stdout(Stdio::inherit());
        descriptors.push(input.as_fd());
    }
    // First, since a script's command line can be longer than the socket holds.
    let child = spawn(command).map_err(limits::of_spawn)?;
    match handover::send_blocking(&lifeline, spec, &descriptors) {
        // The child has exited already, and its status says more.
        Err(cause) if matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {}
        sent => sent?,
    }
    Ok((child, lifeline))
}

async fn orphaned(lifeline: Option<UnixStream>) {
    let Some(lifeline) = lifeline else { return std::future::pending().await };
    let parent = getppid();
    // A child that the driver forked without exec holds the socket open after the driver's death.
    let reparented = async {
        while getppid() == parent {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::select! {
        () = severed(lifeline) => {}
        () = reparented => {}
    }
}

/// Runs an agent, and returns its exit status once no descendant is left.
pub fn keep(spec: &AgentSpec, lifeline: Option<UnixStream>) -> io::Result<i32> {
    tree::adopt_orphans()?;
    let is_top = lifeline.is_none();
    if !is_top {
        // A keeper that was stopped could not notice that it is orphaned.
        rustix::process::set_parent_process_death_signal(Some(Signal::CONT))?;
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut child_ended = signal(SignalKind::child())?;
        let mut signals = TerminationSignals::listen_also(spec.forwarded_signals())?;
        let (agent, to_agent) =
            start(Role::Agent, spec, |mut command| Ok(Pid::from_child(&command.spawn()?)))?;
        let mut to_agent = Some(to_agent);
        let mut orphaned = std::pin::pin!(orphaned(lifeline));
        let mut escalation = None::<Escalation>;
        let mut status = None;
        let mut has_agent_ended = false;
        loop {
            let mut grace = None;
            tokio::select! {
                _ = child_ended.recv() => {}
                () = tokio::time::sleep(STEP), if escalation.is_some() => {}
                () = &mut orphaned, if to_agent.is_some() => grace = Some(AGENT_GRACE),
                number = signals.next() => {
                    if is_top && signals.has_had_second_ctrl_c() {
                        status.get_or_insert(128 + number);
                        grace = Some(AGENT_GRACE);
                    } else if !has_agent_ended {
                        // It knows what the signal means for its ranks.
                        tree::signal(agent, number);
                    }
                }
            }
            let (ended, any_left) = tree::reap();
            if let Some((_, end)) = ended.iter().find(|(pid, _)| *pid == agent) {
                has_agent_ended = true;
                status.get_or_insert(end.exit_status().unwrap_or(1));
                grace = Some(ORPHAN_GRACE);
            }
            if !any_left {
                return Ok(status.unwrap_or(1));
            }
            let now = Instant::now();
            if let Some(grace) = grace {
                to_agent = None;
                escalation.get_or_insert(Escalation::new(now, grace)).hasten(now, grace);
            }
            if let Some(signal) = escalation.as_mut().and_then(|escalation| escalation.step(now)) {
                if signal == StopSignal::Term && has_agent_ended {
                    let (name, grace) = (&spec.name, humantime::format_duration(ORPHAN_GRACE));
                    let _ = writeln!(io::stderr(), "rankwise: warning: node {name} is ending the ranks that had not finished {grace} after its agent was gone");
                }
                let processes = ProcessTree::look();
                processes.signal(processes.children(getpid()), signal);
            }
        }
    })
}

/// A keeper that is this process's child.
pub struct Keeper {
    pid: Option<Pid>,
    lifeline: UnixStream,
    exited: tokio::sync::watch::Receiver<Option<std::process::ExitStatus>>,
}

impl Keeper {
    /// Call it on the control runtime, which reaps the child.
    pub fn start(spec: &AgentSpec) -> io::Result<Self> {
        let (mut child, lifeline) =
            start(Role::Keeper, spec, |command| tokio::process::Command::from(command).spawn())?;
        let pid = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        let (exit, exited) = tokio::sync::watch::channel(None);
        tokio::spawn(async move { exit.send_replace(child.wait().await.ok()) });
        Ok(Self { pid, lifeline, exited })
    }

    /// Waits until the keeper has exited, which it does last of all.
    pub async fn exited(&self) -> Option<std::process::ExitStatus> {
        self.exited.clone().wait_for(Option::is_some).await.ok().and_then(|status| *status)
    }

    /// Tells the keeper to end everything below it.
    pub fn dismiss(&self) {
        let _ = self.lifeline.shutdown(std::net::Shutdown::Both);
        // In case it was stopped.
        if let Some(pid) = self.pid.filter(|_| self.exited.borrow().is_none()) {
            let _ = rustix::process::kill_process(pid, Signal::CONT);
        }
    }
}
