//! Groups the stacks of ranks, finds the ranks that are elsewhere than the rest, and puts both in words.

use std::collections::BTreeMap;

use rankwise_proto::error::list_of;
use rankwise_proto::messages::stack::{Frame, SharedStack, Stack, ThreadStack};
use rankwise_proto::messages::status::RankView;

/// Ranks that run are all in different places, and a report of thousands of stacks helps nobody.
const MOST_STACKS: usize = 32;

/// Where a rank waits for PyTorch's collectives: in them, in a backward pass, and for its GPU.
const TORCH_WAITS: [&str; 4] =
    ["/torch/distributed/", "/torch/autograd/graph.py", "/torch/nn/parallel/", "/torch/cuda/"];

/// What is equal in equal stacks. Nodes may have the same code in different folders.
fn essence(mut stack: Stack) -> Stack {
    if let Stack::Read(ThreadStack { thread, frames }) = &mut stack {
        thread.iter_mut().for_each(String::clear);
        for (file, _) in frames.iter_mut().flat_map(|frame| &mut frame.source) {
            file.drain(..file.rfind('/').unwrap_or(0));
        }
    }
    stack
}

/// Says each stack once: main threads first, and the rarest first. `ranks` ascend.
pub fn merge<'a>(ranks: impl IntoIterator<Item = (&'a RankView, Vec<Stack>)>) -> Vec<SharedStack> {
    let mut by_place = BTreeMap::<_, SharedStack>::new();
    for (view, stacks) in ranks {
        for stack in stacks {
            let is_main = stack.is_of_main_thread();
            let function = view.function.as_ref().filter(|_| is_main).map(|function| function.name.clone());
            let wait = view
                .collective
                .as_ref()
                .or(view.call.as_ref())
                .filter(|_| is_main)
                .map(|wait| wait.name.clone());
            let place = (function.clone(), wait.clone(), essence(stack.clone()));
            let node = Some(view.node.clone());
            let shared = by_place.entry(place).or_insert(SharedStack {
                ranks: Vec::new(),
                node,
                function,
                wait,
                stack,
            });
            shared.node.take_if(|node| *node != view.node);
            if shared.ranks.last() != Some(&view.rank) {
                shared.ranks.push(view.rank);
            }
        }
    }
    let mut all: Vec<SharedStack> = by_place.into_values().collect();
    all.sort_by_key(|shared| {
        let is_other_thread = shared.stack.read().is_some_and(|stack| stack.thread.is_some());
        (is_other_thread, shared.ranks.len(), is_waiting(shared), shared.ranks[0])
    });
    all
}

/// Whether these ranks wait for others, in a collective of Rankwise's or probably in one of PyTorch's.
fn is_waiting(shared: &SharedStack) -> bool {
    let innermost = shared.stack.frames().first().and_then(|frame| frame.source.as_ref());
    shared.wait.is_some()
        || innermost.is_some_and(|(file, _)| TORCH_WAITS.iter().any(|part| file.contains(part)))
}

/// The ranks that hold the others up, as far as [merged](merge) stacks tell: the fewest among those that wait for
/// nobody. `None` if nothing sets any apart.
pub fn odd_ranks(all: &[SharedStack]) -> Option<&SharedStack> {
    let main: Vec<&SharedStack> = all.iter().filter(|shared| shared.stack.is_of_main_thread()).collect();
    let busy: Vec<&SharedStack> = main.iter().copied().filter(|shared| !is_waiting(shared)).collect();
    let suspects = if (1..main.len()).contains(&busy.len()) {
        busy
    } else if main.len() > 1 && all.iter().all(|shared| shared.stack.read().is_some()) {
        main
    } else {
        // A rank whose stack is unknown is as likely as a rare one.
        return None;
    };
    suspects.get(1).is_none_or(|second| suspects[0].ranks.len() < second.ranks.len()).then(|| suspects[0])
}

/// Like "rank 5 is at train.py:12 in spin".
pub fn whereabouts(shared: &SharedStack) -> String {
    let verb = if shared.ranks.len() == 1 { "is" } else { "are" };
    let frames = || shared.stack.frames().iter();
    let innermost = frames().find(|frame| frame.source.is_some()).or_else(|| frames().next());
    let place = innermost.map_or("in no code of yours".to_owned(), |frame| {
        format!("{} {}", if frame.source.is_some() { "at" } else { "in" }, frame_line(frame))
    });
    format!("{} {verb} {place}", list_of("rank", shared.ranks.iter().copied()))
}

/// Names come from the user's code, and must not steer a terminal.
fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn frame_line(Frame { function, source }: &Frame) -> String {
    printable(
        &source.as_ref().map_or(function.clone(), |(file, line)| format!("{file}:{line} in {function}")),
    )
}

fn heading(SharedStack { ranks, node, function, wait, stack }: &SharedStack) -> String {
    let thread = stack.read().and_then(|stack| stack.thread.as_ref());
    let parts = [
        Some(list_of("rank", ranks.iter().copied())),
        node.as_ref().map(|node| format!(" (node {node})")),
        thread.map(|thread| format!(", thread `{thread}`")),
        function.as_ref().map(|function| format!(", in `{function}`")),
        wait.as_ref().map(|wait| format!(", waiting in {wait}")),
    ];
    printable(&parts.into_iter().flatten().collect::<String>()) + ":"
}

