//! Which GPUs a node offers, what it shows of them, and what becomes of one that fails.

use std::process::Command;

use rankwise::ErrorKind;
use rankwise_stand_in_gpu::{Effect, Gpu, Spec};
use rankwise_tests::dashboard::Dashboard;
use rankwise_tests::hosts::run;
use rankwise_tests::probe::{Act, Facts};
use rankwise_tests::puppet::{Order, Program, yaml};
use rankwise_tests::{assert_says, eventually};
use serde_json::json;

use crate::{Node, act, sum};

fn masks(ranks: &[Facts], variable: &str) -> Vec<Option<String>> {
    ranks.iter().map(|rank| rank.env.get(variable).cloned()).collect()
}

fn cuda_masks(driver: &mut Program) -> Vec<String> {
    masks(&driver.get::<Vec<Facts>>(&Order::Facts), "CUDA_VISIBLE_DEVICES").into_iter().flatten().collect()
}

#[test]
fn a_gpu_that_cannot_be_opened_is_left_out_with_the_reason() {
    let gpus = (0..3).map(|index| Gpu { can_open: index != 1, ..Gpu::default() }).collect();
    let node = Node::new(Spec { gpus, ..Spec::default() });
    let reason = "GPU 1 is left out: it cannot be opened (the current user does not have permission";
    assert_says!(
        node.puppet(&[]).fail(&Order::Start(yaml("device: GPU, ranks: 3", ""))).text,
        "can have 2",
        reason
    );
    let mut driver = node.job("ranks: 2", "");
    assert_eq!(cuda_masks(&mut driver), [0, 2].map(|gpu| node.gpus.uuid(gpu)));
    driver.order(&act(sum()));
    assert_says!(node.status().0["left_out"][0], reason);
    assert_says!(run(&mut node.rankwise(&["doctor"])), reason);
}

#[test]
fn mig_slices_are_found_without_a_mask() {
    let node = Node::new(Spec {
        gpus: vec![Gpu { mig_slices: 2, ..Gpu::default() }, Gpu::default()],
        ..Spec::default()
    });
    let expected = [node.gpus.mig_uuid(0, 0), node.gpus.mig_uuid(0, 1), node.gpus.uuid(1)];
    assert_eq!(cuda_masks(&mut node.job("ranks: 3", "")), expected);
}

/// Its GPU 1 has failed, and GPU 0 is at work.
fn busy_node() -> (Node, Program) {
    let gpus =
        vec![Gpu { utilization: 93, temperature: 71, memory: 40 << 30, ..Gpu::default() }, Gpu::default()];
    let node = Node::new(Spec { gpus, ..Spec::default() });
    let driver = node.job("ranks: 1", "");
    eventually("the figures are there", || node.status().0["devices"][0]["usage"]["temperature"] == 71);
    node.gpus.raise_xid(1, 74);
    eventually("the fault is there", || node.status().0["devices"][1]["fault"].is_string());
    (node, driver)
}

