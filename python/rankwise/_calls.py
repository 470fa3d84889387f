"""A call, from the handle's method to its result."""

from __future__ import annotations

import operator
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, ParamSpec, Protocol, Self, TypeVar

from . import _native
from ._errors import Error, ErrorKind
from ._waiting import is_in_event_loop, next_output

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)


class Function(Protocol):
    """What a caller needs of a function, whether it has the code or only the job's description."""

    name: str
    doc: str | None
    native: _native.Function
    fitting_shapes: set[object]

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...


class ProgressBar(Protocol):
    """What is used of a tqdm bar."""

    total: Any
    n: Any

    def update(self, n: int, /) -> object: ...


Progress = Callable[[int, int], object] | ProgressBar


class CallOptions(NamedTuple):
    timeout: float | None = None
    on_rank: int | None = None
    progress: Progress | None = None

    @property
    def has_progress(self) -> bool:
        return self.progress is not None

    def updated(self, timeout: float | None, on_rank: int | None, progress: Progress | None) -> CallOptions:
        if timeout is not None and not (isinstance(timeout, (int, float)) and timeout >= 0):
            raise ValueError(f"`timeout` cannot be {timeout!r}; write a number of seconds, 0 or more")
        if on_rank is not None and operator.index(on_rank) < 0:
            raise ValueError(f"`on_rank` cannot be {on_rank!r}; ranks count from 0")
        if progress is not None and not (callable(progress) or hasattr(progress, "update")):
            raise TypeError(f"`progress` cannot be {progress!r}; pass a `fn(done, total)`, or a tqdm bar")
        given = zip(self, (timeout, on_rank, progress), strict=True)
        fields: list[Any] = [old if new is None else new for old, new in given]
        return CallOptions(*fields)

    def report(self, done: int, total: int) -> None:
        if callable(self.progress):
            self.progress(done, total)
        elif self.progress is not None:
            self.progress.total = total
            self.progress.update(done - self.progress.n)


