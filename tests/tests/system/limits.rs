//! Whatever runs out is named, and nothing hangs for it.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use rankwise_tests::assert_says;
use rankwise_tests::probe::Act;
use rankwise_tests::puppet::{Order, Program, yaml};
use serde_json::Value;

use crate::clean;

const PUPPET: &str = env!("CARGO_BIN_EXE_puppet");

/// The first error on the way through a job's life, if there is one.
fn first_error(driver: &mut Program, ranks: usize) -> Option<String> {
    let orders = [
        Order::Start(yaml(&format!("device: CPU, ranks: {ranks}"), "")),
        Order::Store("default".into(), 2),
        Order::Fetch,
        Order::Store("default".into(), 2),
        Order::Fetch,
    ];
    orders.iter().find_map(|order| {
        driver.send(order);
        driver.answer::<Value>().err().map(|fault| fault.text)
    })
}

/// Runs jobs under rising limits, until one gets through.
fn assert_named(limits: impl Iterator<Item = usize>, start: impl Fn(usize) -> Program, words: &str) {
    for (failures, limit) in limits.enumerate() {
        let mut driver = start(limit);
        let Some(error) = first_error(&mut driver, 2) else {
            return assert!(failures > 2, "only {failures} failed");
        };
        assert!(error.contains(words) && !error.contains("rankwise::init()"), "at {limit}: {error}");
        driver.dismiss().status();
    }
    panic!("no limit was enough");
}

#[test]
fn running_out_of_descriptors_is_named_at_every_step() {
    let start = |limit| Program::start(clean("prlimit").arg(format!("--nofile={limit}")).arg(PUPPET));
    assert_named(12..80, start, "`ulimit -n`");
}

#[test]
fn many_ranks_get_descriptors_up_to_the_hard_limit() {
    let under = |limits| first_error(&mut Program::start(clean("prlimit").args([limits, PUPPET])), 40);
    assert_eq!(under("--nofile=64:1024"), None);
    assert_says!(under("--nofile=256:256").unwrap(), "`ulimit -n`, which is 256");
}

#[test]
#[ignore = "needs root, to be another user"]
fn running_out_of_threads_is_named_at_every_step() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(folder.path(), PermissionsExt::from_mode(0o777)).unwrap();
    let puppet = folder.path().join("puppet");
    rankwise_tests::hosts::run(std::process::Command::new("cp").arg(PUPPET).arg(&puppet));
    let start = |limit| {
        // The limit counts all of a user's threads, so each run is a user of its own.
        let user = fastrand::u32(20_000..60_000).to_string();
        let mut command = clean("setpriv");
        command.args([
            "--reuid",
            &user,
            "--regid",
            &user,
            "--clear-groups",
            "prlimit",
            &format!("--nproc={limit}"),
        ]);
        command
            .arg(&puppet)
            .env("RANKWISE_LOG_DIR", folder.path().join(user))
            .env("TOKIO_WORKER_THREADS", "1");
        Program::start(command.current_dir(&folder))
    };
    assert_named(3..60, start, "`ulimit -u`");
}

#[test]
fn a_launcher_that_is_out_of_descriptors_does_not_blame_the_path() {
    let mut command = clean("prlimit");
    command.args(["--nofile=64", env!("CARGO_BIN_EXE_rankwise-under-test"), "run", "--nproc-per-node", "40"]);
    let (status, output) = Program::start(command.args(["--no-python", "sleep", "600"])).finish();
    assert!(status == Some(1) && output.contains("`ulimit -n`") && !output.contains("PATH"), "{output}");
}

#[test]
fn a_driver_that_is_out_of_memory_says_so() {
    let mut driver = Program::start(&mut clean(PUPPET));
    driver.bring_up(&yaml("device: CPU, ranks: 1", ""));
    let size = rankwise_tests::processes::status_field(driver.pid(), "VmSize").unwrap();
    let limit = format!("--as={}", (size << 10) + (32 << 20));
    rankwise_tests::hosts::run(clean("prlimit").args(["--pid", &driver.pid().to_string(), &limit]));
    assert_says!(driver.fail(&Order::Receive(256 << 20)).text, "the driver is out of memory");
}

#[test]
fn a_launcher_that_is_out_of_memory_says_so_at_every_step() {
    let mut errors = Vec::new();
    for limit in (8 << 20..1 << 30).step_by(512 << 10) {
        let mut command = clean("prlimit");
        command.args([&format!("--as={limit}"), "--core=0", env!("CARGO_BIN_EXE_rankwise-under-test")]);
        match Program::start(command.args(["run", "--no-python", "true"])).finish() {
            (Some(0), _) => break,
            (Some(1), output) => errors.push(output),
            // The loader or the allocator has given up, before Rankwise could say anything.
            _ => {}
        }
    }
    assert!(!errors.is_empty() && errors.iter().all(|error| error.contains("memory")), "{errors:#?}");
}

#[test]
fn a_state_folder_that_is_not_utf8_works() {
    let folder = tempfile::tempdir().unwrap();
    let state = folder.path().join(std::ffi::OsStr::from_bytes(b"caf\xe9"));
    let mut driver = Program::start(clean(PUPPET).env("XDG_STATE_HOME", &state));
    driver.bring_up(&yaml("device: CPU, ranks: 1", ""));
    assert_says!(driver.fail(&Order::Act(Act::Fail)).text, "saving failed", "whole output: ");
    assert!(state.join("rankwise/runs").exists());
}

#[test]
fn a_limit_on_the_size_of_files_ends_only_the_log_and_a_full_console_is_said() {
    let script = "exec \"$0\" run --no-python sh -c 'yes | head -c 3000000' > /dev/full";
    let mut command = clean("prlimit");
    command.args(["--fsize=2000000", "sh", "-c", script, env!("CARGO_BIN_EXE_rankwise-under-test")]);
    let (status, output) = Program::start(&mut command).finish();
    assert_eq!(status, Some(0));
    assert_says!(output, "ends here: File too large", "output cannot be shown: No space left");
}
