//! The manifest, before a real API server.

use std::process::Command;

use rankwise_tests::hosts::{Hosts, run};
use rankwise_tests::puppet::Program;
use rankwise_tests::{assert_says, eventually};

const MANIFEST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../config/kubernetes/job.yaml");

#[test]
#[ignore = "needs root, etcd and Kubernetes"]
fn an_api_server_accepts_the_manifest_whose_grace_fits() {
    let hosts = Hosts::new(1);
    let command = |line: &str| -> Command {
        let mut command = hosts.command(0, "env");
        command.env("PATH", std::env::var_os("PATH").unwrap()).args(line.split_whitespace());
        command
    };
    run(&mut command("openssl genrsa -out accounts.key 2048"));
    std::fs::write(hosts.folder().join("tokens.csv"), "sesame,admin,1,system:masters\n").unwrap();
    let _store = Program::start(&mut command("etcd --unsafe-no-fsync"));
    let _server = Program::start(&mut command(&format!(
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address={} --cert-dir=certificates \
         --token-auth-file=tokens.csv --service-account-issuer=test --service-account-key-file=accounts.key \
         --service-account-signing-key-file=accounts.key",
        hosts.address(0)
    )));
    let kubectl = |rest: &str| {
        command(&format!(
            "kubectl --server=https://127.0.0.1:6443 --insecure-skip-tls-verify --token=sesame {rest}"
        ))
    };
    eventually("the server is ready", || kubectl("get namespace default").output().unwrap().status.success());
    let applied = run(kubectl("apply --validate=strict --warnings-as-errors -f").arg(MANIFEST));
    assert_says!(applied, "service/rankwise created", "job.batch/rankwise created");

    let job: serde_json::Value =
        serde_json::from_str(&run(&mut kubectl("get job rankwise -o json"))).unwrap();
    let pod = &job["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!(
        [&pod["volumes"][0]["emptyDir"]["medium"], &container["volumeMounts"][0]["mountPath"]],
        ["Memory", "/dev/shm"]
    );
    let grace = container["env"]
        .as_array()
        .unwrap()
        .iter()
        .find(|variable| variable["name"] == "RANKWISE_SHUTDOWN_GRACE");
    let grace: u64 = grace.unwrap()["value"].as_str().unwrap().trim_end_matches('s').parse().unwrap();
    assert!(grace + 5 <= pod["terminationGracePeriodSeconds"].as_u64().unwrap());
}
