"""`python -m rankwise.swift sample|sft FILE [--option value …]`: ms-swift's command, with Rankwise in place of Ray.

ms-swift's `RayHelper` keeps deciding which method runs where, and how results are joined. What it asks of Ray is
replaced, in the driver and in each rank, before the pipelines that it decorates are imported.
"""

import argparse
import contextlib
import functools
import hashlib
import importlib
import inspect
import json
import os
import pickle
import runpy
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn

import rankwise as rw

from ._pickling import dump

__all__: list[str] = []

_KNOWN_VERSION = "4.6.0"
_KNOWN_HELPER = "5ca64e754e39daff306bbca4c9d0f08a31becda170d83853f183ee991c9151f1"
_MAIN_ROLES = {"sample": "sampler", "sft": "default"}
_REPLACED = ("initialize", "teardown", "ray_inited", "is_worker", "worker", "execute_all_sync")

# A loss shows only to a call, and a group may be idle for long while another works.
_CALL_IDLE_GROUPS_EVERY = 0.2


def _replace_helper(**methods: Callable[..., Any]) -> None:
    helper = importlib.import_module("swift.ray_utils").RayHelper
    for name, method in (methods | {"ray_inited": lambda: True, "teardown": lambda: None}).items():
        setattr(helper, name, staticmethod(method))


