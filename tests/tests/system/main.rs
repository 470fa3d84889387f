//! Whole-system tests on one machine, with real processes.

mod attach;
mod blame;
mod buffers;
mod calls;
mod checkpoints;
mod collectives;
mod command;
mod devices;
mod dispatch;
mod failures;
mod handles;
mod insight;
mod limits;
mod load;
mod output;
mod preemption;
mod python;
mod recovery;
mod released;
mod resize;
mod restarts;
mod run;
mod serving;
mod shutdown;
mod signals;
mod stacks;
mod workers;

use std::path::Path;
use std::process::Command;

use rankwise_tests::eventually;
use rankwise_tests::puppet::Program;

/// A command whose devices and thread counts owe nothing to the machine that runs the tests.
fn clean(program: &str) -> Command {
    let mut command = Command::new(program);
    for name in ["CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"]
    {
        command.env_remove(name);
    }
    command.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    command
}

fn puppet(variables: &[(&str, &str)]) -> Program {
    Program::start(clean(env!("CARGO_BIN_EXE_puppet")).envs(variables.iter().copied()))
}

/// Waits until each of `ranks` ranks has done `Act::Touch(path)`.
#[track_caller]
fn await_touch(path: &Path, ranks: usize) {
    eventually("the ranks get there", || touched(path, ranks));
}

fn touched(path: &Path, ranks: usize) -> bool {
    (0..ranks).all(|rank| path.with_extension(rank.to_string()).exists())
}

async fn drill(drill: rankwise_tests::drills::Drill) {
    let config = rankwise::Config::from_yaml(rankwise_tests::drills::CONFIG).unwrap();
    drill.run(&rankwise::Cluster::start(config).await.unwrap()).await.unwrap();
}

fn rankwise(arguments: &[&str]) -> Command {
    let mut command = clean(env!("CARGO_BIN_EXE_rankwise-under-test"));
    command.args(arguments);
    command
}
