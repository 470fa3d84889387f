//! One worker process, as its agent sees it.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::sync::Arc;

use rankwise_proto::env_names::{PRIVATE_VARIABLES, THREAD_COUNTS};
use rankwise_proto::error::RankLocation;
use rankwise_proto::exit_cause::ExitCause;
use rankwise_proto::messages::agent::{LaunchSpec, OutputChannel, RankSetup};
use rankwise_proto::messages::worker::{FromWorker, Identity, ToWorker};
use rankwise_transport::lane::LaneEnd;
use rankwise_transport::limits::{self, Shortage};
use rankwise_transport::link::{self, Closed, Sender, Side};
use rankwise_transport::net::handover;
use rankwise_transport::runtime::Task;
use rankwise_transport::signals::with_preempting_blocked;
use rustix::process::Pid;

use super::gpus;
use super::job_context::{JobContext, LaunchKey, WorkerEvent};
use super::output::OutputHandle;
use super::script::ScriptRank;
use super::showing::Showing;
use super::spec::Script;
use super::terminal;
use crate::os::env::set_environment;
use crate::os::role::{Role, python_worker_command, role_command};
use crate::os::tree;
use crate::stacks::RankKind;

pub(super) struct Worker {
    /// Absent once it is reaped, when the number may go to another process.
    pub pid: Option<Pid>,
    pub place: RankLocation,
    pub kind: RankKind,
    /// A script's `TORCHELASTIC_ERROR_FILE`.
    pub error_file: Option<PathBuf>,
    /// Positions in the inventory.
    pub gpus: Vec<usize>,
    pub link: Option<Sender<ToWorker>>,
    pub output: OutputHandle,
    pub has_output: bool,
    pub is_reported: bool,
    watch: Option<Task>,
}

fn executable<'a>(context: &'a JobContext, launch: &'a LaunchSpec) -> &'a Path {
    launch.python.as_ref().map_or(&context.executable, Path::new)
}

fn runs_python(context: &JobContext, launch: &LaunchSpec) -> bool {
    launch.python.is_some() || context.spec.entry.interpreter().is_some()
}

fn why_it_cannot_run(context: &JobContext, launch: &LaunchSpec, cause: &io::Error) -> String {
    if runs_python(context, launch) && Shortage::of(cause).is_none() {
        let python = executable(context, launch).display();
        return format!(
            "could not be started: {python}: {cause}; set the group's `python` to an interpreter on that node"
        );
    }
    let advice = match cause.raw_os_error() {
        Some(libc::ENOENT) => {
            "; the node lacks the program's dynamic loader, so build the program for this system"
        }
        Some(libc::ENOEXEC) => "; the program was built for another kind of processor",
        Some(libc::EACCES) => "; the folder is mounted `noexec`, so point RANKWISE_CACHE_DIR elsewhere",
        _ => "",
    };
    format!("could not be started: {}{advice}", limits::explained(cause))
}

/// The end to read, and the script's. It is a terminal where the script would write straight to one under torchrun.
fn open_stream(channel: OutputChannel, showing: &Showing) -> io::Result<(OwnedFd, OwnedFd)> {
    if matches!(showing, Showing::Raw)
        && let Some(ends) = terminal::open_like_own(channel)
    {
        return Ok(ends);
    }
    io::pipe().map(|(ours, theirs)| (ours.into(), theirs.into()))
}

impl Worker {
    /// Returns the caller's end of the lane too, unless the rank is a script.
    pub async fn start(
        context: &Arc<JobContext>,
        key: LaunchKey,
        launch: &LaunchSpec,
        setup: &RankSetup,
    ) -> Result<(Self, Option<LaneEnd>), String> {
        let on_event = context.on_event.clone();
        let rank = setup.position.rank;
        let tell = move |event| on_event(key, rank, event);
        match &context.script {
            Some((script, _)) => Self::spawn_script(context, script, launch, setup, tell)
                .await
                .map(|worker| (worker, None))
                .map_err(|cause| format!("could not be started: {}", limits::explained(&cause))),
            None => Self::spawn(context, launch, setup, tell)
                .map(|(worker, lane)| (worker, Some(lane)))
                .map_err(|cause| why_it_cannot_run(context, launch, &cause)),
        }
    }

    fn new(
        context: &JobContext,
        kind: RankKind,
        setup: &RankSetup,
        child: &Child,
        output: OutputHandle,
        watch: Option<Task>,
    ) -> Self {
        let place = RankLocation { node: context.node.clone(), pid: Some(child.id()), log: output.file() };
        Self {
            pid: Some(Pid::from_child(child)),
            place,
            kind,
            error_file: None,
            gpus: setup.gpus.clone(),
            link: None,
            output,
            has_output: true,
            is_reported: false,
            watch,
        }
    }

    async fn spawn_script(
        context: &Arc<JobContext>,
        script: &Script,
        launch: &LaunchSpec,
        setup: &RankSetup,
        tell: impl Fn(WorkerEvent) + Send + 'static,
    ) -> io::Result<Self> {
        let ScriptRank { mut command, showings, error_file } = script.prepare(context, launch, setup).await?;
        let (stdout, their_stdout) = open_stream(OutputChannel::Stdout, &showings[0])?;
        let (stderr, their_stderr) = open_stream(OutputChannel::Stderr, &showings[1])?;
        let output = OutputHandle::start(
            context,
            &launch.group,
            setup.position.rank,
            [stdout, stderr],
            showings,
            move || tell(WorkerEvent::OutputEnded),
        )?;
        let named = |cause: io::Error| {
            let cause = limits::of_spawn(cause);
            if Shortage::of(&cause).is_some() {
                return cause;
            }
            io::Error::new(
                cause.kind(),
                format!(
                    "{}: {cause}; a program must be executable, and on the PATH or named with a `/`",
                    script.command[0].display()
                ),
            )
        };
        let child = command.stdout(their_stdout).stderr(their_stderr).spawn().map_err(named)?;
        Ok(Self { error_file, ..Self::new(context, RankKind::Script, setup, &child, output, None) })
    }

