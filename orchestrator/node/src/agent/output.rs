//! Reads a worker's output, writes it to a file, and forwards it line by line.
//!
//! Memory is bounded at every step, so a rank that prints faster than its output is taken waits on a full pipe.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::OptionFuture;
use parking_lot::Mutex;
use rankwise_proto::messages::agent::{FromAgent, Output, OutputChannel};
use rankwise_proto::messages::worker::GroupIdentity;
use rankwise_transport::limits::explained;
use rankwise_transport::runtime::DATA;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use super::disk::QueuedFile;
use super::job_context::JobContext;
use super::lines::{LastLines, Splitter};
use super::showing::{Showing, Tee};
use super::terminal;
use crate::console::STALL_TIMEOUT;

/// A pipe's default capacity, so one read empties it.
const READ_SIZE: usize = 64 << 10;

/// How often the state of a progress bar is shown.
const REDRAW_EVERY: Duration = Duration::from_secs(1);

/// How long the news of a rank's end waits for its output to be written.
const BRIEFLY: Duration = Duration::from_millis(250);

enum Command {
    Report(Box<dyn FnOnce(Vec<String>) -> FromAgent + Send>),
    BeginGrace(Duration),
    Finish,
}

pub(super) struct OutputHandle {
    commands: mpsc::UnboundedSender<Command>,
    file: Option<PathBuf>,
    last_read: Arc<Mutex<Instant>>,
}

impl OutputHandle {
    pub fn start(
        context: &Arc<JobContext>,
        group: &GroupIdentity,
        rank: usize,
        [stdout, stderr]: [OwnedFd; 2],
        [shown_out, shown_err]: [Showing; 2],
        ended: impl FnOnce() + Send + 'static,
    ) -> io::Result<Self> {
        let data = DATA.handle()?;
        let _entered = data.enter();
        let open = |reader: OwnedFd, channel, showing| {
            rustix::io::ioctl_fionbio(&reader, true)?;
            io::Result::Ok(Pipe {
                is_terminal: rustix::termios::isatty(&reader),
                reader: Some(Receiver::from_owned_fd_unchecked(reader)?),
                channel,
                showing,
                lines: Splitter::default(),
            })
        };
        let pipes = [
            open(stdout, OutputChannel::Stdout, shown_out)?,
            open(stderr, OutputChannel::Stderr, shown_err)?,
        ];
        let log = context.logs.as_ref().map(|folder| folder.log_of(&group.name, rank, group.restart_count));
        let log = log.map(|(path, open)| (path, QueuedFile::new(&context.disk, open)));
        let file = log.as_ref().map(|(path, _)| path.clone());
        let last_read = Arc::new(Mutex::new(Instant::now()));
        let reader = Reader {
            last_read: last_read.clone(),
            context: context.clone(),
            group: group.name.clone(),
            rank,
            pipes,
            log,
            last: LastLines::default(),
            unshown: 0,
            unlogged: 0,
            has_warned_of_disk: AtomicBool::new(false),
            next_redraw: None,
            stall_timeout: STALL_TIMEOUT,
        };
        let (commands, inbox) = mpsc::unbounded_channel();
        data.spawn(async move {
            reader.run(inbox).await;
            ended();
        });
        Ok(Self { commands, file, last_read })
    }

    /// How long ago the rank last printed, or else started.
    pub fn silence(&self) -> Duration {
        self.last_read.lock().elapsed()
    }

    pub fn file(&self) -> Option<PathBuf> {
        self.file.clone()
    }

    /// Sends the driver a message made of the last lines, which include all that was written before now.
    pub fn with_last_lines(&self, message: impl FnOnce(Vec<String>) -> FromAgent + Send + 'static) {
        let _ = self.commands.send(Command::Report(Box::new(message)));
    }

    /// A console or a disk that has stalled must not use up the rank's time to save.
    pub fn begin_grace(&self, grace: Duration) {
        let _ = self.commands.send(Command::BeginGrace(grace));
    }

    /// Reads what is left, and ends.
    pub fn finish(&self) {
        let _ = self.commands.send(Command::Finish);
    }
}

