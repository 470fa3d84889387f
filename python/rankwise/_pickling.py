"""Pickle 5, with code by value where another process could not import it."""

import functools
import io
import linecache
import pickle
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from . import _arrays

_PROTOCOL = 5

# The classes that travel by value, and that this process has whole.
_known_classes: weakref.WeakSet[type] = weakref.WeakSet()


def _set_class_state(set_state: Callable[[type, Any], None], replaces: bool, cls: type, state: Any) -> None:
    """Each instance comes with its class. That must not reset the attributes and globals of the one that is here."""
    if replaces or cls not in _known_classes:
        set_state(cls, state)
        _known_classes.add(cls)


def _code_with_source(build: Callable[..., CodeType], fields: tuple[Any, ...], lines: list[str]) -> CodeType:
    code = build(*fields)
    # With no time of modification, the entry is never checked against a file.
    linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


@functools.cache
def _send_by_value_unless_importable(module_name: str) -> None:
    """A module that was loaded from a path is in `sys.modules`, which is all that cloudpickle asks."""
    module = sys.modules.get(module_name)
    package = module_name.partition(".")[0]
    if package == "__main__" or not str(getattr(module, "__file__", None)).endswith(".py"):
        return
    if all(finder.find_spec(package, None) is None for finder in sys.meta_path if hasattr(finder, "find_spec")):
        cloudpickle.register_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    replaces_classes = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)):
            return self._reduce_definition(value)
        if isinstance(value, CodeType) and (lines := linecache.getlines(value.co_filename)):
            return _code_with_source, (*self.dispatch_table[CodeType](value), lines)
        return _arrays.reduce(value) or NotImplemented

    def _reduce_definition(self, value: type | FunctionType) -> Any:
        if isinstance(value.__module__, str):
            _send_by_value_unless_importable(value.__module__)
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        _known_classes.add(value)
        return *reduced[:5], functools.partial(_set_class_state, reduced[5], self.replaces_classes)


def dump_with_buffers(value: object) -> tuple[bytes, list[memoryview]]:
    """The pickle, and the bytes of its arrays, which have not been copied."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, _PROTOCOL, buffer_callback=buffers.append).dump(value)
    return file.getvalue(), [buffer.raw() for buffer in buffers]


def dump(value: object, *, replaces_classes: bool = False) -> bytes:
    """One pickle with everything. With `replaces_classes`, a class that the receiver has is brought up to date."""
    file = io.BytesIO()
    pickler = _Pickler(file, _PROTOCOL)
    pickler.replaces_classes = replaces_classes
    pickler.dump(value)
    return file.getvalue()
