"""Everything that the extension calls."""

from pickle import dumps, loads
from types import CoroutineType

from ._batches import BatchError, check_shard, cut, is_batch, item_count, join, why_whole
from ._context import of_call
from ._exceptions import error_from, failure_from
from ._handles import handle_from
from ._instance import Instance, as_generator, end_forked_child
from ._msgpack import array_from_parts, array_parts, as_builtin
from ._pickling import dump_with_buffers
from ._reductions import add_up, average
from ._remote import remote_from

__all__ = [
    "BatchError",
    "CoroutineType",
    "Instance",
    "add_up",
    "array_from_parts",
    "array_parts",
    "as_builtin",
    "as_generator",
    "average",
    "check_shard",
    "cut",
    "dump_with_buffers",
    "dumps",
    "end_forked_child",
    "error_from",
    "failure_from",
    "get_context",
    "handle_from",
    "is_batch",
    "item_count",
    "join",
    "loads",
    "remote_from",
    "set_context",
    "why_whole",
]

get_context = of_call.get
set_context = of_call.set
