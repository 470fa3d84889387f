//! Jobs of `rankwise run` whose nodes come and go.

use rankwise_tests::elastic::ElasticJob;
use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::puppet::Program;
use rankwise_tests::{assert_says, processes};
use rustix::process::Signal;

use crate::RANKWISE;

const C10D: &str = "--rdzv-backend c10d --rdzv-endpoint h0";

/// Each rank says where it is, and stays until a file `stop` is there.
const RANK: &str =
    "echo $RANK of $WORLD_SIZE after $TORCHELASTIC_RESTART_COUNT; until [ -e stop ]; do sleep 0.05; done";

fn node(hosts: &Hosts, host: usize, flags: &str) -> Program {
    Program::start(hosts.command(host, RANKWISE).arg("run").args(flags.split(' ')).args([
        "--no-python",
        "sh",
        "-c",
        RANK,
    ]))
}

fn stop(hosts: &Hosts, nodes: &mut [&mut Program]) {
    std::fs::write(hosts.folder().join("stop"), "").unwrap();
    nodes.iter_mut().for_each(|node| assert_eq!(node.finish().0, Some(0)));
}

#[test]
#[ignore = "needs root and PyTorch"]
fn ddp_loses_one_of_three_hosts_goes_on_with_two_and_takes_a_third_again() {
    let mut job = ElasticJob::start(&[RANKWISE, "run"]);
    job.lose_node();
    job.regain_node();
    let nodes = job.finish();
    assert!(nodes.iter().all(|(status, _)| *status == Some(0)), "{nodes:?}");
    assert_says!(nodes[0].1, "rank 2 (node h2", "goes on with 2 of its nodes: h0, h1", "node h2 has joined");
}

#[test]
#[ignore = "needs root"]
fn an_elastic_job_outlives_a_node_that_is_preempted_or_cut_off_and_keeps_its_files() {
    let hosts = Hosts::new(3);
    let flags = format!(
        "--nnodes 1:3 {C10D} --rdzv-conf last_call_timeout=0,keep_alive_interval=2 --tee 1 --log-dir logs"
    );
    let mut head = node(&hosts, 0, &flags);
    head.await_output("0 of 1 after 0");
    let mut preempted = node(&hosts, 2, &format!("{flags} --nproc-per-node 2"));
    preempted.await_output("2 of 3 after 0");
    let mut cut_off = node(&hosts, 1, &flags);
    preempted.await_output("3 of 4 after 0");
    head.await_output("0 of 4 after 0");
    let status = run(hosts.command(0, RANKWISE).args(["status", "--head", "h0:29400"]));
    assert!(
        status.lines().any(|line| line.split_whitespace().take(3).eq(["default", "3", "h2"])),
        "{status}"
    );

    processes::signal(preempted.pid(), Signal::TERM);
    assert_eq!(preempted.status().code(), Some(143));
    cut_off.await_output("1 of 2 after 0");
    head.await_output("0 of 2 after 0");
    hosts.cut_off(1);
    assert_eq!(cut_off.status().code(), Some(1));
    rankwise_tests::eventually("it is alone again", || head.output().matches("0 of 1 after 0").count() == 2);
    stop(&hosts, &mut [&mut head]);
    assert_says!(head.output(), "because node h2 got SIGTERM", "was lost with node h1");

    let mut runs: Vec<_> =
        hosts.folder().join("logs").read_dir().unwrap().map(|run| run.unwrap().path()).collect();
    runs.sort();
    let log = std::fs::read_to_string(runs[0].join("attempt_0/0/stdout.log")).unwrap();
    assert!(
        log.starts_with("0 of 1 after 0\n") && log.ends_with("0 of 2 after 0\n0 of 1 after 0\n"),
        "{log}"
    );
}

