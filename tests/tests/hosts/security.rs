//! Who can join, and who can see the token.

use std::os::unix::fs::PermissionsExt;

use rankwise::ErrorKind;
use rankwise_tests::assert_says;
use rankwise_tests::hosts::{Hosts, TOKEN, run};
use rankwise_tests::puppet::{Order, Program, yaml};

use crate::standing::Standing;
use crate::{PUPPET, RANKWISE};

#[test]
#[ignore = "needs root"]
fn without_the_token_nothing_starts_and_the_token_shows_nowhere() {
    let standing = Standing::new(2, 1);
    let hosts = &standing.hosts;
    let mut shown = String::new();
    for token in ["", "wrong"] {
        let mut stranger = Program::start(standing.driver_command(PUPPET).env("RANKWISE_TOKEN", token));
        let fault = stranger.fail(&Order::Start(yaml("device: CPU, ranks: 1", "")));
        assert_eq!(fault.kind, ErrorKind::Auth);
        let (status, output) =
            Program::start(hosts.command(2, RANKWISE).args(["join", "h0:7600"]).env("RANKWISE_TOKEN", token))
                .finish();
        assert_eq!(status, Some(1));
        assert_says!(output, "do not have the same token");
        shown.extend([fault.text, output]);
    }
    let made = hosts.home(2).join(".config/rankwise/token").metadata().unwrap();
    assert_eq!(made.permissions().mode() & 0o777, 0o600);
    assert!(standing.status()["jobs"].as_array().unwrap().is_empty());

    let mut driver = standing.driver();
    shown += &format!("{:?}", driver.bring_up(&yaml("device: CPU, ranks: 2", "")));
    shown.extend(
        (0..3)
            .flat_map(|host| hosts.pids(host))
            .filter_map(|pid| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()),
    );
    shown.extend(standing.nodes.iter().chain([&driver]).map(Program::output));
    assert!(shown.contains("rankwise::worker") && !shown.contains(TOKEN));
}

#[test]
#[ignore = "needs root and Python"]
fn another_user_on_the_machine_gets_no_answer() {
    let hosts = Hosts::new(1);
    let mut driver = Program::start(&mut hosts.command(0, PUPPET));
    driver.bring_up(&yaml("device: CPU, ranks: 1", ""));
    driver.order(&Order::Publish("engine".into()));
    // Whoever is let in is first told the version.
    let script = "import os, socket, sys
names = {line.split()[-1][1:] for line in open('/proc/net/unix') if '@rankwise-' in line and 'port' not in line}
os.setuid(int(sys.argv[1]))
for name in names:
    with socket.socket(socket.AF_UNIX) as door:
        door.connect('\\0' + name)
        print('answered' if door.recv(1) else 'closed')";
    let knock = |user| run(hosts.command(0, "python3").args(["-c", script, user]));
    assert_eq!((knock("0"), knock("65534")), ("answered\n".repeat(4), "closed\n".repeat(4)));
    assert_eq!(run(hosts.command(0, "ss").arg("-Hltu")), "", "nothing listens on the network");
}
