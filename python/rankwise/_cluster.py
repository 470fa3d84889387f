"""A program's share of one machine or many."""

import atexit
import functools
import json
import operator
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Self, TypeVar, overload

from . import _native
from ._arrays import is_instance
from ._calls import Call, WithOptions, finish, started
from ._declarations import Function, Worker
from ._errors import Error
from ._exceptions import text_of
from ._handles import Handle, new_handle
from ._marks import DEFAULT_OPTIONS, DEFAULT_ROLE, OPTIONS, ROLES
from ._node import init
from ._output import start_printer
from ._types import Marked
from ._waiting import next_output

P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")

# They run until they are shut down, whether or not the program still holds them.
_running: set["Cluster"] = set()


def _plain(value: Any) -> object:
    """For what JSON has no form."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    if is_instance(value, "numpy", "generic"):
        return value.item()
    raise TypeError(f"a config cannot hold {value!r}; use text, numbers, lists and dicts")


def _as_text(config: Mapping[str, Any]) -> str:
    return json.dumps(config, indent=1, ensure_ascii=False, default=_plain)


def _read(config: str | os.PathLike[str] | Mapping[str, Any] | None, cpu: int | None) -> _native.Config:
    if config is None and cpu is not None:
        if operator.index(cpu) < 1:
            raise ValueError(f"`cpu` cannot be {cpu!r}; a group has 1 rank or more")
        return _native.Config.cpu(cpu)
    if not isinstance(config, (str, os.PathLike, Mapping)) or cpu is not None:
        raise TypeError("`Cluster` takes one of a config's path, a config as a dict, and `cpu=N`")
    return _native.Config.parse(_as_text(config)) if isinstance(config, Mapping) else _native.Config.load(config)


def _shut_all_down() -> None:
    for cluster in list(_running):
        cluster._end(getattr(sys, "last_value", None))


def _show_all_output() -> None:
    for cluster in list(_running):
        cluster._cluster.show_output().next()


@functools.cache
def _join_the_interpreter() -> None:
    atexit.register(_shut_all_down)
    os.register_at_fork(after_in_child=_running.clear)
    # What the ranks print during a cell belongs under that cell.
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.events.register("post_execute", _show_all_output)


class Launch(WithOptions):
    """Runs a free function on the ranks of its role. Processes that start for it end with it."""

    def __init__(self, cluster: _native.Cluster) -> None:
        self._cluster = cluster

    def _send(self, code: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_native.Pending, Function]:
        if isinstance(code, type) or not callable(code):
            raise TypeError(f"`launch` takes a function, not {code!r}; for a class, use `spawn`")
        name = getattr(code, "__name__", type(code).__name__)
        function = Function(name, code, getattr(code, OPTIONS, DEFAULT_OPTIONS), takes_self=False)
        function.check(args, kwargs)
        role = function.role or DEFAULT_ROLE
        return self._cluster.launch(function.as_free_function(), role, args, kwargs, self._options), function

    @overload
    def __call__(self, function: Marked[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> list[R]: ...
    def __call__(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return finish(*self._send(function, args, kwargs), self._options)
        except Error as error:
            raise error.with_traceback(None)

    @overload
    def start(self, function: Marked[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]: ...  # type: ignore[overload-overlap]
    @overload
    def start(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Call[list[R]]: ...
    def start(self, function: Any, /, *args: Any, **kwargs: Any) -> Call[Any]:
        """Send the call now, and return without its result."""
        return started(*self._send(function, args, kwargs), self._options)


class Cluster:
    """The devices that a program has reserved, and the processes on them.

    It takes a config's path, a config as a dict, or `cpu=N` for one group of N ranks that serves every role.
    The end of a `with` block, `shutdown` or the interpreter's exit ends it.
    """

    def __init__(
        self, config: str | os.PathLike[str] | Mapping[str, Any] | None = None, *, cpu: int | None = None
    ) -> None:
        checked = _read(config, cpu)
        init()
        self._cluster: _native.Cluster = _native.Cluster.start(checked, start_printer()).next()
        _join_the_interpreter()
        _running.add(self)

    def spawn(self, cls: Callable[P, W], /, *args: P.args, **kwargs: P.kwargs) -> W:
        """Build one object of a marked class on each rank of its roles, and give their handle when all are built."""
        handle: W = self._spawn(None, cls, args, kwargs)
        return handle

    def spawn_in(self, role: str, cls: Callable[P, W], /, *args: P.args, **kwargs: P.kwargs) -> W:
        """The same in another role, for a worker with one role."""
        handle: W = self._spawn(role, cls, args, kwargs)
        return handle

    @property
    def launch(self) -> Launch:
        """`launch(function, …)` runs a free function once. It has `start` and `options`, as a handle's functions do."""
        return Launch(self._cluster)

    def add_group(self, name: str, /, **keys: Any) -> None:
        """Reserve one more device group, with a group's keys from the config. Its role is its name, unless it says."""
        self._cluster.add_groups(_as_text({"device_groups": {name: {"ranks": 1, "workers": [name], **keys}}})).next()

    def remove_group(self, name: str) -> None:
        """Drop a device group's objects, end its processes and give its devices back."""
        self._cluster.remove_group(name).next()

    def resize(self, group: str, ranks: int) -> None:
        """Change how many ranks a device group has, behind the same handles. After a failure it has its old size."""
        if operator.index(ranks) < 1:
            raise ValueError(f"`ranks` cannot be {ranks!r}; a group has 1 rank or more")
        self._cluster.resize(group, ranks).next()

    def publish(self, name: str, handle: object) -> None:
        """Offer a handle under a name, for as long as the job runs. Other programs get it from `rankwise.attach`."""
        if not (isinstance(name, str) and isinstance(handle, Handle)):
            raise TypeError(f"`publish` takes a name and what `spawn` returned, not {name!r} and {handle!r}")
        self._cluster.publish(name, handle.__rankwise_group__._group).next()

    def checkpoint(self, state: object) -> None:
        """Save `state` and every object that has a `@rankwise.snapshot` in the `checkpoint_dir`, all or nothing.

        With a `state` of `None`, what `resume` gives does not tell whether there was a checkpoint.
        """
        self._cluster.checkpoint(state).next()

    def resume(self) -> Any:
        """Put every such object back at the latest whole checkpoint, and give the driver's state from that.

        It serves at the start, after the spawns, and after a failure alike. If there is no checkpoint yet it gives
        `None`, and after a failure the objects are as `__init__` makes them.
        """
        return self._cluster.resume().next()

    def is_preempted(self) -> bool:
        """Whether any of the job's processes has got SIGTERM or SIGUSR1. It is always false without `preemption_grace`."""
        return self._cluster.is_preempted()

    async def preempted(self) -> None:
        """Return when `is_preempted` turns true."""
        await next_output(self._cluster.preempted())

    def shutdown(self) -> None:
        """Let the ranks finish their calls, with `is_cancelled` true, for up to `shutdown_grace` or until Ctrl-C."""
        try:
            self._cluster.shutdown().next()
        except KeyboardInterrupt:
            self._cluster.hurry()
            self._cluster.shutdown().next()
            raise
        finally:
            _running.discard(self)

    def _spawn(self, role: str | None, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (isinstance(cls, type) and hasattr(cls, ROLES)):
            raise TypeError(f"`spawn` takes a class that is marked `@rankwise.worker`, not {cls!r}")
        worker = Worker(cls)
        worker.constructor.check(args, kwargs)
        return new_handle(self._cluster.spawn(worker.as_object(), worker.roles, role, args, kwargs).next(), worker)

    def _end(self, exception: BaseException | None) -> None:
        # One that names a rank is among the job's failures already.
        if isinstance(exception, Exception) and not (isinstance(exception, Error) and exception.rank is not None):
            self._cluster.note_exception(f"the driver raised {text_of(exception)}")
        self.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, exception: BaseException | None, _traceback: object) -> None:
        # A forked child has none that runs.
        if self in _running:
            self._end(exception)
