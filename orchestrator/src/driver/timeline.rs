//! Writes the ranks' spans as a Chrome trace, on a thread of its own.
//!
//! The file is a JSON array that is closed at shutdown. Perfetto also opens it before that, or after a crash.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rankwise_node::console::{Console, STALL_TIMEOUT};
use rankwise_proto::messages::span::{Span, SpanKind};
use rankwise_transport::limits;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

/// Beyond this many unwritten spans, further ones are dropped.
const MAX_QUEUED: usize = 100_000;

/// Of one rank, by its group and its number.
type RankSpans = ((String, usize), Vec<Span>);

#[derive(Default)]
struct Counts {
    queued: AtomicUsize,
    dropped: AtomicUsize,
    written: AtomicUsize,
}

pub(crate) struct Timeline {
    /// Absent once it is closed.
    queue: Mutex<Option<mpsc::UnboundedSender<RankSpans>>>,
    /// Closed when the thread ends.
    has_ended: watch::Receiver<()>,
    counts: Arc<Counts>,
    path: PathBuf,
    console: Console,
}

struct Trace {
    file: BufWriter<File>,
    /// Each rank is a process of the trace.
    processes: HashMap<(String, usize), usize>,
    /// Readers take a thread's id for 32 bits, and for one in the whole trace. So each gets the next number.
    threads: HashMap<(usize, u32), usize>,
    events: u64,
}

impl Trace {
    fn new(file: File) -> Self {
        Self { file: BufWriter::new(file), processes: HashMap::new(), threads: HashMap::new(), events: 0 }
    }

    fn write(&mut self, event: &Value) -> io::Result<()> {
        self.events += 1;
        write!(self.file, "{}\n{event}", if self.events > 1 { "," } else { "" })
    }

    fn add(&mut self, rank: (String, usize), spans: Vec<Span>) -> io::Result<()> {
        let (name, unused) = (format!("{} {}", rank.0, rank.1), self.threads.len() + 1);
        let pid = *self.processes.entry(rank).or_insert(unused);
        if self.threads.insert((pid, 0), pid).is_none() {
            self.write(&json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}))?;
        }
        for Span { kind, name, detail, start, length, thread, .. } in spans {
            if let SpanKind::Metric(value) = kind {
                // JSON has no other numbers.
                if value.is_finite() {
                    self.write(
                        &json!({"ph": "C", "name": name, "pid": pid, "ts": start, "args": {"value": value}}),
                    )?;
                }
                continue;
            }
            let unused = self.threads.len() + 1;
            let tid = *self.threads.entry((pid, thread)).or_insert(unused);
            let mut event = json!({"ph": "X", "cat": kind, "name": name, "pid": pid, "tid": tid, "ts": start, "dur": length});
            if !detail.is_empty() {
                event["args"] = json!({"fields": detail});
            }
            // Spans of one thread must nest, so those that overlap are written as a beginning and an end.
            if kind == SpanKind::Concurrent {
                (event["ph"], event["id2"]) = (json!("b"), json!({"local": format!("{:#x}", self.events)}));
                self.write(&event)?;
                (event["ph"], event["ts"]) = (json!("e"), json!(start + length));
            }
            self.write(&event)?;
        }
        Ok(())
    }

    fn run(mut self, queue: &mut mpsc::UnboundedReceiver<RankSpans>, counts: &Counts) -> io::Result<()> {
        self.file.write_all(b"[")?;
        while let Some((rank, spans)) = queue.blocking_recv() {
            let count = spans.len();
            self.add(rank, spans)?;
            counts.queued.fetch_sub(count, Relaxed);
            counts.written.fetch_add(count, Relaxed);
            if queue.is_empty() {
                self.file.flush()?;
            }
        }
        self.file.write_all(b"\n]\n")?;
        self.file.flush()
    }
}

impl Timeline {
    pub fn create(path: &Path, console: Console) -> io::Result<Self> {
        // Opening a pipe waits for its reader.
        let is_pipe = path.metadata().is_ok_and(|file| file.file_type().is_fifo());
        let file = (!is_pipe).then(|| File::create(path)).transpose()?;
        let (spans, mut queue) = mpsc::unbounded_channel();
        let (running, has_ended) = watch::channel(());
        let timeline = Self {
            queue: Mutex::new(Some(spans)),
            has_ended,
            counts: Arc::default(),
            path: path.to_owned(),
            console,
        };
        let (path, console, counts) =
            (timeline.path.clone(), timeline.console.clone(), timeline.counts.clone());
        let write = move || {
            let written = file
                .map_or_else(|| File::create(&path), Ok)
                .and_then(|file| Trace::new(file).run(&mut queue, &counts));
            if let Err(cause) = written {
                console.warn(format_args!("the timeline {} ends here: {cause}", path.display()));
            }
            drop(running);
        };
        std::thread::Builder::new()
            .name("rankwise-trace".to_owned())
            .spawn(write)
            .map_err(limits::of_spawn)?;
        Ok(timeline)
    }

    pub fn add(&self, group: &str, rank: usize, spans: Vec<Span>) {
        let queue = self.queue.lock();
        let Some(queue) = queue.as_ref().filter(|queue| !queue.is_closed()) else { return };
        if self.counts.queued.load(Relaxed) < MAX_QUEUED {
            self.counts.queued.fetch_add(spans.len(), Relaxed);
            let _ = queue.send(((group.to_owned(), rank), spans));
        } else if self.counts.dropped.fetch_add(spans.len(), Relaxed) == 0 {
            let path = self.path.display();
            self.console.warn(format_args!(
                "the timeline {path} is not taking spans as fast as they come, so some are dropped"
            ));
        }
    }

    /// Returns when the file is whole, or has taken nothing for a long time.
    pub async fn close(&self) {
        *self.queue.lock() = None;
        let mut missing = self.counts.dropped.load(Relaxed);
        loop {
            let written = self.counts.written.load(Relaxed);
            if tokio::time::timeout(STALL_TIMEOUT, self.has_ended.clone().changed()).await.is_ok() {
                break;
            }
            if self.counts.written.load(Relaxed) == written {
                missing += self.counts.queued.load(Relaxed).max(1);
                break;
            }
        }
        if missing > 0 {
            self.console.warn(format_args!("the timeline {} lacks {missing} spans", self.path.display()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn every_thread_of_many_ranks_has_an_id_of_its_own_in_32_bits() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (spans, mut queue) = mpsc::unbounded_channel();
        let span = |thread| {
            let (name, detail) = ("s".to_owned(), String::new());
            Span { kind: SpanKind::User, name, detail, start: 1, length: 1, thread, count: 1 }
        };
        for rank in (0..2000).chain(0..2000) {
            spans.send((("g".to_owned(), rank), vec![span(4_000_000), span(0)])).unwrap();
        }
        drop(spans);
        Trace::new(file.reopen().unwrap()).run(&mut queue, &Counts::default()).unwrap();
        let events: Vec<Value> = serde_json::from_reader(io::BufReader::new(file)).unwrap();
        let ids: HashSet<u64> = events.iter().filter_map(|event| event["tid"].as_u64()).collect();
        assert_eq!((ids.len(), ids.iter().max()), (4000, Some(&4000)));
    }
}
