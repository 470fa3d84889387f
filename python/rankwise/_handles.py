"""One spawn's objects: the handle with the user's functions, and the group with the framework's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from . import _native
from ._calls import Method
from ._errors import Error, ErrorKind

if TYPE_CHECKING:
    from ._declarations import Worker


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
        if not self._worker.state_functions:
            problem = f"`{self._worker.cls.__name__}` has no `@rankwise.snapshot` method"
            raise Error(f"{problem}; add one, and a `@rankwise.restore`", ErrorKind.CONFIG)
        self._group.snapshot().next()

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