struct Pipe {
    /// Absent after its end.
    reader: Option<Receiver>,
    is_terminal: bool,
    channel: OutputChannel,
    showing: Showing,
    lines: Splitter,
}

impl Pipe {
    async fn readable(&self) {
        match &self.reader {
            Some(reader) => {
                let _ = reader.readable().await;
            }
            None => std::future::pending().await,
        }
    }
}

fn count_lines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

struct Reader {
    context: Arc<JobContext>,
    group: String,
    rank: usize,
    pipes: [Pipe; 2],
    log: Option<(PathBuf, QueuedFile)>,
    last: LastLines,
    last_read: Arc<Mutex<Instant>>,
    /// Lines that were not forwarded, because the driver was not showing them.
    unshown: usize,
    /// Lines that were not written, because the disk was not taking them.
    unlogged: usize,
    has_warned_of_disk: AtomicBool,
    next_redraw: Option<Instant>,
    stall_timeout: Duration,
}

impl Reader {
    async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            let readable = async {
                let at = tokio::select! {
                    () = self.pipes[0].readable() => 0,
                    () = self.pipes[1].readable() => 1,
                };
                self.context.window.room(self.stall_timeout).await;
                self.context.disk.window.room(self.stall_timeout).await;
                if self.pipes[at].showing.file().is_some() {
                    self.await_script_disk().await;
                }
                at
            };
            let redraw = OptionFuture::from(self.next_redraw.map(tokio::time::sleep_until));
            let command = tokio::select! {
                biased;
                command = commands.recv() => command,
                Some(()) = redraw => {
                    self.redraw();
                    continue;
                }
                at = readable => {
                    self.read(at, Receiver::try_read);
                    tokio::task::yield_now().await;
                    continue;
                }
            };
            if let Some(Command::BeginGrace(grace)) = command {
                self.stall_timeout = (grace / 5).clamp(Duration::from_secs(1), STALL_TIMEOUT);
                continue;
            }
            // Straight from the descriptor: the runtime may not have noticed the last bytes yet.
            for at in 0..2 {
                // A terminal gives what it holds in small pieces.
                let mut left = if self.pipes[at].is_terminal { 2 * READ_SIZE } else { 1 };
                while left > 0
                    && let len @ 1.. = self.read(at, |reader, bytes| Ok(rustix::io::read(reader, bytes)?))
                {
                    left = left.saturating_sub(len);
                }
            }
            let Some(Command::Report(message)) = command else { break };
            // The report names the log file, which its reader may open next.
            let _ = timeout(BRIEFLY, self.context.disk.window.drained()).await;
            self.context
                .driver
                .send(&message(self.last.with(self.pipes.iter().map(|pipe| pipe.lines.unfinished()))));
        }
        for at in 0..2 {
            let lines = self.pipes[at].lines.finish();
            self.pass_on(at, &[], lines);
        }
        self.tell_unshown();
        self.tell_unlogged();
        // A driver that is still there asks for the rest to be waited for.
        let _ = timeout(BRIEFLY, self.context.flush_output()).await;
        self.check_files();
    }

    /// A file that the user has asked for misses nothing, so the rank waits for it.
    async fn await_script_disk(&self) {
        let window = &self.context.script_disk.window;
        window.room(self.stall_timeout).await;
        if window.is_stuck() && !self.has_warned_of_disk.swap(true, Ordering::Relaxed) {
            self.warn("it waits for the files of `--tee` or `--redirects`, whose disk does not answer");
        }
        window.room_however_late().await;
    }

    fn redraw(&mut self) {
        self.next_redraw = None;
        for at in 0..2 {
            let Some(state) = self.pipes[at].lines.take_state() else { continue };
            match &self.pipes[at].showing {
                Showing::Driver => self.show(at, state),
                Showing::Tee(tee) => self.show(at, [&tee.mark, state.trim_ascii_end(), b"\n"].concat()),
                Showing::Raw | Showing::Redirect(_) | Showing::Hidden => {}
            }
        }
    }

    /// Gives how many bytes there were.
    fn read(&mut self, at: usize, read: impl Fn(&Receiver, &mut [u8]) -> io::Result<usize>) -> usize {
        let pipe = &mut self.pipes[at];
        let mut bytes = [0; READ_SIZE];
        match pipe.reader.as_ref().map(|reader| read(reader, &mut bytes)) {
            Some(Ok(len @ 1..)) => {
                *self.last_read.lock() = Instant::now();
                if let Some(reader) = pipe.reader.as_ref().filter(|_| pipe.is_terminal) {
                    terminal::copy_size(pipe.channel, reader);
                }
                let lines = pipe.lines.push(&bytes[..len]);
                if pipe.lines.is_redrawn() {
                    self.next_redraw.get_or_insert_with(|| Instant::now() + REDRAW_EVERY);
                }
                self.pass_on(at, &bytes[..len], lines);
                return len;
            }
            Some(Err(error))
                if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {}
            _ => pipe.reader = None,
        }
        0
    }

    /// `lines` are those that `bytes` completes.
    fn pass_on(&mut self, at: usize, bytes: &[u8], lines: Vec<u8>) {
        self.check_files();
        match &self.log {
            Some(_) if self.context.disk.window.is_stuck() => self.unlogged += count_lines(&lines),
            Some((_, log)) if !lines.is_empty() => {
                log.write(lines.clone());
                self.tell_unlogged();
            }
            _ => {}
        }
        self.last.push(&lines);
        let showing = &self.pipes[at].showing;
        if let Some(file) = showing.file() {
            file.write(bytes.to_vec());
        }
        let shown = match showing {
            Showing::Driver => lines,
            Showing::Raw => bytes.to_vec(),
            Showing::Tee(tee) => tee.pass_on(&lines),
            Showing::Redirect(_) | Showing::Hidden => return,
        };
        self.show(at, shown);
    }

    /// Gives up the files that have failed.
    fn check_files(&mut self) {
        if let Some((path, log)) = &self.log
            && let Some(cause) = log.take_failure()
        {
            self.warn(&format!("its log file {} ends here: {}", path.display(), explained(&cause)));
            self.log = None;
        }
        for at in 0..2 {
            if let Showing::Tee(Tee { duplicates: Some(duplicates), .. }) = &self.pipes[at].showing
                && let Some(cause) = duplicates.file.take_failure()
            {
                self.warn(&format!("the file of its duplicated lines ends here: {cause}"));
            }
            if let Some(cause) = self.pipes[at].showing.file().and_then(QueuedFile::take_failure) {
                self.pipes[at].showing = Showing::Raw;
                self.warn(&format!(
                    "its output goes to the console from now on, because its file failed: {cause}"
                ));
            }
        }
    }

    fn show(&mut self, at: usize, shown: Vec<u8>) {
        if shown.is_empty() || self.context.window.is_stuck() {
            self.unshown += count_lines(&shown);
            return;
        }
        self.context.window.add(shown.len());
        self.tell_unshown();
        let channel = self.pipes[at].channel;
        let context = self.context.clone();
        match &self.context.script {
            Some((_, console)) => console.raw(channel, shown, move |len| context.window.remove(len)),
            None => context.driver.send(&FromAgent::Output(Output {
                group: self.group.clone(),
                rank: self.rank,
                channel,
                lines: shown,
            })),
        }
    }

    fn tell_unshown(&mut self) {
        let count = std::mem::take(&mut self.unshown);
        if count > 0 {
            let kept =
                self.log.as_ref().map_or(String::new(), |(path, _)| format!("; see {}", path.display()));
            self.warn(&format!(
                "{count} lines were not shown, because the driver's output was not being read{kept}"
            ));
        }
    }

    fn tell_unlogged(&mut self) {
        let count = std::mem::take(&mut self.unlogged);
        if count > 0 {
            self.warn(&format!(
                "{count} lines are missing from its log file, because the disk did not answer"
            ));
        }
    }

    fn warn(&self, text: &str) {
        self.context
            .driver
            .send(&FromAgent::Warning(format!("group `{}`, rank {}: {text}", self.group, self.rank)));
    }
}
