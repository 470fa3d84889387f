"""This process's place in a job on many machines."""

import functools
import os
import sys
import threading

from . import _native

_joining = threading.Lock()


def note_interpreter() -> None:
    """Tell the core how to start further processes."""
    _native.set_interpreter(os.path.dirname(os.path.abspath(__file__)), sys.executable, sys.argv)


@functools.cache
def _join() -> int | None:
    note_interpreter()
    return _native.serve_unless_node_0()


def init() -> None:
    """Under Slurm or `rankwise launch`, return only on node 0. The other nodes serve it, and exit with its status.

    The first `Cluster` does this by itself. Call it earlier to keep the code in between from running on every node.
    """
    with _joining:
        status = _join()
    if status is not None:
        raise SystemExit(status)
