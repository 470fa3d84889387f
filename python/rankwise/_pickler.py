"""The pickler for any value. Code goes by value where another process could not import it."""

import functools
import io
import itertools
import linecache
import sys
from collections.abc import Callable
from types import AsyncGeneratorType, CodeType, FunctionType, GeneratorType
from typing import Any

import cloudpickle

from . import _arrays, _classes


def _code_with_source(build: Callable[..., CodeType], fields: tuple[Any, ...], file: str, lines: list[str]) -> CodeType:
    if lines:
        # With no time of modification, the entry is never checked against a file.
        linecache.cache[file] = (0, None, lines, file)
    # cloudpickle leaves the file's name out.
    return build(*fields).replace(co_filename=file)


@functools.cache
def _send_by_value_unless_importable(module_name: str) -> None:
    """A module that was loaded from a path is in `sys.modules`, which is all that cloudpickle asks."""
    module = sys.modules.get(module_name)
    package = module_name.partition(".")[0]
    if package == "__main__" or not str(getattr(module, "__file__", None)).endswith(".py"):
        return
    if all(finder.find_spec(package, None) is None for finder in sys.meta_path if hasattr(finder, "find_spec")):
        cloudpickle.register_pickle_by_value(module)


def _is_importable(wrapper: Any) -> bool:
    _send_by_value_unless_importable(wrapper.__module__)
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = itertools.accumulate(wrapper.__module__.split("."), "{}.{}".format)
    return by_value.isdisjoint(modules) and "<" not in wrapper.__qualname__


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    is_for_spawn = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, FunctionType)):
            return self._reduce_definition(value)
        if isinstance(value, functools._lru_cache_wrapper) and not _is_importable(value):
            # By itself it goes by name. Each process fills a cache of its own.
            attributes = {name: own for name, own in vars(value).items() if name != "cache_parameters"}
            return _cached, (value.__wrapped__, value.cache_parameters()), attributes
        if isinstance(value, CodeType):
            file = value.co_filename
            return _code_with_source, (*self.dispatch_table[CodeType](value), file, linecache.getlines(file))
        if isinstance(value, (GeneratorType, AsyncGeneratorType)):
            raise TypeError("a generator cannot be pickled; make it a list, or for a stream write `yield from` it")
        return _arrays.reduce(value) or NotImplemented

    def _reduce_definition(self, value: type | FunctionType) -> Any:
        if isinstance(value.__module__, str):
            _send_by_value_unless_importable(value.__module__)
        reduced = super().reducer_override(value)
        if not (isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        versions = _classes.versions_to_send(value, is_spawned=self.is_for_spawn)
        return *reduced[:5], functools.partial(_classes.take_state, reduced[5], versions)


class StoringPickler(Pickler):
    """For a checkpoint, whose classes are to be those of the run that reads it."""

    def _reduce_definition(self, value: type | FunctionType) -> Any:
        reduced = super()._reduce_definition(value)
        if reduced is NotImplemented or not isinstance(value, type):
            return reduced
        by_value = io.BytesIO()
        Pickler(by_value).dump(value)
        return _classes.find_stored, (value.__module__, value.__qualname__, by_value.getvalue())
