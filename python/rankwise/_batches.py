"""Which values are batches, and how each type is measured, cut and joined. The core says where to cut."""

import builtins
import contextlib
import copy
import itertools
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from ._arrays import is_array, is_table, is_tensor, is_tensordict
from ._pickling import dump

T = TypeVar("T")


class BatchError(ValueError):
    """Its text needs no name of a type before it."""


class Kind(NamedTuple):
    length: Callable[[Any], int]
    cut: Callable[[Any, list[int]], Sequence[Any]]
    join: Callable[[list[Any]], Any]


_registered: dict[type, Kind] = {}
# What the driver has registered. It is read on first need, since that may import a large library.
_unread: list[bytes] = []


def register_split(
    type: type[T],
    length: Callable[[T], int],
    cut: Callable[[T, list[int]], Sequence[T]],
    join: Callable[[list[T]], T],
) -> None:
    """Make a type, and its subclasses, a batch that `dispatch="slice"` cuts and `collect="flatten"` joins.

    `cut(batch, sizes)` gives one contiguous part for each of `sizes`, and `join(parts)` gives the batch back.
    Workers that are spawned afterwards know of it too.
    """
    if not all(map(callable, (length, cut, join))) or not isinstance(type, builtins.type):
        raise TypeError("`register_split` takes a class and three functions")
    _registered[type] = Kind(length, cut, join)


def dump_registered() -> list[bytes]:
    return [dump(entry) for entry in _registered.items() if not entry[0].__module__.startswith("rankwise.")]


def learn_registered(dumped: list[bytes]) -> None:
    _unread[:] = dumped


def _registered_kind(value: object) -> Kind | None:
    while _unread:
        # A type that cannot be imported here has no values here.
        with contextlib.suppress(ImportError):
            _registered.setdefault(*pickle.loads(_unread.pop()))
    return next((_registered[base] for base in type(value).__mro__ if base in _registered), None)


