import asyncio
import os
import pathlib
import signal
import threading

import numpy as np
import pytest
from helpers import Probe, config, eventually, fails

import rankwise as rw

KEPT = pathlib.Path(__file__).parent / "checkpoints" / "format-1"


@rw.worker
class Table:
    def __init__(self):
        self.rows = {"ids": np.arange(0), "values": np.zeros((0, 2))}

    @rw.function(dispatch="slice")
    def set(self, rows):
        self.rows = rows

    @rw.function(collect="flatten")
    def get(self):
        return self.rows

    @rw.snapshot(sharded=True)
    def save(self):
        return self.rows

    @rw.restore
    def load(self, rows):
        self.rows = rows


@rw.worker
class Model:
    def __init__(self, state=0):
        self.state = state

    @rw.function
    def set(self, state):
        self.state = state

    @rw.function(retry=True)
    def get(self):
        return self.state

    @rw.function(execute="any", concurrent=True)
    async def serve(self):
        await asyncio.sleep(0.001)
        return self.state

    @rw.snapshot(replicated=True)
    def save(self):
        return self.state

    @rw.restore
    def load(self, state):
        self.state = state


def rows(count):
    return {"ids": np.arange(count), "values": np.arange(2.0 * count).reshape(count, 2)}


def assert_rows(table, count):
    got = table.get()
    assert all(np.array_equal(got[name], column) for name, column in rows(count).items())


def cluster_of(ranks, folder=None, **keys):
    return rw.Cluster(config({"checkpoint_dir": folder or "off"}, default={"ranks": ranks, **keys}))


def test_a_sharded_state_goes_from_4_ranks_to_3_by_a_checkpoint_and_to_5_by_a_resize(tmp_path):
    with cluster_of(4, tmp_path) as cluster:
        table, model = cluster.spawn(Table), cluster.spawn(Model, "first")
        assert cluster.resume() is None
        table.set(rows(50_001))
        cluster.checkpoint({"step": 7})
    with cluster_of(3, tmp_path) as cluster:
        table, model = cluster.spawn(Table), cluster.spawn(Model)
        assert cluster.resume() == {"step": 7}
        assert_rows(table, 50_001)
        assert model.get() == ["first"] * 3
        table.set(rows(3))
        cluster.resize("default", 5)
        assert_rows(table, 3)
        rw.group(table).restore()
        assert_rows(table, 50_001)
        assert rw.group(table).world_size == 5


def test_a_checkpoint_of_format_1_opens_whole(tmp_path):
    import pyarrow
    import torch

    (tmp_path / "rankwise-000001").symlink_to(KEPT / "rankwise-000001")
    with cluster_of(2, tmp_path) as cluster:
        table, model = cluster.spawn(Table), cluster.spawn(Model)
        assert cluster.resume() == 7
        assert_rows(table, 5)
        weight, columns = model.get()[1]
        assert torch.equal(weight, torch.ones(3, 2)) and weight.requires_grad and weight.note == "kept"
        assert columns == pyarrow.table({"a": [1, 2]})


TRAINING = """
    import dataclasses, enum, torch

    class Phase(enum.Enum):
        TRAINING = 1

    @dataclasses.dataclass
    class Progress:
        step: int = 0
        phase: Phase = Phase.TRAINING

    @rw.worker
    class Trainer:
        def __init__(self):
            torch.manual_seed(0)
            self.model = torch.nn.Linear(4, 1)
            self.optimizer = torch.optim.Adam(self.model.parameters())
            self.progress = Progress()

        @rw.function(collect="first")
        def step(self):
            inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(self.progress.step))
            self.optimizer.zero_grad()
            self.model(inputs).square().mean().backward()
            self.optimizer.step()
            self.progress.step += 1
            return self.model.weight.tolist()

        @rw.snapshot(replicated=True)
        def save(self):
            return self.model.state_dict(), self.optimizer.state_dict(), self.progress

        @rw.restore
        def load(self, state):
            model, optimizer, self.progress = state
            assert type(self.progress) is Progress and self.progress.phase is Phase.TRAINING
            self.model.load_state_dict(model)
            self.optimizer.load_state_dict(optimizer)

    with rw.Cluster(cpu=2) as cluster:
        trainer = cluster.spawn(Trainer)
        progress = cluster.resume() or Progress()
        assert progress == Progress(progress.step)
        while progress.step < float(os.environ["STEPS"]) and not cluster.is_preempted():
            weights = trainer.step()
            progress.step += 1
            if progress.step == 3:
                print("under way")
        cluster.checkpoint(progress)
        print(f"step {progress.step}: {weights}")
"""


