"""Keeps a class that travels by value the same in every process, without undoing what a process has done to it.

Each instance brings its whole class along. Left to cloudpickle, that would reset the attributes of the class that is
here, and the globals of its methods. So each attribute has a version, which only the process that defined the class
raises, and only a newer one is taken.
"""

import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

Versions = dict[str, int]


class _Sent(NamedTuple):
    """The fingerprints of what a class was when it was last sent."""

    attributes: dict[str, object]
    globals: dict[str, object]
    versions: Versions


_defined_here: weakref.WeakKeyDictionary[type, _Sent] = weakref.WeakKeyDictionary()
_received: weakref.WeakKeyDictionary[type, Versions] = weakref.WeakKeyDictionary()


def _fingerprint(value: object) -> object:
    """It changes when a name is bound anew, and keeps nothing large alive."""
    return repr(value) if type(value) in (bool, int, float, str) else id(value)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _globals_of(functions: list[FunctionType]) -> dict[str, object]:
    """Those that they use, also through the other functions of their module."""
    used = {}
    while functions:
        function = functions.pop()
        for name in _names_in(function.__code__):
            if name not in used and name in function.__globals__:
                value = function.__globals__[name]
                used[name] = _fingerprint(value)
                if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
                    functions.append(value)
    return used


def versions_to_send(cls: type, *, is_spawned: bool) -> Versions:
    """For a spawn, all of its methods count as new if a global that one of them uses has been bound anew."""
    if cls in _received:
        return _received[cls]
    sent = _defined_here.get(cls)
    methods = {name: member for name, member in vars(cls).items() if isinstance(member, FunctionType)}
    now = _Sent(
        {name: _fingerprint(member) for name, member in vars(cls).items()},
        _globals_of(list(methods.values())) if sent is None or is_spawned else sent.globals,
        dict(sent.versions) if sent else {},
    )
    for name, fingerprint in now.attributes.items():
        if sent is None or sent.attributes.get(name) != fingerprint or name in methods and now.globals != sent.globals:
            now.versions[name] = now.versions.get(name, 0) + 1
    _defined_here[cls] = now
    return now.versions


def take_state(set_state: Callable[[type, Any], None], versions: Versions, cls: type, state: Any) -> None:
    """`set_state` and `state` are cloudpickle's."""
    if cls in _defined_here:
        return
    if cls not in _received:
        set_state(cls, state)
        _received[cls] = dict(versions)
        return
    known = _received[cls]
    for name, member in state[0].items():
        if versions.get(name, 0) > known.get(name, 0):
            setattr(cls, name, member)
            known[name] = versions[name]


def find_stored(module: str, name: str, by_value: bytes) -> Any:
    """The class of this name that this run has, or else the one that was saved. Checkpoints name this function."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    known = {found, *_defined_here, *_received} if isinstance(found, type) else {*_defined_here, *_received}
    named = [cls for cls in known if (cls.__module__, cls.__qualname__) == (module, name)]
    if found in named:
        return found
    # A factory's classes share one name.
    return named[0] if len(named) == 1 else pickle.loads(by_value)
