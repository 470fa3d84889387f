//! Data that crosses between hosts.

use rankwise::ErrorKind;
use rankwise_tests::hosts::Hosts;
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::Order;
use rankwise_tests::reference;

use crate::{PUPPET, hosts_of};

#[test]
#[ignore = "needs root"]
fn every_collective_matches_its_reference_across_three_hosts() {
    let hosts = Hosts::new(3);
    let mut nodes = hosts.job(PUPPET);
    let driver = &mut nodes[0];
    let groups: Vec<_> = (1..=7)
        .map(|ranks| format!("g{ranks}: {{device: CPU, ranks: {ranks}, workers: g{ranks}}}"))
        .collect();
    driver.order(&Order::Start(format!("device_groups: {{{}}}", groups.join(", "))));
    for ranks in 1..=7 {
        let facts = driver.spawn(&format!("g{ranks}"));
        assert_eq!(std::collections::HashSet::<&str>::from_iter(hosts_of(&facts)).len(), ranks.min(3));
        reference::cases(ranks)
            .into_iter()
            .for_each(|(seed, len)| driver.order(&Order::Act(Act::Exercise(seed, len))));
    }
    driver.order(&Order::Act(Act::Reduce(3_000_000)));
    let fault = driver.fail(&Order::Act(Act::Reduce(3).except(6, Act::All(vec![]))));
    assert_eq!((fault.kind, fault.rank), (ErrorKind::Collective, Some(6)));

    driver.order(&Order::Begin(Act::Across("g7".into(), "g3".into())));
    driver.order(&Order::Turn(2));
    driver.order(&Order::Act(Act::Across("g7".into(), "g3".into())));
    driver.order(&Order::Join);
}