def test_a_preempted_script_resumes_with_its_own_classes_and_ends_with_the_same_weights(script, tmp_path):
    settings = {"RANKWISE_CHECKPOINT_DIR": str(tmp_path / "disturbed"), "RANKWISE_PREEMPTION_GRACE": "1min"}
    first = script(TRAINING, STEPS="inf", **settings)
    first.read_until("under way")
    first.send_signal(signal.SIGTERM)
    steps = str(int(first.output().splitlines()[-1].split()[1].rstrip(":")) + 5)
    resumed = script(TRAINING, STEPS=steps, **settings).output()
    undisturbed = script(TRAINING, STEPS=steps, RANKWISE_CHECKPOINT_DIR=str(tmp_path / "undisturbed")).output()
    assert "under way" not in resumed and resumed.splitlines()[-1] == undisturbed.splitlines()[-1]


def test_a_notice_to_a_rank_can_be_awaited(script):
    source = """
        import asyncio, signal
        with rw.Cluster(cpu=1) as cluster:
            @rw.worker
            class Signalled:
                def __init__(self):
                    os.kill(os.getpid(), signal.SIGUSR1)
            cluster.spawn(Signalled)
            asyncio.run(cluster.preempted())
            assert cluster.is_preempted()
    """
    assert "rank 0 of group `default` got SIGUSR1" in script(source, RANKWISE_PREEMPTION_GRACE="1min").output()


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hook_runs_before_a_retried_call_and_its_exception_fails_the_restart(is_async):
    with cluster_of(2, max_restarts=2) as cluster:
        model, states = cluster.spawn(Model), ["fresh"]

        async def push():
            await model.set.start(states.pop())

        rw.group(model).on_restart(push if is_async else lambda: model.set(states.pop()))
        rw.testing.kill(model, 1)
        assert model.get() == ["fresh"] * 2
        with fails("WORKER_LOST", "`on_restart` failed", "IndexError: pop from empty list"):
            rw.group(model).restart()


def test_replicas_come_and_go_under_load():
    with cluster_of(2, restart="replica") as cluster:
        model, is_over, answers = cluster.spawn(Model), threading.Event(), []
        model.set(7)

        def client(call):
            try:
                while not is_over.is_set() and len(answers) < 1_000_000:
                    answers.append(call())
            except rw.Error as error:
                answers.append(error)

        clients = [threading.Thread(target=client, args=[call]) for call in (model.serve, lambda: min(model.get())) * 2]
        for thread in clients:
            thread.start()
        try:
            for ranks in 4, 1:
                cluster.resize("default", ranks)
                assert model.get() == [7] * ranks
        finally:
            is_over.set()
            for thread in clients:
                thread.join()
        assert set(answers) == {7}


def test_a_state_that_cannot_be_saved_is_named_and_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="either `replicated` or `sharded`"):
        rw.snapshot(replicated=True, sharded=True)
    with cluster_of(1, tmp_path) as cluster:
        with fails("ARGUMENT", "the driver's state cannot be saved"):
            cluster.checkpoint(threading.Lock())

        class Scalar(Table):
            @rw.snapshot(sharded=True)
            def save(self):
                return {"ids": [1], "epoch": 2}

        cluster.spawn(Scalar)
        with fails("METHOD", "a sharded state must be a batch", "`epoch`"):
            cluster.checkpoint(0)
    assert os.listdir(tmp_path) == ["rankwise.lock"]


def test_a_notice_does_not_end_a_rank_that_is_starting(script, tmp_path):
    (tmp_path / "early").mkdir()
    (tmp_path / "early" / "sitecustomize.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGTERM)")
    source = f"""
        import asyncio, signal
        @rw.worker
        class Starting:
            @rw.function(collect="first")
            def blocked(self):
                return signal.pthread_sigmask(signal.SIG_BLOCK, [])
        group = {{"device": "CPU", "ranks": 1, "workers": ["default"], "env": {{"PYTHONPATH": "{tmp_path / "early"}"}}}}
        with rw.Cluster({{"device_groups": {{"default": group}}}}) as cluster:
            assert not cluster.spawn(Starting).blocked()
            asyncio.run(cluster.preempted())
    """
    assert "got SIGTERM, a notice" in script(source, RANKWISE_PREEMPTION_GRACE="1min").output()


def test_a_dropped_call_leaves_the_news_of_a_restart_to_the_next(tmp_path, capfd):
    with cluster_of(1, tmp_path, max_restarts=1) as cluster:
        probe, said = cluster.spawn(Probe), []
        probe.run.start(os._exit, 1)
        eventually(lambda: said.append(capfd.readouterr().err) or "nobody asked" in "".join(said))
        with fails("RESTARTED"):
            probe.echo(1)


def test_resume_returns_only_when_a_restarted_group_s_hook_has_run(tmp_path):
    with cluster_of(1, tmp_path, max_restarts=1) as cluster:
        probe, ran = cluster.spawn(Probe), []
        rw.group(probe).on_restart(lambda: ran.append(probe.echo(7)))
        with fails("WORKER_LOST"):
            probe.run(os._exit, 1)
        assert cluster.resume() is None and ran == [7]
