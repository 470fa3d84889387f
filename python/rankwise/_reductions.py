"""`collect="sum"` and `collect="mean"`, for each type that they take. The core says how much each rank weighs."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from ._arrays import is_array, is_instance, is_tensor
from ._batches import BatchError, tuple_like


def _is_numpy(value: object) -> bool:
    return is_array(value) or is_instance(value, "numpy", "generic")


def _describe(value: Any) -> str:
    """Equal for values that can be combined element by element."""
    if isinstance(value, (list, tuple)):
        return f"{len(value)} values"
    if isinstance(value, dict):
        return "a dict"
    if (_is_numpy(value) or is_tensor(value)) and value.ndim:
        return f"the shape {tuple(value.shape)}"
    if value is None or isinstance(value, (str, bytes)):
        raise BatchError(f"a rank returned a value of type `{type(value).__name__}`; return numbers or arrays")
    return "one value"


def _combine(values: list[Any], weights: list[float], of_leaves: Callable[[list[Any], list[float]], Any]) -> Any:
    first = values[0]
    for value in values:
        if _describe(value) != _describe(first):
            raise BatchError(f"one rank returned {_describe(first)} and another {_describe(value)}")
    if isinstance(first, dict):
        # A key counts only on the ranks that have it.
        columns: dict[Any, tuple[list[Any], list[float]]] = {}
        for value, weight in zip(values, weights, strict=True):
            for key, field in value.items():
                present, their_weights = columns.setdefault(key, ([], []))
                present.append(field)
                their_weights.append(weight)
        combined = {}
        for key, column in columns.items():
            try:
                combined[key] = _combine(*column, of_leaves)
            except BatchError as problem:
                raise BatchError(f"under the key {key!r}, {problem}") from None
        return combined
    if isinstance(first, (list, tuple)):
        fields = [_combine(list(field), weights, of_leaves) for field in zip(*values, strict=True)]
        return tuple_like(first, fields) if isinstance(first, tuple) else fields
    return of_leaves(values, weights)


def _is_whole(value: Any) -> bool:
    """Whether it is an array of integers or booleans."""
    if is_tensor(value):
        return not (value.is_floating_point() or value.is_complex())
    return _is_numpy(value) and value.dtype.kind in "biu"


def _widened(value: Any) -> Any:
    if is_tensor(value):
        return value if value.is_complex() else value.double()
    return value.astype(sys.modules["numpy"].result_type(value, "float64")) if _is_numpy(value) else value


def _add(values: list[Any]) -> Any:
    if not all(map(_is_whole, values)):
        return functools.reduce(operator.add, values)
    # Booleans are counted. Integers would wrap around in silence.
    total = functools.reduce(operator.add, [value * 1 for value in values])
    unwrapped = sum(map(_widened, values))
    if (abs(_widened(total) - unwrapped) > 1 + 1e-9 * sum(abs(_widened(value)) for value in values)).any():
        raise BatchError(f"the sum overflows `{total.dtype}`; return a wider type")
    return total


def add_up(values: list[Any]) -> Any:
    return _combine(values, [1.0] * len(values), lambda leaves, _: _add(leaves))


def _weigh(leaves: list[Any], weights: list[float]) -> Any:
    first = leaves[0]
    terms = [_widened(leaf) * weight for leaf, weight in zip(leaves, weights, strict=True)]
    mean = functools.reduce(operator.add, terms) / sum(weights)
    if _is_whole(first):
        return mean
    if is_tensor(first):
        return mean.to(first.dtype)
    return mean.astype(first.dtype) if _is_numpy(first) else mean


def average(values: list[Any], weights: list[float]) -> Any:
    return _combine(values, weights, _weigh)
