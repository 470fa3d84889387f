//! Who is to blame for a call, in words.

use std::collections::BTreeMap;
use std::time::Duration;

use rankwise_proto::error::{ErrorKind, Report, list_of};
use rankwise_proto::failure::Failure;

use super::call::{PendingCall, Stage};
use super::submission::CallKind;

/// A report mentions this many other failures, and counts the rest.
const OTHER_FAILURES: usize = 3;

/// A duration as a person would say it.
pub(super) fn roughly(duration: Duration) -> String {
    let unit = if duration < Duration::from_secs(10) { 1 } else { 1000 };
    humantime::format_duration(Duration::from_millis(duration.as_millis() as u64 / unit * unit)).to_string()
}

/// A failure, and the ranks that had one with the same message.
type Shared<'a> = (&'a Failure, Vec<usize>);

/// The first cause comes first.
fn distinct(failures: &[(usize, Failure)]) -> Vec<Shared<'_>> {
    let mut distinct: Vec<Shared<'_>> = Vec::new();
    let mut positions = BTreeMap::new();
    for (rank, failure) in failures {
        let at = *positions.entry(&failure.message).or_insert(distinct.len());
        if at == distinct.len() {
            distinct.push((failure, Vec::new()));
        }
        distinct[at].1.push(*rank);
    }
    // A failed collective follows from whatever else went wrong.
    if distinct.iter().any(|(failure, _)| failure.kind != ErrorKind::Collective) {
        distinct.retain(|(failure, _)| failure.kind != ErrorKind::Collective);
    }
    for (_, ranks) in &mut distinct {
        ranks.sort_unstable();
    }
    distinct
}

