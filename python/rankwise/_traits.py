"""Finds the class that a Rust trait declares, and holds it to the declaration."""

import importlib
import inspect
import os
import sys
from typing import TypedDict

from ._definition import Entry
from ._marks import underlying
from ._signatures import Signature


class MethodDeclaration(TypedDict):
    name: str
    parameters: list[str]
    is_stream: bool
    is_concurrent: bool
    gives_snapshot: bool


class ClassDeclaration(TypedDict):
    module: str
    name: str
    constructor_parameters: list[str]
    methods: list[MethodDeclaration | None]


def entry_of(method: MethodDeclaration | None) -> Entry:
    if method is None:
        return Entry("", False, [])
    return Entry(method["name"], method["is_stream"], method["parameters"], not method["gives_snapshot"])


def _import(module: str) -> object:
    folder = os.getcwd()
    sys.path[:] = dict.fromkeys([folder, *sys.path])
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as missing:
        missing.add_note(f"{sys.executable} looked in {folder} and among its own packages")
        if f"{module}.".startswith(f"{missing.name}."):
            # None of the user's code has run, and importlib's frames say nothing.
            raise missing.with_traceback(None) from None
        raise


def _signature(cls: type, name: str, parameters: list[str]) -> Signature:
    """Raise unless the method can be called with so many arguments."""
    member = inspect.getattr_static(cls, name, None)
    if not callable(underlying(member)):
        methods = [own for own, member in vars(cls).items() if callable(underlying(member)) and own[0] != "_"]
        raise TypeError(f"the trait declares `{name}`, but `{cls.__name__}` has no such method; it has {methods}")
    signature = Signature(underlying(member), takes_self=not isinstance(member, staticmethod))
    signature.check(f"the trait passes ({', '.join(parameters)}) to {cls.__name__}.{name}", tuple(parameters), {})
    return signature


def _check(cls: type, method: MethodDeclaration) -> None:
    signature = _signature(cls, method["name"], method["parameters"])
    name = f"{cls.__name__}.{method['name']}"
    if signature.is_stream and not method["is_stream"] and signature.is_undecorated:
        raise TypeError(f"`{name}` is a generator; declare it to return `impl Stream<Item = T>`")
    if method["is_concurrent"] and not (signature.is_async or method["is_stream"]):
        raise TypeError(f"`{name}` is declared `concurrent`; make it `async def`, so that it can give way to others")


def find_class(declaration: ClassDeclaration) -> type:
    module = _import(declaration["module"])
    cls = getattr(module, declaration["name"], None)
    if not isinstance(cls, type):
        raise TypeError(f"there is no class `{declaration['name']}` in {module}")
    if inspect.isfunction(inspect.getattr_static(cls, "__init__")):
        _signature(cls, "__init__", declaration["constructor_parameters"])
    for method in filter(None, declaration["methods"]):
        _check(cls, method)
    return cls
