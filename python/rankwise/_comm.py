"""Collectives on numpy arrays and CPU tensors."""

import functools
import pickle
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

from . import _arrays, _driver, _native
from ._pickling import dump

Array = TypeVar("Array")
T = TypeVar("T")
Op = Literal["sum", "product", "min", "max", "mean"]
Data = tuple[Any, str]


@functools.cache
def _name_of(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _contiguous(array: Any) -> Any:
    """`array` itself, or else a copy."""
    if _arrays.is_array(array) and not array.dtype.hasobject:
        return array if array.flags.c_contiguous and array.flags.aligned else array.copy()
    if not _arrays.is_tensor(array):
        raise TypeError(
            f"a collective takes a numpy array of numbers or a CPU tensor, not a `{type(array).__name__}`; "
            "for other values there are `broadcast_value` and `all_gather_values`"
        )
    if array.device.type != "cpu":
        raise TypeError(f"the tensor is on {array.device}; move it to the CPU, or use `torch.distributed`")
    return array.resolve_conj().resolve_neg().contiguous()


def _data(contiguous: Any) -> Data:
    bytes_of = _arrays.bytes_of_array if _arrays.is_array(contiguous) else _arrays.bytes_of_tensor
    return bytes_of(contiguous), _name_of(contiguous.dtype)


def _in_place(array: Any, collective: Callable[[Data], None]) -> None:
    contiguous = _contiguous(array)
    collective(_data(contiguous))
    if contiguous is not array:
        (array if _arrays.is_array(array) else array.detach())[...] = contiguous


class Comm:
    """Blocking collectives on host memory, among the ranks of a group.

    Every rank must make the same collectives in the same order. If one does not, or dies, the others get an `Error`
    that names it. Results are bit-identical on all ranks and from run to run. The ranks compare their dtypes and
    numbers of elements, and not their shapes.
    """

    def __init__(self, comm: _native.Comm, *, may_have_rust_ranks: bool = False) -> None:
        self._comm = comm
        self._may_have_rust_ranks = may_have_rust_ranks

    @property
    def rank(self) -> int:
        """This rank's number in this communicator."""
        return self._comm.rank()

    @property
    def size(self) -> int:
        """How many ranks it has."""
        return self._comm.size()

    def axis(self, name: str) -> "Comm":
        """The ranks of this group that differ from this one only along one axis of its `mesh`."""
        return Comm(self._comm.axis(name))

    def across(self, first: str, second: str) -> "Comm":
        """The ranks of the role `first`, then those of `second`. The other group must ask for the same in a call."""
        return Comm(self._comm.across(first, second), may_have_rust_ranks=_driver.is_rust)

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self._comm.barrier()

    def all_reduce(self, array: object, op: Op = "sum") -> None:
        """Replace the contents of `array` on every rank with the ranks' values combined."""
        _in_place(array, lambda data: self._comm.all_reduce(data, op))

    def broadcast(self, array: object, root: int = 0) -> None:
        """Replace the contents of `array` on every rank with those of `root`."""
        given: Any = array
        if self.rank == root and _arrays.is_array(given) and not given.flags.writeable:
            given = given.copy()
        _in_place(given, lambda data: self._comm.broadcast(data, root))

    def all_gather(self, array: Array) -> Array:
        """Every rank's `array`, joined along the first axis."""
        return self._made_from(array, self._comm.all_gather, lambda rows: rows * self.size)

    def reduce_scatter(self, array: Array, op: Op = "sum") -> Array:
        """This rank's part, along the first axis, of what `all_reduce` would give."""
        return self._made_from(array, lambda data: self._comm.reduce_scatter(data, op), self._share_of)

    def all_to_all(self, array: Array) -> Array:
        """Send each rank its part along the first axis, and give the parts received, joined in rank order."""
        return self._made_from(array, self._comm.all_to_all, lambda rows: self._share_of(rows) * self.size)

    def send(self, array: object, to: int) -> None:
        """Send `array` to one rank, which keeps it until its `recv`."""
        self._comm.send(_data(_contiguous(array)), to)

    def recv(self, array: object, source: int) -> None:
        """Fill `array` with what that rank sent next, which must be as large."""
        _in_place(array, lambda data: self._comm.recv(data, source))

    def broadcast_value(self, value: T, root: int = 0) -> T:
        """The `value` of `root`, which may be anything that can be pickled."""
        is_root = self.rank == root
        if self._may_have_rust_ranks:
            received = self._comm.broadcast_msgpack(value if is_root else None, root)
            return value if is_root else cast(T, received)
        pickled = self._comm.broadcast_bytes(dump(value) if is_root else b"", root)
        return value if is_root else pickle.loads(pickled)

    def all_gather_values(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order."""
        if self._may_have_rust_ranks:
            return self._comm.all_gather_msgpack(value)
        return [pickle.loads(pickled) for pickled in self._comm.all_gather_bytes(dump(value))]

    def _share_of(self, rows: int) -> int:
        if rows % self.size:
            raise ValueError(f"{rows} rows do not divide among {self.size} ranks; pad the first axis")
        return rows // self.size

    def _made_from(self, array: Array, collective: Callable[[Data], object], rows_of: Callable[[int], int]) -> Array:
        given = _contiguous(array)
        rows, *rest = given.shape or (1,)
        shape = (rows_of(rows), *rest)
        build = _arrays.array_from if _arrays.is_array(given) else _arrays.tensor_from
        made: Array = build(collective(_data(given)), given.dtype, shape)
        return made

    def __repr__(self) -> str:
        return f"Comm(rank={self.rank}, size={self.size})"
