"""What user code knows about the rank that it runs on."""

import contextvars
import os
from typing import Any, SupportsFloat

from . import _native
from ._arrays import is_tensor
from ._comm import Comm

# Of the call that this thread or task is in.
of_call: contextvars.ContextVar[_native.Context | None] = contextvars.ContextVar("rankwise_context", default=None)
# Of this process's objects, oldest first. The newest serves the threads that are in no call.
of_objects: list[_native.Context] = []

is_in_worker = False

# The agent has set every kind's mask, and the user's code has not run yet.
_ACCELERATOR = "npu" if os.environ.get("ASCEND_RT_VISIBLE_DEVICES") else "cuda"


class Context:
    """A rank's place in its group. Each call has its own, and that of `__init__` lives as long as the object."""

    __slots__ = ("_context",)

    def __init__(self, context: _native.Context) -> None:
        self._context = context

    @property
    def rank(self) -> int:
        """This rank's number in its device group, from 0."""
        return self._context.rank()

    @property
    def world_size(self) -> int:
        """How many ranks the device group has."""
        return self._context.world_size()

    @property
    def local_rank(self) -> int:
        """This rank's position among the group's ranks on its node, whatever `LOCAL_RANK` says."""
        return self._context.local_rank()

    @property
    def node_rank(self) -> int:
        """This node's position among the group's nodes."""
        return self._context.node_rank()

    @property
    def device_index(self) -> int | None:
        """The ordinal under which this process sees the rank's first device. `None` on a CPU rank."""
        return self._context.device_index()

    @property
    def device(self) -> str:
        """That device as PyTorch names it: `"cpu"`, `"cuda:0"` or `"npu:0"`."""
        return "cpu" if self.device_index is None else f"{_ACCELERATOR}:{self.device_index}"

    @property
    def seed(self) -> int:
        """The config's `seed`, which is equal on all ranks."""
        return self._context.seed()

    @property
    def rank_seed(self) -> int:
        """A seed of 64 bits that differs from rank to rank, and is the same in every run with this `seed`."""
        return self._context.rank_seed()

    @property
    def restart_count(self) -> int:
        """How many restarts the group had had when this process started."""
        return self._context.restart_count()

    @property
    def driver_args(self) -> list[str]:
        """The driver's `sys.argv`."""
        return self._context.driver_args()

    @property
    def is_cancelled(self) -> bool:
        """Whether the work should end early: the call was cancelled, timed out or failed elsewhere, or all is stopping."""
        return self._context.is_cancelled()

    @property
    def comm(self) -> Comm:
        """Collectives among the group's ranks. They pair only with this same context's on the others."""
        return Comm(self._context.comm())

    def coordinate(self, axis: str) -> int | None:
        """This rank's position along an axis of the group's `mesh`, if it has that axis."""
        return self._context.coordinate(axis)

    def axis_size(self, axis: str) -> int | None:
        """How many ranks lie along an axis of the group's `mesh`, if it has that axis."""
        return self._context.axis_size(axis)

    def has_role(self, role: str) -> bool:
        """Whether this object plays `role` in this device group."""
        return self._context.has_role(role)

    def metric(self, name: str, value: SupportsFloat) -> None:
        """Record a number for `rankwise status`, the dashboard, `/metrics` and the timeline.

        A tensor of one element will do, but reading one from a GPU waits for that GPU.
        """
        number: Any = value
        self._context.metric(name, number.detach() if is_tensor(number) else number)

    def __repr__(self) -> str:
        return f"Context(rank={self.rank}, world_size={self.world_size}, device={self.device!r})"


def context() -> Context:
    """The context of the running call. Outside a worker it is a world of one CPU rank that plays every role."""
    return Context(of_call.get() or next(reversed(of_objects), None) or _native.Context.solo())
