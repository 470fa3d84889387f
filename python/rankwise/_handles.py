"""One spawn's objects: the handle with the user's functions, and the group with the framework's."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from . import _native
from ._calls import Method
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
    """What can be done with any worker's objects. They live until `stop` or the cluster's shutdown."""

    def __init__(self, group: _native.Group, worker: Worker) -> None:
        self._group = group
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
        if not self._worker.state_functions:
            problem = f"`{self._worker.cls.__name__}` has no `@rankwise.snapshot` method"
            raise Error(f"{problem}; add one, and a `@rankwise.restore`", ErrorKind.CONFIG)

    def __repr__(self) -> str:
        return f"<group of {self._worker.cls.__name__}>"


class Handle:
    """Each spawn has a subclass of its own, with the worker's functions."""

    __slots__ = ()
    __rankwise_group__: Group

    def __getattr__(self, name: str) -> NoReturn:
        worker = self.__rankwise_group__._worker
        if hasattr(Group, name):
            fix = f"write `rankwise.group(handle).{name}`"
        elif hasattr(worker.cls, name):
            fix = "only methods that are marked `@rankwise.function` can be called"
        else:
            fix = f"its functions are {list(worker.functions)}"
        raise AttributeError(f"the handle of `{worker.cls.__name__}` has no `{name}`; {fix}")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a handle works only in the driver that spawned it, and cannot be pickled")

    def __repr__(self) -> str:
        return f"<handle of {self.__rankwise_group__._worker.cls.__name__}>"


def new_handle(native: _native.Group, worker: Worker) -> Any:
    methods: dict[str, Method[..., Any]] = {
        attribute: Method(native, position, function)
        for position, (attribute, function) in enumerate(worker.functions.items())
    }
    members = {**methods, "__slots__": (), "__rankwise_group__": Group(native, worker)}
    return type(f"{worker.cls.__name__}Handle", (Handle,), members)()


def group(handle: object) -> Group:
    """The framework's functions for what `Cluster.spawn` returned."""
    if not isinstance(handle, Handle):
        raise TypeError(f"`rankwise.group` takes what `Cluster.spawn` returned, not {handle!r}")
    return handle.__rankwise_group__
