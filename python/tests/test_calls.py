import asyncio
import concurrent.futures
import functools
import gc
import io
import os
import pickle
import threading
import time

import numpy as np
import pytest
import tqdm
from helpers import Probe, config, eventually, fails

import rankwise as rw


def rotate(world_size, rank, values, *, step):
    return (values[(rank + step) % world_size],), {}


@rw.worker()
class Modes:
    def __init__(self, bias=0):
        self.bias = bias + rw.context().rank
        self.calls = []

    @rw.function(dispatch="slice", collect="flatten", whole=["vocabulary"])
    def score(self, texts, vocabulary, *, scale=1):
        """Scores."""
        return [vocabulary.index(text) * scale + self.bias for text in texts]

    @rw.function(dispatch="slice", skip_empty=True)
    def busy(self, items):
        return rw.context().rank

    @rw.function(dispatch=rotate, collect=max)
    def custom(self, value):
        return value + self.bias

    @rw.function(collect="first")
    def note(self, entry):
        self.calls.append(entry)
        return self.bias if rw.context().rank == 0 else threading.Lock()

    @rw.function
    def notes(self):
        return self.calls

    @rw.function(execute="any")
    def anyone(self):
        return rw.context().rank

    @rw.function(dispatch="balance", chunk=2, collect="flatten")
    def squares(self, numbers):
        return numbers * numbers

    @rw.function
    def until_cancelled(self, file):
        eventually(lambda: rw.context().is_cancelled)
        (file.parent / f"{file.name}{rw.context().rank}").touch()

    @rw.function(execute="first")
    @staticmethod
    def static(number):
        return -number

    @rw.function(execute="first")
    def __call__(self, number):
        return number + 1

    def unmarked(self):
        pass


@pytest.fixture
def modes(three):
    return three.spawn(Modes, bias=10)


def test_each_mode_deals_and_joins_as_in_rust(modes):
    vocabulary = list("abcd")
    assert modes.score(list("dcba"), vocabulary, scale=100) == [310, 210, 111, 12]
    assert modes.score(vocabulary=vocabulary, texts=["b"]) == [11]
    assert modes.score([], vocabulary) == []
    assert modes.busy([1, 2]) == [0, 1]
    assert modes.custom([100, 200, 300], step=1) == 311
    assert modes.note("entry") == 10
    assert modes.notes() == [["entry"]] * 3
    assert modes.anyone() in range(3)
    assert modes.score.options(on_rank=2)(["a", "b"], vocabulary) == [12, 13]
    assert (modes.static(2), modes(2), modes.score.__doc__) == (-2, 3, "Scores.")


def test_balance_reports_progress_to_a_function_or_a_bar(modes):
    reports = []
    numbers = np.arange(9)
    assert (modes.squares.options(progress=lambda *report: reports.append(report))(numbers) == numbers**2).all()
    assert (len(reports), reports[-1], sorted(reports)) == (5, (9, 9), reports)
    with tqdm.tqdm(file=io.StringIO()) as bar:
        modes.squares.options(progress=bar).start(numbers).result()
        assert (bar.n, bar.total) == (9, 9)


def test_a_class_is_itself_and_works_as_a_world_of_one():
    class Plain:
        pass

    assert rw.worker()(Plain) is Plain
    assert Modes(5).score(["b"], ["a", "b"]) == [6]
    context = rw.context()
    assert (context.rank, context.world_size, context.device, context.has_role("any")) == (0, 1, "cpu", True)
    assert context.comm.all_gather_values("x") == ["x"]


def test_a_subclass_inherits_roles_and_options_and_can_use_super(three):
    class Child(Modes):
        def score(self, texts, vocabulary):
            return [-score for score in super().score(texts, vocabulary)]

    assert three.spawn(Child).score(["a", "b", "b"], ["a", "b"]) == [0, -2, -3]


def test_a_decorator_may_supply_arguments(three):
    def with_rank(function):
        @functools.wraps(function)
        def wrapper(self, *args):
            return function(self, rw.context().rank, *args)

        return wrapper

    @rw.worker
    class Wrapped:
        @rw.function
        @with_rank
        def add(self, rank, number):
            return rank + number

    assert three.spawn(Wrapped).add(1) == [1, 2, 3]