fn notes_on(others: &[Shared<'_>]) -> Vec<String> {
    let mut notes = Vec::new();
    for (failure, ranks) in others.iter().take(OTHER_FAILURES) {
        let headline: String = failure.message.lines().next().unwrap_or_default().chars().take(200).collect();
        notes.push(format!("{} also failed: {headline}", list_of("rank", ranks.iter().copied())));
    }
    let more: usize = others.iter().skip(OTHER_FAILURES).map(|(_, ranks)| ranks.len()).sum();
    if more > 0 {
        notes.push(format!("{more} more ranks failed in other ways"));
    }
    notes
}

/// For a call that fails because a rank was lost: notes on the failures that do not follow from that.
pub(super) fn failures_beside_loss<P>(call: &PendingCall<P>) -> Vec<String> {
    let mut others = distinct(&call.replies.failures);
    others.retain(|(failure, _)| failure.kind != ErrorKind::Collective);
    notes_on(&others)
}

/// `None` unless some rank failed in the call, which is one of `group`'s.
pub(super) fn failed<P>(call: &PendingCall<P>, group: &str) -> Option<Report> {
    if call.replies.failures.is_empty() {
        return None;
    }
    let all = distinct(&call.replies.failures);
    let ((failure, ranks), others) = all.split_first()?;
    let mut report = Report::new(failure.kind, &failure.message).on_rank(ranks[0]);
    report.exception.clone_from(&failure.exception);
    let mut listed = list_of("rank", ranks.iter().copied());
    if let Some(origin) = &failure.origin {
        let other_group = origin.group.as_ref().filter(|other| *other != group);
        if other_group.is_some() {
            listed += &format!(" of group `{group}`");
        }
        let what = if failure.kind == ErrorKind::Collective { "collective" } else { "call" };
        report.notes.push(match &origin.function {
            Some(_) => format!("that failed the {what} on {listed}, in `{}`", call.submission.function),
            None => format!("that failed the {what} on {listed}"),
        });
        // A failed rebuild is the loss of a rank of this group.
        if other_group.is_none() || call.submission.kind != CallKind::Rebuild {
            report.rank = Some(origin.rank);
            report.group = other_group.cloned();
            report.function.clone_from(&origin.function);
        }
    } else if ranks.len() > 1 {
        report.notes.push(format!("{listed} failed in the same way"));
    }
    report.notes.extend(notes_on(others));
    if !call.replies.are_all_in() {
        report.notes.push(format!("{} had not finished", list_of("rank", call.silent_ranks())));
    }
    Some(report)
}

/// `None` unless the call is a stream that must not pass for complete, though all its ranks have reached its end.
pub(super) fn cut_short<P>(call: &PendingCall<P>) -> Option<Report> {
    let may_lack_items = call.stream.as_ref().is_some_and(|stream| stream.may_lack_items());
    may_lack_items.then(|| Report::new(ErrorKind::Stopped, "the stream was stopped before its end"))
}

pub(super) fn cut_for_another_size<P>(call: &PendingCall<P>, world_size: usize) -> Report {
    let (kind, what) = match call.was_sent_before {
        true => (ErrorKind::WorkerLost, "cannot run again"),
        false => (ErrorKind::Restarted, "did not run"),
    };
    let cut_for = call.submission.world_size;
    let message = format!(
        "this call {what}, because it was cut for {cut_for} ranks, and the group now has {world_size}"
    );
    Report::new(kind, message)
}

/// What a call waits for, other than its own ranks' work.
pub(super) enum Obstacle<'a, P> {
    None,
    /// The oldest that ranks have.
    Call(&'a PendingCall<P>),
    Start,
    Stop,
}

/// For a call whose time ran out.
pub(super) fn timed_out<P>(call: &PendingCall<P>, obstacle: &Obstacle<'_, P>) -> Report {
    let ahead = if let Obstacle::Call(ahead) = obstacle { Some(*ahead) } else { None };
    let is_sent = call.stage != Stage::Queued;
    let detail = if is_sent {
        let answered = list_of("rank", call.replied_ranks());
        let silent = list_of("rank", call.silent_ranks());
        match call.replied_ranks().next() {
            Some(_) => format!("{answered} answered, and {silent} did not"),
            None => format!("{silent} did not answer"),
        }
    } else if call.was_sent_before {
        "it may have run before the restart, and is not tried again".to_owned()
    } else if call.chunks.as_ref().is_some_and(|chunks| chunks.start < call.sequence) {
        "its first chunks may have run, and the rest will not".to_owned()
    } else if ahead.is_some() {
        "it was still queued, and will not run".to_owned()
    } else if let Obstacle::Stop = obstacle {
        "the group's processes were being stopped, and it will not run".to_owned()
    } else {
        "the group was starting or restarting, and it will not run".to_owned()
    };
    let timeout = roughly(call.submission.deadline.map_or(Duration::ZERO, |deadline| deadline.timeout));
    let mut report = Report::new(ErrorKind::Timeout, format!("timed out after {timeout}: {detail}"));
    let late = if is_sent { Some(call) } else { ahead };
    report.rank = late.and_then(|late| late.silent_ranks().next());
    if let Some(ahead) = ahead {
        let ranks = list_of("rank", ahead.silent_ranks());
        report.notes.push(format!("it was behind `{}`, which waits for {ranks}", ahead.submission.function));
    }
    report
}

/// For a stop in which these ranks had to be signalled, if any had.
pub fn overdue_warning(group: &str, ranks: &[usize], grace: Duration) -> Option<String> {
    let listed = list_of("rank", ranks.iter().copied());
    let late = if grace.is_zero() {
        "had not finished".to_owned()
    } else {
        format!("did not finish within {}", humantime::format_duration(grace))
    };
    (!ranks.is_empty()).then(|| format!("group `{group}`: {listed} {late}, and had to be ended"))
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{call_to, failure};
    use super::*;

    fn report(failures: impl IntoIterator<Item = (usize, Failure)>) -> String {
        let mut call = PendingCall::new(call_to(&[0, 1, 2, 3, 4, 5]), 1, None);
        for (rank, failure) in failures {
            call.on_reply(rank, Err(failure));
        }
        failed(&call, "g").unwrap().to_string()
    }

    fn collective(blames: usize) -> Failure {
        Failure {
            kind: ErrorKind::Collective,
            origin: Some(rankwise_proto::failure::Origin { group: None, rank: blames, function: None }),
            ..failure("left")
        }
    }

    #[test]
    fn the_first_cause_hides_failed_collectives_and_equal_failures_are_said_once() {
        assert_eq!(
            report([
                (0, collective(3)),
                (3, failure("full")),
                (2, failure("full")),
                (5, failure("odd\nmore"))
            ]),
            "rank 2: full\n  ranks 2-3 failed in the same way\n  rank 5 also failed: odd\n  ranks 1, 4 had not finished"
        );
    }

    #[test]
    fn a_failed_collective_names_the_rank_that_it_blames() {
        assert!(
            report([(0, collective(4)), (1, collective(4))])
                .starts_with("rank 4: left\n  that failed the collective on ranks 0-1")
        );
    }

    #[test]
    fn a_timeout_while_a_call_waits_to_run_again_says_that_it_may_have_run() {
        let mut call = PendingCall::new(call_to(&[0]), 1, None);
        assert!(timed_out(&call, &Obstacle::Start).message.ends_with("will not run"));
        call.rewind();
        assert!(timed_out(&call, &Obstacle::Start).message.contains("may have run"));
    }

    #[test]
    fn many_different_failures_are_counted() {
        let all = (0..6).map(|rank| (rank, failure(&rank.to_string())));
        assert!(report(all).ends_with("rank 3 also failed: 3\n  2 more ranks failed in other ways"));
    }
}
