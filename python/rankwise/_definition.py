"""What a rank is told in order to build an object: the code, and where the driver finds its modules."""

import importlib
import os
import pickle
import site
import sys
from typing import Any, NamedTuple

from . import _batches
from ._errors import Error, ErrorKind
from ._pickling import dump


class Entry(NamedTuple):
    """One function. They go by their position."""

    name: str
    is_stream: bool
    parameters: list[str]
    is_for_rust: bool = False
    """Whether Rust reads its result."""


class Definition(NamedTuple):
    code: bytes
    """A class, or else a free function."""
    constructor_parameters: list[str]
    functions: list[Entry]
    prefix: str
    path: list[str]
    own_folders: list[str]
    """The entries of `path` that belong to the program, and not to the driver's installation of Python."""
    batch_types: list[bytes]


def define(code: Any, constructor_parameters: list[str], functions: list[Entry]) -> Definition:
    """In the driver."""
    try:
        pickled, batch_types = dump(code, is_for_spawn=True), _batches.dump_registered()
    except Exception as cause:
        problem = (
            f"`{code.__qualname__}` cannot be sent, with the globals that it uses: {type(cause).__name__}: {cause}"
        )
        raise Error(f"{problem}; make such a value in the worker", ErrorKind.ARGUMENT) from cause
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    installed = (os.path.join(sys.prefix, "lib"), os.path.join(sys.base_prefix, "lib"), site.getusersitepackages())
    own_folders = [entry for entry in path if not entry.startswith(installed)]
    return Definition(pickled, constructor_parameters, functions, sys.prefix, path, own_folders, batch_types)


def load(definition: Definition) -> Any:
    """In a rank. One that runs another installation keeps its own packages."""
    first = definition.path if definition.prefix == sys.prefix else definition.own_folders
    sys.path[:] = dict.fromkeys([*first, *sys.path])
    importlib.invalidate_caches()
    _batches.learn_registered(definition.batch_types)
    try:
        return pickle.loads(definition.code)
    except AttributeError as missing:
        missing.add_note(
            "what a script has wrapped in an object that pickles by name cannot be sent; move it to a module"
        )
        raise
    except ModuleNotFoundError as missing:
        missing.add_note(
            "install it on this node, or send it along with `cloudpickle.register_pickle_by_value(module)`"
        )
        raise
