//! A circle, as its error shows it.

use rankwise_proto::error::{ErrorKind, Report};

use super::graph::{Reason, Subject, VertexId, WaitGraph};

/// A long queue is not listed call by call.
const MOST_STEPS: usize = 16;

fn describe(graph: &WaitGraph, subject: &Subject) -> String {
    match subject {
        Subject::Function { group, rank, function, .. } => {
            format!("`{function}` on rank {rank} of group `{}`", graph.groups[group.0])
        }
        Subject::Blocker(function) => {
            graph.vertices[*function].subject.as_ref().map(|own| describe(graph, own)).unwrap_or_default()
        }
        Subject::Queued(group, function) => {
            format!("`{function}` in the queue of group `{}`", graph.groups[group.0])
        }
        Subject::Hook(group) => format!("the `on_restart` hook of group `{}`", graph.groups[group.0]),
    }
}

/// `way` leads from the end of the call that fails, round to its waiter. It blames the first rank on the way.
pub(super) fn report(graph: &WaitGraph, way: &[(VertexId, Reason)]) -> Report {
    let mut steps: Vec<(&Subject, Reason)> = Vec::new();
    for &(id, reason) in way {
        match (&graph.vertices[id].subject, steps.last_mut()) {
            (Some(subject), _) => steps.push((subject, reason)),
            (None, Some((_, why @ Reason::Order))) => *why = reason,
            (None, _) => {}
        }
    }
    let mut message =
        "this call was given up, because it is in a circle of calls that wait for each other:".to_owned();
    // The caller comes first.
    for at in (0..steps.len()).map(|at| (at + steps.len() - 1) % steps.len()).take(MOST_STEPS) {
        let ((subject, reason), (next, _)) = (steps[at], steps[(at + 1) % steps.len()]);
        let verb = match (reason, next) {
            (Reason::Call, _) => "waits for its call of",
            (Reason::Collective, _) => "waits in a collective for",
            (Reason::Order, Subject::Blocker(_)) => "has its thread blocked by",
            (Reason::Order, _) => "is behind",
        };
        message += &format!("\n    {} {verb} {}", describe(graph, subject), describe(graph, next));
    }
    if steps.len() > MOST_STEPS {
        message += &format!("\n    and so on, for {} more steps", steps.len() - MOST_STEPS);
    }
    // In the message, which unlike a note is kept when a function passes the error on.
    message += if steps.iter().any(|(subject, _)| matches!(subject, Subject::Hook(_))) {
        "\n  an `on_restart` hook cannot wait for what needs its own group; move one of these calls to a later function"
    } else {
        "\n  make the functions `concurrent` and await their calls, or do not wait for one of these calls"
    };
    let report = Report::new(ErrorKind::Deadlock, message);
    let first_rank = steps.iter().find_map(|(subject, _)| match subject {
        Subject::Function { group, rank, .. } => Some((group, *rank)),
        _ => None,
    });
    match first_rank {
        Some((group, rank)) => report.in_group(&graph.groups[group.0]).on_rank(rank),
        None => report,
    }
}
