"""A user's object in a rank. The extension calls it on the main thread."""

import gc
import os
import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import TYPE_CHECKING, Any, NoReturn

from . import _context, _driver, _native
from ._definition import Definition, load

if TYPE_CHECKING:
    from ._traits import ClassDeclaration

_END = object()


def _in_context(context: _native.Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = _context.of_call.set(context)
    try:
        return function(*args, **kwargs)
    finally:
        _context.of_call.reset(token)


class Instance:
    def __init__(self, definition: "Definition | ClassDeclaration", context: _native.Context) -> None:
        self._context = context
        if isinstance(definition, Definition):
            self._code = _in_context(context, load, definition)
            self._constructor_parameters, self._entries = definition.constructor_parameters, definition.functions
        else:
            # Only here does a worker need `inspect`, which is slow to import.
            from ._traits import entry_of, find_class

            _driver.is_rust = True
            self._code = _in_context(context, find_class, definition)
            self._constructor_parameters = definition["constructor_parameters"]
            self._entries = [entry_of(method) for method in definition["methods"]]
        self.functions = [(sys.intern(entry.name), entry.is_stream, entry.is_for_rust) for entry in self._entries]
        _context.of_objects.append(context)

    def build(self, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> object:
        """Give what has the functions as attributes."""
        if isinstance(self._code, type):
            return _in_context(self._context, self._code, *args, **kwargs or {})
        return types.SimpleNamespace(**{entry.name: self._code for entry in self._entries})

    def parameter_name(self, function: int | None, position: int) -> str:
        return (self._constructor_parameters if function is None else self._entries[function].parameters)[position]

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
    try:
        return items if isinstance(items, (Generator, AsyncGenerator)) else (item for item in items)
    except TypeError as cause:
        cause.add_note("it is declared as a stream; `yield` its items")
        raise


def end_forked_child(exception: BaseException | None) -> NoReturn:
    """For a child of `os.fork` that has come back out of the user's function."""
    if isinstance(exception, SystemExit):
        os._exit(exception.code if isinstance(exception.code, int) else exception.code is not None)
    if exception is not None:
        sys.excepthook(type(exception), exception, exception.__traceback__)
    os._exit(exception is not None)
