//! `rankwise run`, on shell scripts.

use std::process::Command;

use rankwise_tests::puppet::Program;
use rankwise_tests::{assert_says, eventually};
use rustix::process::Signal;

use crate::rankwise;

fn script(flags: &str, script: &str) -> Command {
    let mut command = rankwise(&["run"]);
    command.args(flags.split_whitespace()).args(["--no-python", "sh", "-c", script]);
    command
}

/// The exit status, and the lines in order of their text.
fn sorted(command: &mut Command) -> (Option<i32>, Vec<String>) {
    let (status, output) = Program::start(command).finish();
    let mut lines: Vec<String> = output.lines().map(str::to_owned).collect();
    lines.sort();
    (status, lines)
}

#[test]
fn ranks_get_torchruns_variables_and_their_output_is_unmarked() {
    let show = "echo $RANK $LOCAL_RANK $ROLE_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $ROLE_WORLD_SIZE $GROUP_RANK $GROUP_WORLD_SIZE \
        $ROLE_NAME $MASTER_ADDR $MASTER_PORT $OMP_NUM_THREADS $TORCH_NCCL_ASYNC_ERROR_HANDLING $TORCHELASTIC_RUN_ID \
        $TORCHELASTIC_RESTART_COUNT $TORCHELASTIC_MAX_RESTARTS $TORCHELASTIC_USE_AGENT_STORE $CUDA_VISIBLE_DEVICES \
        ${TORCHELASTIC_ERROR_FILE#*/attempt} \"$0\" \"$1\"";
    let flags = "--nproc_per_node=gpu --master_port 12345 --rdzv-id job7 --role learner --max-restarts 3";
    let mut command = script(flags, show);
    command.args(["--nnodes", "a  b"]).env("RANKWISE_DEVICES", "gpu:4").env("CUDA_VISIBLE_DEVICES", "3,1");
    let line = |rank| {
        format!(
            "{rank} {rank} {rank} 2 2 2 0 1 learner 127.0.0.1 12345 1 1 job7 0 3 False 3,1 _0/{rank}/error.json --nnodes a  b"
        )
    };
    assert_eq!(sorted(&mut command), (Some(0), vec![line(0), line(1)]));

    let mut placed = script(
        "--config config/gpu.yaml --group reward_group",
        "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES",
    );
    assert_eq!(sorted(placed.env("RANKWISE_DEVICES", "gpu:4")).1, ["0 0 2", "1 0 3"]);
    assert_eq!(
        sorted(rankwise(&["run", "-m", "package.train", "-m"]).env("PYTHON_EXEC", "echo")).1,
        ["-u -m package.train -m"]
    );
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (flags, says) in [
        ("--logs-specs mine", "`--logs-specs` names `mine`, a plug-in"),
        ("--event_log_handler scuba", "`--event-log-handler` names `scuba`"),
        ("--nprocs 2", "there is no flag `--nprocs`"),
        ("--nnodes 4:1", "like `2:4`"),
        ("--rdzv-backend etcd-v2", "`--rdzv-backend etcd-v2` is neither `static` nor `c10d`"),
        ("--rdzv-conf join_timeout=soon", "`join_timeout` cannot be `soon`"),
        ("--nproc-per-node tpu", "`cpu` or `auto`"),
        ("--hang-timeout soon", "like `500ms`"),
        ("--nnodes 2 --node-rank 2", "must be below"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:0", "need a place to meet"),
        ("--tee 4", "3 (both)"),
        ("--config config/gpu.yaml --group reward_grop", "did you mean `reward_group`"),
    ] {
        let (status, output) = Program::start(&mut script(flags, "echo ran")).finish();
        assert_eq!(status, Some(2), "{flags}: {output}");
        assert_says!(output, says);
    }
    let (status, output) = Program::start(&mut rankwise(&["run", "--no-python", "./absent"])).finish();
    assert!(status == Some(1) && output.contains("./absent: No such file"), "{output}");
    assert_says!(Program::start(&mut rankwise(&["run", "/bin/sh"])).finish().1, "add `--no-python`");
}

#[test]
fn tee_marks_and_redirects_hide_and_both_keep_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--nproc-per-node 2 --tee 0:1 -r 1:3 --log-dir {}", folder.path().display());
    assert_eq!(
        sorted(&mut script(&flags, "echo out $RANK; echo err $RANK >&2")).1,
        ["[default0]:out 0", "err 0"]
    );
    let attempt = folder.path().read_dir().unwrap().next().unwrap().unwrap().path().join("attempt_0");
    let read = |name| std::fs::read_to_string(attempt.join(name)).unwrap();
    assert_eq!(["0/stdout.log", "1/stdout.log", "1/stderr.log"].map(read), ["out 0\n", "out 1\n", "err 1\n"]);
}

