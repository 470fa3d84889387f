//! `rankwise stack`, and the stacks in the report of a hang.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rankwise::{Cluster, Config, Context, Device, ErrorKind, GroupConfig, worker};
use rankwise_tests::puppet::Program;
use rankwise_tests::{assert_says, eventually};

use crate::rankwise;

struct Trainer;

const LOOP_LINE: u32 = line!() + 4;

#[rustfmt::skip]
fn load_batch() {
    let mut turn = 0_u64; while turn < 1 << 50 { turn += 1 }
}

#[worker]
impl Trainer {
    fn new(_ctx: &Context) -> Self {
        Self
    }

    #[function]
    fn step(&self, ctx: &Context) -> Result<(), rankwise::Error> {
        if ctx.rank() == 5 {
            load_batch();
        }
        ctx.comm().barrier()
    }

    /// Until there is a file `end`, in a system call that a pause would fail. Gives how its reads have ended.
    #[function(collect = "flatten")]
    fn read_until(&self, end: std::path::PathBuf) -> Vec<String> {
        let (mut socket, _silent) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        let reads =
            (0..1000).take_while(|_| !end.exists()).map(|_| socket.read(&mut [0]).unwrap_err().kind());
        reads.map(|kind| format!("{kind:?}")).collect()
    }
}

async fn spawn(group: GroupConfig) -> (Cluster, TrainerGroup) {
    let cluster =
        Cluster::start(Config::builder().group(group.workers(["default"])).build().unwrap()).await.unwrap();
    let trainer = TrainerGroup::spawn(&cluster).await.unwrap();
    (cluster, trainer)
}

/// Other tests' jobs are on this machine too, so each group has a name of its own.
fn stack(group: &str, more: &[&str]) -> (Option<i32>, String) {
    Program::start(rankwise(&["stack", "--group", group]).args(more)).finish()
}

#[rankwise::test]
async fn of_eight_workers_the_one_in_a_loop_is_named_with_its_line() {
    let (_cluster, trainer) =
        spawn(GroupConfig::new("eight", Device::Cpu).ranks(8).hang_timeout(Duration::from_secs(5))).await;
    let hang = trainer.step().await.unwrap_err();
    assert_eq!((hang.kind(), hang.rank()), (ErrorKind::WorkerLost, Some(5)));
    let odd =
        format!("tests/tests/system/stacks.rs:{LOOP_LINE} in system::stacks::load_batch, unlike the rest");
    assert_says!(hang, odd, "ranks 0-4, 6-7 (node", "barrier:", "Comm::barrier");
}

#[rankwise::test]
async fn a_look_harms_no_rank_and_a_wrong_name_is_refused() {
    let (_cluster, trainer) = spawn(GroupConfig::new("readers", Device::Cpu).ranks(2)).await;
    assert_says!(stack("readers", &[]).1, "ranks 0-1 (node", "it is idle");
    let folder = tempfile::tempdir().unwrap();
    let end = folder.path().join("end");
    let reads = tokio::spawn(trainer.read_until(end.clone()));
    let look = move || {
        eventually("rank 1 reads", || {
            stack("readers", &["--rank", "1"]).1.contains("Trainer::read_until`:\n")
        });
        assert_says!(stack("readers", &[]).1, "system/stacks.rs:");
        std::fs::write(end, "").unwrap();
    };
    tokio::task::spawn_blocking(look).await.unwrap();
    let reads = reads.await.unwrap().unwrap();
    let is_harmless = |kind: &String| kind == "WouldBlock" || !cfg!(target_arch = "x86_64");
    assert!(!reads.is_empty() && reads.iter().all(is_harmless), "{reads:?}");

    assert_says!(stack("reeders", &[]).1, "did you mean `readers`?");
    assert_eq!(
        stack("readers", &["--rank", "2"]),
        (Some(2), "error: there is no rank 2; choose one below 2\n".to_owned())
    );
}

#[test]
fn a_silent_script_is_restarted_and_one_that_prints_on_any_rank_is_not() {
    let ranks = "case $TORCHELASTIC_RESTART_COUNT$RANK in
        01) sleep 600;;
        10) for _ in $(seq 40); do echo alive; sleep 0.1; done; touch $0/done;;
        11) until [ -e $0/done ]; do sleep 0.1; done;;
        esac";
    let folder = tempfile::tempdir().unwrap();
    let mut command =
        rankwise(&["run", "--nproc-per-node=2", "--hang-timeout=3s", "--max-restarts=1", "--no-python"]);
    let (status, output) = Program::start(command.args(["sh", "-c", ranks]).arg(folder.path())).finish();
    assert_eq!(status, Some(0), "{output}");
    assert_says!(
        output,
        "rank 1 (node",
        "no rank has printed for `--hang-timeout` (3s)",
        "rank 0 had finished",
        "nanosleep",
        "(1 of 1 restarts)"
    );
}

#[test]
#[ignore = "needs root and Python"]
fn a_python_that_holds_the_gil_is_read_and_a_look_that_is_forbidden_says_why() {
    let code = "import ctypes, os\n\
                libc = ctypes.PyDLL(None)\n\
                libc.prctl(4, int(os.environ['RANK']), 0, 0, 0)\n\
                libc.write(1, b'ready\\n', 6); libc.sleep(600)";
    let mut command = crate::clean("setpriv");
    command.args([
        "--bounding-set=-sys_ptrace",
        env!("CARGO_BIN_EXE_rankwise-under-test"),
        "run",
        "--role=guarded",
    ]);
    let launcher = Program::start(command.args(["--nproc-per-node=2", "--no-python", "python3", "-c", code]));
    launcher.await_output("ready\nready\n");
    assert_says!(
        stack("guarded", &[]).1,
        "<string>:4 in <module>",
        "the system forbids a look into its process",
        "not dumpable"
    );
}

#[test]
#[ignore = "needs Python"]
fn a_python_that_only_waits_for_its_child_is_looked_past() {
    let child = "import time; print('ready', flush=True); time.sleep(600)";
    let parent = "import subprocess, sys\nsubprocess.run([sys.executable, '-c', sys.argv[1]])";
    let launcher = Program::start(&mut rankwise(&[
        "run",
        "--role=wrapped",
        "--no-python",
        "python3",
        "-c",
        parent,
        child,
    ]));
    launcher.await_output("ready");
    eventually("the parent waits", || {
        let stacks = stack("wrapped", &[]).1;
        stacks.contains("):\n      <string>:1 in <module>")
            && stacks.contains("`MainThread of another process`")
    });
}
