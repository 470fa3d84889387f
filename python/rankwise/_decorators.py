"""The decorators. Each marks what it is given, and returns that same object.

A worker leaves their checks out. The driver has made them, and importing what they need would slow every start.
"""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, Unpack, overload

from . import _context
from ._marks import DEFAULT_OPTIONS, DEFAULT_ROLE, LAYOUT, OPTIONS, ROLES, STATE_PART, underlying
from ._types import Gives, GivesOneResult, KeepsRanksApart, Marked, MarkedStream, Options

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")


@overload
def worker(cls: C, /) -> C: ...
@overload
def worker(*, group: str | Sequence[str] | None = None) -> Callable[[C], C]: ...
def worker(cls: type | None = None, /, *, group: str | Sequence[str] | None = None) -> Any:
    """Make a class a worker, which `Cluster.spawn` builds on each rank of a device group.

    `group` names its role, or several. The default is that of its base class, or else `"default"`.
    """
    roles = [group] if isinstance(group, str) else list(group) if group is not None else None
    if roles is not None and not (roles and all(isinstance(role, str) and role for role in roles)):
        raise ValueError(f'`group` cannot be {group!r}; name a role, like "sampler", or a list of them')
    if roles is not None and len(set(roles)) < len(roles):
        raise ValueError(f"`group` lists a role twice: {roles}; remove one")

    def mark(cls: type) -> type:
        if not isinstance(cls, type):
            raise TypeError(f"`@rankwise.worker` marks a class, not {cls!r}; name a role as `group=…`")
        setattr(cls, ROLES, roles or getattr(cls, ROLES, [DEFAULT_ROLE]))
        if not _context.is_in_worker:
            from ._declarations import Worker

            Worker(cls)
        return cls

    return mark if cls is None else mark(cls)


@overload
def function(code: Callable[P, Iterator[R] | AsyncIterator[R]], /) -> MarkedStream[P, tuple[int, R]]: ...  # type: ignore[overload-overlap]
@overload
def function(code: Callable[P, Coroutine[Any, Any, R]], /) -> Marked[P, list[R]]: ...
@overload
def function(code: Callable[P, R], /) -> Marked[P, list[R]]: ...
@overload
def function(
    *, execute: Literal["all"] = ..., collect: Literal["none"] = ..., **options: Unpack[Options]
) -> KeepsRanksApart: ...
@overload
def function(
    *, execute: Literal["first", "any"], collect: Literal["none", "first"] = ..., **options: Unpack[Options]
) -> GivesOneResult: ...
@overload
def function(
    *, execute: Literal["all"] = ..., collect: Literal["flatten", "first", "sum", "mean"], **options: Unpack[Options]
) -> GivesOneResult: ...
@overload
def function(
    *, execute: Literal["all"] = ..., collect: Callable[[list[Any]], R], **options: Unpack[Options]
) -> Gives[R]: ...
def function(code: Any = None, /, **options: Any) -> Any:
    """Mark a worker's method as callable through its handle, or set the options of a function for `Cluster.launch`.

    dispatch: "all" (default), "slice", "balance", or a `fn(world_size, rank, *args, **kwargs) -> (args, kwargs)`.
    whole: The names of the arguments that are not cut.
    chunk: The number of items that a rank takes at a time under "balance".
    execute: "all" (default), "first", or "any" for the least busy rank.
    collect: "none" (default), "flatten", "first", "sum", "mean", or a `fn(list)`.
    over: The mesh axis to slice along. Ranks that differ only on other axes get the same part.
    group: The role whose ranks run it.
    skip_empty: Ranks whose slice is empty do not run, apart from rank 0.
    retry: It is safe to run again after a restart, or on another rank.
    concurrent: An `async` function or a generator that may interleave with others. A number sets the limit.
    """
    for name in options.keys() - DEFAULT_OPTIONS.keys():
        raise TypeError(f"`@rankwise.function` has no option `{name}`; the choices are {', '.join(DEFAULT_OPTIONS)}")
    options = DEFAULT_OPTIONS | options
    options["whole"] = [options["whole"]] if isinstance(options["whole"], str) else list(options["whole"])

    def mark(member: Any) -> Any:
        code = underlying(member)
        if isinstance(code, type) or not callable(code):
            raise TypeError(f"`@rankwise.function` marks a function, not {member!r}; give options by keyword")
        # Whether it takes `self` shows only once its class is marked, which checks it again.
        if not _context.is_in_worker:
            from ._declarations import Function

            Function(code.__qualname__, code, options, takes_self=False)
        setattr(code, OPTIONS, options)
        return member

    return mark if code is None else mark(code)


def _state_part(marks: dict[str, str], method: Any) -> Any:
    def mark(method: Any) -> Any:
        for name, value in marks.items():
            setattr(method, name, value)
        return method

    return mark if method is None else mark(method)


@overload
def snapshot(method: F, /) -> F: ...
@overload
def snapshot(*, replicated: bool = False, sharded: bool = False) -> Callable[[F], F]: ...
def snapshot(method: Any = None, /, *, replicated: bool = False, sharded: bool = False) -> Any:
    """Mark the method that returns a rank's state, for `Group.snapshot` and `Cluster.checkpoint`.

    replicated: All ranks have the same state. One saves it, and it restores to any number of ranks.
    sharded: The state is a batch, which is cut anew for another number of ranks.
    """
    if replicated and sharded:
        raise ValueError("a state is either `replicated` or `sharded`; keep one")
    layout = "replicated" if replicated else "sharded" if sharded else "per_rank"
    return _state_part({STATE_PART: "snapshot", LAYOUT: layout}, method)


@overload
def restore(method: F, /) -> F: ...
@overload
def restore() -> Callable[[F], F]: ...
def restore(method: Any = None, /) -> Any:
    """Mark the method that takes that state back."""
    return _state_part({STATE_PART: "restore"}, method)
