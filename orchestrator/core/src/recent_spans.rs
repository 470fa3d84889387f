//! Keeps what the ranks were last seen doing, so that the dashboard's timeline outlives their processes.

use std::collections::BTreeMap;

use rankwise_proto::messages::span::{Span, SpanKind};
use rankwise_proto::messages::status::{RankState, RankView};

/// Of processes that are gone, for each rank.
const KEPT_SPANS: usize = 240;

#[derive(Default)]
struct Seen {
    of_earlier_processes: Vec<Span>,
    pid: Option<u32>,
    ended: Vec<Span>,
    running: Option<Span>,
}

#[derive(Default)]
pub struct RecentSpans {
    by_rank: BTreeMap<(String, usize), Seen>,
}

impl RecentSpans {
    /// Puts the spans of each rank's earlier processes before its own. `now` is in microseconds since 1970.
    pub fn complete(&mut self, now: u64, ranks: &mut [RankView]) {
        let mut before = std::mem::take(&mut self.by_rank);
        for rank in ranks {
            let key = (rank.group.clone(), rank.rank);
            let mut seen = before.remove(&key).unwrap_or_default();
            // A node that does not answer tells no pid.
            if seen.pid != rank.pid && rank.state != RankState::Unresponsive {
                let kept = &mut seen.of_earlier_processes;
                kept.append(&mut seen.ended);
                kept.extend(seen.running.take());
                kept.drain(..kept.len().saturating_sub(KEPT_SPANS));
                seen.pid = rank.pid;
            }
            // A process that does not answer tells of none.
            if !rank.recent.is_empty() || rank.function.is_some() {
                seen.ended = std::mem::take(&mut rank.recent);
                seen.running = rank.function.as_ref().map(|function| {
                    let (name, length) = (function.name.clone(), (function.seconds * 1e6) as u64);
                    let start = now.saturating_sub(length);
                    Span {
                        kind: SpanKind::Call,
                        name,
                        detail: String::new(),
                        start,
                        length,
                        thread: 0,
                        count: 1,
                    }
                });
            }
            rank.recent = [&seen.of_earlier_processes[..], &seen.ended].concat();
            self.by_rank.insert(key, seen);
        }
    }
}

#[cfg(test)]
mod tests {
    use rankwise_proto::messages::status::FunctionView;

    use super::*;
    use crate::diagnosis::tests::idle;

    #[test]
    fn the_spans_of_a_lost_process_stay_before_those_of_the_next() {
        let mut spans = RecentSpans::default();
        let mut look = |pid, ended: &[&str], running: Option<&str>| {
            let span = |name: &&str| {
                let (name, detail) = ((*name).to_owned(), String::new());
                Span { kind: SpanKind::Call, name, detail, start: 0, length: 1, thread: 0, count: 1 }
            };
            let function = running.map(|name| FunctionView { name: name.to_owned(), seconds: 1.0 });
            let mut ranks =
                [RankView { pid, function, recent: ended.iter().map(span).collect(), ..idle("g", 0) }];
            spans.complete(5_000_000, &mut ranks);
            ranks[0].recent.iter().map(|span| &*span.name).collect::<String>()
        };
        assert_eq!(look(Some(1), &["a"], Some("b")), "a");
        assert_eq!(look(Some(1), &["a", "b"], Some("c")), "ab");
        assert_eq!(look(Some(1), &[], None), "ab");
        assert_eq!(look(None, &[], None), "abc");
        assert_eq!(look(Some(2), &["d"], None), "abcd");
        assert_eq!(look(Some(3), &["e"; 300], None).len(), 304);
        assert_eq!(look(Some(4), &["f"], None), "e".repeat(KEPT_SPANS) + "f");
    }
}
