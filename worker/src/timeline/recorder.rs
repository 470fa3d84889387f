//! Keeps spans until they are sent or looked at.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use rankwise_proto::messages::span::{Span, SpanKind};

/// How long a look keeps the recording on.
const WATCHED_FOR: Duration = Duration::from_secs(15);

const RECENT_SPANS: usize = 240;

/// For a watcher, spans that are shorter than this and as close together become one.
const GRAIN: u64 = 20_000;

const BATCH: usize = 256;

/// In the file, a metric's value gives way to the next if that comes within so many microseconds.
const METRIC_GRAIN: u64 = 1000;

type Sink = Box<dyn Fn(Vec<Span>) + Send + Sync>;

struct Recorder {
    unsent: Vec<Span>,
    recent: VecDeque<Span>,
    watched_until: u64,
}

static IS_ON: AtomicBool = AtomicBool::new(false);

static RECORDER: Mutex<Recorder> =
    Mutex::new(Recorder { unsent: Vec::new(), recent: VecDeque::new(), watched_until: 0 });

/// The way to the file, and the thread that runs the functions.
pub(super) static FILE: OnceLock<(Sink, std::thread::ThreadId)> = OnceLock::new();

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

pub(crate) fn send_through(sink: impl Fn(Vec<Span>) + Send + Sync + 'static) {
    FILE.get_or_init(|| (Box::new(sink), std::thread::current().id()));
    IS_ON.store(true, Ordering::Relaxed);
}

/// Records a span that ends now.
pub(crate) fn record(kind: SpanKind, name: String, detail: String, start: Instant) {
    let start = stamp(start);
    let end = now();
    let is_elsewhere = FILE.get().is_some_and(|(_, main)| *main != std::thread::current().id());
    let thread = if is_elsewhere { rustix::thread::gettid().as_raw_pid().cast_unsigned() } else { 0 };
    let span = Span { kind, name, detail, start, length: end.saturating_sub(start), thread, count: 1 };
    let mut recorder = RECORDER.lock();
    if end < recorder.watched_until && kind != SpanKind::User {
        recorder.remember(&span);
    }
    IS_ON.store(FILE.get().is_some() || end < recorder.watched_until, Ordering::Relaxed);
    recorder.unsent.extend(FILE.get().map(|_| span));
    if recorder.unsent.len() >= BATCH {
        drop(recorder);
        flush();
    }
}

/// For the file alone.
pub(crate) fn record_metric(name: &str, value: f64) {
    if FILE.get().is_none() {
        return;
    }
    let (kind, start) = (SpanKind::Metric(value), now());
    let mut recorder = RECORDER.lock();
    let metrics = recorder.unsent.iter_mut().rev().filter(|span| matches!(span.kind, SpanKind::Metric(_)));
    if let Some(last) =
        metrics.take_while(|span| start < span.start + METRIC_GRAIN).find(|span| span.name == name)
    {
        last.kind = kind;
        return;
    }
    let (name, detail) = (name.to_owned(), String::new());
    recorder.unsent.push(Span { kind, name, detail, start, length: 0, thread: 0, count: 1 });
    if recorder.unsent.len() >= BATCH {
        drop(recorder);
        flush();
    }
}

/// Sends what has been recorded for the file.
pub(crate) fn flush() {
    if let Some((sink, _)) = FILE.get() {
        let spans = std::mem::take(&mut RECORDER.lock().unsent);
        if !spans.is_empty() {
            sink(spans);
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
            self.merge_oldest();
        }
    }

    /// Into the next of its kind, if that follows soon, so that a busy rank's past does not look idle.
    fn merge_oldest(&mut self) {
        let Some(oldest) = self.recent.pop_front() else { return };
        let next = self.recent.iter_mut().find(|next| next.kind == oldest.kind);
        if let Some(next) = next.filter(|next| next.start < oldest.start + oldest.length + 10 * GRAIN) {
            let end = (next.start + next.length).max(oldest.start + oldest.length);
            next.start = next.start.min(oldest.start);
            (next.length, next.count) = (end - next.start, next.count + oldest.count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_spans_than_are_kept_still_cover_all_the_time() {
        let mut recorder = Recorder { unsent: Vec::new(), recent: VecDeque::new(), watched_until: 0 };
        for step in 0..1000 {
            let (name, detail, start) = ("step".to_owned(), String::new(), step * 50_000);
            recorder.remember(&Span {
                kind: SpanKind::Call,
                name,
                detail,
                start,
                length: 45_000,
                thread: 0,
                count: 1,
            });
        }
        let count: u64 = recorder.recent.iter().map(|span| span.count).sum();
        assert_eq!((recorder.recent.len(), recorder.recent[0].start, count), (RECENT_SPANS, 0, 1000));
    }
}
