use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rankwise_proto::ids::{JobId, NodeId, RequestId};
use rankwise_proto::messages::head::Want;
use rankwise_proto::resources::{
    Accelerators, Demand, Device, Hardware, Health, Inventory, Placed, PlacementRequest, Ranks,
};

use super::accounts::{Ledger, Node};
use super::queue::Decision;

/// A ledger on a clock that moves only when told.
struct Bench {
    ledger: Ledger,
    now: Instant,
}

impl Bench {
    #[allow(clippy::disallowed_methods, reason = "an `Instant` can be made in no other way")]
    fn new(node_count: usize) -> Self {
        Self { ledger: Ledger::new(node_count, true), now: Instant::now() }
    }

    fn join(&mut self, node_rank: usize, gpus: usize) -> Vec<String> {
        let gpus = Accelerators::numbered(vec![Hardware::Unknown; gpus], String::new());
        let inventory = Inventory::imagined((gpus, Accelerators::default()));
        self.ledger.add_node(Node {
            id: NodeId(node_rank as u64),
            name: format!("n{node_rank}"),
            node_rank: Some(node_rank),
            inventory,
            health: Health::default(),
        });
        self.after(0)
    }

    fn want(&mut self, job: u64, want: Want) -> Vec<String> {
        self.ledger.open(JobId(job), format!("job{job}"));
        self.ledger.ask(JobId(job), RequestId(0), want, Duration::from_secs(60), self.now);
        self.after(0)
    }

    fn ask(&mut self, job: u64, group: &str, gpus: usize) -> Vec<String> {
        let groups = vec![Demand::new(group, Device::Gpu, Ranks::Count(gpus))];
        self.want(job, Want::Groups(PlacementRequest { nproc_per_node: None, groups }))
    }

    /// The decisions that are made `seconds` later.
    fn after(&mut self, seconds: u64) -> Vec<String> {
        self.now += Duration::from_secs(seconds);
        let placements = |groups: Vec<Placed>| {
            let placements = groups.iter().flat_map(|group| &group.placements);
            placements
                .map(|placement| format!(" {}:{}", placement.node.0, placement.devices[0]))
                .collect::<String>()
        };
        let words = |decision| match decision {
            Decision::Answer(job, _, Ok(groups)) => format!("{} gets{}", job.0, placements(groups)),
            Decision::Answer(job, _, Err(report)) => format!("{}: {}", job.0, report.message),
            Decision::StillWaiting(job, why) => format!("{} waits for {why}", job.0),
        };
        self.ledger.decide(self.now).into_iter().map(words).collect()
    }
}

const NOTHING: [&str; 0] = [];

#[test]
fn nothing_is_placed_until_all_have_joined_and_then_in_node_order() {
    let mut bench = Bench::new(3);
    bench.join(2, 1);
    assert_eq!(bench.ask(1, "g", 3), NOTHING);
    assert_eq!(bench.after(1), ["1 waits for nodes 0-1 of 3 to join"]);
    bench.join(0, 1);
    assert_eq!(bench.join(1, 1), ["1 gets 0:0 1:0 2:0"]);
}

#[test]
fn the_first_to_ask_is_served_first_and_only_after_the_dead_have_vacated() {
    let mut bench = Bench::new(1);
    bench.join(0, 4);
    assert_eq!(bench.ask(1, "g", 3), ["1 gets 0:0 0:1 0:2"]);
    assert_eq!(bench.ask(2, "g", 4), NOTHING);
    assert_eq!(bench.ask(3, "g", 1), NOTHING, "a GPU is free, but job 2 came first");
    assert_eq!(bench.ask(4, "g", 5), ["4: it needs 5 ranks, each with 1 GPU, and slot 4 is not there"]);
    assert_eq!(
        bench.after(1),
        ["2 waits for resources held by `job1`", "3 waits for `job2`, which asked first"]
    );
    assert_eq!(bench.ledger.close(JobId(1)), BTreeSet::from([NodeId(0)]));
    assert_eq!(bench.after(0), NOTHING);
    bench.ledger.vacated(JobId(1), NodeId(0));
    assert_eq!(bench.after(0), ["2 gets 0:0 0:1 0:2 0:3"]);
    assert_eq!(
        bench.after(59),
        ["3: gave up at `placement_timeout` (1m), waiting for resources held by `job2`"]
    );
}

#[test]
fn a_job_is_not_held_up_by_one_that_waits_for_it() {
    let mut bench = Bench::new(1);
    bench.join(0, 4);
    bench.ask(1, "a", 1);
    assert_eq!(bench.ask(2, "g", 4), NOTHING);
    assert_eq!(bench.ask(1, "b", 1), ["1 gets 0:1"]);
}

