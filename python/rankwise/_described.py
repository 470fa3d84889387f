"""A function as the job describes it, for a caller that lacks the worker's class."""

import pickle
from typing import Any

from . import _native
from ._calls import Method
from ._errors import Error, ErrorKind


def _modes(description: "_native.Description") -> tuple[object, object]:
    """`dispatch` and `collect`, each as a word or as the user's own function."""
    words = description["dispatch"], description["collect"]
    if "custom" not in words:
        return words
    problem = f"`{description['name']}` has a `dispatch` or a `collect` of its own, which cannot run here"
    if description["pickled_options"] is None:
        fix = "it is Rust, or cannot be pickled; call it from the driver"
        raise Error(f"{problem}: {fix}", ErrorKind.CONFIG)
    try:
        own = pickle.loads(description["pickled_options"])
    except Exception as cause:
        raise Error(f"{problem}: {type(cause).__name__}: {cause}", ErrorKind.CONFIG) from cause
    return own[0] if words[0] == "custom" else words[0], own[1] if words[1] == "custom" else words[1]


class DescribedFunction:
    def __init__(self, description: "_native.Description") -> None:
        self.name = description["name"]
        self.doc: str | None = None
        self.native = _native.Function.described(
            _modes(description),
            description["parameters"],
            description["whole"],
            description["is_stream"],
            description["is_rust"],
        )
        self.fitting_shapes: set[object] = set()

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The ranks do, which have the code."""


class RustMethod(Method[..., Any]):
    """Rust takes all of its arguments, by position."""

    def __init__(self, group: _native.Group, position: int, description: "_native.Description") -> None:
        super().__init__(group, position, DescribedFunction(description))
        self._parameters = description["parameters"]

    def _send(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _native.Pending:
        by_keyword = self._parameters[len(args) :]
        if len(args) > len(self._parameters) or kwargs.keys() != set(by_keyword):
            given = f"{len(args)} by position" + (f", and {list(kwargs)}" if kwargs else "")
            raise TypeError(f"{self._function.name}() takes ({', '.join(self._parameters)}), and was given {given}")
        return super()._send((*args, *map(kwargs.__getitem__, by_keyword)), {})


def method_of(group: _native.Group, position: int, description: "_native.Description") -> Method[..., Any]:
    if description["is_rust"]:
        return RustMethod(group, position, description)
    return Method(group, position, DescribedFunction(description))
