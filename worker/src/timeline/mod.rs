//! Records what this process spends its time on, for the timeline file and for whoever watches.
//!
//! While neither is wanted, a span costs one load of a flag.

mod layer;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::layer::timeline_layer;
pub(crate) use self::layer::trace_unless_the_user_does;
use crate::codec::Payload;
use crate::process::Outlet;
use crate::protocol::News;

/// How long a look keeps the recording on.
const WATCHED_FOR: Duration = Duration::from_secs(15);
const RECENT_SPANS: usize = 240;
/// For a watcher, spans that are shorter than this and as close together become one.
const GRAIN: u64 = 20_000;
const BATCH: usize = 256;

/// What a span is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A function, a constructor or a drop.
    Call,
    /// A function that may overlap with others.
    Concurrent,
    /// A collective.
    Collective,
    /// A `tracing` span of the user's.
    User,
}

/// A stretch of time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Span {
    /// What it is of.
    pub kind: Kind,
    /// The function's, collective's or span's name.
    pub name: String,
    /// A span's fields, as text.
    pub detail: String,
    /// In microseconds since 1970, by its node's clock.
    pub start: u64,
    /// In microseconds.
    pub length: u64,
    /// The thread's id, or 0 for the one that runs the functions.
    pub thread: u32,
    /// How many short spans it stands for.
    pub count: u64,
}

struct Recorder {
    unsent: Vec<Span>,
    recent: VecDeque<Span>,
    watched_until: u64,
}

static IS_ON: AtomicBool = AtomicBool::new(false);
static RECORDER: Mutex<Recorder> =
    Mutex::new(Recorder { unsent: Vec::new(), recent: VecDeque::new(), watched_until: 0 });
/// The way to the file, and the thread that runs the functions.
static FILE: OnceLock<(Arc<Outlet>, std::thread::ThreadId)> = OnceLock::new();

/// Microseconds since 1970. One reading of the wall clock anchors all, so that spans nest exactly.
fn stamp(moment: Instant) -> u64 {
    static ANCHOR: OnceLock<(Instant, Duration)> = OnceLock::new();
    let (anchor, wall) =
        *ANCHOR.get_or_init(|| (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()));
    (wall + moment.saturating_duration_since(anchor))
        .saturating_sub(anchor.saturating_duration_since(moment))
        .as_micros() as u64
}

/// Microseconds since 1970.
pub fn now() -> u64 {
    stamp(Instant::now())
}

#[inline]
pub(crate) fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

pub(crate) fn send_through(outlet: Arc<Outlet>) {
    FILE.get_or_init(|| (outlet, std::thread::current().id()));
    IS_ON.store(true, Ordering::Relaxed);
}

/// Records a span that ends now.
pub(crate) fn record(kind: Kind, name: String, detail: String, start: Instant) {
    let (start, end) = (stamp(start), now());
    let is_elsewhere = FILE.get().is_some_and(|(_, main)| *main != std::thread::current().id());
    let thread = if is_elsewhere { rustix::thread::gettid().as_raw_pid().cast_unsigned() } else { 0 };
    let span = Span { kind, name, detail, start, length: end.saturating_sub(start), thread, count: 1 };
    let mut recorder = RECORDER.lock();
    if end < recorder.watched_until && kind != Kind::User {
        recorder.remember(&span);
    }
    IS_ON.store(FILE.get().is_some() || end < recorder.watched_until, Ordering::Relaxed);
    recorder.unsent.extend(FILE.get().map(|_| span));
    if recorder.unsent.len() >= BATCH {
        drop(recorder);
        flush();
    }
}

/// Sends what has been recorded for the file.
pub(crate) fn flush() {
    if let Some((outlet, _)) = FILE.get() {
        let spans = std::mem::take(&mut RECORDER.lock().unsent);
        if !spans.is_empty() {
            outlet.send(News::Spans(spans), &Payload::default());
        }
    }
}

/// The recent spans. More are kept for a while from now.
pub(crate) fn watch() -> Vec<Span> {
    let mut recorder = RECORDER.lock();
    recorder.watched_until = now() + WATCHED_FOR.as_micros() as u64;
    IS_ON.store(true, Ordering::Relaxed);
    recorder.recent.iter().cloned().collect()
}

impl Recorder {
    fn remember(&mut self, span: &Span) {
        let is_fine = |span: &Span| span.count > 1 || span.length < GRAIN;
        match self.recent.iter_mut().rfind(|last| last.kind == span.kind) {
            Some(last) if is_fine(last) && is_fine(span) && span.start < last.start + last.length + GRAIN => {
                last.length = (span.start + span.length).saturating_sub(last.start);
                last.count += 1;
                last.name.clone_from(&span.name);
            }
            _ => self.recent.push_back(span.clone()),
        }
        if self.recent.len() > RECENT_SPANS {
            self.recent.pop_front();
        }
    }
}
