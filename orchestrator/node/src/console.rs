//! Shows workers' output and the framework's warnings, on a thread that may block.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankwise_proto::messages::agent::{Output, OutputChannel};
use rankwise_proto::program::EntryPoint;
use rankwise_transport::limits;
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::sync::{mpsc, oneshot, watch};

use crate::streams::{OwnStreams, Streams};

/// Whatever takes output is waited for until it has taken nothing for this long.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(15);

/// A pipe takes this much at once, so that other writers' lines fall only between lines.
const PIECE: usize = 4096;

/// Gets how many of the bytes that it came with are shown: none while that is under way, and then all.
type OnProgress = Box<dyn Fn(usize) + Send>;

enum Item {
    Output(Output, OnProgress),
    Raw(OutputChannel, Vec<u8>, OnProgress),
    Remark(String),
    Mark(oneshot::Sender<()>),
}

#[derive(Default)]
struct Backlog {
    bytes: usize,
    /// Whether anyone is still to wait for it.
    is_given_up: bool,
}

/// Its queue is bounded by the agents, which send more only as they hear that output was shown.
#[derive(Clone)]
pub struct Console {
    items: mpsc::UnboundedSender<Item>,
    backlog: Arc<watch::Sender<Backlog>>,
}

impl Console {
    /// Shows output on this process's own. Call it on the user's thread: a test's output is captured only on threads
    /// that descend from the test's.
    pub fn start(entry: &EntryPoint) -> io::Result<Self> {
        let (console, printer) = Self::new();
        let streams = OwnStreams::new(matches!(entry, EntryPoint::Test(_)));
        let thread = std::thread::Builder::new().name("rankwise-out".to_owned());
        thread.spawn(move || printer.run(&streams)).map_err(limits::of_spawn)?;
        Ok(console)
    }

    /// Nothing is shown until some thread runs the printer.
    pub fn new() -> (Self, Printer) {
        let (items, queue) = mpsc::unbounded_channel();
        let backlog = Arc::new(watch::Sender::default());
        (Self { items, backlog: backlog.clone() }, Printer { queue, backlog })
    }

    fn enqueue(&self, len: usize, item: Item) {
        // No change to those who wait for progress.
        self.backlog.send_if_modified(|backlog| {
            backlog.bytes += len;
            false
        });
        let _ = self.items.send(item);
    }

    pub fn output(&self, output: Output, on_progress: impl Fn(usize) + Send + 'static) {
        self.enqueue(output.lines.len(), Item::Output(output, Box::new(on_progress)));
    }

    /// Shows bytes as they are.
    pub fn raw(&self, channel: OutputChannel, bytes: Vec<u8>, on_progress: impl Fn(usize) + Send + 'static) {
        self.enqueue(bytes.len(), Item::Raw(channel, bytes, Box::new(on_progress)));
    }

    pub fn say(&self, text: String) {
        self.enqueue(0, Item::Remark(text));
    }

    pub fn warn(&self, text: impl std::fmt::Display) {
        self.say(format!("warning: {text}"));
    }

    /// Waits until everything so far is shown, for as long as the reader takes some. If it does not, that is said.
    pub async fn flush(&self) {
        let (mark, mut reached) = oneshot::channel();
        self.enqueue(0, Item::Mark(mark));
        let mut backlog = self.backlog.subscribe();
        loop {
            let limit = if backlog.borrow_and_update().is_given_up {
                Duration::from_millis(100)
            } else {
                STALL_TIMEOUT
            };
            tokio::select! {
                _ = &mut reached => return,
                moved = tokio::time::timeout(limit, backlog.changed()) => if moved.is_err() || limit < STALL_TIMEOUT { break },
            }
        }
        let bytes = backlog.borrow().bytes;
        self.give_up();
        if bytes > 0 {
            say_without_waiting(&format!(
                "rankwise: warning: up to {bytes} bytes of output were not shown, because they were not read; see `rankwise logs`\n"
            ));
        }
    }

    /// From now on, a flush hardly waits.
    pub fn give_up(&self) {
        self.backlog.send_modify(|backlog| backlog.is_given_up = true);
    }
}

/// The standard error may be what is not read, and the console's thread may hold its lock.
fn say_without_waiting(text: &str) {
    let stderr = rustix::stdio::stderr();
    if rustix::event::poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1) {
        let _ = rustix::io::write(stderr, text.as_bytes());
    }
}

/// The end of a console that writes.
pub struct Printer {
    queue: mpsc::UnboundedReceiver<Item>,
    backlog: Arc<watch::Sender<Backlog>>,
}

impl Printer {
    /// Blocks until the console and its clones are gone.
    pub fn run(mut self, streams: &dyn Streams) {
        let mut writer = Writer { streams, backlog: self.backlog, bar: None };
        while let Some(item) = self.queue.blocking_recv() {
            writer.take(item);
        }
    }
}

struct Writer<'a> {
    streams: &'a dyn Streams,
    backlog: Arc<watch::Sender<Backlog>>,
    /// The terminal whose last line is a progress bar, which whatever comes next replaces.
    bar: Option<OutputChannel>,
}

impl Writer<'_> {
    fn take(&mut self, item: Item) {
        if let Some(channel) = self.bar.take() {
            self.streams.write(channel, b"\r\x1b[K");
        }
        match item {
            Item::Output(output, on_progress) => {
                let mut text = marked(&output);
                // The state of a progress bar.
                if text.pop_if(|last| *last == b'\r').is_some() {
                    self.bar = Some(output.channel).filter(|&channel| self.streams.is_terminal(channel));
                    text.extend(self.bar.is_none().then_some(b'\n'));
                }
                self.show(output.channel, &text, output.lines.len(), &on_progress);
            }
            Item::Raw(channel, bytes, on_progress) => self.show(channel, &bytes, bytes.len(), &on_progress),
            Item::Remark(text) => {
                self.streams.write(OutputChannel::Stderr, format!("rankwise: {text}\n").as_bytes())
            }
            Item::Mark(reached) => _ = reached.send(()),
        }
    }

    /// `len` is what `text` counts for.
    fn show(&self, channel: OutputChannel, mut text: &[u8], len: usize, on_progress: &OnProgress) {
        let mut last_told = Instant::now();
        while !text.is_empty() {
            let line_end = text.get(..PIECE).and_then(|most| most.iter().rposition(|&byte| byte == b'\n'));
            let line_end = line_end
                .or_else(|| text.iter().position(|&byte| byte == b'\n').filter(|_| text.len() > PIECE));
            let (piece, rest) = text.split_at(line_end.map_or(text.len(), |at| at + 1));
            self.streams.write(channel, piece);
            text = rest;
            if last_told.elapsed() > STALL_TIMEOUT / 100 {
                last_told = Instant::now();
                self.backlog.send_modify(|_| ());
                on_progress(0);
            }
        }
        self.backlog.send_modify(|backlog| backlog.bytes -= len);
        on_progress(len);
    }
}

fn marked(Output { group, rank, lines, .. }: &Output) -> Vec<u8> {
    let mark = format!("[{group} {rank}] ");
    let mut text = Vec::with_capacity(lines.len() + mark.len());
    for line in lines.split_inclusive(|&byte| byte == b'\n') {
        text.extend_from_slice(mark.as_bytes());
        text.extend_from_slice(line);
    }
    text
}