#[test]
fn the_first_cause_is_reported_with_its_whole_traceback_although_an_echo_exits_first() {
    let folder = tempfile::tempdir().unwrap();
    let ranks = "case $RANK in
        0) echo $$$$ >$0/new; mv $0/new $0/echo; echo 'RuntimeError: Connection closed by peer' >&2; exit 1;;
        1) exec sleep 600;;
        2) until [ -e $0/echo ] && ! kill -0 $(cat $0/echo) 2>/dev/null; do sleep 0.01; done
           echo 'retrying: Connection reset by peer'; echo 'Traceback (most recent call last):'; seq 40; echo 'ValueError: bad shard'; exit 7;;
        esac";
    let mut launcher = Program::start(script("--nproc-per-node 3", ranks).arg(folder.path()));
    let (status, output) = launcher.finish();
    assert_eq!((status, launcher.survivors()), (Some(1), vec![]));
    assert_says!(
        output,
        "error: group `default`, rank 2 (",
        "exited with status 7",
        "| Traceback",
        "| ValueError: bad shard"
    );
}

#[test]
fn restarts_are_counted_and_run_out() {
    let until_second_restart =
        "[ $RANK = 0 ] || { echo try $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 2 ]; }";
    for (budget, expected) in [(2, 0), (1, 1)] {
        let (status, lines) =
            sorted(&mut script(&format!("--nproc-per-node 2 --max-restarts {budget}"), until_second_restart));
        assert_eq!(
            (status, lines.iter().filter(|line| line.starts_with("try")).count()),
            (Some(expected), budget + 1)
        );
    }
}

