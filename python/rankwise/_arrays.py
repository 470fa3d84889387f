"""Arrays, tensors and tables as bytes, and back. None of their libraries is imported before the user's code has.

Checkpoints name the functions that rebuild them, so those keep their names and their parameters.
"""

import functools
import importlib
import sys
from pickle import PickleBuffer
from typing import Any

from . import _native

Reduction = tuple[Any, ...]


@functools.cache
def _library(name: str) -> Any:
    return importlib.import_module(name)


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether `value` is of a library's class. It cannot be, if the library has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return is_instance(value, "numpy", "ndarray")


def is_plain_array(value: Any) -> bool:
    """Whether its dtype, its shape and its own buffer say all about it."""
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    dtype = value.dtype
    return bool(
        dtype.isbuiltin == 1 and dtype.kind in "biufc" and value.ndim and value.size and value.flags.c_contiguous
    )


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_tensordict(value: object) -> bool:
    return is_instance(value, "tensordict", "TensorDictBase")


def is_table(value: object) -> bool:
    return is_instance(value, "pyarrow", "Table") or is_instance(value, "pyarrow", "RecordBatch")


def bytes_of_array(array: Any) -> Any:
    """A view of a contiguous array."""
    return array.reshape(-1).view("uint8")


def bytes_of_tensor(tensor: Any) -> _native.Memory:
    """A view of a contiguous CPU tensor."""
    return _native.Memory(tensor.data_ptr(), tensor.numel() * tensor.element_size(), tensor)


def _writable(buffer: Any) -> Any:
    """Pickle hands on what was read-only as read-only, although these bytes are the receiver's own."""
    if isinstance(buffer, memoryview):
        return buffer.obj
    return bytearray(buffer) if isinstance(buffer, bytes) else buffer


def array_from(buffer: Any, dtype: Any, shape: tuple[int, ...], order: str = "C") -> Any:
    return _library("numpy").ndarray(shape, dtype, _writable(buffer), order=order)


class AnyArray:
    """Has the pickle of every plain array of this dtype and shape, whose bytes go beside it."""

    def __init__(self, dtype: Any, shape: tuple[int, ...]) -> None:
        self._fields = PickleBuffer(bytearray()), dtype.str, shape

    def __reduce__(self) -> Reduction:
        return array_from, self._fields


def torch_dtype(name: str) -> Any:
    return getattr(_library("torch"), name)


def tensor_from(buffer: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    torch = _library("torch")
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype).view(shape).detach()


def _tensor_arrived(
    buffer: Any, dtype: str, shape: tuple[int, ...], axes: tuple[int, ...], requires_grad: bool, is_parameter: bool
) -> Any:
    tensor = tensor_from(buffer, torch_dtype(dtype), shape)
    if axes:
        tensor = tensor.permute([axes.index(axis) for axis in range(len(axes))]).detach()
    if is_parameter:
        return sys.modules["torch"].nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _table_arrived(buffer: Any, is_one_batch: bool) -> Any:
    pyarrow = _library("pyarrow")
    reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(buffer))
    return reader.read_next_batch() if is_one_batch else reader.read_all()


def _same(value: Any) -> Any:
    return value


def _reduce_array(array: Any) -> Reduction | None:
    if type(array) is not sys.modules["numpy"].ndarray or array.dtype.hasobject or array.nbytes == 0:
        return None
    order = "F" if array.flags.fnc else "C"
    # A buffer of other items than bytes cannot have every dtype.
    flat = array.ravel(order).view("uint8")
    dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
    return array_from, (PickleBuffer(flat), dtype, array.shape, order)


def _reduce_tensor(tensor: Any) -> Reduction | None:
    torch = sys.modules["torch"]
    is_parameter = type(tensor) is torch.nn.Parameter
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    if not (is_dense and (is_parameter or type(tensor) is torch.Tensor)):
        return None
    # Its axes go in the order in which they lie in memory, which keeps a format like `channels_last`.
    axes = () if tensor.is_contiguous() else tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    dense = (tensor.permute(axes) if axes else tensor).detach().cpu().resolve_conj().resolve_neg().contiguous()
    buffer = PickleBuffer(bytes_of_tensor(dense)) if dense.numel() else None
    dtype = str(tensor.dtype).removeprefix("torch.")
    fields = buffer, dtype, tuple(dense.shape), axes, tensor.requires_grad, is_parameter
    return _tensor_arrived, fields, vars(tensor) or None, None, None, _set_attributes


def _reduce_table(table: Any) -> Reduction:
    # Arrow's own pickle of a slice has the whole table's buffers.
    pyarrow = sys.modules["pyarrow"]
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return _table_arrived, (PickleBuffer(sink.getvalue()), isinstance(table, pyarrow.RecordBatch))


def reduce(value: Any) -> Reduction | None:
    """How to pickle `value` so that only what it shows travels, and beside the pickle. `None` leaves it to its type."""
    if is_array(value):
        return _reduce_array(value)
    if is_tensor(value):
        return _reduce_tensor(value)
    if is_tensordict(value) and value.device is not None and value.device.type not in ("cpu", "meta"):
        return _same, (value.cpu(),)
    if is_table(value):
        return _reduce_table(value)
    return None


# The ids of the functions that the reductions of arrays and tensors name.
REBUILDERS = frozenset(map(id, (array_from, _tensor_arrived, _set_attributes)))
