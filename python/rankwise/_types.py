"""What a type checker takes a marked function for. At run time it is the user's own function."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypedDict, TypeVar, overload

from ._calls import Method, Stream

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

Dispatch = Literal["all", "slice", "balance"] | Callable[..., tuple[Sequence[Any], dict[str, Any]]]


class Options(TypedDict, total=False):
    """Those that leave a call's type alone."""

    dispatch: Dispatch
    group: str
    over: str
    chunk: int
    concurrent: bool | int
    skip_empty: bool
    retry: bool
    whole: Sequence[str]


class Marked(Protocol[P, R_co]):
    """A function whose calls through a handle or `launch` give `R_co`."""

    __rankwise_options__: dict[str, Any]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def __get__(self: "Marked[Concatenate[Any, Q], R]", instance: object, owner: object = None, /) -> Method[Q, R]: ...


class MarkedStream(Marked[P, Stream[R_co]], Protocol[P, R_co]):
    """A type of its own, so that a function that returns `Any` fits overloads that differ, and becomes `Any` itself."""


class KeepsRanksApart(Protocol):
    @overload
    def __call__(self, code: Callable[P, Iterator[R] | AsyncIterator[R]], /) -> MarkedStream[P, tuple[int, R]]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, code: Callable[P, Coroutine[Any, Any, R]], /) -> Marked[P, list[R]]: ...
    @overload
    def __call__(self, code: Callable[P, R], /) -> Marked[P, list[R]]: ...


class GivesOneResult(Protocol):
    @overload
    def __call__(self, code: Callable[P, Iterator[R] | AsyncIterator[R]], /) -> MarkedStream[P, R]: ...
    @overload
    def __call__(self, code: Callable[P, Coroutine[Any, Any, R]], /) -> Marked[P, R]: ...
    @overload
    def __call__(self, code: Callable[P, R], /) -> Marked[P, R]: ...


class Gives(Protocol[R_co]):
    def __call__(self, code: Callable[P, Any], /) -> Marked[P, R_co]: ...
