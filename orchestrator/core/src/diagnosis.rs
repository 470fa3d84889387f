//! Who holds the others up. Errors, warnings and the status all take it from here.

use std::collections::{BTreeMap, BTreeSet};

use rankwise_proto::messages::status::{RankState, RankView, WaitView};

/// A rank counts as a straggler once it has kept others waiting for this many seconds.
const LATE: f64 = 1.0;

fn wait_for_peer(rank: &RankView) -> Option<&WaitView> {
    rank.collective.as_ref().filter(|wait| !wait.inside_nccl)
}

/// A callee that takes its time is no straggler, but it is where a timeout's blame leads.
fn any_wait(rank: &RankView) -> Option<&WaitView> {
    wait_for_peer(rank).or(rank.call.as_ref())
}

/// Settles whom each rank of a job waits for, and marks the ranks at the ends of those chains.
pub fn diagnose(ranks: &mut [RankView]) {
    // A group that has not come to `across` is held up by the rank that has been in its function longest.
    let mut longest = BTreeMap::<String, (f64, usize)>::new();
    for rank in &*ranks {
        if let Some(function) = &rank.function {
            let most = longest.entry(rank.group.clone()).or_insert((function.seconds, rank.rank));
            if function.seconds > most.0 {
                *most = (function.seconds, rank.rank);
            }
        }
    }
    for wait in ranks.iter_mut().filter_map(|rank| rank.collective.as_mut()).filter(|wait| wait.is_meeting) {
        wait.rank = longest.get(&wait.group).map_or(0, |&(_, rank)| rank);
    }
    let mut awaited = BTreeMap::<(String, usize), f64>::new();
    for wait in ranks.iter().filter_map(wait_for_peer) {
        let most = awaited.entry((wait.group.clone(), wait.rank)).or_default();
        *most = most.max(wait.seconds);
    }
    for rank in ranks {
        let by_peers = awaited.get(&(rank.group.clone(), rank.rank)).copied();
        rank.awaited = rank.awaited.into_iter().chain(by_peers).reduce(f64::max);
        if matches!(rank.state, RankState::Running | RankState::Idle) && rank.awaited >= Some(LATE) {
            rank.state = RankState::Straggling;
        }
    }
}

/// The rank at the end of another's chain of waits.
pub struct Culprit<'a> {
    pub rank: &'a RankView,
    /// Why it is to blame, in a line.
    pub note: String,
}

/// Follows one rank's waits through [diagnosed](diagnose) ranks. `None` if it waits for no rank, or in a circle.
pub fn culprit<'a>(ranks: &'a [RankView], group: &str, rank: usize) -> Option<Culprit<'a>> {
    let by_name: BTreeMap<(&str, usize), &RankView> =
        ranks.iter().map(|one| ((&*one.group, one.rank), one)).collect();
    let first = *by_name.get(&(group, rank))?;
    let first_wait = any_wait(first)?;
    let mut seen = BTreeSet::new();
    let mut last = first;
    let (mut last_wait, mut is_called) = (first_wait, false);
    while let Some(wait) = any_wait(last) {
        if !seen.insert((&last.group, last.rank)) {
            return None;
        }
        is_called = wait_for_peer(last).is_none();
        last = by_name.get(&(&*wait.group, wait.rank))?;
        last_wait = wait;
    }
    let doing = match (&last.function, last.state) {
        (None, _) if last_wait.is_meeting && last.queue == 0 => "was not called to join it".to_owned(),
        (_, RankState::Stopped) => "has no process".to_owned(),
        (_, RankState::Starting) => "is starting".to_owned(),
        (_, RankState::Unresponsive) => "does not answer".to_owned(),
        (Some(function), _) => format!("has been in `{}` for {:.1}s", function.name, function.seconds),
        // A timeout cancels that call before anybody has looked.
        (None, _) if is_called => "had not answered it".to_owned(),
        (None, _) => "runs no function".to_owned(),
    };
    let note = format!(
        "rank {rank} of group `{group}` is held up in {} by rank {} of group `{}`, which {doing}",
        first_wait.name, last.rank, last.group
    );
    Some(Culprit { rank: last, note })
}

#[cfg(test)]
pub(crate) mod tests {
    use rankwise_proto::messages::status::FunctionView;

    use super::*;

    pub fn idle(group: &str, rank: usize) -> RankView {
        RankView {
            group: group.into(),
            rank,
            node: "n".into(),
            devices: Vec::new(),
            pid: Some(1),
            state: RankState::Idle,
            restarts: 0,
            memory: None,
            queue: 0,
            function: None,
            collective: None,
            call: None,
            awaited: None,
            recent: Vec::new(),
            output: None,
        }
    }

    fn running(group: &str, rank: usize, seconds: f64) -> RankView {
        let function = Some(FunctionView { name: "W::f".into(), seconds });
        RankView { state: RankState::Running, function, queue: 1, ..idle(group, rank) }
    }

    /// Without `peer`, it waits for that group in `across`.
    fn waiting(group: &str, rank: usize, other: &str, peer: Option<usize>) -> RankView {
        let wait = WaitView {
            name: "barrier".into(),
            seconds: 2.0,
            group: other.into(),
            rank: peer.unwrap_or(0),
            inside_nccl: false,
            is_meeting: peer.is_none(),
        };
        RankView { state: RankState::Waiting, collective: Some(wait), ..running(group, rank, 2.0) }
    }

    fn blamed(ranks: &mut [RankView]) -> Option<(String, usize, String)> {
        diagnose(ranks);
        let found = culprit(ranks, "a", 0)?;
        assert_eq!(found.rank.state, RankState::Straggling, "the status points elsewhere");
        assert_eq!(ranks.iter().filter(|rank| rank.state == RankState::Straggling).count(), 1);
        Some((found.rank.group.clone(), found.rank.rank, found.note))
    }

    #[test]
    fn the_end_of_the_chain_is_blamed() {
        let mut ranks = [waiting("a", 0, "a", Some(1)), waiting("a", 1, "a", Some(2)), running("a", 2, 3.0)];
        let (_, rank, note) = blamed(&mut ranks).unwrap();
        assert_eq!(rank, 2);
        assert!(note.ends_with("by rank 2 of group `a`, which has been in `W::f` for 3.0s"), "{note}");
    }

    #[test]
    fn a_group_that_does_not_come_is_held_up_by_its_oldest_function_or_was_not_called() {
        let mut ranks =
            [waiting("a", 0, "b", None), idle("b", 0), running("b", 1, 9.0), running("b", 2, 1.0)];
        assert_eq!(blamed(&mut ranks).map(|(group, rank, _)| (group, rank)), Some(("b".into(), 1)));
        let (.., note) = blamed(&mut [waiting("a", 0, "b", None), idle("b", 0)]).unwrap();
        assert!(note.ends_with("was not called to join it"), "{note}");
    }

    #[test]
    fn blame_follows_a_call_whose_rank_is_no_straggler_for_that() {
        let mut caller = waiting("a", 0, "b", Some(1));
        caller.call = caller.collective.take();
        let mut ranks = [caller, running("b", 1, 3.0)];
        diagnose(&mut ranks);
        let found = culprit(&ranks, "a", 0).unwrap().rank;
        assert_eq!((&*found.group, found.rank, found.state), ("b", 1, RankState::Running));
    }

    #[test]
    fn a_circle_or_a_rank_that_works_blames_no_other() {
        assert_eq!(blamed(&mut [waiting("a", 0, "a", Some(1)), waiting("a", 1, "a", Some(0))]), None);
        assert_eq!(blamed(&mut [running("a", 0, 5.0)]), None);
    }
}
