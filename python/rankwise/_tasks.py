"""A worker's event loop. It has a thread of its own, so its tasks go on between calls and plain functions never see it."""

import asyncio
import atexit
import contextlib
import contextvars
import functools
import threading
import traceback
from typing import Any

from . import _context, _native


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    _native.share_thread()
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            # From some task of the user's. Calls would wait for ever on a loop that had ended.
            traceback.print_exc()


async def _cancel_all() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=_run, args=[loop], name="rankwise-asyncio", daemon=True).start()
    atexit.register(lambda: asyncio.run_coroutine_threadsafe(_cancel_all(), loop).result())
    return loop


class Task:
    """Awaits a coroutine, or takes a generator's items as they are asked for. The main thread calls its methods."""

    def __init__(self, work: Any, is_stream: bool, context: _native.Context, reporter: _native.Reporter) -> None:
        self._reporter = reporter
        self._asked = asyncio.Semaphore(0)
        self._is_cancelled = False
        variables = contextvars.copy_context()
        variables.run(_context.of_call.set, context)
        _loop().call_soon_threadsafe(self._start, work, is_stream, context=variables)

    def ask_for_item(self) -> None:
        _loop().call_soon_threadsafe(self._asked.release)

    def cancel(self) -> None:
        self._is_cancelled = True
        _loop().call_soon_threadsafe(lambda: self._task.cancel())

    def _start(self, work: Any, is_stream: bool) -> None:
        self._task = _loop().create_task(self._run(work, is_stream))
        self._task.add_done_callback(lambda _: self._reporter.end())

    async def _run(self, work: Any, is_stream: bool) -> None:
        try:
            if is_stream:
                await self._report_items(work)
            else:
                self._reporter.value(await work)
        except BaseException as exception:  # noqa: BLE001
            if not self._is_cancelled:
                self._reporter.failure(exception)
            elif not isinstance(exception, asyncio.CancelledError):
                traceback.print_exc()

    async def _report_items(self, generator: Any) -> None:
        await self._asked.acquire()
        if hasattr(generator, "__anext__"):
            async with contextlib.aclosing(generator):
                async for item in generator:
                    self._reporter.value(item)
                    await self._asked.acquire()
        else:
            with contextlib.closing(generator):
                for item in generator:
                    self._reporter.value(item)
                    await self._asked.acquire()
