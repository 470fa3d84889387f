import asyncio
import concurrent.futures
import itertools
import threading

import pytest
from helpers import eventually, fails

import rankwise as rw


@rw.worker
class Server:
    def __init__(self):
        self.made = 0
        self.closed = []
        self.arrived = asyncio.Event()

    @rw.function(execute="first")
    def count(self, end=None):
        try:
            for self.made in itertools.islice(itertools.count(), end):
                yield self.made
        finally:
            self.closed.append(rw.context().is_cancelled)

    @rw.function(execute="first")
    async def count_later(self, end=None):
        try:
            for number in itertools.islice(itertools.count(), end):
                await asyncio.sleep(0)
                yield number
        finally:
            await asyncio.sleep(0.05)
            self.closed.append(rw.context().is_cancelled)

    @rw.function(execute="first", concurrent=True)
    def count_beside(self, end=None):
        yield from self.count(end)

    @rw.function(dispatch="slice")
    def each(self, items):
        for item in items:
            yield 1 / item

    @rw.function(execute="first")
    def state(self):
        return self.closed

    @rw.function(execute="first", concurrent=True)
    async def wait(self):
        await self.arrived.wait()
        return rw.context().rank

    @rw.function(execute="first", concurrent=True)
    async def release(self):
        self.arrived.set()

    @rw.function(execute="first", concurrent=True)
    async def stuck(self):
        try:
            yield "first"
            await asyncio.Event().wait()
        finally:
            self.closed.append("stuck")

    @rw.function(execute="first")
    async def tick_in_background(self):
        async def tick():
            for self.made in range(1000):
                await asyncio.sleep(0.001)

        self.task = asyncio.create_task(tick())

    @rw.function(execute="first")
    def plain(self):
        return (
            self.made,
            threading.current_thread() is threading.main_thread(),
            asyncio.run(asyncio.sleep(0, "own loop")),
        )

    @rw.function(execute="first", concurrent=2)
    async def fail(self, exception):
        raise exception


@pytest.fixture
def server(three):
    return three.spawn(Server)


@pytest.mark.parametrize("name", ["count", "count_later", "count_beside"])
def test_a_generator_is_a_stream_and_closing_it_ends_the_work(server, name):
    count = getattr(server, name)
    assert list(count(3000)) == list(range(3000))
    with count() as endless:
        assert list(itertools.islice(endless, 3)) == [0, 1, 2]
    assert list(endless) == []
    for _ in count.start().result():
        break
    assert server.state() == [False, True, True]


def test_a_stream_is_read_in_an_event_loop_and_a_cancelled_wait_loses_nothing(server):
    async def main():
        assert [number async for number in server.count_later(100)] == list(range(100))
        stream = await server.stuck.start()
        assert await anext(stream) == "first"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.1)
        await stream.aclose()
        assert await server.state.start() == [False, "stuck"]

    asyncio.run(main())


def test_several_ranks_give_their_items_with_their_rank_and_a_failure_comes_last(server):
    assert sorted(server.each([1, 2, 4, 5])) == [(0, 0.5), (0, 1), (1, 0.25), (2, 0.2)]
    stream = server.each.options(on_rank=1)([1, 0])
    assert next(stream) == (1, 1)
    with fails("METHOD", "ZeroDivisionError", "yield 1 / item", rank=1):
        next(stream)
    assert list(stream) == []


def test_threads_that_wait_for_one_stream_to_open_take_none_of_its_items(server):
    held = server.count(None)
    queued = server.count.start(3)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waits = [pool.submit(queued.result) for _ in range(3)]
        eventually(lambda: all(wait.running() for wait in waits))
        held.close()
    assert [list(wait.result()) for wait in waits] == [[0, 1, 2], [], []]


def test_concurrent_functions_interleave(server):
    waiting = [server.wait.start() for _ in range(20)]
    server.release()
    assert [call.result() for call in waiting] == [0] * 20


def test_an_async_function_changes_no_other_and_its_tasks_go_on_between_calls(server):
    server.tick_in_background()
    eventually(lambda: server.plain()[0] > 5)
    assert server.plain()[1:] == (True, "own loop")


@pytest.mark.parametrize("exception", [ValueError("odd"), SystemExit(3), asyncio.CancelledError()])
def test_whatever_a_coroutine_raises_fails_only_its_call(server, exception):
    with fails("METHOD", type(exception).__name__, "raise exception"):
        server.fail(exception)
    server.release()
