import asyncio
import queue
import subprocess
import sys

import pytest
from helpers import config, eventually, fails

import rankwise as rw


def spin():
    for _ in range(10**12): pass  # fmt: skip


LOOP = f"test_stacks.py:{spin.__code__.co_firstlineno + 1} in spin, unlike the rest"


@rw.worker
class Trainer:
    def __init__(self):
        import torch.distributed as dist

        dist.init_process_group("gloo")

    @rw.function
    def step(self):
        if rw.context().rank == 1:
            spin()
        sys.modules["torch.distributed"].barrier()


@rw.worker
class Server:
    @rw.function
    async def serve(self):
        if rw.context().rank == 2:
            queue.Queue().get()
        await asyncio.sleep(600)


@pytest.mark.needs("PyTorch")
def test_a_hang_in_pytorchs_collective_names_the_rank_that_is_elsewhere():
    settings = config({"shutdown_grace": "0s"}, default={"ranks": 2, "hang_timeout": "3s"})
    settings["ENV"] = {"GLOO_SOCKET_IFNAME": "lo"}
    with rw.Cluster(settings) as cluster, fails("WORKER_LOST", LOOP, " in barrier", rank=1):
        cluster.spawn(Trainer).step()


def test_the_command_shows_a_coroutine_that_blocks_its_loop():
    def stacks():
        command = [sys.executable, "-m", "rankwise", "stack", "--group", "servers"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    with rw.Cluster(config({"shutdown_grace": "0s"}, servers={"ranks": 3, "workers": ["default"]})) as cluster:
        server = cluster.spawn(Server)
        assert "ranks 0-2 (node" in (idle := stacks()) and idle.count("\n") == 5 and "it is idle" in idle, idle
        _call = server.serve.start()
        eventually(lambda: "rank 2 is at" in (seen := stacks()) and "in Server.serve" in seen and "suspended" in seen)
