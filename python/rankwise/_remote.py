"""References to values that stay on the workers that made them."""

import functools
import threading
from typing import Any, Generic, Self, TypeVar

from . import _batches, _driver, _native

T = TypeVar("T")


@functools.cache
def _start_cutting() -> None:
    threading.Thread(target=_native.serve_cuts, name="rankwise-cut", daemon=True).start()


class Remote(Generic[T]):
    """A reference to a value that stays on the worker that made it, as the value was at that moment.

    The driver holds and passes on only the reference. A reference to a batch is cut and joined like the batch, so each
    rank fetches just its own items, straight from their owners. The value is freed when the last reference to it goes.
    """

    __slots__ = ("_reference",)

    def __init__(self, value: T) -> None:
        count = _batches.item_count(value) if _batches.is_batch(value) else None
        self._reference = _native.Remote(value, count, _driver.is_rust)
        if count is not None:
            _start_cutting()

    def fetch(self) -> T:
        """Block until the items that this refers to are here. On one machine, their arrays are not copied."""
        pieces = self._reference.fetch().next()
        value: T = pieces[0] if len(pieces) == 1 else _join_pieces(pieces)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return remote_from, (self._reference.to_reference(),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return repr(self._reference)


def _join_pieces(pieces: list[Any]) -> Any:
    try:
        joined = _batches.join(pieces)
        # This compares the columns' lengths.
        _batches.item_count(joined)
    except _batches.BatchError as problem:
        if _driver.is_rust:
            problem.add_note("Python cannot join a struct with `#[whole]` or `#[split(rows)]` fields; keep those apart")
        raise
    return joined


def _wrap(reference: _native.Remote) -> Remote[Any]:
    remote: Remote[Any] = object.__new__(Remote)
    remote._reference = reference
    return remote


def remote_from(reference: bytes) -> Remote[Any]:
    return _wrap(_native.Remote.from_reference(reference))


def _length(remote: Remote[Any]) -> int:
    count = remote._reference.item_count()
    if count is None:
        raise _batches.BatchError("the value of this `Remote` is no batch, and cannot be cut")
    return count


def _cut(remote: Remote[Any], sizes: list[int]) -> list[Remote[Any]]:
    return [_wrap(part) for part in remote._reference.cut(sizes)]


def _join(parts: list[Remote[Any]]) -> Remote[Any]:
    return _wrap(_native.Remote.join([part._reference for part in parts]))


_batches.register_split(Remote, _length, _cut, _join)
