//! Whole-system tests across hosts, which are network namespaces.

mod checkpoints;
mod dashboard;
mod data;
mod elastic;
mod faults;
mod forwarding;
mod handles;
mod kubernetes;
mod launchers;
mod logs;
mod networks;
mod python;
mod security;
mod signals;
mod stacks;
mod standing;
mod torch;
mod torchrun;

use rankwise_tests::probe::Facts;

const RANKWISE: &str = env!("CARGO_BIN_EXE_rankwise-under-test");
const PUPPET: &str = env!("CARGO_BIN_EXE_puppet");
const QUICKSTART: &str = env!("CARGO_BIN_EXE_quickstart-under-test");
const LOCAL_YAML: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../config/local.yaml");

#[track_caller]
fn assert_quickstart_ran((status, output): (Option<i32>, String)) {
    assert_eq!(status, Some(0), "{output}");
    rankwise_tests::assert_says!(
        output,
        "[sample_group 2] got 1 of the prompts",
        "\"Ciao from rank 2\"]",
        "mean reward: 17"
    );
}

/// The host of each rank, told by its home folder.
fn hosts_of(ranks: &[Facts]) -> Vec<&str> {
    ranks.iter().map(|rank| rank.env["HOME"].rsplit('/').next().unwrap()).collect()
}
