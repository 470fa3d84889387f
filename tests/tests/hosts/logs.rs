//! `rankwise logs --head`.

use rankwise_tests::assert_says;
use rankwise_tests::hosts::Hosts;
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::{Order, Program, yaml};
use rustix::process::Signal;

use crate::standing::Standing;
use crate::{PUPPET, RANKWISE};

fn logs(hosts: &Hosts, host: usize, flags: &[&str]) -> Program {
    Program::start(hosts.command(host, RANKWISE).args(["logs", "--head", "h0:7600"]).args(flags))
}

fn say(text: &str, times: usize) -> Order {
    Order::Act(Act::Print(format!("{text}\n"), times))
}

#[test]
#[ignore = "needs root"]
fn every_nodes_output_is_read_once_whether_or_not_they_share_the_folder() {
    let standing = Standing::new(2, 1);
    let logs = |flags: &[&str]| logs(&standing.hosts, 2, flags).finish();
    assert_says!(logs(&[]).1, "no node of h0:7600 has such a run");
    let shared = format!("log_dir: '{}'", standing.hosts.folder().join("shared").display());
    for (settings, word) in [("", "apart"), (&shared, "shared")] {
        let mut driver = standing.driver();
        driver.bring_up(&yaml("device: GPU, ranks: 4", settings));
        driver.order(&say(word, 1));
        driver.dismiss().finish();
        let all: String = (0..4).map(|rank| format!("[default {rank}] {word}\n")).collect();
        assert_eq!(logs(&[]), (Some(0), all));
        assert_eq!(logs(&["--group", "default", "--rank", "3"]).1, format!("{word}\n"));
    }
    let list = logs(&["--list"]).1;
    assert_eq!(list.matches("default (ranks 0-3)").count(), 2, "{list}");
    let first = list.lines().nth(1).unwrap().split(' ').next().unwrap();
    assert_eq!(logs(&[first, "--rank", "2"]).1, "[default 2] apart\n");
    assert_says!(logs(&["--rank", "9"]).1, "only default (ranks 0-3)");

    let mut stranger = standing.driver_command(RANKWISE);
    stranger.args(["logs", "--head", "h0:7600"]).env("RANKWISE_TOKEN", "another");
    assert_says!(Program::start(&mut stranger).finish().1, "token");

    standing.hosts.signal_all(1, Signal::STOP);
    let (status, output) = logs(&[first]);
    // Unless the head has given the node up already.
    assert!(status == Some(0) || output.contains("node h1: it or its head does not answer"), "{output}");
    assert_says!(output, "[default 1] apart");
}

#[test]
#[ignore = "needs root"]
fn a_follower_gets_whole_lines_up_to_the_last_words_of_a_job_on_many_hosts() {
    let hosts = Hosts::new(3);
    let mut nodes = [1, 0].map(|host| Program::start(&mut hosts.job_node(host, 2, PUPPET)));
    nodes[1].bring_up(&yaml("device: GPU, ranks: 4", ""));
    let mut follower = logs(&hosts, 2, &["-f"]);
    let line = "x".repeat(999);
    nodes[1].order(&say(&line, 150));
    for rank in 0..4 {
        follower.await_output(&format!("[default {rank}] "));
    }
    nodes[1].send(&Order::ActOrFail(Act::Kill.on(3)));
    let (status, output) = follower.finish();
    assert_eq!(status, Some(0), "{}", output.replace(&line, ""));
    assert_eq!(output.lines().filter(|one| one.len() == 1011 && one.ends_with(&line)).count(), 600);
    assert_says!(output, "[default 3] last words of rank 3");
}
