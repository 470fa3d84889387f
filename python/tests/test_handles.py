"""Handles that travel, and programs that attach."""

import asyncio
import concurrent.futures
import contextvars
import pickle
import time
import uuid

import numpy as np
import pytest
from helpers import Probe, config, eventually, fails

import rankwise as rw


@rw.worker(group="tool")
class Tool:
    def __init__(self):
        self.seen = []

    @rw.function(dispatch="slice", collect="flatten", whole=["table"])
    def scaled(self, values, table, *, offset=0):
        return values * table[0] + offset

    @rw.function(dispatch="balance", chunk=2, collect="flatten", retry=True)
    def lengths(self, texts):
        return [len(text) for text in texts]

    @rw.function(dispatch=lambda size, rank, word: ([word * (rank + 1)], {}), collect="|".join)
    def custom(self, word):
        return word

    @rw.function(execute="any", concurrent=True)
    async def tokens(self, count):
        for number in range(count):
            yield number

    @rw.function
    def note(self, entry):
        self.seen.append(entry)
        return self.seen

    @rw.function(execute="first")
    def refuse(self):
        raise KeyError("no such tool")

    @rw.function(execute="first", concurrent=True)
    async def until_cancelled(self, folder):
        (folder / "begun").touch()
        while not rw.context().is_cancelled:
            await asyncio.sleep(0.005)
        (folder / "cancelled").touch()


@rw.worker(group="agent")
class Agent(Probe):
    def __init__(self, tool):
        self.tool = tool

    @rw.function(execute="first")
    def with_tool(self, function):
        return function(self.tool)

    @rw.function(execute="first", concurrent=True)
    async def awaiting(self, function, *args):
        return await function(*args)


@pytest.fixture(scope="module")
def job():
    with rw.Cluster(config(tool={"ranks": 2, "max_restarts": 2}, agent={"ranks": 1, "max_restarts": 2})) as cluster:
        tool = cluster.spawn(Tool)
        yield cluster, tool, cluster.spawn(Agent, tool)


def test_a_worker_calls_as_the_driver_does(job):
    _, _, agent = job

    def every_call(tool):
        progress = []
        return {
            "sliced": tool.scaled(np.arange(5), [2, 0, 0, 0, 0], offset=1).tolist(),
            "balanced": tool.lengths.options(progress=lambda *step: progress.append(step))(["a", "bb", "ccc"]),
            "progress": progress[-1],
            "custom": tool.custom("x"),
            "started": [call.result() for call in [tool.lengths.start(["a" * n]) for n in range(3)]],
            "stream": list(tool.tokens(3000)) == list(range(3000)),
            "one": len(tool.note.options(on_rank=1)("n")),
            "size": rw.group(tool).world_size,
            "shown": repr(tool),
        }

    assert agent.with_tool(every_call) == {
        "sliced": [1, 3, 5, 7, 9],
        "balanced": [1, 2, 3],
        "progress": (3, 3),
        "custom": "x|xx",
        "started": [[0], [1], [2]],
        "stream": True,
        "one": 1,
        "size": 2,
        "shown": "<handle of Tool>",
    }


def test_one_function_of_a_handle_travels_with_its_options(job):
    _, tool, agent = job
    assert agent.one(lambda score: score(["ab"]), tool.lengths) == [2]
    assert len(agent.one(lambda note: note("n"), tool.note.options(on_rank=1))) == 1


def test_coroutines_and_threads_call_too(job):
    _, tool, agent = job

    async def gathered(tool):
        tokens = [token async for token in tool.tokens(4)]
        return tokens, await asyncio.gather(*(tool.lengths.start(["a" * n]) for n in range(50)))

    def threaded(tool):
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda n: tool.lengths(["a" * n]), range(200)))

    assert agent.awaiting(gathered, tool) == ([0, 1, 2, 3], [[n] for n in range(50)])
    assert agent.with_tool(threaded) == [[n] for n in range(200)]


def test_an_error_keeps_its_rank_and_its_exception_through_a_caller(job):
    _, _, agent = job
    with fails("METHOD", "no such tool", "in `Agent.with_tool`", group="tool", rank=0) as caught:
        agent.with_tool(lambda tool: tool.refuse())
    assert isinstance(caught.value.__cause__, KeyError)
    text = str(caught.value)
    assert text.splitlines()[0].endswith("in `Tool.refuse`: KeyError: 'no such tool'")
    assert [text.count(part) for part in ("in refuse", "Called from", "whole output")] == [1, 1, 1]
    with fails("METHOD", "the handle of `Tool` has no `absent`", "'lengths'", group="agent"):
        agent.with_tool(lambda tool: tool.absent())
    with fails("METHOD", "`stop` works only in the driver"):
        agent.with_tool(lambda tool: rw.group(tool).stop())


@pytest.mark.parametrize("waits", ["blocking", "awaiting", "in a thread of its task"])
def test_a_cancelled_function_cancels_its_calls(job, tmp_path, waits):
    _, tool, agent = job

    async def awaited(tool):
        await tool.until_cancelled.start(tmp_path)

    call = {
        "blocking": lambda: agent.one.start(lambda tool: tool.until_cancelled(tmp_path), tool),
        "awaiting": lambda: agent.awaiting.start(awaited, tool),
        "in a thread of its task": lambda: agent.awaiting.start(asyncio.to_thread, tool.until_cancelled, tmp_path),
    }[waits]()
    eventually((tmp_path / "begun").exists)
    call.cancel()
    eventually((tmp_path / "cancelled").exists)


