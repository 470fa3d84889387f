//! Where the ranks of a PyTorch script are, on two hosts.

use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::puppet::Program;
use rankwise_tests::{PATIENCE, assert_says, eventually};

use crate::RANKWISE;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/hosts/stuck.py");

#[test]
#[ignore = "needs root and PyTorch"]
fn of_eight_ranks_the_one_in_a_loop_is_named_with_its_line() {
    let hosts = Hosts::new(2);
    let mut nodes = [0, 1].map(|host| {
        let mut command = hosts.command(host, RANKWISE);
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("GLOO_SOCKET_IFNAME", "eth0");
        let flags = format!(
            "run --nnodes 2 --node-rank {host} --master-addr h0 --nproc-per-node 4 --hang-timeout 15s"
        );
        // A script may be started through a shell.
        let wrapper: &[&str] =
            if host == 1 { &["--no-python", "sh", "-c", "python3 -u $0; exit"] } else { &[] };
        Program::start(command.args(flags.split(' ')).args(wrapper).arg(SCRIPT))
    });
    let began = std::time::Instant::now();
    while nodes.iter().any(|node| node.output().matches("is there").count() < 4) {
        assert!(began.elapsed() < 10 * PATIENCE, "PyTorch does not start");
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    let line = 1 + include_str!("stuck.py").lines().position(|line| line.contains("10**12")).unwrap();
    let odd = format!("rank 5 is at {SCRIPT}:{line} in load_batch, unlike the rest");
    eventually("the others are in the barrier", || {
        let stacks = run(hosts.command(1, RANKWISE).args(["stack", "--head", "h0:30500"]));
        stacks.contains(&odd) && stacks.contains("ranks 0-4, 6-7:") && stacks.contains(" in barrier")
    });

    std::fs::write(hosts.folder().join("quiet"), "").unwrap();
    let (status, output) = nodes[0].finish();
    assert_eq!(status, Some(1));
    assert_says!(
        output,
        "error: group `default`, rank 5 (node h1",
        "`--hang-timeout` (15s)",
        odd,
        "ranks 0-4, 6-7:"
    );
}
