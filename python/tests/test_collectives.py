import numpy as np
import pytest
import torch
from helpers import Probe, config, eventually, fails

import rankwise as rw


@pytest.fixture(scope="module")
def probe(three):
    return three.spawn(Probe)


@pytest.mark.parametrize("make", [lambda rows: np.array(rows, np.int32), lambda rows: torch.tensor(rows).bfloat16()])
def test_each_collective_on_arrays_and_tensors(probe, make):
    def run():
        comm = rw.context().comm
        own = [[comm.rank, 1], [comm.rank, 2], [comm.rank, 3]]
        total, strided, shared, received = (make(own) for _ in range(4))
        comm.all_reduce(total, "sum")
        comm.all_reduce(strided[:, 0], "max")
        comm.broadcast(shared, 2)
        comm.send(make(own), (comm.rank + 1) % comm.size)
        comm.recv(received, (comm.rank - 1) % comm.size)
        comm.all_reduce(make([]))
        comm.broadcast(np.frombuffer(bytes(8) if comm.rank == 0 else bytearray(8)))
        made = comm.all_gather(make(own[:1])), comm.reduce_scatter(make(own)), comm.all_to_all(make(own))
        assert all(type(one) is type(total) and one.dtype == total.dtype for one in made)
        return [array.tolist() for array in (total, strided, shared, received, *made)]

    assert probe.run(run)[1] == [
        [[3, 3], [3, 6], [3, 9]],
        [[2, 1], [2, 2], [2, 3]],
        [[2, 1], [2, 2], [2, 3]],
        [[0, 1], [0, 2], [0, 3]],
        [[0, 1], [1, 1], [2, 1]],
        [[3, 6]],
        [[0, 2], [1, 2], [2, 2]],
    ]


def test_any_value_is_gathered_and_broadcast(probe):
    def run():
        comm = rw.context().comm
        shared = comm.broadcast_value({"weights": torch.full((2,), comm.rank)}, 1)["weights"]
        return comm.all_gather_values({comm.rank}), shared.add_(1).tolist(), comm.all_gather(np.array(True)).tolist()

    assert probe.run(run) == [([{0}, {1}, {2}], [2, 2], [True] * 3)] * 3


@pytest.mark.parametrize(
    ("collective", "text"),
    [
        (lambda comm: comm.all_reduce([1.0]), "not a `list`"),
        (lambda comm: comm.all_reduce(np.ones(1), "avg"), '"mean"'),
        (lambda comm: comm.all_reduce(np.ones(1, bool)), "dtype bool cannot be reduced"),
        (lambda comm: comm.all_reduce(np.frombuffer(bytes(8))), "read-only"),
        (lambda comm: comm.all_reduce(torch.ones(1, device="meta")), "torch.distributed"),
        (lambda comm: comm.reduce_scatter(np.ones((2, 3))), "2 rows do not divide among 3 ranks"),
    ],
)
def test_wrong_data_is_refused(probe, collective, text):
    with fails("METHOD", text):
        probe.run(lambda: collective(rw.context().comm))


def test_the_rank_that_skips_a_collective_or_fails_before_it_is_blamed(probe):
    with fails("COLLECTIVE", "barrier", rank=1):
        probe.run(lambda: rw.context().rank == 1 or rw.context().comm.barrier())
    with fails("METHOD", "ZeroDivisionError", rank=2):
        probe.run(lambda: (1 / (rw.context().rank - 2), rw.context().comm.barrier()))


def test_axes_and_across():
    def share(value):
        weights = np.full(2, value)
        rw.context().comm.across("trainer", "sampler").broadcast(weights, 0)
        return weights.tolist()

    with rw.Cluster(config(trainer={"ranks": 4, "mesh": {"dp": 2, "tp": 2}}, sampler={"ranks": 1})) as cluster:
        trainer, sampler = (cluster.spawn_in(role, Probe) for role in ("trainer", "sampler"))
        along_dp = trainer.run(lambda: rw.context().comm.axis("dp").all_gather_values(rw.context().rank))
        assert along_dp == [[0, 2], [1, 3], [0, 2], [1, 3]]
        sending = trainer.run.start(share, 7)
        assert (sampler.run(share, 0), sending.result()) == ([[7, 7]], [[7, 7]] * 4)


@rw.worker
class Trainer:
    def __init__(self):
        torch.distributed.init_process_group("gloo")
        self.steps = torch.zeros(1)

    @rw.function(collect="first")
    def step(self):
        gradient = torch.ones(1)
        torch.distributed.all_reduce(gradient)
        self.steps += gradient
        return self.steps.item(), rw.context().restart_count

    @rw.function(retry=True)
    def restarts(self):
        return rw.context().restart_count

    @rw.snapshot
    def save(self):
        return self.steps

    @rw.restore
    def load(self, steps):
        self.steps = steps


def test_torch_distributed_works_also_after_a_restart_from_a_snapshot():
    with rw.Cluster(config(default={"ranks": 2, "max_restarts": 1})) as cluster:
        trainer = cluster.spawn(Trainer)
        assert trainer.step() == (2, 0)
        rw.group(trainer).snapshot()
        assert trainer.step() == (4, 0)
        rw.testing.kill(trainer, 1)
        eventually(lambda: trainer.restarts() == [1, 1])
        with fails("RESTARTED", "SIGKILL", rank=1):
            trainer.step()
        assert trainer.step() == (4, 1)
        with fails("CONFIG", "@rankwise.snapshot"):
            rw.group(cluster.spawn(Probe)).snapshot()