def test_a_task_with_a_fresh_context_outlives_the_function_that_made_it(job, tmp_path):
    _, tool, agent = job

    async def serve(tool):
        async def background():
            await asyncio.to_thread(eventually, lambda: request.is_cancelled)
            return await tool.lengths.start(["abc"])

        request = rw.context()
        task = asyncio.create_task(background(), context=contextvars.Context())
        (tmp_path / "begun").touch()
        (tmp_path / str(await task)).touch()

    call = agent.awaiting.start(serve, tool)
    eventually((tmp_path / "begun").exists)
    call.cancel()
    eventually((tmp_path / "[3]").exists)


def test_a_checkpoint_has_all_that_an_earlier_call_has_sent_to_another_group(tmp_path):
    @rw.worker(group="buffer")
    class Counter:
        def __init__(self, other=None):
            self.other, self.count = other, 0

        @rw.function(execute="first")
        def add(self, times=1):
            for _ in range(times):
                if self.other:
                    time.sleep(0.01)
                    self.other.add()
                self.count += 1
            return self.count

        @rw.snapshot
        def save(self):
            return self.count

        @rw.restore
        def load(self, count):
            self.count = count

    with rw.Cluster(config({"checkpoint_dir": tmp_path}, buffer={"ranks": 1}, actor={"ranks": 1})) as cluster:
        buffer = cluster.spawn(Counter)
        actor = cluster.spawn_in("actor", Counter, buffer)
        running = actor.add.start(50)
        cluster.checkpoint(0)
        running.result()
        cluster.resume()
        assert (actor.add(0), buffer.add(0)) == (50, 50)


def test_a_slow_stream_is_ended_for_others_only_if_it_is_not_read():
    @rw.worker
    class Slow(Probe):
        @rw.function(execute="first")
        def items(self, pauses):
            for pause in pauses:
                time.sleep(pause)
                yield pause

    name = str(uuid.uuid4())
    with rw.Cluster(cpu=1) as cluster:
        own = cluster.spawn(Slow)
        cluster.publish(name, own)
        attached = rw.attach(name)
        read = attached.items([0, 0, 4, 0])
        next(read)
        behind = own.echo.start(1)
        assert (list(read), behind.result()) == ([0, 4, 0], 1)
        unread = attached.items([0.1] * 1000)
        next(unread)
        assert own.echo.options(timeout=50)(2) == 2
        with fails("STOPPED", "was not read for 3s"):
            list(unread)


def test_a_circle_is_an_error_and_a_call_that_nobody_waits_for_is_none(job):
    _, _, agent = job

    async def blocking(own):
        return own.awaiting(asyncio.sleep, 0)

    async def awaiting(own):
        return await own.awaiting.start(asyncio.sleep, 0, "woke")

    def not_waiting(own):
        own.echo.start(1)
        time.sleep(2.1)

    with fails("DEADLOCK", "`Agent.one` on rank 0 of group `agent` waits for its call of `Agent.echo`", group="agent"):
        agent.one(lambda own: own.echo(1), agent)
    with fails("DEADLOCK", "has its thread blocked by `Agent.awaiting`"):
        agent.awaiting(blocking, agent)
    assert agent.awaiting(awaiting, agent) == "woke"
    assert agent.one(not_waiting, agent) is None


def test_a_handle_comes_back_whole_and_outlasts_restarts(job):
    cluster, tool, agent = job
    other = cluster.spawn(Tool)
    rw.group(pickle.loads(pickle.dumps(agent.echo(other)))).stop()
    with fails("STOPPED"):
        other.note(1)
    rw.group(agent).restart()
    rw.group(tool).restart()
    assert agent.with_tool(lambda tool: tool.note("after")) == [["after"], ["after"]]


def test_a_second_program_attaches_without_the_class_and_streams(script):
    name = str(uuid.uuid4())
    with rw.Cluster(cpu=2) as cluster:
        cluster.publish(name, cluster.spawn(Tool))
        client = script(f"""
            tool = rw.attach({name!r})
            print("tokens", sum(tool.tokens(3000)), tool.lengths(["a", "bb", "ccc"]), tool.custom("y"))
            input()
            try:
                tool.note(1)
            except rw.Error as error:
                print(error.kind, error)
        """)
        assert "tokens 4498500 [1, 2, 3] y|yy" in client.read_until("tokens")
        with pytest.raises(TypeError, match="takes a name and what `spawn` returned"):
            cluster.publish(name, Tool)
    client.stdin.write("\n")
    assert "ErrorKind.STOPPED" in client.output()
    with fails("CONFIG", "has published"):
        rw.attach(name)


def test_a_dead_clients_call_is_cancelled_although_its_forked_child_lives(script, tmp_path):
    name = str(uuid.uuid4())
    with rw.Cluster(cpu=1) as cluster:
        cluster.publish(name, cluster.spawn(Tool))
        script(f"""
            import os, pathlib, time
            folder = pathlib.Path({str(tmp_path)!r})
            call = rw.attach({name!r}).until_cancelled.start(folder)
            awaited = folder / ("begun" if os.fork() else "over")
            for _ in range(10_000):
                if awaited.exists():
                    break
                time.sleep(0.01)
            os._exit(0)
        """)
        eventually((tmp_path / "cancelled").exists)
        (tmp_path / "over").touch()
