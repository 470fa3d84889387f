//! Calls from workers and from attached programs, between hosts.

use rankwise::ErrorKind;
use rankwise_tests::assert_says;
use rankwise_tests::call_drills::{self, CallDrill};
use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::{Order, Program, yaml};

use crate::PUPPET;
use crate::standing::Standing;

#[test]
#[ignore = "needs root"]
fn workers_call_workers_across_hosts() {
    let hosts = Hosts::new(3);
    let mut nodes = hosts.job(PUPPET);
    nodes[0].order(&Order::Start(call_drills::CONFIG.into()));
    for drill in CallDrill::ALL {
        nodes[0].order(&Order::CallDrill(drill));
    }
}

#[test]
#[ignore = "needs root"]
fn bulk_data_between_two_workers_does_not_pass_the_drivers_host() {
    let hosts = Hosts::new(3);
    let mut nodes = hosts.job(PUPPET);
    let groups = "device_groups: {from: {device: GPU, ranks: [2], workers: from}, to: {device: GPU, ranks: [4, 5], workers: to}}";
    nodes[0].order(&Order::Start(groups.into()));
    nodes[0].order(&Order::HaulBetween("from".into(), "to".into(), 8 << 20));
    let received = |host| hosts.received_by(host);
    assert!(
        received(0) < 1 << 20 && received(1) > 40 << 20 && received(2) > 32 << 20,
        "{:?}",
        [0, 1, 2].map(received)
    );
}

#[test]
#[ignore = "needs root and nftables"]
fn a_program_attaches_through_the_head_with_the_token() {
    let standing = Standing::new(1, 2);
    let hosts = &standing.hosts;
    let on = |host, token: Option<&str>| {
        let mut command = hosts.command(host, PUPPET);
        Program::start(
            command.env("RANKWISE_HEAD", "h0:7600").envs(token.map(|token| ("RANKWISE_TOKEN", token))),
        )
    };
    let (mut job, mut rival, name) = (on(2, None), on(1, None), String::from("engine"));
    for driver in [&mut job, &mut rival] {
        driver.order(&Order::Start(yaml("device: CPU, ranks: 1", "liveness_timeout: 2s")));
    }
    job.order(&Order::Publish(name.clone()));
    assert_says!(
        rival.fail(&Order::Publish(name.clone())).text,
        "another job on this cluster has published `engine`"
    );
    rival.dismiss().status();
    assert_eq!(
        standing.status()["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|job| job["published"][0] == "engine")
            .count(),
        1
    );

    assert_eq!(on(1, Some("wrong")).fail(&Order::Attach(name.clone())).kind, ErrorKind::Auth);
    let mut client = on(1, None);
    assert_says!(client.fail(&Order::Attach("other".into())).text, "nor on the cluster at h0:7600");
    client.order(&Order::Attach(name.clone()));
    assert_eq!(client.get::<u64>(&Order::Count(5000)), 4999 * 2500);
    assert_eq!(run(hosts.command(2, "ss").arg("-Hltu")), "", "the driver listens on no port");

    client.order(&Order::Hoard);
    hosts.cut_off(1);
    job.order(&Order::Serve(Act::All(Vec::new())));
    client.fail(&Order::Drain);
    hosts.mend(1);
    client.order(&Order::Attach(name));
    assert_eq!(client.get::<u64>(&Order::Count(3)), 3);
    job.dismiss().status();
    assert_eq!(client.fail(&Order::Count(3)).kind, ErrorKind::Stopped);
}

#[test]
#[ignore = "needs root"]
fn a_program_attaches_to_one_job_on_many_hosts() {
    let hosts = Hosts::new(3);
    let mut nodes = [1, 0].map(|host| Program::start(&mut hosts.job_node(host, 2, PUPPET)));
    nodes[1].order(&Order::Start(yaml("device: CPU, ranks: 2", "")));
    nodes[1].order(&Order::Publish("engine".into()));
    let mut client = Program::start(hosts.command(2, PUPPET).env("RANKWISE_HEAD", "h0:7600"));
    client.order(&Order::Attach("engine".into()));
    assert_eq!(client.get::<u64>(&Order::Count(5000)), 4999 * 2500);
}
