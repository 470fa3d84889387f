//! The simulator passes, replays exactly, and reaches what it claims to cover.

use std::process::{Command, Output};

use rankwise_proto::resources::Restart;
use rankwise_sim::{Section, Tally};

fn run(faults: u64, seed: u64) -> Tally {
    rankwise_sim::run(faults, seed).unwrap_or_else(|failure| panic!("{failure}"))
}

fn simulate(arguments: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_simulate")).args(arguments.split(' ')).output().unwrap()
}

#[test]
fn a_quick_run_passes_and_its_last_line_sums_up() {
    let output = simulate("--faults 500 --seed 7");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}");
    let tally = run(500, 7);
    assert!(tally.total(Section::Fault) >= 500);
    assert_eq!(text.lines().last().unwrap(), format!("ok: {tally}"));
}

#[test]
fn a_seed_replays_exactly_and_another_differs() {
    assert_eq!(run(500, 2), run(500, 2));
    assert_ne!(run(500, 2).digest(), run(500, 3).digest());
}

#[test]
fn one_episode_replays_alone_with_the_same_trace() {
    let [first, second] =
        ["--episode 5"; 2].map(|arguments| String::from_utf8(simulate(arguments).stdout).unwrap());
    assert!(
        first.contains("User(Spawn)") && first.lines().last().unwrap().starts_with("ok: 1 episodes"),
        "{first}"
    );
    assert_eq!(first, second);
}

#[test]
fn a_run_reaches_every_kind_of_fault_call_and_outcome() {
    let tally = run(15_000, 1);
    let expected = [
        (
            Section::Fault,
            "cut, death, delay, failed rebuild, failed save, failed start, hang, long freeze, node death, \
             short freeze, signal, stale event",
        ),
        (Section::Phase, "connected, launching, moving, stopping, stopping a replica, without processes"),
        (
            Section::Call,
            "all, all over, any, any over, balance, checkpoint, close, concurrent, concurrent any, \
             concurrent retry, concurrent stream, concurrent stream any over, first answers, first runs, \
             flood, from a hook, on_rank, resize, restart, restore, resume, retry, retry any, retry \
             balance, retry balance over, skip_empty, skip_empty over, snapshot, spawn, spawn refused, \
             spawn undone, stop, stream, stream first answers, stream over, traffic, with a timeout",
        ),
        (
            Section::Outcome,
            "Collective, Deadlock, Method, Restarted, Stopped, Timeout, WorkerLost, abandoned, ok",
        ),
        (Section::Restart, "group, replica"),
        (
            Section::Resize,
            "adding failed, bound to ranks, interrupted, no devices, replicas added, replicas removed, \
             restarted, restarted on request meanwhile, rolled back, saving failed, sharded meanwhile, \
             state too large, without serving",
        ),
        (
            Section::Client,
            "awaited, awaited for a while, awaited with a blocked thread, from a constructor, from a hook's \
             call, from a save or a restore, from outside, not awaited, one deep, refused for a cancelled \
             parent, restart dropped unread, restart read, stopped reading, stream left unread, three deep, \
             two deep, unread stream ended, withdrawn with its client, withdrawn with its parent",
        ),
        (
            Section::Circle,
            "broken, disturbed while its verdict was held back, seen in the ranks' states, stayed while its \
             verdict was held back, through a blocked thread, through a collective, through a hook, through \
             several callers, through the queue",
        ),
        (
            Section::Reached,
            "all slots in use, call sent again, checkpoint committed, full window, hang traced, hang traced \
             to another rank, hook failed, hook outlives its start, hook waits for another, hooks ran, \
             hooks ran for added replicas, loan returned, no credit, no credit without a reader, rank \
             moved, replies lost with a node, restarted on request, restore repeated, restored on request, \
             resume after an unreadable checkpoint, resume without a checkpoint, resumed, revival, script \
             restarted, script's node joined, script's node lost, served \
             during a resize, snapshot refused, state restored, stream stopped at an item, wait for devices",
        ),
    ];
    for (section, names) in expected {
        let reached: Vec<&str> = tally.counts(section).map(|(name, _)| name).collect();
        assert_eq!(reached.join(", "), names, "{section:?}");
    }
}

#[test]
fn ten_times_the_ranks_take_at_most_eleven_times_the_messages_and_work() {
    for restart in [Restart::Group, Restart::Replica] {
        let [few, many] = [10_000, 100_000].map(|ranks| {
            let mut phases = Vec::new();
            rankwise_sim::run_at_scale(ranks, restart, |phase, counts| phases.push((phase, counts)));
            phases
        });
        for ((phase, few), (_, many)) in few.into_iter().zip(many) {
            // More of the nodes are behind another, and a collective's tree has one more level.
            let is_linear = |few: u64, many: u64| many <= 11 * few;
            assert!(
                is_linear(few.messages, many.messages) && is_linear(few.work, many.work),
                "{phase}: {few:?} {many:?}"
            );
            if ["call to all", "later all-reduce", "calls to any", "call after it"].contains(&phase) {
                assert!(many.most_peers <= 257, "{phase}: {many:?}");
            }
            if phase == "call to all" {
                assert_eq!((many.messages, many.driver_messages), (2 * (100_000 + 12_500), 2 * 256));
            }
        }
    }
}