def test_a_handle_has_only_the_users_functions(modes):
    assert [name for name in dir(modes) if not name.startswith("_")] == sorted(
        ["score", "busy", "custom", "note", "notes", "anyone", "squares", "until_cancelled", "static"]
    )
    for name, fix in ("stop", "rankwise.group"), ("unmarked", "@rankwise.function"), ("scor", "'score'"):
        with pytest.raises(AttributeError, match=fix):
            getattr(modes, name)
    assert dir(pickle.loads(pickle.dumps(modes))) == dir(modes)
    assert rw.group(modes).world_size == 3
    rw.group(modes).stop()
    with fails("STOPPED"):
        modes.notes()


def test_wrong_arguments_are_refused_before_any_rank_runs(three, modes):
    with pytest.raises(TypeError, match=r"Modes.note\(\): missing a required argument: 'entry'"):
        modes.note()
    with pytest.raises(TypeError, match="unexpected keyword argument 'bais'"):
        three.spawn(Modes, bais=1)
    with pytest.raises(TypeError, match="@rankwise.worker"):
        three.spawn(dict)
    with fails("ARGUMENT", "argument `entry` cannot be sent", "lock") as caught:
        modes.note.start(threading.Lock())
    assert isinstance(caught.value.__cause__, TypeError)
    with fails("ARGUMENT", "argument `bias` cannot be sent"):
        three.spawn(Modes, threading.Lock())
    with fails("ARGUMENT", "pass its `result()`"):
        modes.note(modes.notes.start())
    with fails("ARGUMENT", "no argument to cut"):
        modes.busy("text")
    with fails("ARGUMENT", "`batches[0]` has 1 items, but `batches[1]` has 2", "whole="):
        three.spawn(Probe).mapped(zip, [1], [1, 2])
    with fails("ARGUMENT", "`dispatch` function raised TypeError"):
        modes.custom([1])
    with fails("ARGUMENT", "rank"):
        modes.notes.options(on_rank=3)()
    for options in {"timeout": -1}, {"timeout": "5"}, {"timeout": float("nan")}, {"on_rank": -1}:
        with pytest.raises(ValueError, match="cannot be"):
            modes.notes.options(**options)
    assert modes.notes.options(timeout=float("inf"))() == [[]] * 3


def test_a_timeout_and_a_cancel_reach_the_ranks(modes, tmp_path):
    with fails("TIMEOUT", function="Modes.until_cancelled", rank=0):
        modes.until_cancelled.options(timeout=0.2)(tmp_path / "a")
    call = modes.until_cancelled.start(tmp_path / "b")
    threading.Timer(0.2, call.cancel).start()
    with fails("STOPPED", "cancelled"):
        call.result()
    modes.notes()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a0", "a1", "a2", "b0", "b1", "b2"]


def test_a_started_call_has_its_place_in_the_order_and_its_arguments_as_they_were(modes):
    entry = [0]
    calls = []
    for number in range(3000):
        entry[0] = number
        calls.append(modes.note.start(entry))
    assert modes.notes()[2] == [[number] for number in range(3000)]
    assert calls[7].result() == calls[7].result() == 10


def test_a_call_that_is_dropped_goes_on_and_its_failure_is_said(three, capsys):
    probe = three.spawn(Probe)
    probe.one.start(lambda: time.sleep(0.2) or 1 / rw.context().is_cancelled)
    gc.collect()
    seen = []
    eventually(lambda: seen.append(capsys.readouterr().err) or "ZeroDivisionError" in "".join(seen))
    assert "nobody asked for its result" in "".join(seen)


def test_threads_share_a_handle_and_a_call(three):
    probe = three.spawn(Probe)
    shared = probe.one.start(lambda: time.sleep(0.3) or ["shared"])
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: shared.result(), range(8)))
        assert all(result is results[0] for result in results)
        assert list(pool.map(probe.echo, range(500))) == list(range(500))


def test_calls_are_awaited_without_blocking_the_loop(three, modes, tmp_path):
    probe = three.spawn(Probe)

    async def main():
        assert await asyncio.gather(*(probe.echo.start(number) for number in range(3000))) == list(range(3000))
        asyncio.get_running_loop().call_later(0.1, (tmp_path / "go").touch)
        await probe.one.start(eventually, (tmp_path / "go").exists)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(modes.until_cancelled.start(tmp_path / "a"), 0.2)
        await modes.notes.start()
        assert (tmp_path / "a2").exists()
        with fails("METHOD"):
            await probe.one.start(int, "x")

    asyncio.run(main())
    asyncio.run(main())