#[test]
fn status_and_metrics_have_each_gpus_figures() {
    let (node, _driver) = busy_node();
    let usage = &node.status().0["devices"][0]["usage"];
    assert_eq!(
        json!([usage["memory_total"], usage["utilization"], usage["memory_used"].is_u64()]),
        json!([40_u64 << 30, 93, true])
    );
    let status = run(&mut node.rankwise(&["status"]));
    let own: Vec<&str> = status.lines().filter(|line| line.contains(&node.name)).collect();
    assert_says!(
        own.join("\n"),
        "of 40.0 GiB",
        "93%",
        "71 C",
        "FAULTY",
        "GPU 1 reported Xid 74 (an NVLink error), and is left out"
    );

    let metrics = Dashboard::start(&mut node.rankwise(&[])).get("/metrics");
    for (name, gpu, value) in [
        ("temperature_celsius", 0, "71"),
        ("utilization_ratio", 0, "0.93"),
        ("memory_total_bytes", 0, "42949672960"),
        ("faulty", 0, "0"),
        ("faulty", 1, "1"),
    ] {
        assert_says!(
            metrics,
            format!(
                "rankwise_device_{name}{{node=\"{}\",kind=\"GPU\",device=\"{gpu}\"}} {value}\n",
                node.name
            )
        );
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_dashboard_has_each_gpus_figures() {
    let (node, _driver) = busy_node();
    let dashboard = Dashboard::start(&mut node.rankwise(&[]));
    let page = dashboard.in_browser().await_text(".nodes", "of 40.0 GiB");
    assert_says!(page, "of 40.0 GiB", "93%", "71 °C", format!("On {}, GPU 1 reported Xid 74", node.name));
}

#[test]
fn an_nvml_that_lacks_calls_costs_only_their_figures() {
    let lacks = [
        "nvmlDeviceGetMemoryInfo_v2",
        "nvmlDeviceGetUtilizationRates",
        "nvmlEventSetCreate",
        "nvmlDeviceGetMigMode",
        "nvmlDeviceGetName",
    ];
    let node = Node::new(Spec { nvml_lacks: lacks.map(String::from).into(), ..Spec::default() });
    let mut driver = node.job("ranks: 2, max_restarts: 1", "");
    let expected = json!({"memory_used": null, "memory_total": null, "utilization": null, "temperature": 55});
    eventually("the one figure is there", || node.status().0["devices"][3]["usage"] == expected);
    assert_says!(
        run(&mut node.rankwise(&["status"])),
        format!("on {}, the errors of GPU 3 are not watched", node.name)
    );
    assert_eq!(driver.fail(&act(Act::Kill.on(1))).rank, Some(1));
    driver.order(&act(sum()));
}

#[test]
fn a_rank_that_dies_of_an_xid_names_it_and_restarts_on_another_gpu() {
    let node = Node::new(Spec::default());
    let mut driver = node.job("ranks: 2, max_restarts: 2", "");
    node.arm(1, "ncclAllReduce", Effect::DieWithXid(31));
    assert_says!(
        driver.fail(&act(sum())).text,
        "killed by SIGKILL, after GPU 1 reported Xid 31 (an illegal memory access"
    );
    assert_eq!(cuda_masks(&mut driver), ["0", "1"], "the program's own fault");

    node.arm(0, "ncclAllReduce", Effect::DieWithXid(79));
    let lost = driver.fail(&act(sum()));
    assert_eq!((lost.kind, lost.rank), (ErrorKind::WorkerLost, Some(0)));
    assert_says!(lost.text, "after GPU 0 reported Xid 79 (it has fallen off the bus)");
    assert_eq!(cuda_masks(&mut driver), [2, 1].map(|gpu| node.gpus.uuid(gpu)));
    driver.order(&act(sum()));
}

#[test]
fn a_rank_whose_gpu_fails_under_it_is_ended_and_moved_until_none_is_spare() {
    let node = Node::new(Spec::default());
    let mut driver = node.job("ranks: 2, max_restarts: 5", "");
    let mut fail_during_a_call = |fail: &dyn Fn(), text: &str| {
        driver.order(&act(sum()));
        driver.order(&Order::Begin(Act::Hang));
        eventually("the call runs", || node.status().1[1]["function"].is_object());
        fail();
        let lost = driver.fail(&Order::Join);
        assert_eq!((lost.kind, lost.rank), (ErrorKind::WorkerLost, Some(1)));
        assert_says!(lost.text, text);
    };
    fail_during_a_call(
        &|| node.gpus.lose(1),
        "was ended, after GPU 1 could no longer be reached by its driver",
    );
    fail_during_a_call(
        &|| node.gpus.raise_ecc_error(2),
        "was ended, after GPU 2 reported a double-bit ECC error",
    );
    fail_during_a_call(&|| node.gpus.raise_xid(3, 95), "GPU 3 reported Xid 95");
    assert_says!(driver.fail(&act(sum())).text, "because GPU 3 reported Xid 95", "no other GPU is free");
}

#[test]
fn ranks_that_start_just_after_another_gpu_is_lost_get_their_own() {
    let node = Node::new(Spec::default());
    let mut driver = node.puppet(&[]);
    driver.bring_up("device_groups: {a: {device: GPU, ranks: 1, workers: default}, b: {device: GPU, ranks: 3, workers: b}}");
    node.gpus.lose(0);
    driver.spawn("b");
    assert_eq!(cuda_masks(&mut driver), [1, 2, 3].map(|gpu| node.gpus.uuid(gpu)));
    driver.order(&act(sum()));
}

#[test]
fn one_replica_moves_off_a_faulty_gpu_while_the_other_stays() {
    let node = Node::new(Spec::default());
    let mut driver = node.puppet(&[]);
    let before = driver.bring_up(&yaml("device: GPU, ranks: 2, max_restarts: 1, restart: replica", ""));
    driver.order(&act(sum()));
    node.arm(1, "ncclAllReduce", Effect::DieWithXid(48));
    assert_says!(driver.fail(&act(sum())).text, "Xid 48");
    let after: Vec<Facts> = driver.get(&Order::Facts);
    assert_eq!((after[0].pid, &after[1].env["CUDA_VISIBLE_DEVICES"]), (before[0].pid, &node.gpus.uuid(2)));
    driver.order(&act(sum()));
}

#[test]
fn a_functions_error_names_the_xid_that_came_with_it() {
    let node = Node::new(Spec::default());
    let mut driver = node.job("ranks: 2", "");
    eventually("the GPUs are watched", || node.status().0["devices"][0]["usage"]["temperature"] == 55);
    node.gpus.raise_xid(1, 13);
    assert_says!(driver.fail(&act(Act::Fail.on(1))).text, "saving failed", "GPU 1 reported Xid 13");
    assert!(!driver.fail(&act(Act::Fail.on(0))).text.contains("Xid"));
}

/// Makes up the files of four of AMD's GPUs in a mount namespace, and runs its arguments there.
const WITH_AMD_GPUS: &str = r#"set -e
mount -t tmpfs none /sys/class
for file in null urandom; do touch "$0/$file"; mount --bind /dev/$file "$0/$file"; done
mount -t tmpfs none /dev
for file in null urandom; do touch /dev/$file; mount --bind "$0/$file" /dev/$file; done
nodes=/sys/class/kfd/kfd/topology/nodes
mkdir -p /dev/dri $nodes/0
echo 'simd_count 0' >$nodes/0/properties
for gpu in 0 1 2 3; do
  minor=$((128 + gpu)) device=/sys/class/drm/renderD$((128 + gpu))/device
  mkdir -p $nodes/$((gpu + 1)) $device/hwmon/hwmon$gpu
  printf 'simd_count 1216\ndrm_render_minor %s\n' $minor >$nodes/$((gpu + 1))/properties
  touch /dev/dri/renderD$minor
  echo 4096 >$device/mem_info_vram_total
  echo 1024 >$device/mem_info_vram_used
  echo 12 >$device/gpu_busy_percent
  echo 6${gpu}500 >$device/hwmon/hwmon$gpu/temp2_input
done
exec "$@""#;

#[test]
#[ignore = "needs root, for a mount namespace"]
fn amd_gpus_are_found_reserved_and_masked_once() {
    let (node, folder) = (Node::new(Spec { gpus: vec![], ..Spec::default() }), tempfile::tempdir().unwrap());
    let mut command: Command = node.command("unshare");
    command.args(["--mount", "sh", "-c", WITH_AMD_GPUS]).arg(folder.path()).arg(env!("CARGO_BIN_EXE_puppet"));
    let mut driver =
        Program::start(command.env("ROCR_VISIBLE_DEVICES", "1,2,3").env("HIP_VISIBLE_DEVICES", "2,0"));
    let refusal = driver.fail(&Order::Start(yaml("device: GPU, ranks: 3", "")));
    assert_says!(
        refusal.text,
        "AMD's driver lists 4, and ROCR_VISIBLE_DEVICES=\"1,2,3\", and HIP_VISIBLE_DEVICES=\"2,0\""
    );

    let gpus = driver.bring_up("device_groups: {a: {device: GPU, ranks: 2, workers: default}, b: {device: CPU, ranks: 1, workers: cpu}}");
    let cpu = driver.spawn("cpu");
    assert_eq!(masks(&gpus, "ROCR_VISIBLE_DEVICES"), ["3", "1"].map(|id| Some(id.to_owned())));
    assert_eq!(
        [masks(&gpus, "HIP_VISIBLE_DEVICES"), masks(&gpus, "CUDA_VISIBLE_DEVICES")].concat(),
        [const { None }; 4]
    );
    assert_eq!(
        [masks(&cpu, "HIP_VISIBLE_DEVICES"), masks(&cpu, "CUDA_VISIBLE_DEVICES")].concat(),
        [None, Some(String::new())]
    );
    let expected = json!({"memory_used": 1024, "memory_total": 4096, "utilization": 12, "temperature": 63});
    eventually("the figures are there", || node.status().0["devices"][0]["usage"] == expected);
}
