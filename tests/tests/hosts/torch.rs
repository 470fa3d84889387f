//! `rankwise run` beside torchrun, on a real PyTorch.

use rankwise_tests::assert_says;
use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::puppet::Program;

use crate::RANKWISE;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts/ddp.py");
const TORCHRUN: &[&str] = &["torchrun"];
const OURS: &[&str] = &[RANKWISE, "run"];

/// Starts a launcher on the first `nnodes` hosts. `NODE` in the flags becomes each one's number.
fn start(hosts: &Hosts, nnodes: usize, launcher: &[&str], flags: &str, script: &[&str]) -> Vec<Program> {
    let start = |host: usize| {
        let mut command = hosts.command(host, launcher[0]);
        command
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("GLOO_SOCKET_IFNAME", "eth0")
            .env("OMP_NUM_THREADS", "1");
        Program::start(
            command
                .args(&launcher[1..])
                .args(flags.replace("NODE", &host.to_string()).split_whitespace())
                .args(script),
        )
    };
    (0..nnodes).map(start).collect()
}

/// Node 0's output.
fn train(
    hosts: &Hosts,
    nnodes: usize,
    launcher: &[&str],
    flags: &str,
    fault: Option<&str>,
    status: i32,
) -> String {
    let checkpoint = format!("{:x}.pt", fastrand::u64(..));
    let mut nodes =
        start(hosts, nnodes, launcher, flags, &[&[SCRIPT, &checkpoint], fault.as_slice()].concat());
    // It gives no answer, so this waits for the end of its output. On a busy machine PyTorch takes long to start.
    assert!(nodes[0].answer_within::<()>(10 * rankwise_tests::PATIENCE).is_none());
    assert!(nodes.iter_mut().all(|node| node.finish().0 == Some(status)));
    nodes[0].output()
}

fn loss(output: &str) -> &str {
    output.lines().find(|line| line.starts_with("final loss")).unwrap()
}

#[test]
#[ignore = "needs root and PyTorch"]
fn ddp_gives_torchruns_loss_on_one_host_and_on_two_and_after_a_kill() {
    let hosts = Hosts::new(2);
    let across =
        format!("--nnodes 2 --node_rank NODE --master_addr {} --master_port 29555", hosts.address(0));
    for (nnodes, flags) in [(1, "--nproc-per-node 2 --master-port 29554"), (2, &across)] {
        let expected = train(&hosts, nnodes, TORCHRUN, flags, None, 0);
        assert_eq!(loss(&train(&hosts, nnodes, OURS, flags, None, 0)), loss(&expected));
        let resumed = train(&hosts, nnodes, OURS, &format!("{flags} --max-restarts 1"), Some("kill"), 0);
        assert_says!(resumed, "rank 1 (", "killed by SIGKILL", "resuming from step 10", loss(&expected));
    }
    let failed =
        train(&hosts, 2, OURS, "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint h0", Some("raise"), 1);
    assert_says!(
        failed,
        "error: group `default`, rank 1 (node h1",
        "Traceback (most recent call last)",
        "| [rank1]: ValueError: this shard is corrupt"
    );
}

#[test]
#[ignore = "needs root"]
fn each_node_runs_its_own_command_line_and_shows_its_own_output() {
    let hosts = Hosts::new(3);
    let flags = "--nnodes 3 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint h1:7000 --role nodeNODE --no-python";
    let mut nodes = start(
        &hosts,
        3,
        OURS,
        flags,
        &["sh", "-c", "echo $ROLE_NAME $WORLD_SIZE $GROUP_RANK; until [ -e go ]; do sleep 0.05; done"],
    );
    nodes[1].await_output("node1 6 1\nnode1 6 1\n");
    rankwise_tests::eventually("all ranks run", || {
        run(hosts.command(0, RANKWISE).args(["status", "--head", "h1:7000"])).matches(" running ").count()
            == 6
    });
    std::fs::write(hosts.folder().join("go"), "").unwrap();
    for (host, node) in nodes.iter_mut().enumerate() {
        let (status, output) = node.finish();
        assert_eq!(
            (status, output.matches(&format!("node{host} 6 ")).count(), output.matches(" 6 ").count()),
            (Some(0), 2, 2)
        );
    }
}

/// The others fail or hang under torchrun too, without GPUs or data sets.
#[test]
#[ignore = "needs root, PyTorch and accelerate"]
fn the_test_scripts_in_accelerates_wheel_pass() {
    let hosts = Hosts::new(1);
    for name in ["cli", "ops", "script", "sync"] {
        let launcher = ["env", "ACCELERATE_USE_CPU=1", RANKWISE, "run"];
        let module = format!("accelerate.test_utils.scripts.test_{name}");
        let mut node = start(&hosts, 1, &launcher, "--nproc-per-node 2 -m", &[&module]).remove(0);
        assert!(node.answer_within::<()>(10 * rankwise_tests::PATIENCE).is_none());
        assert_eq!(node.finish().0, Some(0), "{name}");
    }
}