    fn spawn(
        context: &Arc<JobContext>,
        launch: &LaunchSpec,
        setup: &RankSetup,
        tell: impl Fn(WorkerEvent) + Clone + Send + Sync + 'static,
    ) -> io::Result<(Self, LaneEnd)> {
        let rank = setup.position.rank;
        let group = &launch.group;
        let (entry, label) = (&context.spec.entry, format!("{} {rank}", group.name));
        let (mut command, socket) = if runs_python(context, launch) {
            python_worker_command(entry.interpreter(), executable(context, launch), &label)?
        } else {
            role_command(entry, &context.executable, Role::Worker, &label)?
        };
        let unset =
            THREAD_COUNTS.iter().filter(|name| std::env::var_os(name).is_none_or(|value| value.is_empty()));
        command.envs(unset.map(|name| (name, launch.threads.to_string()))).envs(&context.spec.env);
        set_environment(setup, &mut command);
        if !setup.gpus.is_empty() {
            gpus::set_up_nccl(&mut command, setup, &format!("{}-{}-{rank}", context.node, group.launch.0));
        }
        for name in PRIVATE_VARIABLES {
            command.env_remove(name);
        }
        if let Some(directory) = context.spec.directory.as_ref().filter(|directory| directory.is_dir()) {
            command.current_dir(directory);
        }
        let (stdout, their_stdout) = io::pipe()?;
        let (stderr, their_stderr) = io::pipe()?;
        let (near, far) = LaneEnd::pair()?;
        let ended = tell.clone();
        let output = OutputHandle::start(
            context,
            group,
            rank,
            [stdout.into(), stderr.into()],
            [Showing::Driver, Showing::Driver],
            move || ended(WorkerEvent::OutputEnded),
        )?;
        socket.set_nonblocking(true)?;
        command.stderr(their_stderr);

        // Nothing below can fail, so a process that was started is always known.
        let mut spawn = || command.spawn().map_err(limits::of_spawn);
        // A notice must not end a rank that has yet to install its handlers.
        let child =
            if context.spec.preemption_grace.is_some() { with_preempting_blocked(spawn)? } else { spawn()? };
        let pid = Pid::from_child(&child);
        let watched = context.clone();
        let identity = Identity { group: group.clone(), position: setup.position, listen: context.listen };
        let watch = Task::spawn(async move {
            let exit_cause = watch(&watched, pid, greet(socket, identity, far, their_stdout), &tell).await;
            tell(WorkerEvent::Unresponsive(exit_cause));
        });
        let kind = if runs_python(context, launch) { RankKind::PythonWorker } else { RankKind::RustWorker };
        Ok((Self::new(context, kind, setup, &child, output, Some(watch)), near))
    }

    pub fn forget_process(&mut self) {
        self.pid = None;
        self.link = None;
        self.watch = None;
    }
}

type Link = (Sender<ToWorker>, link::Inbox<FromWorker>);

async fn greet(
    socket: UnixStream,
    identity: Identity,
    lane: LaneEnd,
    stdout: io::PipeWriter,
) -> io::Result<Link> {
    let mut socket = tokio::net::UnixStream::from_std(socket)?;
    let [notifier, fd_channel, memory] = lane.descriptors();
    handover::send(&mut socket, &identity, &[notifier, fd_channel, memory, stdout.as_fd()]).await?;
    drop((lane, stdout));
    link::establish(socket, Side::Server).await
}

/// Returns when the process stops responding. If it exits, this task is dropped first.
async fn watch(
    context: &JobContext,
    pid: Pid,
    greeting: impl Future<Output = io::Result<Link>>,
    tell: &impl Fn(WorkerEvent),
) -> ExitCause {
    let liveness = context.spec.liveness_timeout;
    let start_timeout = context.spec.start_timeout;
    // Loading a large executable can take longer than a heartbeat may, so until then only a stop counts as frozen.
    let stalled = async {
        let step = liveness / 10;
        let mut waited = std::time::Duration::ZERO;
        let mut stopped = 0;
        while stopped < 9 && waited < start_timeout.max(liveness) {
            tokio::time::sleep(step).await;
            waited += step;
            stopped = if tree::is_stopped(pid) { stopped + 1 } else { 0 };
        }
        if stopped > 0 {
            ExitCause::Frozen(liveness)
        } else {
            ExitCause::NeverStarted(start_timeout.max(liveness))
        }
    };
    let greeted = tokio::select! {
        greeted = greeting => greeted,
        exit_cause = stalled => return exit_cause,
    };
    if let Ok((link, mut inbox)) = greeted {
        link.watch(liveness);
        tell(WorkerEvent::Linked(link));
        loop {
            match inbox.recv().await {
                Ok(message) => tell(WorkerEvent::Sent(message)),
                Err(Closed::Silent(limit)) => return ExitCause::Frozen(limit),
                Err(_) => break,
            }
        }
    }
    // A dying process closes its sockets first. Its exit status is the better report.
    tokio::time::sleep(liveness).await;
    ExitCause::Disconnected
}
