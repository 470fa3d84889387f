"""Faults for your own tests. They work on any node, and mean the ranks of the worker's first role."""

from ._handles import group as _group

__all__ = ["freeze", "kill", "thaw"]


def kill(handle: object, rank: int) -> None:
    """Send SIGKILL to a rank. It returns once the signal is sent, which may be before the driver knows of the loss."""
    _group(handle)._group.kill(rank).next()


def freeze(handle: object, rank: int) -> None:
    """Stop a rank with SIGSTOP. Unless it is thawed, it counts as lost within `liveness_timeout`."""
    _group(handle)._group.freeze(rank).next()


def thaw(handle: object, rank: int) -> None:
    """Let a frozen rank go on."""
    _group(handle)._group.thaw(rank).next()
