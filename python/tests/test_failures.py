import ctypes
import os
import pickle
import signal
import sys
import threading

import pytest
from helpers import Probe, config, eventually, fails, marked

import rankwise as rw


@pytest.fixture(scope="module")
def probe(three):
    return three.spawn(Probe)


def throw(exception):
    raise exception


def test_an_error_has_the_rank_the_traceback_and_the_exception(probe):
    def divide():
        print("about to divide")
        return 1 / (rw.context().rank - 1)

    texts = "return 1 / (rw.context().rank - 1)", "ZeroDivisionError: division by zero"
    with fails("METHOD", *texts, rank=1, group="default", function="Probe.run") as caught:
        probe.run(divide)
    error = caught.value
    assert isinstance(error.__cause__, ZeroDivisionError) and "_instance.py" not in str(error)
    assert error.pid == probe.run(os.getpid)[1] and error.last_output[-1] == "about to divide"
    assert error.node == os.uname().nodename and os.path.exists(error.log_file)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.kind, copy.rank) == (str(error), error.kind, 1)


class NeedsKeywords(Exception):
    def __init__(self, *, code):
        super().__init__(f"code {code}")
        self.code = code


def test_an_exceptions_text_arrives_even_if_the_exception_cannot(probe):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    with fails("METHOD", "code 7") as caught:
        probe.one(lambda: throw(NeedsKeywords(code=7)))
    assert (type(caught.value.__cause__), caught.value.__cause__.code) == (NeedsKeywords, 7)
    for make, text in [
        (lambda: ValueError("the real error", threading.Lock()), "the real error"),
        (lambda: ValueError("long" * 1_000_000), "longlong"),
        (Unprintable, "Unprintable"),
    ]:
        with fails("METHOD", text) as caught:
            probe.one(lambda make=make: throw(make()))
        assert caught.value.__cause__ is None
    with fails("METHOD", "caf", "throw"):
        probe.one(lambda: throw(OSError(os.fsdecode(b"caf\xe9"))))
    with fails("METHOD", "SystemExit: 3"):
        probe.one(sys.exit, 3)


class Unreadable:
    def __reduce__(self):
        return int, ("unreadable",)


def test_a_value_that_cannot_travel_is_named_and_the_worker_lives(probe):
    pids = probe.run(os.getpid)
    with fails("METHOD", "the result cannot be sent", "lock", rank=0):
        probe.one(threading.Lock)
    with fails("METHOD", "the result cannot be read", "unreadable"):
        probe.one(Unreadable)
    for call in lambda: probe.echo(Unreadable()), lambda: probe.echo(value=Unreadable()):
        with fails("ARGUMENT", "argument `value` cannot be read", "unreadable"):
            call()
    assert probe.run(os.getpid) == pids


def test_a_constructor_or_a_class_that_fails_names_its_cause(three):
    lock = threading.Lock()

    @rw.worker
    class Broken:
        def __init__(self):
            raise KeyError(rw.context().rank)

    @rw.worker
    class Locked:
        def __init__(self):
            lock.acquire()

    with fails("SPAWN", "raise KeyError", function="Broken.__init__") as caught:
        three.spawn(Broken)
    assert isinstance(caught.value.__cause__, KeyError)
    with fails("ARGUMENT", "Locked` cannot be sent", "lock"):
        three.spawn(Locked)


@pytest.mark.parametrize(
    ("end", "texts"),
    [
        (lambda: ctypes.string_at(0), ["SIGSEGV", "in string_at"]),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ["SIGKILL"]),
        (lambda: os._exit(3), ["status 3"]),
    ],
)
def test_a_rank_that_dies_is_named(end, texts):
    with rw.Cluster(cpu=2) as cluster, fails("WORKER_LOST", *texts, rank=1):
        cluster.spawn(Probe).run(lambda: rw.context().rank == 1 and end())


