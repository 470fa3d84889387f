//! `rankwise run` beside torchrun.

use std::process::{Command, Stdio};

use rankwise_tests::elastic::ElasticJob;

use crate::{median, report, timings};

const LAUNCHERS: [(&str, &[&str]); 2] =
    [("run", &[env!("CARGO_BIN_EXE_rankwise-under-test"), "run"]), ("torchrun", &["torchrun"])];

/// Four processes that do nothing, from the command to its exit.
pub async fn launch() {
    for (name, launcher) in LAUNCHERS {
        let mut command = Command::new(launcher[0]);
        command
            .args(&launcher[1..])
            .args(["--nproc-per-node", "4", "--master-port", "29500", "--no-python", "true"])
            .stderr(Stdio::null());
        if command.status().is_err() {
            return eprintln!("{} is not on the path, and was not measured", launcher[0]);
        }
        report(
            &format!("{name}_4"),
            median(timings(5, async || assert!(command.status().unwrap().success())).await) / 1e3,
            "ms",
        );
    }
}

/// From SIGKILL to all of one of three hosts, until the other two have made a step.
pub fn elastic() {
    if Command::new("torchrun").arg("--help").output().is_err() {
        return eprintln!("PyTorch's torchrun is not on the path, so nothing elastic was measured");
    }
    for (name, launcher) in LAUNCHERS {
        let mut job = ElasticJob::start(launcher);
        report(&format!("{name}_node_loss"), job.lose_node().as_secs_f64(), "s");
        assert_eq!(job.finish()[0].0, Some(0));
    }
}