class Stream(Generic[T_co]):
    """A generator's items as they come, for `for` or `async for`. Where several ranks answer, each is `(rank, item)`.

    A slow reader slows the producer. Closing the stream, or dropping it, ends the work.
    """

    __slots__ = ("_has_ranks", "_pending")

    def __init__(self, pending: _native.Pending, function: Function) -> None:
        self._pending = pending
        self._has_ranks = function.native.keeps_ranks_apart

    def _item_of(self, output: Any) -> T_co:
        item: T_co = output if self._has_ranks else output[1]
        return item

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            if (output := self._pending.next()) is None:
                raise StopIteration
        except BaseException:
            self.close()
            raise
        return self._item_of(output)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        """No item is lost if the task that awaits this is cancelled."""
        try:
            if (output := await next_output(self._pending)) is None:
                raise StopAsyncIteration
        except Exception:
            self.close()
            raise
        return self._item_of(output)

    def close(self) -> None:
        """End the work. The generators' `finally` blocks run."""
        self._pending.close()

    async def aclose(self) -> None:
        """The same, for `contextlib.aclosing`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Call(Generic[T_co]):
    """A call that has been sent. Any thread or task can wait for it, as often as it likes.

    It goes on if it is dropped, and a failure that nobody has seen then becomes a warning.
    """

    __slots__ = ("__weakref__", "_failure", "_function", "_options", "_pending", "_result")

    def __init__(self, pending: _native.Pending, function: Function, options: CallOptions | None) -> None:
        # Absent once the outcome is here.
        self._pending: _native.Pending | None = pending
        self._function = function
        self._options = options
        self._result: Any = None
        self._failure: BaseException | None = None

    def result(self) -> T_co:
        """Block until the result is here. Ctrl-C cancels the call."""
        try:
            while (pending := self._pending) is not None:
                self._take(pending, pending.next(True))
            if self._failure is not None:
                raise self._failure
            result: T_co = self._result
            return result
        except BaseException as exception:
            self._fail(exception)
            # The failure's traceback has this frame, which must not hold the failure in turn.
            del self
            raise

    def __await__(self) -> Generator[Any, None, T_co]:
        """Cancelling the task that awaits it cancels the call."""
        return self._result_in_loop().__await__()

    def cancel(self) -> None:
        """Stop waiting. Ranks that have the call finish it, and there `is_cancelled` turns true."""
        if self._pending is not None:
            self._end(None, Error(f"the call of `{self._function.name}` was cancelled", ErrorKind.STOPPED))

    async def _result_in_loop(self) -> T_co:
        try:
            while (pending := self._pending) is not None:
                self._take(pending, await next_output(pending, True))
        except BaseException as exception:
            self._fail(exception)
            raise
        return self.result()

    def _take(self, pending: _native.Pending, output: Any) -> None:
        if type(output) is list:
            self._end(output[0], None)
        elif output is True:
            self._result, self._pending = self._result or Stream(pending, self._function), None
        elif output is not None and self._options is not None:
            self._options.report(*output)
        else:
            # Closed by an interruption in another thread, unless the outcome is here by now.
            self.cancel()

    def _fail(self, exception: BaseException) -> None:
        if isinstance(exception, Exception):
            self._end(None, exception)
        else:
            self.cancel()

    def _end(self, result: object, failure: BaseException | None) -> None:
        if (pending := self._pending) is not None:
            self._result, self._failure, self._pending = result, failure, None
            pending.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a `Call` cannot be pickled; pass its `result()`, which may be a `rankwise.Remote`")

    def __repr__(self) -> str:
        return f"<call of {self._function.name}>"


def finish(pending: _native.Pending, function: Function, options: CallOptions | None) -> Any:
    """What calling a function gives: its result, or at once its stream."""
    if function.native.is_stream:
        return Stream(pending, function)
    return pending.next()[0] if options is None else Call(pending, function, options).result()


def started(pending: _native.Pending, function: Function, options: CallOptions | None) -> Call[Any]:
    """What `start` gives. Where calls may be waiting to be awaited, it does not wait for room in the queue."""
    if not pending.leave_running() and not is_in_event_loop():
        pending.wait_for_room()
    return Call(pending, function, options)


class WithOptions:
    _options: CallOptions | None = None

    def options(
        self, *, timeout: float | None = None, on_rank: int | None = None, progress: Progress | None = None
    ) -> Self:
        """The same, with these options.

        timeout: Seconds after which the call fails, and says which ranks had answered.
        on_rank: Runs on that rank alone, as on a group of one.
        progress: A `fn(done, total)` or a tqdm bar, for the items of a "balance" call. It runs while the caller waits.
        """
        # Not by `copy.copy`, which would go the way of a pickle.
        changed = object.__new__(type(self))
        vars(changed).update(vars(self))
        changed._options = (self._options or CallOptions()).updated(timeout, on_rank, progress)
        return changed


class Method(WithOptions, Generic[P, T_co]):
    """A worker's function, on its handle. Calling it blocks until the result is here."""

    def __init__(self, group: _native.Group, position: int, function: Function) -> None:
        self._group = group
        self._position = position
        self._function = function
        self.__doc__ = function.doc

    def _send(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _native.Pending:
        function = self._function
        if kwargs or len(args) not in function.fitting_shapes:
            function.check(args, kwargs)
        return self._group.call(self._position, function.native, args, kwargs, self._options)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T_co:
        try:
            result: T_co = finish(self._send(args, kwargs), self._function, self._options)
        except Error as error:
            # The frames of the wait say nothing, and would stand between the caller's line and the worker's.
            raise error.with_traceback(None)
        return result

    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> Call[T_co]:
        """Send the call now, and return without its result."""
        return started(self._send(args, kwargs), self._function, self._options)

    if not TYPE_CHECKING:

        def remote(self, /, *args: object, **kwargs: object) -> NoReturn:
            raise AttributeError("there is no `remote`; call the function itself, or its `start` to go on meanwhile")

    def __repr__(self) -> str:
        return f"<function {self._function.name} of a handle>"