@rw.function(dispatch="slice", collect="sum")
def count_words(lines):
    return sum(len(line.split()) for line in lines)


def test_a_free_function_is_launched_and_its_processes_end():
    with rw.Cluster(cpu=2) as cluster:
        assert cluster.launch(count_words, ["a b", "c", "d e f"]) == 6
        assert cluster.launch.options(on_rank=1).start(count_words, lines=["a"]).result() == 1
        assert cluster.launch(max, 1, 2) == [2, 2]
        pids = cluster.launch(os.getpid)
        assert len(set(pids)) == 2 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)
        fetching = rw.function(collect=lambda parts: [part.fetch() for part in parts])
        assert cluster.launch(fetching(lambda: rw.Remote(rw.context().rank))) == [0, 1]
        assert sorted(cluster.launch(lambda: (yield "item"))) == [(0, "item"), (1, "item")]


def test_roles_meshes_and_groups_that_come_and_go():
    @rw.worker(group=["actor", "critic"])
    class Both:
        @rw.function(over="dp")
        def act(self, rows):
            context = rw.context()
            return rows, context.coordinate("tp"), context.axis_size("dp"), context.has_role("critic")

        @rw.function(group="critic")
        def judge(self):
            return rw.context().world_size, os.environ["WORKER_NAME"]

    with rw.Cluster(config(actor={"ranks": 4, "mesh": {"dp": 2, "tp": 2}}, critic={"ranks": 1})) as cluster:
        both = cluster.spawn(Both)
        assert both.act([1, 2, 3]) == [([1, 2], 0, 2, False), ([3], 0, 2, False)]
        assert both.judge() == [(1, "critic-0")]
        with fails("CONFIG", "several roles"):
            cluster.spawn_in("actor", Both)
        with fails("CONFIG", "no device group has the role `default`"):
            cluster.spawn(Probe)
        cluster.add_group("judge", device="CPU", ranks=2, env={"MOOD": "é😀"})
        assert cluster.spawn_in("judge", Probe).run(os.getenv, "MOOD") == ["é😀"] * 2
        cluster.remove_group("judge")
        with fails("CONFIG", "unknown key", "ranks"):
            cluster.add_group("judge", device="CPU", rank=2)


def test_a_rank_knows_its_device_before_any_import(monkeypatch):
    monkeypatch.setenv("RANKWISE_DEVICES", "gpu:2,npu:1")

    def facts():
        with open("/proc/self/environ", "rb") as at_exec:
            masks = [entry for entry in at_exec.read().split(b"\0") if entry.startswith(b"CUDA_VISIBLE_DEVICES=")]
        return rw.context().device, masks

    with rw.Cluster(config(gpus={"device": "GPU", "ranks": 2}, npus={"device": "NPU", "ranks": 1})) as cluster:
        on_gpus = cluster.spawn_in("gpus", Probe).run(facts)
        assert on_gpus == [("cuda:0", [b"CUDA_VISIBLE_DEVICES=0"]), ("cuda:0", [b"CUDA_VISIBLE_DEVICES=1"])]
        assert cluster.spawn_in("npus", Probe).run(facts) == [("npu:0", [b"CUDA_VISIBLE_DEVICES="])]


def test_a_wrong_config_says_its_fix(tmp_path):
    with fails("CONFIG", "cannot read the config"):
        rw.Cluster(tmp_path / "absent.yaml")
    with fails("CONFIG", "did you mean `ranks`"):
        rw.Cluster(config(default={"rank": 2}))
    for args, kwargs in ((), {}), ((4,), {}), (("file",), {"cpu": 1}):
        with pytest.raises(TypeError, match="cpu=N"):
            rw.Cluster(*args, **kwargs)
    with pytest.raises(ValueError, match="1 rank or more"):
        rw.Cluster(cpu=0)


def test_maps_are_summed_and_averaged_key_by_key():
    with rw.Cluster(cpu=3) as cluster:
        probe = cluster.spawn(Probe)
        assert probe.summed(lambda rank: {"all": 7, rank % 2: 1}) == {"all": 21, 0: 2, 1: 1}
        assert probe.averaged(lambda part: {value % 2: value for value in part}, [2, 2, 8, 5]) == {0: 4.0, 1: 5.0}
        with fails("METHOD", "under the key 'phase', a rank returned a value of type `str`"):
            probe.summed(lambda rank: {"loss": 1.0, "phase": "train"})