def _slices(batch: Any, sizes: list[int]) -> list[Any]:
    return [batch[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _join_arrays(parts: list[Any]) -> Any:
    numpy = sys.modules["numpy"]
    # The plain function would drop a mask.
    return (numpy.ma if hasattr(parts[0], "mask") else numpy).concatenate(parts)


def _join_tables(parts: list[Any]) -> Any:
    pyarrow = sys.modules["pyarrow"]
    return (pyarrow.concat_tables if isinstance(parts[0], pyarrow.Table) else pyarrow.concat_batches)(parts)


def _columns(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, dict):
        return batch
    names = (field.name for field in sys.modules["dataclasses"].fields(batch))
    return {name: getattr(batch, name) for name in names if hasattr(batch, name)}


def _with_columns(pattern: Any, columns: dict[Any, Any]) -> Any:
    batch = copy.copy(pattern)
    for name, column in columns.items():
        if isinstance(batch, dict):
            batch[name] = column
        else:
            # A frozen dataclass allows this too, and no `__post_init__` runs twice.
            object.__setattr__(batch, name, column)
    return batch


@contextlib.contextmanager
def _naming(column: object) -> Iterator[None]:
    try:
        yield
    except BatchError as problem:
        raise BatchError(f"`{column}`: {problem}") from None


def _common_length(batch: Any) -> int:
    (first, count), *others = ((name, item_count(column) or 0) for name, column in _columns(batch).items())
    for name, length in others:
        if length != count:
            raise BatchError(f"its `{first}` has {count} items, but its `{name}` has {length}")
    return count


def _cut_columns(batch: Any, sizes: list[int]) -> list[Any]:
    columns = {name: cut(column, sizes) for name, column in _columns(batch).items()}
    return [
        _with_columns(batch, dict(zip(columns, parts, strict=True))) for parts in zip(*columns.values(), strict=True)
    ]


def _join_columns(parts: list[Any]) -> Any:
    first, *others = all_columns = [_columns(part) for part in parts]
    for other in others:
        if other.keys() != first.keys():
            raise BatchError(f"one part has the keys {list(first)}, and another {list(other)}")
    joined = {}
    for name in first:
        with _naming(name):
            joined[name] = join([columns[name] for columns in all_columns])
    return _with_columns(parts[0], joined)


# This list can never grow: an argument that goes whole today would be cut tomorrow.
_LIST = Kind(len, _slices, lambda parts: list(itertools.chain.from_iterable(parts)))
_ARRAY = Kind(len, _slices, _join_arrays)
_TENSOR = Kind(len, _slices, lambda parts: sys.modules["torch"].cat(parts))
_TENSORDICT = Kind(len, _slices, lambda parts: sys.modules["torch"].cat(parts))
_TABLE = Kind(len, _slices, _join_tables)
_COLUMNS = Kind(_common_length, _cut_columns, _join_columns)


def _has_columns(value: object) -> bool:
    return isinstance(value, dict) or hasattr(type(value), "__dataclass_fields__")


def _kind_of(value: Any) -> Kind | None:
    if kind := _registered_kind(value):
        return kind
    if isinstance(value, list):
        return _LIST
    for is_of_kind, kind in (is_array, _ARRAY), (is_tensor, _TENSOR), (is_tensordict, _TENSORDICT):
        if is_of_kind(value):
            return kind if value.ndim else None
    if is_table(value):
        return _TABLE
    if _has_columns(value) and (columns := _columns(value)) and all(map(is_batch, columns.values())):
        return _COLUMNS
    return None


def is_batch(value: object) -> bool:
    return _kind_of(value) is not None


def item_count(value: object) -> int | None:
    """`None` for what is no batch. A returned tuple has as many as its longest field."""
    if kind := _kind_of(value):
        return kind.length(value)
    return max((item_count(field) or 0 for field in value), default=0) if isinstance(value, tuple) else None


def _no_batch(value: Any) -> BatchError:
    if _has_columns(value):
        for name, column in _columns(value).items():
            if not is_batch(column):
                return BatchError(f"`{name}`: {_no_batch(column)}")
    return BatchError(
        f"a value of type `{type(value).__name__}` is no batch; "
        "use a list, an array or a tensor, or add the type with `rankwise.register_split`"
    )


def check_shard(state: object) -> None:
    if not is_batch(state):
        raise BatchError(f"a sharded state must be a batch that can be cut: {_no_batch(state)}")


def cut(batch: object, sizes: list[int]) -> list[Any]:
    if kind := _kind_of(batch):
        return list(kind.cut(batch, sizes))
    raise _no_batch(batch)


def tuple_like(pattern: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    """A named tuple keeps its type."""
    made: tuple[Any, ...] = getattr(pattern, "_make", tuple)(fields)
    return made


def why_whole(value: object) -> str | None:
    """For a dict or a dataclass that looks like a batch, and is none."""
    return str(_no_batch(value)) if _has_columns(value) and any(map(is_batch, _columns(value).values())) else None


def _is_empty(part: Any) -> bool:
    return _kind_of(part) in (_LIST, _ARRAY, _TENSOR, _TENSORDICT, _TABLE) and len(part) == 0


def join(parts: list[Any]) -> Any:
    # An empty part often has no dtype or shape to speak of, and must not change the others'.
    if not any(part is None for part in parts):
        parts = [part for part in parts if not _is_empty(part)] or parts[:1]
    first, kind = parts[0], _kind_of(parts[0])
    if all(part is None for part in parts):
        return None
    if any(part is None for part in parts):
        raise BatchError("some parts are `None` and others are not; return an empty batch instead")
    if kind is None and all(isinstance(part, tuple) and len(part) == len(first) for part in parts):
        return tuple_like(first, [join(list(field)) for field in zip(*parts, strict=True)])
    for part in parts:
        own_kind = _kind_of(part)
        if own_kind is None:
            raise _no_batch(part)
        if own_kind is not kind:
            raise BatchError(f"one part is of type `{type(first).__name__}`, and another `{type(part).__name__}`")
    return kind.join(parts) if kind and len(parts) > 1 else first