/// [Merged](merge) stacks, each with its innermost frame first.
pub fn lines(all: &[SharedStack]) -> Vec<String> {
    let mut lines = Vec::new();
    // The commonest stack of a main thread shows what the rare ones differ from.
    let (commonest, odd) = (all.iter().rposition(|shared| shared.stack.is_of_main_thread()), odd_ranks(all));
    let shown = all
        .iter()
        .enumerate()
        .filter(|&(at, shared)| at < MOST_STACKS || Some(at) == commonest || Some(shared) == odd);
    let shown: Vec<&SharedStack> = shown.map(|(_, shared)| shared).collect();
    for shared in &shown {
        lines.push(heading(shared));
        match &shared.stack {
            Stack::Unreadable(why) => lines.push(format!("    no stack: {}", printable(why))),
            Stack::Read(ThreadStack { frames, .. }) if frames.is_empty() => {
                let why = if shared.function.is_some() {
                    "it is suspended, or runs on another thread"
                } else {
                    "it is idle"
                };
                lines.push(format!("    in no code of yours: {why}"));
            }
            Stack::Read(ThreadStack { frames, .. }) => {
                lines.extend(frames.iter().map(|frame| format!("    {}", frame_line(frame))))
            }
        }
    }
    if shown.len() < all.len() {
        lines.push(format!(
            "{} more stacks are left out; `rankwise stack --rank` shows one rank's",
            all.len() - shown.len()
        ));
    }
    let lacks_lines = |stack: &ThreadStack| {
        stack.frames.iter().any(|frame| frame.function.contains("::"))
            && stack.frames.iter().all(|frame| frame.source.is_none())
    };
    if shown.iter().filter_map(|shared| shared.stack.read()).any(lacks_lines) {
        lines.push(
            "for files and lines, build with `debug = \"line-tables-only\"` in Cargo's profile".to_owned(),
        );
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnosis::tests::idle;

    const BARRIER: &str = "lib/torch/distributed/c10d.py";

    /// Each rank has one frame, in this file. Eight share a node.
    fn merged(files: &[&str]) -> Vec<SharedStack> {
        let views: Vec<_> = (0..files.len())
            .map(|rank| RankView { node: format!("n{}", rank / 8), ..idle("g", rank) })
            .collect();
        let stacks = |file: &&str| match *file {
            "" => vec![Stack::Unreadable("it is forbidden".to_owned())],
            _ => {
                let frames = vec![Frame { function: "f".to_owned(), source: Some(((*file).to_owned(), 7)) }];
                vec![Stack::Read(ThreadStack { thread: None, frames })]
            }
        };
        merge(views.iter().zip(files.iter().map(stacks)))
    }

    #[test]
    fn one_rank_stands_out_among_hundreds() {
        let mut files = [BARRIER; 512];
        (files[77], files[300]) = ("a\u{1b}.py", "");
        let all = merged(&files);
        assert_eq!(whereabouts(odd_ranks(&all).unwrap()), "rank 77 is at a\u{fffd}.py:7 in f");
        let expected = [
            "rank 77 (node n9):",
            "    a\u{fffd}.py:7 in f",
            "rank 300 (node n37):",
            "    no stack: it is forbidden",
            "ranks 0-76, 78-299, 301-511:",
            "    lib/torch/distributed/c10d.py:7 in f",
        ];
        assert_eq!(lines(&all), expected);
    }

    #[test]
    fn a_rank_that_waits_is_odd_only_if_all_do() {
        let odd = |files: &[&str]| odd_ranks(&merged(files)).map(|shared| shared.ranks.clone());
        assert_eq!(odd(&[BARRIER, "a"]), Some(vec![1]));
        assert_eq!(odd(&[BARRIER, "a", "a"]), Some(vec![1, 2]));
        assert_eq!(odd(&[BARRIER, "x/torch/distributed/other.py", BARRIER]), Some(vec![1]));
        assert_eq!(odd(&["a", "a", "b"]), Some(vec![2]));
        assert_eq!([odd(&["a", "b"]), odd(&["a", "a"]), odd(&["a", "a", "b", ""])], [None, None, None]);
        assert_eq!(odd(&["x/torch/autograd/graph.py", "/one/a", "/two/a"]), Some(vec![1, 2]));
        assert_eq!(odd(&[BARRIER, "a", "b"]), None);
    }

    #[test]
    fn of_many_different_stacks_the_rarest_and_the_commonest_are_shown() {
        let files: Vec<String> = (0..200).map(|rank| rank.min(100).to_string()).collect();
        let text = lines(&merged(&files.iter().map(String::as_str).collect::<Vec<_>>()));
        assert_eq!((text.len(), &*text[2 * MOST_STACKS]), (2 * MOST_STACKS + 3, "ranks 100-199:"));
        assert!(text.last().unwrap().starts_with("68 more stacks"));
    }
}
