//! Devices, masks and each rank's environment.

use std::collections::HashSet;
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};

use rankwise::{Cluster, Config, Device, ErrorKind, GroupConfig};
use rankwise_tests::assert_says;
use rankwise_tests::probe::{Facts, ProbeGroup};
use rankwise_tests::processes::descriptors;
use rankwise_tests::puppet::{Order, Program, yaml};

use crate::{clean, puppet};

fn values<'a>(ranks: &'a [Facts], name: &str) -> Vec<&'a str> {
    ranks.iter().map(|rank| rank.env.get(name).map_or("(unset)", String::as_str)).collect()
}

fn masked(mask: &str) -> Program {
    puppet(&[("RANKWISE_DEVICES", "gpu:8"), ("CUDA_VISIBLE_DEVICES", mask)])
}

#[test]
fn a_job_gets_exactly_the_entries_of_its_mask() {
    for mask in ["4,5,6,7", "GPU-8f1e,MIG-77aa,GPU-03,MIG-GPU-8f1e/1/0"] {
        let mut driver = masked(mask);
        let fifth = driver.fail(&Order::Start(yaml("device: GPU, ranks: 5", "")));
        assert_eq!(fifth.kind, ErrorKind::Placement);
        assert_says!(fifth.text, "needs 5 GPUs, and can have 4", format!("CUDA_VISIBLE_DEVICES=\"{mask}\""));
        let ranks = driver.bring_up(&yaml("device: GPU, ranks: 4", ""));
        assert_eq!(values(&ranks, "CUDA_VISIBLE_DEVICES").join(","), mask);
        assert_eq!(ranks[0].env.get("CUDA_DEVICE_ORDER").cloned(), std::env::var("CUDA_DEVICE_ORDER").ok());
    }
    assert_says!(
        masked("").fail(&Order::Start(yaml("device: GPU, ranks: 1", ""))).text,
        "CUDA_VISIBLE_DEVICES=\"\""
    );
}

#[test]
fn groups_on_one_node_are_disjoint_and_each_rank_has_its_variables() {
    let mut driver =
        puppet(&[("RANKWISE_DEVICES", "gpu:8,npu:4"), ("RANKWISE_SEED", "5"), ("OMP_NUM_THREADS", "9")]);
    let own = driver.bring_up(
        "ray_exp_name: exp\nENV: {A: all, B: all}\nrankwise: {seed: 1}\ndevice_groups:
          own: {device: GPU, ranks: 2, workers: [default, twin], env: {B: own}}
          seen: {device: GPU, ranks: 2, devices_per_rank: 2, visibility: group, workers: seen}
          npus: {device: NPU, ranks: [3, 1], visibility: group, workers: npus}
          cpus: {device: CPU, ranks: 2, workers: cpus}",
    );
    let [seen, npus, cpus] = ["seen", "npus", "cpus"].map(|role| driver.spawn(role));
    let expected = [
        (&own, "CUDA_VISIBLE_DEVICES", ["0", "1"]),
        (&own, "LOCAL_RANK", ["0", "0"]),
        (&own, "CUDA_DEVICE_ORDER", ["PCI_BUS_ID"; 2]),
        (&own, "RANK", ["0", "1"]),
        (&own, "WORLD_SIZE", ["2"; 2]),
        (&own, "LOCAL_WORLD_SIZE", ["2"; 2]),
        (&own, "NODE_RANK", ["0"; 2]),
        (&own, "GROUP_RANK", ["0"; 2]),
        (&own, "GROUP_WORLD_SIZE", ["1"; 2]),
        (&own, "MASTER_ADDR", ["127.0.0.1"; 2]),
        (&own, "CLUSTER_NAME", ["exp-default-twin"; 2]),
        (&own, "WORKER_NAME", ["exp-default-twin-0", "exp-default-twin-1"]),
        (&own, "OMP_NUM_THREADS", ["9"; 2]),
        (&own, "A", ["all"; 2]),
        (&own, "B", ["own"; 2]),
        (&seen, "CUDA_VISIBLE_DEVICES", ["2,3,4,5"; 2]),
        (&seen, "LOCAL_RANK", ["0", "2"]),
        (&npus, "ASCEND_RT_VISIBLE_DEVICES", ["1,3"; 2]),
        (&npus, "ASCEND_VISIBLE_DEVICES", ["1,3"; 2]),
        (&npus, "LOCAL_RANK", ["1", "0"]),
        (&cpus, "CUDA_VISIBLE_DEVICES", [""; 2]),
        (&cpus, "LOCAL_RANK", ["0", "1"]),
    ];
    for (ranks, name, wanted) in expected {
        assert_eq!(values(ranks, name), wanted, "{name}");
    }
    let seats = [&own[1], &seen[1], &cpus[1]].map(|rank| (rank.local_rank, rank.device_index));
    assert_eq!(seats, [(1, Some(0)), (1, Some(2)), (1, None)]);
    assert!(own[0].seeds.0 == 5 && own[1].seeds.0 == 5 && own[0].seeds.1 != own[1].seeds.1);
    assert_eq!(own[0].driver_args, [env!("CARGO_BIN_EXE_puppet")]);

    let sockets: HashSet<String> = driver.survivors().into_iter().flat_map(descriptors).collect();
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
        .map(|table| std::fs::read_to_string(table).unwrap_or_default())
        .concat();
    let mut inodes = tables.lines().filter_map(|line| line.split_whitespace().nth(9));
    assert!(
        !inodes.any(|inode| sockets.contains(&format!("socket:[{inode}]"))),
        "one machine needs no TCP socket"
    );
}

#[test]
fn an_affinity_mask_limits_the_usable_cores() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..).find(|&core| allowed.is_set(core)).unwrap();
    let mut driver =
        Program::start(clean("taskset").args(["-c", &core.to_string(), env!("CARGO_BIN_EXE_puppet")]));
    assert_says!(
        driver.fail(&Order::Start(yaml("device: CPU, ranks: 2, cpus_per_rank: 1", ""))).text,
        "offers 1 core\n"
    );
    assert_eq!(values(&driver.bring_up(&yaml("device: CPU, ranks: 1", "")), "RAYON_NUM_THREADS"), ["1"]);
}

#[rankwise::test]
async fn twenty_groups_get_distinct_free_ports_beside_a_program_that_churns_them() {
    static DONE: AtomicBool = AtomicBool::new(false);
    let churn = std::thread::spawn(|| {
        let mut held = std::collections::VecDeque::new();
        for _ in (0..200_000).take_while(|_| !DONE.load(Ordering::Relaxed)) {
            held.push_front(TcpListener::bind("127.0.0.1:0").unwrap());
            held.truncate(200);
        }
    });
    let names: Vec<String> = (0..20).map(|number| format!("g{number}")).collect();
    let config = names
        .iter()
        .fold(Config::builder(), |config, name| config.group(GroupConfig::new(name, Device::Cpu)));
    let cluster = Cluster::start(config.build().unwrap()).await.unwrap();
    let port = async |name: &String| {
        ProbeGroup::spawn_in(&cluster, name, None).await.unwrap().facts().await.unwrap()[0].env["MASTER_PORT"]
            .clone()
    };
    let ports = futures::future::join_all(names.iter().map(port)).await;
    let bound: Result<Vec<_>, _> =
        ports.iter().map(|port| TcpListener::bind(format!("127.0.0.1:{port}"))).collect();
    DONE.store(true, Ordering::Relaxed);
    churn.join().unwrap();
    assert_eq!(bound.unwrap().len(), 20);
}
