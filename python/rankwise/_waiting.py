"""Waits for the core in an event loop, which one descriptor wakes."""

import itertools
import sys
import weakref
from typing import TYPE_CHECKING, Any

from . import _native

if TYPE_CHECKING:
    import asyncio

_tokens = itertools.count()


class _Sleepers:
    """The tasks of one loop that wait."""

    def __init__(self, loop: "asyncio.AbstractEventLoop") -> None:
        self.notifier = _native.Notifier()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.notifier.take_woken():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_sleepers: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers]" = weakref.WeakKeyDictionary()


def is_in_event_loop() -> bool:
    return "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop() is not None


async def next_output(pending: _native.Pending, for_result: bool = False) -> Any:
    """As `pending.next()`, without blocking the loop."""
    import asyncio

    loop = asyncio.get_running_loop()
    sleepers = _sleepers.get(loop) or _sleepers.setdefault(loop, _Sleepers(loop))
    token = next(_tokens)
    while (output := pending.try_next(for_result, sleepers.notifier, token)) is ...:
        sleepers.futures[token] = loop.create_future()
        try:
            await sleepers.futures[token]
        finally:
            del sleepers.futures[token]
    return output
