"""Everything that the extension calls."""

from pickle import dumps, loads
from types import CoroutineType

from ._batches import BatchError, cut, is_batch, item_count, join
from ._exceptions import error_from, failure_from
from ._instance import Instance, end_forked_child
from ._pickling import dump_with_buffers
from ._reductions import add_up, average

__all__ = [
    "BatchError",
    "CoroutineType",
    "Instance",
    "add_up",
    "average",
    "cut",
    "dump_with_buffers",
    "dumps",
    "end_forked_child",
    "error_from",
    "failure_from",
    "is_batch",
    "item_count",
    "join",
    "loads",
]