def _dispatched(world_size: int, rank: int, name: str, dispatch: Any, args: Any, kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or not (isinstance(args[0], dict) and "messages" in args[0]):
        return (name, *dispatch(world_size, rank, *args, **kwargs)), {}
    # The samplers' own dispatch drops all columns but this one, and the output would then lack them.
    parts = {key: dispatch(world_size, rank, {"messages": column})[0][0] for key, column in args[0].items()}
    return (name, [{key: part["messages"] for key, part in parts.items()}], {}), {}


class _Group(NamedTuple):
    roles: list[str]
    sees_only_own_devices: bool


def _group_of(config: dict[str, Any]) -> _Group:
    roles = [config["workers"]] if isinstance(config["workers"], str) else list(map(str, config["workers"]))
    return _Group(roles, config["device"].upper() != "CPU" and config.get("visibility") != "group")


@rw.worker
class Pipeline:
    """An object of ms-swift's. `changes` has the old and new value of each variable that the driver has set."""

    def __init__(
        self, module: str, name: str, group: _Group, changes: dict[str, tuple[str | None, str]], arguments: bytes
    ) -> None:
        for variable, (old, new) in changes.items():
            # Any other value is the rank's own, like its devices.
            if os.getenv(variable) in (None, old):
                os.environ[variable] = new
        os.environ["RAY_SWIFT_GROUP"] = ",".join(group.roles)
        if group.sees_only_own_devices:
            # ms-swift would share the devices that it sees among so many ranks.
            os.environ["LOCAL_WORLD_SIZE"] = "1"
        _replace_helper(is_worker=lambda: True)
        cls = getattr(importlib.import_module(module), name)
        args, kwargs = pickle.loads(arguments)
        for argument in args:
            # Parsing has imported them, which a rank skips if it is handed the parsed arguments.
            getattr(argument, "_import_external_plugins", lambda: None)()
        self._object = cls(*args, **kwargs)

    def _run(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return getattr(self._object, name)(*args, **kwargs)

    @rw.function
    def on_all(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._run(name, args, kwargs)

    @rw.function(execute="first")
    def on_first(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._run(name, args, kwargs)

    @rw.function(dispatch=_dispatched)
    def dispatched(self, name: str, *arguments: Any) -> Any:
        return self._run(name, *arguments)

    @rw.function(dispatch="slice", skip_empty=True, whole=["others"])
    def sliced(self, name: str, lists: dict[int | str, list[Any]], others: dict[int | str, Any]) -> Any:
        """The arguments are by position or by keyword."""
        kwargs: dict[Any, Any] = lists | others
        args = [kwargs.pop(position) for position in sorted(key for key in kwargs if isinstance(key, int))]
        return self._run(name, args, kwargs)

    @rw.function
    def do_nothing(self) -> None:
        pass


def _no_group_has(role: str) -> rw.Error:
    return rw.Error(f"no device group has the role `{role}`; add it to a group's `workers`", rw.ErrorKind.CONFIG)


class _Driver:
    def __init__(
        self, cluster: rw.Cluster, main_role: str, command_line: list[str], first_environment: dict[str, str]
    ) -> None:
        self._cluster = cluster
        self._main_role = main_role
        self._command_line = command_line
        self._first_environment = first_environment
        self._groups: list[_Group] = []
        self._pipelines: dict[str, Future[Pipeline]] = {}
        self._failing = threading.Lock()

    def initialize(self, device_groups: dict[str, Any]) -> None:
        self._groups = [_group_of(config) for config in device_groups.values() if isinstance(config, dict)]
        if not any(self._main_role in group.roles for group in self._groups):
            raise _no_group_has(self._main_role)

    def worker(self, group: str | list[str]) -> Callable[[Any], Any]:
        def decorate(cls: Any) -> Any:
            own_init = cls.__init__

            @functools.wraps(own_init)
            def __init__(instance: object, *args: Any, **kwargs: Any) -> None:
                self._spawn(cls, [group] if isinstance(group, str) else group, dump((args, kwargs)))
                own_init(instance, *args, **kwargs)

            cls.__init__ = __init__
            return cls

        return decorate

    def _spawn(self, cls: type, wanted: list[str], arguments: bytes) -> None:
        """One object for each device group, all at once. A role that no group has fails only if it is called."""
        # Parsing turns options like `use_hf` into variables.
        first, now = self._first_environment, os.environ | {"RAY_SWIFT_ARGS": json.dumps(self._command_line)}
        changes = {variable: (first.get(variable), new) for variable, new in now.items() if first.get(variable) != new}
        for group in self._groups:
            if not set(group.roles).isdisjoint(wanted) and group.roles[0] not in self._pipelines:
                built: Future[Pipeline] = Future()
                self._pipelines |= dict.fromkeys(group.roles, built)
                definition = cls.__module__, cls.__name__, group, changes, arguments
                threading.Thread(target=self._keep, args=(built, group.roles[0], definition), daemon=True).start()

    def _keep(self, built: Future[Pipeline], role: str, definition: tuple[Any, ...]) -> None:
        try:
            built.set_result(self._cluster.spawn_in(role, Pipeline, *definition))
            while True:
                built.result().do_nothing()
                time.sleep(_CALL_IDLE_GROUPS_EVERY)
        except rw.Error as error:
            if error.kind is not rw.ErrorKind.STOPPED:
                self.fail(error)
            if not built.done():
                built.set_exception(error)

    def call(self, role: str, dispatch: Any, execute: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if role not in self._pipelines:
            raise _no_group_has(role)
        pipeline = self._pipelines[role].result()
        if execute == "first":
            return pipeline.on_first(name, args, kwargs)
        if callable(dispatch):
            return pipeline.dispatched(name, dispatch, args, kwargs)
        given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        lists = {key: value for key, value in given.items() if isinstance(value, list)}
        if dispatch == "slice" and lists:
            return pipeline.sliced(name, lists, {key: given[key] for key in given.keys() - lists.keys()})
        return pipeline.on_all(name, args, kwargs)

    def fail(self, error: rw.Error | str, status: int = 1) -> NoReturn:
        """From any thread, whatever the main one is doing. No rank of ms-swift's has anything to save."""
        with self._failing:
            try:
                with contextlib.suppress(rw.Error):
                    self._cluster._cluster.abort().next()
                sys.stdout.flush()
                print(f"error: {error}", file=sys.stderr, flush=True)
            finally:
                os._exit(status)


def _check_helper() -> None:
    try:
        version = importlib.import_module("swift.version").__version__
        helper = importlib.import_module("swift.ray_utils").RayHelper
    except (ImportError, AttributeError) as cause:
        sys.exit(f"error: ms-swift's `RayHelper` cannot be imported ({cause}); pip install ms-swift=={_KNOWN_VERSION}")
    if hashlib.sha256(inspect.getsource(helper).encode()).hexdigest() == _KNOWN_HELPER:
        return
    differs = (
        f"the `RayHelper` of ms-swift {version} differs from that of {_KNOWN_VERSION}, which Rankwise stands in for"
    )
    if missing := [name for name in _REPLACED if not hasattr(helper, name)]:
        sys.exit(f"error: {differs}: it lacks {', '.join(missing)}; pip install ms-swift=={_KNOWN_VERSION}")
    print(f"warning: {differs}; if the job misbehaves, pip install ms-swift=={_KNOWN_VERSION}", file=sys.stderr)


def _take_option(option: str, command_line: list[str]) -> tuple[str | None, list[str]]:
    """Its last value, and the rest."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(option, dest="value", nargs="?", const="true")
    taken, rest = parser.parse_known_args(command_line)
    return taken.value, rest


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rankwise.swift", description="Runs ms-swift without Ray.")
    parser.add_argument("command", choices=_MAIN_ROLES)
    parser.add_argument("file", help="ms-swift's config, in YAML or JSON, with its `device_groups`")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="further options of ms-swift's")
    given = parser.parse_args()
    if not os.path.isfile(given.file):
        parser.error(f"there is no file {given.file}")
    if not given.file.endswith((".yaml", ".yml", ".json")):
        parser.error(f"the name of {given.file} must end in .yaml, .yml or .json")
    if any(option.startswith("--device_groups") for option in given.options):
        parser.error("put `device_groups` in the file")
    _check_helper()

    command_line, first_environment = [given.file, *given.options], dict(os.environ)
    importlib.import_module("swift.cli.main").parse_yaml_args(command_line)
    _, command_line = _take_option("--rankwise", command_line)
    use_ray, _ = _take_option("--use_ray", command_line)
    if not importlib.import_module("transformers.utils").strtobool(use_ray or "false"):
        print("warning: `use_ray` is not true, so ms-swift runs by itself, without Rankwise", file=sys.stderr)
        sys.argv[1:] = [given.command, *command_line]
        importlib.import_module("swift.cli.main").cli_main()
        return
    # The driver parses the options too. It is in no process group, and writes no run of its own.
    sys.argv[1:] = _take_option("--ddp_backend", command_line)[1]
    sys.argv += ["--add_version", "false"] if given.command == "sft" else []
    try:
        cluster = rw.Cluster(given.file)
    except rw.Error as error:
        sys.exit(f"error: {error}")
    with cluster:
        driver = _Driver(cluster, _MAIN_ROLES[given.command], command_line, first_environment)
        _replace_helper(
            initialize=driver.initialize, is_worker=lambda: False, worker=driver.worker, execute_all_sync=driver.call
        )
        try:
            runpy.run_module(f"swift.cli.{given.command}", run_name="__main__")
        except rw.Error as error:
            driver.fail(error)
        except KeyboardInterrupt:
            driver.fail("interrupted", 128 + signal.SIGINT)


if __name__ == "__main__":
    # Under its own name, by which the ranks import it.
    importlib.import_module("rankwise.swift").main()