#[test]
#[ignore = "needs root"]
fn a_job_of_fixed_size_waits_for_a_replacement_while_restarts_remain() {
    let hosts = Hosts::new(3);
    let config = "device_groups: {g: {device: GPU, ranks: 4, workers: all}}";
    std::fs::write(hosts.folder().join("job.yaml"), config).unwrap();
    for (how, ranks) in
        [("--master-addr h0", 2), (C10D, 2), ("--master-addr h0 --config job.yaml --group g", 4)]
    {
        let flags = |node_rank| format!("--nnodes 2 --max-restarts 1 {how} --node-rank {node_rank}");
        let (mut head, lost) = (node(&hosts, 0, &flags(0)), node(&hosts, 1, &flags(1)));
        lost.await_output(&format!("{} of {ranks} after 0", ranks - 1));
        hosts.signal_all(1, Signal::KILL);
        rankwise_tests::eventually("it waits", || {
            head.output().split("being restarted").nth(1).is_some_and(|rest| rest.contains("to join"))
        });
        let replacement = node(&hosts, 2, &flags(1));
        replacement.await_output(&format!("{} of {ranks} after 1", ranks - 1));
        hosts.signal_all(2, Signal::KILL);
        let (status, output) = head.finish();
        assert!(
            status == Some(1) && output.contains("error: group") && output.contains("(node h2"),
            "{output}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_spare_takes_a_lost_nodes_place_and_a_wait_for_one_ends() {
    let hosts = Hosts::new(3);
    let flags = format!("--nnodes 2 --max-restarts 5 {C10D} --rdzv-conf join_timeout=8");
    let (mut head, first) = (node(&hosts, 0, &flags), node(&hosts, 1, &flags));
    first.await_output("1 of 2 after 0");
    let spare = node(&hosts, 2, &flags);
    rankwise_tests::eventually("the spare is there", || {
        run(hosts.command(0, RANKWISE).args(["status", "--head", "h0:29400"])).contains("h2")
    });
    hosts.signal_all(1, Signal::KILL);
    spare.await_output("1 of 2 after 1");
    hosts.signal_all(2, Signal::KILL);
    let (status, output) = head.finish();
    assert_eq!(status, Some(1));
    assert_says!(
        output.split("error: ").last().unwrap(),
        "(node h2",
        "waiting for 1 more of 2 nodes to join"
    );
}

#[test]
#[ignore = "needs root"]
fn a_node_gets_the_head_although_the_endpoints_name_resolves_late() {
    let hosts = Hosts::new(2);
    let mut nodes =
        [0, 1].map(|host| node(&hosts, host, "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint job-0.job"));
    nodes.iter().for_each(|node| node.await_output("does not resolve"));
    for host in 0..2 {
        let path = hosts.home(host).join("hosts");
        std::fs::write(
            &path,
            format!("{}{} job-0.job\n", std::fs::read_to_string(&path).unwrap(), hosts.address(0)),
        )
        .unwrap();
    }
    nodes[1].await_output("1 of 2 after 0");
    stop(&hosts, &mut nodes.each_mut());
}

#[test]
#[ignore = "needs root"]
fn a_replacement_that_comes_early_waits_and_the_other_ranks_get_the_leaving_nodes_signal() {
    let hosts = Hosts::new(3);
    let saving = format!("trap 'echo saving; until [ -e saved ]; do sleep 0.05; done; exit' USR1; {RANK}");
    let start = |host, node_rank| {
        let flags = format!(
            "run --nnodes 2 --max-restarts 1 --master-addr h0 --node-rank {node_rank} --signals-to-handle SIGUSR1"
        );
        Program::start(hosts.command(host, RANKWISE).args(flags.split(' ')).args([
            "--no-python",
            "sh",
            "-c",
            &saving,
        ]))
    };
    let (mut head, old) = (start(0, 0), start(1, 1));
    [&head, &old].iter().for_each(|node| node.await_output("of 2 after 0"));
    processes::signal(old.pid(), Signal::USR1);
    [&head, &old].iter().for_each(|node| node.await_output("saving"));
    let mut new = start(2, 1);
    new.await_output("waiting for a place");
    std::fs::write(hosts.folder().join("saved"), "").unwrap();
    new.await_output("1 of 2 after 1");
    stop(&hosts, &mut [&mut head, &mut new]);
}

#[test]
#[ignore = "needs root"]
fn a_node_whose_ranks_have_finished_is_not_missed() {
    let hosts = Hosts::new(2);
    let start = |host, script: &str| {
        Program::start(
            hosts
                .command(host, RANKWISE)
                .args(format!("run --nnodes 1:2 {C10D} --no-python sh -c").split(' '))
                .arg(script),
        )
    };
    let (mut head, mut finished) = (start(0, RANK), start(1, "true"));
    head.await_output("0 of 2");
    rankwise_tests::eventually("rank 1 has finished", || {
        run(hosts.command(0, RANKWISE).args(["status", "--head", "h0:29400"])).matches(" stopped ").count()
            == 1
    });
    processes::signal(finished.pid(), Signal::TERM);
    assert_eq!(finished.status().code(), Some(143));
    stop(&hosts, &mut [&mut head]);
    assert_eq!(head.output().matches(" after ").count(), 1, "{}", head.output());
}