def test_a_held_gil_loses_no_rank_and_a_frozen_rank_is_lost():
    def hold_the_gil():
        # A `PyDLL` does not release it.
        return ctypes.PyDLL(None).sleep(5)

    with rw.Cluster(config({"liveness_timeout": "2s"}, default={"ranks": 2})) as cluster:
        probe = cluster.spawn(Probe)
        remote = probe.one(lambda: rw.Remote("kept"))
        call = probe.run.start(hold_the_gil)
        assert remote.fetch() == "kept"
        hold_the_gil()
        assert call.result() == [0, 0]
        rw.testing.freeze(probe, 1)
        with fails("WORKER_LOST", rank=1):
            probe.run(int)


def test_a_driver_that_waits_lets_its_other_threads_run(probe, tmp_path):
    threading.Timer(0.2, (tmp_path / "go").touch).start()
    assert probe.one(eventually, (tmp_path / "go").exists) is None


SLEEPER = """
    import atexit, signal, subprocess

    @rw.worker
    class Sleeper:
        def __init__(self):
            self.child = subprocess.Popen(["sleep", "600"])
            atexit.register(print, "at exit")

        @rw.function
        def sleep(self):
            print("sleeping")
            while not rw.context().is_cancelled:
                time.sleep(0.01)
            print("cancelled")

        @rw.function
        def pid(self):
            return os.getpid()

        def __del__(self):
            print("dropped")

    cluster = rw.Cluster(cpu=2)
    sleeper = cluster.spawn(Sleeper)
"""


def test_ctrl_c_cancels_the_call_and_the_cluster_lives(script):
    driver = script(
        SLEEPER
        + """
    pids = sleeper.pid()
    try:
        sleeper.sleep()
    except KeyboardInterrupt:
        print("same processes:", sleeper.pid() == pids)
    """
    )
    driver.read_until("sleeping")
    os.killpg(driver.pid, signal.SIGINT)
    output = driver.output()
    assert "same processes: True" in output and "[default 1] cancelled" in output


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_nothing_outlives_an_interpreter_that_a_signal_ends(script, number, status):
    driver = script(SLEEPER + "\n    sleeper.sleep()")
    driver.read_until("sleeping")
    driver.send_signal(number)
    ended, output = driver.finish()
    assert ended == status, output
    eventually(lambda: not marked(driver.mark))
    assert number == signal.SIGKILL or output.count("] dropped") == output.count("] at exit") == 2


def test_a_programs_own_handler_keeps_its_signal(script):
    source = """
    signal.signal(signal.SIGTERM, lambda *_: print("saved on", len(sleeper.pid())) or sys.exit(0))
    sleeper.pid()
    print("ready")
    time.sleep(600)
    """
    driver = script(SLEEPER + source)
    driver.read_until("ready")
    driver.terminate()
    assert "saved on 2" in driver.output()


def test_the_interpreters_exit_ends_all_in_order_even_with_threads_that_wait(script):
    source = """
    import threading
    def call_for_ever():
        while True:
            try:
                sleeper.pid()
            except rw.Error:
                pass
    threading.Thread(target=call_for_ever, daemon=True).start()
    del cluster
    sleeper.pid()
    """
    driver = script(SLEEPER + source)
    assert sorted(driver.output().splitlines()) == [
        f"[default {rank}] {text}" for rank in (0, 1) for text in ("at exit", "dropped")
    ]
    assert not marked(driver.mark)


def test_a_forked_child_cannot_use_a_handle_and_its_exit_ends_nothing(script):
    source = """
    with cluster:
        call = sleeper.pid.start()
        if os.fork() == 0:
            try:
                sleeper.pid()
            except rw.Error as error:
                print("child:", error)
            del call
            sys.exit(0)
        print("status", os.wait()[1], call.result() == sleeper.pid())
    """
    output = script(SLEEPER + source).output()
    assert "child: this process was forked" in output and "status 0 True" in output


def test_a_worker_can_fork(probe):
    def load():
        import torch

        rows = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=2)
        return [row.tolist() for row in rows]

    def fork():
        if (child := os.fork()) == 0:
            sys.exit(5)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert probe.one(load) == load() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert probe.run(fork) == [5] * 3
