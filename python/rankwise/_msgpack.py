"""What the extension needs to write values for Rust, and to read Rust's."""

import enum
import os
import sys
from collections.abc import AsyncGenerator, Generator, Mapping
from typing import Any

from . import _arrays, _native
from ._handles import Handle, group
from ._remote import Remote

_NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")


def array_parts(value: Any) -> tuple[Any, str, tuple[int, ...]] | None:
    """The bytes in row-major order, the dtype and the shape, if it is an array or a tensor of numbers."""
    if _arrays.is_array(value) and value.ndim and value.dtype.kind in "iuf" and not hasattr(value, "mask"):
        dense = sys.modules["numpy"].ascontiguousarray(value, value.dtype.newbyteorder("="))
        return _arrays.bytes_of_array(dense), dense.dtype.name, dense.shape
    if _arrays.is_tensor(value) and value.ndim:
        dense = value.detach().cpu().to_dense().resolve_neg().contiguous()
        return _arrays.bytes_of_tensor(dense), str(dense.dtype).removeprefix("torch."), tuple(dense.shape)
    return None


def array_from_parts(memory: _native.Memory, dtype: str, shape: list[int]) -> Any:
    if dtype not in _NOT_IN_NUMPY:
        return _arrays.array_from(memory, dtype, tuple(shape))
    return _arrays.tensor_from(memory, _arrays.torch_dtype(dtype), tuple(shape))


def as_builtin(value: Any) -> object:
    """For a value of a type that MessagePack lacks."""
    if isinstance(value, Remote):
        return value._reference.to_reference()
    if isinstance(value, Handle):
        return group(value)._group.to_stub()
    if _arrays.is_array(value) or _arrays.is_tensor(value) or _arrays.is_instance(value, "numpy", "generic"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value.items())
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in sys.modules["dataclasses"].fields(value)}
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (set, frozenset, range)):
        return list(value)
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, (Generator, AsyncGenerator)):
        raise TypeError("it is a generator; make it a list, or declare the function to return `impl Stream`")
    raise TypeError(
        f"Rust cannot read a `{type(value).__name__}`; use numbers, text, lists, dicts, dataclasses, arrays or tensors"
    )