#[test]
fn a_lost_nodes_ranks_move_with_their_guests_once_there_is_a_spare() {
    let mut bench = Bench::new(2);
    bench.join(0, 2);
    bench.join(1, 2);
    bench.ask(1, "host", 4);
    let guest =
        Demand { colocate_with: Some("host".into()), ..Demand::new("guest", Device::Gpu, Ranks::Count(3)) };
    bench.want(1, Want::Groups(PlacementRequest { nproc_per_node: None, groups: vec![guest] }));
    bench.ledger.remove_node(NodeId(1));
    assert_eq!(bench.want(1, Want::Move { group: "guest".into(), unreachable: vec![] }), NOTHING);
    assert_eq!(bench.join(2, 4), ["1 gets 0:0 0:1 2:0 2:1 0:0 0:1 2:0"]);
    assert_eq!(bench.ask(2, "g", 2), ["2 gets 2:2 2:3"]);
}

fn replace(group: &str, node: u64, gpu: usize, may_change_node: bool) -> Want {
    let faults = vec![(NodeId(node), gpu, format!("GPU {gpu} failed"))];
    Want::ReplaceGpus { group: group.into(), faults, may_change_node, unreachable: vec![] }
}

#[test]
fn a_faulty_gpu_is_replaced_on_its_own_node_first_with_its_guests_and_never_given_out_again() {
    let mut bench = Bench::new(2);
    bench.join(0, 3);
    bench.join(1, 1);
    bench.ask(1, "host", 2);
    let guest =
        Demand { colocate_with: Some("host".into()), ..Demand::new("guest", Device::Gpu, Ranks::Count(1)) };
    bench.want(1, Want::Groups(PlacementRequest { nproc_per_node: None, groups: vec![guest] }));
    assert_eq!(bench.want(1, replace("guest", 0, 0, true)), ["1 gets 0:2 0:1 0:2"]);
    assert_eq!(bench.want(1, replace("host", 0, 0, true)), ["1 gets 0:2 0:1 0:2"], "it has moved already");
    assert_eq!(bench.want(1, replace("host", 0, 2, false)), ["1: no other GPU is free for it"]);
    assert_eq!(bench.want(1, replace("host", 0, 2, true)), ["1 gets 1:0 0:1 1:0"]);
    assert_eq!(bench.want(1, replace("host", 0, 1, true)), NOTHING);
    assert_eq!(bench.after(1), ["1 waits for a spare GPU"]);
    assert_eq!(bench.join(2, 1), ["1 gets 1:0 2:0 1:0"]);

    for node in bench.ledger.close(JobId(1)) {
        bench.ledger.vacated(JobId(1), node);
    }
    assert_eq!(bench.ask(2, "g", 2), ["2 gets 1:0 2:0"]);
}

#[test]
fn two_running_jobs_are_not_held_up_by_one_that_waits_for_either() {
    let mut bench = Bench::new(1);
    bench.join(0, 6);
    bench.ask(1, "a", 2);
    bench.ask(2, "a", 2);
    assert_eq!(bench.ask(3, "g", 4), NOTHING);
    assert_eq!(bench.ask(1, "b", 1), NOTHING, "job 2 may yet end");
    assert_eq!(bench.ask(2, "b", 1), ["1 gets 0:4", "2 gets 0:5"]);
}

#[test]
fn a_malformed_request_is_refused_and_harms_no_other_job() {
    let gpus = |ranks| Demand::new("g", Device::Gpu, ranks);
    let cases = [
        (Some(0), gpus(Ranks::Count(1))),
        (None, Demand { devices_per_rank: 0, ..gpus(Ranks::Count(1)) }),
        (None, Demand { devices_per_rank: usize::MAX, ..gpus(Ranks::Count(1)) }),
        (None, Demand { devices_per_rank: 2, ..gpus(Ranks::Slots(vec![0, 1, 2])) }),
        (None, gpus(Ranks::Count(0))),
        (None, gpus(Ranks::Count(usize::MAX))),
        (Some(1), gpus(Ranks::Slots(vec![usize::MAX]))),
        (None, Demand::new("g", Device::Cpu, Ranks::Slots(vec![0]))),
    ];
    let mut bench = Bench::new(1);
    bench.join(0, 4);
    for (nproc_per_node, demand) in cases {
        let answers = bench.want(1, Want::Groups(PlacementRequest { nproc_per_node, groups: vec![demand] }));
        assert!(
            matches!(&answers[..], [only] if only.starts_with("1: the request is malformed")),
            "{answers:?}"
        );
    }
    assert_eq!(bench.ask(2, "g", 1), ["2 gets 0:0"]);
}

#[test]
fn a_resized_group_keeps_its_places_and_one_that_does_not_fit_changes_nothing() {
    let resize =
        |ranks| Want::Resize { group: "g".to_owned(), ranks, nproc_per_node: None, unreachable: Vec::new() };
    let mut bench = Bench::new(2);
    bench.join(0, 2);
    bench.join(1, 2);
    assert_eq!(bench.ask(1, "g", 1), ["1 gets 0:0"]);
    assert_eq!(bench.want(1, resize(3)), ["1 gets 0:0 1:0 1:1"]);
    for ranks in [5, 0, usize::MAX] {
        assert!(bench.want(1, resize(ranks))[0].starts_with("1: "));
    }
    assert_eq!(bench.ask(2, "other", 3), [""; 0]);
    assert_eq!(bench.want(1, resize(1)), ["1 gets 0:0"]);
    assert_eq!(bench.after(0), ["2 gets 0:1 1:0 1:1"]);
}
