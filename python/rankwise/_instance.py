"""A user's object in a rank. The extension calls it on the main thread."""

import gc
import os
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, NoReturn

from . import _context, _native
from ._definition import Definition, load

_END = object()


def _in_context(context: _native.Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _context.of_call.set(context)
    try:
        return function(*args, **kwargs)
    finally:
        _context.of_call.reset(token)


class Instance:
    def __init__(self, definition: Definition, context: _native.Context) -> None:
        self._definition = definition
        self._context = context
        self._code = _in_context(context, load, definition)
        self.functions = [(sys.intern(function.name), function.is_stream) for function in definition.functions]
        _context.of_objects.append(context)

    def build(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> object:
        """Give what has the functions as attributes."""
        if isinstance(self._code, type):
            return _in_context(self._context, self._code, *args, **kwargs or {})
        return types.SimpleNamespace(**{name: self._code for name, _ in self.functions})

    def parameter_name(self, function: int | None, position: int) -> str:
        definition = self._definition
        names = definition.constructor_parameters if function is None else definition.functions[function].parameters
        return names[position]

    def start_task(self, work: Any, is_stream: bool, context: _native.Context, reporter: _native.Reporter) -> object:
        # Importing asyncio would double the time that a worker takes to start.
        from ._tasks import Task

        return Task(work, is_stream, context, reporter)

    def advance(self, generator: Generator[Any, None, None], context: _native.Context) -> tuple[Any] | None:
        item = _in_context(context, next, generator, _END)
        return None if item is _END else (item,)

    def close_generator(self, generator: Generator[Any, None, None], context: _native.Context) -> None:
        try:
            _in_context(context, generator.close)
        except Exception:  # noqa: BLE001
            # Its reader has gone.
            sys.excepthook(*sys.exc_info())

    def drop(self, last_reference: list[object]) -> None:
        _in_context(self._context, last_reference.clear)
        # A model is full of cycles, and its memory is to be free when `stop` returns.
        _in_context(self._context, gc.collect)
        _context.of_call.set(None)
        _context.of_objects.remove(self._context)


def as_generator(items: Any) -> Any:
    """A decorator may have made something else of a generator."""
    return items if isinstance(items, (Generator, AsyncGenerator)) else (item for item in items)


def end_forked_child(exception: BaseException | None) -> NoReturn:
    """For a child of `os.fork` that has come back out of the user's function."""
    if isinstance(exception, SystemExit):
        os._exit(exception.code if isinstance(exception.code, int) else exception.code is not None)
    if exception is not None:
        sys.excepthook(type(exception), exception, exception.__traceback__)
    os._exit(exception is not None)