#[test]
fn no_rank_or_descendant_outlives_the_launcher() {
    let stay =
        "trap 'echo saving; exit 0' TERM INT; setsid sh -c 'sleep 600 &'; echo ready $RANK; sleep 600 & wait";
    for (signal, status) in [(Signal::INT, Some(130)), (Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let mut launcher = Program::start(&mut script("--nproc-per-node 2", stay));
        ["ready 0", "ready 1"].into_iter().for_each(|line| launcher.await_output(line));
        launcher.signal(signal);
        let (ended, output) = launcher.finish();
        assert_eq!((ended, output.matches("saving").count()), (status, 2), "{output}");
        eventually("nothing is left", || launcher.survivors().is_empty());
    }
}

#[test]
fn a_command_line_that_is_longer_than_a_socket_holds_arrives() {
    let mut command = script("", "echo $#");
    command.arg("name").args((0..20_000).map(|number| format!("shards/{number:020}.tar")));
    assert_eq!(sorted(&mut command), (Some(0), vec!["20000".to_owned()]));
}

#[test]
fn a_home_that_cannot_be_written_fails_no_job() {
    let mut command = script("--nproc-per-node 2 --tee 0:3 -r 1:3", "echo out $RANK");
    let (status, output) =
        Program::start(command.env("HOME", "/dev/null").env_remove("XDG_STATE_HOME")).finish();
    assert_eq!(status, Some(0));
    assert_says!(output, "[default0]:out 0", "out 1", "/dev/null/.local/state/rankwise/runs");
    let (status, output) = Program::start(&mut script("--tee 3 --log-dir /dev/null/logs", "true")).finish();
    assert!(status == Some(1) && output.contains("/dev/null/logs/"), "{output}");
}

#[test]
fn ranks_stay_in_their_launchers_session_so_that_its_nice_holds() {
    // In a container the session is 0 if its leader is outside, so both sides read it from the same file.
    let show = "echo session $(cut -d ' ' -f 6 /proc/$$/stat).";
    let own = crate::clean("sh").args(["-c", show]).output().unwrap().stdout;
    let (_, output) = Program::start(&mut script("", &show.replace('$', "$$"))).finish();
    assert_says!(output, str::from_utf8(&own).unwrap().trim());
}

#[test]
#[ignore = "needs util-linux's script"]
fn in_a_terminal_a_rank_can_ask_for_a_password_and_is_never_stopped() {
    // As Python's `getpass` does: the terminal itself, and else the standard input.
    let ask = "echo password:; { read word </dev/tty; } 2>/dev/null || read word; echo got $word";
    let line =
        format!("stty tostop; {} run --no-python sh -c '{ask}'", env!("CARGO_BIN_EXE_rankwise-under-test"));
    let mut terminal = Program::start(crate::clean("script").args(["-qec", &line, "/dev/null"]));
    terminal.await_output("password:");
    terminal.type_line("sesame");
    terminal.await_output("got sesame");
    assert_eq!(terminal.status().code(), Some(0));
}

#[test]
#[ignore = "needs util-linux's script, and Python"]
fn in_a_terminal_a_rank_has_one_for_its_debugger_and_its_last_words() {
    let folder = tempfile::tempdir().unwrap();
    let code = "import ctypes, os\n\
                if os.environ['RANK'] == '1':\n \
                print('terminal', os.isatty(1), os.isatty(2), os.get_terminal_size().columns)\n \
                breakpoint()\n \
                ctypes.CDLL(None).printf(b'said in C\\n')\n \
                os.abort()\n";
    std::fs::write(folder.path().join("rank.py"), code).unwrap();
    let launcher = env!("CARGO_BIN_EXE_rankwise-under-test");
    let line = format!("stty cols 123; {launcher} run --nproc-per-node 2 --no-python python3 rank.py");
    let mut terminal =
        Program::start(crate::clean("script").args(["-qec", &line, "/dev/null"]).current_dir(&folder));
    terminal.await_output("terminal True True 123");
    terminal.type_line("p 6 * 7");
    terminal.await_output("42");
    terminal.type_line("continue");
    assert_says!(terminal.finish().1, "killed by SIGABRT", "said in C");
}

#[test]
fn a_binding_that_cannot_be_made_is_said_and_the_job_runs() {
    let mut command = script("--numa-binding node --signals-to-handle SIGKILL", "echo ran");
    let (status, output) = Program::start(command.env("RANKWISE_DEVICES", "gpu:0")).finish();
    assert_eq!(status, Some(0));
    assert_says!(
        output,
        "`--numa-binding` has no effect: it needs a GPU",
        "has `SIGKILL`, which is no signal",
        "ran"
    );
}

#[test]
fn a_failure_is_said_while_the_others_end_and_a_store_that_has_gone_is_explained() {
    let folder = tempfile::tempdir().unwrap();
    let ranks = "[ $RANK = 0 ] || { until [ -e $0/ready ]; do sleep 0.01; done; exit 7; }
        trap '' TERM; touch $0/ready; until [ -e $0/end ]; do sleep 0.05; done";
    let mut launcher =
        Program::start(script("--nproc-per-node 2 --shutdown-timeout 600", ranks).arg(folder.path()));
    launcher
        .await_output("waiting for the ranks to end, after group `default`, rank 1: exited with status 7");
    std::fs::write(folder.path().join("end"), "").unwrap();
    assert_eq!(launcher.status().code(), Some(1));

    let late = "[ $RANK = 0 ] || { echo DistNetworkError; exit 1; }";
    assert_says!(
        Program::start(&mut script("--nproc-per-node 2", late)).finish().1,
        "rank 0, which hosts the store, had finished"
    );
}
