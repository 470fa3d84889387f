"""Runs Python classes as groups of worker processes on CPUs, GPUs and NPUs, on one Linux machine or many.

The driver calls a method once. Rankwise splits the arguments, runs it on every rank and joins the results::

    @rankwise.worker()
    class Scaler:
        @rankwise.function(dispatch="slice", collect="flatten")
        def scale(self, numbers: list[int]) -> list[int]:
            return [10 * number for number in numbers]

    with rankwise.Cluster(cpu=2) as cluster:
        assert cluster.spawn(Scaler).scale([1, 2, 3]) == [10, 20, 30]
"""

from typing import TYPE_CHECKING

from . import _hooks, _native, testing
from ._batches import register_split
from ._calls import Call, Stream
from ._comm import Comm
from ._context import Context, context
from ._decorators import function, restore, snapshot, worker
from ._errors import Error, ErrorKind
from ._handles import Group, attach, group
from ._node import init
from ._remote import Remote

if TYPE_CHECKING:
    from ._cluster import Cluster
else:

    def __getattr__(name: str) -> object:
        # Only a driver needs it, and what it imports would slow every worker's start.
        if name != "Cluster":
            raise AttributeError(f"module 'rankwise' has no attribute '{name}'")
        from ._cluster import Cluster

        return Cluster

    def __dir__() -> list[str]:
        return [*globals(), "Cluster"]


__all__ = [
    "Call",
    "Cluster",
    "Comm",
    "Context",
    "Error",
    "ErrorKind",
    "Group",
    "Remote",
    "Stream",
    "attach",
    "context",
    "function",
    "group",
    "init",
    "register_split",
    "restore",
    "snapshot",
    "testing",
    "worker",
]

__version__: str = _native.VERSION

_native.install(_hooks)
