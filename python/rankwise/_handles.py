"""One spawn's objects: the handle with the user's functions, and the group with the framework's."""

from __future__ import annotations

import copyreg
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _native
from ._calls import CallOptions, Method
from ._described import RustMethod, method_of
from ._errors import Error, ErrorKind

if TYPE_CHECKING:
    from ._declarations import Worker


def _run_hook(hook: Callable[[], object], runs: _native.Pending) -> None:
    import asyncio
    import traceback

    while run := runs.next():
        try:
            if run.begin() and asyncio.iscoroutine(result := hook()):
                asyncio.run(result)
            run.end(None)
        except BaseException as failure:  # noqa: BLE001
            run.end("".join(traceback.format_exception(failure)).rstrip())


class Group:
    """What can be done with any worker's objects. They live until `stop` or the cluster's shutdown.

    Outside the driver that has spawned them, only `world_size` works.
    """

    def __init__(self, group: _native.Group, worker: Worker | None) -> None:
        self._group = group
        # Absent for a handle that has travelled.
        self._worker = worker

    @property
    def world_size(self) -> int:
        """How many ranks the worker's first role has."""
        return self._group.world_size

    def stop(self) -> None:
        """Drop the objects, after the calls that are queued. If they are their device group's last, its processes end."""
        self._group.stop().next()

    def snapshot(self) -> None:
        """Take each rank's state, at one point in the order of calls. After a restart, each rank gets its own back."""
        self._check_has_state()
        self._group.snapshot().next()

    def restore(self) -> None:
        """Take the objects back to their last snapshot or checkpoint, in the same processes."""
        self._check_has_state()
        self._group.restore().next()

    def restart(self) -> None:
        """Replace the processes as after a loss, whatever `max_restarts` says, and return when the new ones serve."""
        self._group.restart().next()

    def on_restart(self, hook: Callable[[], object]) -> None:
        """Have `hook` run after each restart, and for added ranks, before any queued or retried call gets to them.

        It runs on a thread of its own, and the calls that it makes there go first. If it raises, the restart has failed.
        """
        if not callable(hook):
            raise TypeError(f"`on_restart` takes a function with no arguments, not {hook!r}")
        threading.Thread(target=_run_hook, args=(hook, self._group.hook_runs()), name="on_restart", daemon=True).start()

    def _check_has_state(self) -> None:
        if self._worker and not self._worker.state_functions:
            problem = f"`{self._worker.cls.__name__}` has no `@rankwise.snapshot` method"
            raise Error(f"{problem}; add one, and a `@rankwise.restore`", ErrorKind.CONFIG)

    def __repr__(self) -> str:
        return f"<group of {self._group.worker_name}>"


class Handle:
    """Each has a subclass of its own, with the worker's functions."""

    __slots__ = ()
    __rankwise_group__: Group

    def __getattr__(self, name: str) -> Method[..., Any]:
        # Libraries probe for such names, which must not make a handle ask its driver.
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        native, worker = self.__rankwise_group__._group, self.__rankwise_group__._worker
        functions = native.functions()
        for position, description in enumerate(functions):
            if description["attribute"] == name:
                method = method_of(native, position, description)
                setattr(type(self), name, method)
                return method
        if hasattr(Group, name):
            fix = f"write `rankwise.group(handle).{name}`"
        elif worker and hasattr(worker.cls, name):
            fix = "only methods that are marked `@rankwise.function` can be called"
        else:
            fix = f"its functions are {[description['attribute'] for description in functions]}"
        raise AttributeError(f"the handle of `{native.worker_name}` has no `{name}`; {fix}")

    def __dir__(self) -> set[str]:
        return {*super().__dir__(), *(one["attribute"] for one in self.__rankwise_group__._group.functions())}

    def __reduce__(self) -> tuple[Any, ...]:
        return handle_from, (self.__rankwise_group__._group.to_stub(),)

    def __repr__(self) -> str:
        return f"<handle of {self.__rankwise_group__._group.worker_name}>"


def _handle(group: Group, methods: dict[str, Method[..., Any]]) -> Any:
    members = {**methods, "__slots__": (), "__rankwise_group__": group}
    return type(f"{group._group.worker_name}Handle", (Handle,), members)()


def new_handle(native: _native.Group, worker: Worker) -> Any:
    methods: dict[str, Method[..., Any]] = {
        attribute: Method(native, position, function)
        for position, (attribute, function) in enumerate(worker.functions.items())
    }
    return _handle(Group(native, worker), methods)


def handle_from(stub: bytes) -> Any:
    """One that has travelled. It asks the driver for each function when that is first used."""
    return _handle(Group(_native.Group.from_stub(stub), None), {})


def _method_from(stub: bytes, position: int, options: CallOptions | None) -> Method[..., Any]:
    native = _native.Group.from_stub(stub)
    method = method_of(native, position, native.functions()[position])
    method._options = options
    return method


def _reduce_method(method: Method[..., Any]) -> tuple[Any, ...]:
    return _method_from, (method._group.to_stub(), method._position, method._options)


copyreg.pickle(Method, _reduce_method)
copyreg.pickle(RustMethod, _reduce_method)


def attach(name: str) -> Any:
    """The handle that a running job has published under `name`.

    The job is one of the same user's on this machine, or one on the cluster at `RANKWISE_HEAD`. This program needs
    neither a cluster nor the worker's class.
    """
    if not isinstance(name, str):
        raise TypeError(f"`attach` takes the name that was given to `Cluster.publish`, not {name!r}")
    return _handle(Group(_native.Group.attach(name).next(), None), {})


def group(handle: object) -> Group:
    """The framework's functions for what `Cluster.spawn` returned."""
    if not isinstance(handle, Handle):
        raise TypeError(f"`rankwise.group` takes what `Cluster.spawn` returned, not {handle!r}")
    return handle.__rankwise_group__
