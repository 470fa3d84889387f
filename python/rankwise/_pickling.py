"""Pickle 5, with the bytes of arrays beside the pickle."""

import functools
import io
import pickle
from typing import Any

from . import _arrays

_PROTOCOL = 5


class _NotOnlyArrays(Exception):
    pass


class _ArrayPickler(pickle.Pickler):
    """For arrays and tensors in plain containers, which it takes in a fraction of the other's time."""

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _arrays.REBUILDERS:
            return NotImplemented
        reduced = _arrays.reduce(value)
        if reduced is None:
            raise _NotOnlyArrays
        return reduced


def _pickler_for_anything(is_stored: bool = False) -> Any:
    # Many workers never need cloudpickle, and start sooner without it.
    from ._pickler import Pickler, StoringPickler

    return StoringPickler if is_stored else Pickler


def _dump_apart(pickler: type[pickle.Pickler], value: object) -> tuple[bytes, list[memoryview]]:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler(file, _PROTOCOL, buffer_callback=buffers.append).dump(value)
    return file.getvalue(), [buffer.raw() for buffer in buffers]


@functools.lru_cache(maxsize=256)
def _pickle_of_array(dtype: Any, shape: tuple[int, ...]) -> bytes:
    return _dump_apart(pickle.Pickler, _arrays.AnyArray(dtype, shape))[0]


def dump_with_buffers(value: Any, is_stored: bool) -> tuple[bytes, list[Any]]:
    """The pickle, and the bytes of its arrays, which have not been copied."""
    if _arrays.is_plain_array(value):
        return _pickle_of_array(value.dtype, value.shape), [value]
    try:
        return _dump_apart(_ArrayPickler, value)
    except _NotOnlyArrays:
        pass
    return _dump_apart(_pickler_for_anything(is_stored), value)


def dump(value: object, *, is_for_spawn: bool = False) -> bytes:
    """One pickle with everything."""
    file = io.BytesIO()
    pickler = _pickler_for_anything()(file, _PROTOCOL)
    pickler.is_for_spawn = is_for_spawn
    pickler.dump(value)
    return file.getvalue()
