"""Reads what the decorators have marked, and refuses what makes no sense."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from . import _native
from ._definition import Definition, Entry, define
from ._marks import DEFAULT_OPTIONS, LAYOUT, OPTIONS, ROLES, STATE_PART, underlying
from ._pickling import dump
from ._signatures import Signature


class Function:
    """One function with its options."""

    def __init__(self, name: str, code: Callable[..., Any], options: dict[str, Any], *, takes_self: bool) -> None:
        self.name = name
        self.code = code
        self.doc = code.__doc__
        self._modes = options["dispatch"], options["collect"]
        self.role: str | None = options["group"]
        self.signature = Signature(code, takes_self=takes_self)
        # The user's own `dispatch` may give the ranks other arguments than the caller's.
        self._is_called_as_declared = not callable(options["dispatch"])
        # Of the calls so far: how many arguments they had by position, and which by keyword if any.
        self.fitting_shapes: set[object] = set()
        try:
            self.native = _native.Function(name, options, self.signature)
            self._check_whole(options["whole"])
        except ValueError as mistake:
            raise ValueError(f"`{name}`: {mistake}") from None

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise for arguments that do not fit, before any rank has them."""
        shape = (len(args), *kwargs) if kwargs else len(args)
        if shape not in self.fitting_shapes and self._is_called_as_declared:
            self.signature.check(self.name, args, kwargs)
        if len(self.fitting_shapes) < 64:
            self.fitting_shapes.add(shape)

    def _check_whole(self, whole: list[str]) -> None:
        parameters = self.signature.parameters
        if whole and not self.native.cuts:
            raise ValueError('nothing is cut here, so `whole` has no effect; remove it, or use `dispatch="slice"`')
        for name in whole:
            if name not in parameters and not self.signature.takes_any_keyword:
                raise ValueError(f"`whole` names `{name}`, which is no parameter; there are {list(parameters)}")
        if self.native.cuts and parameters.keys() <= set(whole):
            raise ValueError('there is no argument to cut; add one, or use `dispatch="all"`')

    def for_schema(self) -> tuple[_native.Function, bytes | None]:
        """With the user's own `dispatch` and `collect`, which callers in other processes run too."""
        pickled = None
        if any(map(callable, self._modes)):
            # Only such a caller needs it, and learns if it is missing.
            with contextlib.suppress(Exception):
                pickled = dump(self._modes)
        return self.native, pickled

    def entry(self, attribute: str) -> Entry:
        return Entry(attribute, self.signature.is_stream, self.signature.positional)

    def as_free_function(self) -> tuple[_native.Schema, Definition, _native.Function]:
        schema = _native.Schema(str(self.code.__module__), self.name, [(self.native, None)], None)
        return schema, define(self.code, [], [self.entry(self.name)]), self.native


def _marks(cls: type, mark: str) -> dict[str, Any]:
    """By attribute. A method that overrides a marked one keeps the mark, unless it has its own."""
    marks = {}
    for base in reversed(cls.__mro__):
        for attribute, member in vars(base).items():
            if (own := inspect.getattr_static(underlying(member), mark, None)) is not None:
                marks[attribute] = own
    return marks


class Worker:
    """A marked class."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.roles: list[str] = getattr(cls, ROLES)
        self.constructor = self._constructor()
        self.functions = {name: self._method(name, options) for name, options in _marks(cls, OPTIONS).items()}
        self.layout: str | None = next(iter(_marks(cls, LAYOUT).values()), None)
        self.state_functions = self._state_functions()
        for function in self.functions.values():
            if function.role not in (None, *self.roles):
                fix = "add it to `@rankwise.worker(group=[…])`"
                raise ValueError(f"`{function.name}`: the worker has no role `{function.role}`; {fix}")

    def _constructor(self) -> Function:
        code = inspect.getattr_static(self.cls, "__init__")
        if not inspect.isfunction(code):
            return Function(self.cls.__name__, lambda *args, **kwargs: None, DEFAULT_OPTIONS, takes_self=False)
        constructor = Function(self.cls.__name__, code, DEFAULT_OPTIONS, takes_self=True)
        if hasattr(code, OPTIONS):
            raise ValueError(f"`{self.cls.__name__}.__init__` is run by `spawn`; remove its `@rankwise.function`")
        return constructor

    def _method(self, attribute: str, options: dict[str, Any]) -> Function:
        member = inspect.getattr_static(self.cls, attribute)
        name = f"{self.cls.__name__}.{attribute}"
        if not callable(underlying(member)):
            raise TypeError(f"`{name}` replaces a marked function with something that cannot be called")
        return Function(name, underlying(member), options, takes_self=not isinstance(member, staticmethod))

    def _state_functions(self) -> dict[str, Function]:
        """The snapshot and then the restore, or neither."""
        marks = _marks(self.cls, STATE_PART)
        if not marks:
            return {}
        if sorted(marks.values()) != ["restore", "snapshot"]:
            raise ValueError(f"`{self.cls.__name__}` needs one `@rankwise.snapshot` and one `@rankwise.restore` method")
        saving, restoring = sorted(marks, key=marks.__getitem__, reverse=True)
        functions = {attribute: self._method(attribute, DEFAULT_OPTIONS) for attribute in (saving, restoring)}
        for function, args in zip(functions.values(), [(), ("state",)], strict=True):
            function.check(args, {})
            if function.signature.is_stream:
                raise ValueError(f"`{function.name}` cannot be a generator; only a `@rankwise.function` can")
        if self.layout == "sharded" and functions[saving].signature.is_async:
            raise ValueError(f"`{functions[saving].name}` gives a sharded state, and so cannot be `async`")
        return functions

    def as_object(self) -> tuple[_native.Schema, Definition, _native.Function]:
        functions = [*self.functions.items(), *self.state_functions.items()]
        natives = [function.for_schema() for _, function in functions]
        schema = _native.Schema(str(self.cls.__module__), self.cls.__name__, natives, self.layout)
        entries = [function.entry(attribute) for attribute, function in functions]
        return schema, define(self.cls, self.constructor.signature.positional, entries), self.constructor.native
