//! The `rankwise` command, the examples and the example configs.

use rankwise_tests::assert_says;
use rankwise_tests::puppet::Program;

use crate::clean;

fn plan(text: &str, flags: &[&str]) -> (Option<i32>, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Program::start(clean(env!("CARGO_BIN_EXE_rankwise-under-test")).arg("plan").arg(file.path()).args(flags))
        .finish()
}

#[test]
fn a_plan_assumes_the_nodes_that_the_file_needs() {
    let text = "device_groups:
      nproc_per_node: 3
      b: {device: GPU, ranks: 2, devices_per_rank: 2, workers: b}
      a: {device: CPU, ranks: 2, workers: a}";
    insta::assert_snapshot!(plan(text, &[]).1, @"
    GROUP  RANK  NODE  DEVICES
    b      0     0     GPU 0,1
    b      1     1     GPU 0,1
    a      0     0     CPU
    a      1     1     CPU
    ");
    let json: serde_json::Value = serde_json::from_str(&plan(text, &["--json"]).1).unwrap();
    let rank = &json["ranks"][1];
    assert_eq!(
        serde_json::json!([rank["group"], rank["rank"], rank["node"], rank["devices"]]).to_string(),
        r#"["b",1,1,["0","1"]]"#
    );
    assert_eq!(rank["env"]["GROUP_WORLD_SIZE"], "2");

    let (status, refusal) = plan(text, &["--nodes", "1", "--devices", "gpu:8"]);
    assert_eq!(status, Some(2));
    assert_says!(refusal, "needs 4 GPUs, and can have 3 on 1 node");
    assert_says!(
        plan("device_groups: {a: {device: NPU, ranks: 4, workers: a}}", &["--nodes", "2"]).1,
        "a      3     1     NPU 1"
    );
    assert_eq!(plan("device_groups: 3", &[]).0, Some(2));
}

#[test]
fn every_example_config_has_a_plan() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../config"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let configs: Vec<_> =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "yaml")).collect();
    assert!(configs.len() >= 3);
    for path in configs {
        let (status, output) = plan(&std::fs::read_to_string(&path).unwrap(), &[]);
        assert_eq!(status, Some(0), "{}: {output}", path.display());
    }
}

#[test]
fn quickstart_runs_on_cpus_and_on_stand_in_gpus() {
    let quickstart = || clean(env!("CARGO_BIN_EXE_quickstart-under-test"));
    let (status, output) = Program::start(&mut quickstart()).finish();
    assert_eq!(status, Some(0));
    assert_says!(
        output,
        "[sample_group 0] got 2 of the prompts\n",
        "\"Ciao from rank 2\"]",
        "mean reward: 17\n"
    );
    assert_says!(
        Program::start(quickstart().arg("config/gpu.yaml").env("RANKWISE_DEVICES", "gpu:4")).finish().1,
        "\"Ciao from rank 1\"]"
    );
}

#[test]
fn recover_loses_a_rank_and_still_counts_exactly() {
    let (status, output) = Program::start(&mut clean(env!("CARGO_BIN_EXE_recover-under-test"))).finish();
    assert_eq!(status, Some(0));
    assert_says!(output, "was killed by SIGKILL", "resuming from batch 10", "17984 primes below 200000");
}
