//! Blocking operations give the right results, and their communicators are reused and freed.

use std::time::Duration;

use rankwise_stand_in_gpu::{Gpu, Spec};
use rankwise_tests::gpu::{Among, GpuAct, StreamKind};
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::{Order, yaml};
use rankwise_tests::{assert_says, eventually};

use crate::{Node, act, sum};

#[test]
fn operations_wait_for_earlier_work_on_every_kind_of_stream() {
    let node = Node::new(Spec { stream_delay: Duration::from_micros(200), ..Spec::default() });
    let mut driver = node.job("ranks: 3", "");
    for kind in StreamKind::ALL {
        driver.order(&act(GpuAct::Operations(kind, 100).in_group()));
    }
}

#[test]
fn every_type_is_reduced_as_on_the_host() {
    Node::new(Spec::default()).job("ranks: 2", "").order(&act(GpuAct::Types.in_group()));
}

#[test]
fn a_second_communicator_can_be_made_on_every_supported_nccl() {
    for nccl_version in [21801, 21903, 22105, 22304, 22501, 22602] {
        let node = Node::new(Spec { nccl_version, ..Spec::default() });
        let mut driver = node.job("ranks: 4, mesh: {dp: 2, tp: 2}", "");
        driver.order(&act(GpuAct::Operations(StreamKind::New, 4).in_group()));
        driver.order(&act(Act::Gpu(Among::Axis("tp".into()), GpuAct::Sum(3))));
    }
}

#[test]
fn a_communicator_is_kept_between_calls_and_freed_with_its_object_or_process() {
    let node = Node::new(Spec::default());
    let mut driver = node.job("ranks: 2", "");
    (0..3).for_each(|_| driver.order(&act(sum())));
    assert_eq!(node.gpus.communicators_made(), 2);
    for _ in 0..3 {
        let failure = driver.fail(&Order::Spawn("default".into(), Some(sum().then(Act::Fail.on(1)))));
        assert_says!(failure.text, "saving failed");
    }
    eventually("the objects' communicators are freed", || node.gpus.live_communicators() == 2);
    driver.order(&Order::Spawn("default".into(), Some(sum())));
    assert_eq!(driver.dismiss().finish().0, Some(0));
    assert_eq!((node.gpus.communicators_made(), node.gpus.communicators_left_at_exit()), (10, 0));
}

#[test]
fn a_buffer_or_stream_of_another_gpu_is_refused() {
    let node = Node::new(Spec::default());
    let mut driver = node.job("ranks: 2, devices_per_rank: 2", "");
    driver.order(&act(GpuAct::SumOn(1, 1).in_group()));
    let mut refusal = |buffer, stream| driver.fail(&act(GpuAct::SumOn(buffer, stream).in_group())).text;
    assert_says!(refusal(0, 1), "the buffer is on GPU 0, and the stream on GPU 1");
    assert_says!(refusal(0, 0), "the stream is on GPU 0, and these ranks' communicator is on GPU 1");
    driver.order(&act(GpuAct::SumOn(1, 1).in_group()));
}

#[test]
fn ranks_that_open_one_gpu_or_its_slices_are_told_so() {
    let node = Node::new(Spec::default());
    let failure = node.job("ranks: 2, visibility: group", "").fail(&act(GpuAct::SumOn(0, 0).in_group()));
    assert_says!(failure.text, "NCCL needs a GPU for each rank", "ctx.device_index()");
    let node = Node::new(Spec { gpus: vec![Gpu { mig_slices: 2, ..Gpu::default() }], ..Spec::default() });
    assert_says!(node.job("ranks: 2", "").fail(&act(sum())).text, "the MIG slices of one GPU");
}

#[test]
fn ranks_connect_only_to_their_neighbours_in_the_tree() {
    let node = Node::new(Spec::default());
    let mut driver = node.puppet(&[]);
    let last = driver.bring_up(&yaml("device: GPU, ranks: 4", ""))[3].pid;
    let lanes = || {
        let maps = rankwise_tests::processes::maps(last);
        let inodes = maps
            .lines()
            .filter(|line| line.contains("memfd:rankwise-lane"))
            .map(|line| line.split_whitespace().nth(4));
        inodes.collect::<std::collections::HashSet<_>>().len()
    };
    let alone = lanes();
    driver.order(&act(sum()));
    assert_eq!(lanes(), alone + 1);
    driver.order(&act(Act::Barrier));
    assert_eq!(lanes(), alone + 3);
}

#[test]
fn a_tree_of_two_levels_gives_sums_and_verdicts() {
    let node = Node::new(Spec { gpus: vec![Gpu::default(); 36], ..Spec::default() });
    let mut driver = node.job("ranks: 36", "liveness_timeout: 5min");
    driver.order(&act(sum()));
    for odd in [GpuAct::Sum(4).in_group(), Act::Barrier, Act::All(vec![])] {
        let failure = driver.fail(&act(sum().except(34, odd)));
        assert_eq!(failure.rank, Some(34), "{}", failure.text);
    }
    // Rank 1 has children, whose tallies it passes on.
    for (odd, usual, instead) in
        [(34, Act::Barrier, sum()), (1, Act::Barrier, sum()), (0, sum(), Act::Barrier)]
    {
        let failure = driver.fail(&act(usual.except(odd, instead)));
        assert_eq!(failure.rank, Some(odd), "{}", failure.text);
        assert_says!(failure.text, "where 35 of the 36 ranks entered");
    }
    driver.order(&act(sum()));
}
