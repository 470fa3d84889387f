"""What a function's signature says, seen through its decorators."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any


def _layers(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    layers: list[Callable[..., Any]] = []
    innermost = inspect.unwrap(function, stop=layers.append)
    return [*layers, innermost]


class Signature:
    """As a caller sees it: without `self`."""

    def __init__(self, function: Callable[..., Any], *, takes_self: bool) -> None:
        layers = _layers(function)
        is_async_stream = any(map(inspect.isasyncgenfunction, layers))
        self.is_stream = is_async_stream or any(map(inspect.isgeneratorfunction, layers))
        self.is_async = is_async_stream or any(map(inspect.iscoroutinefunction, layers))
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            # Many built-in functions do not say.
            parameters = [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
        if takes_self and parameters and parameters[0].kind is not Parameter.VAR_POSITIONAL:
            del parameters[0]
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.positional = [one.name for one in parameters if one.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self.required = sum(self.parameters[name].default is Parameter.empty for name in self.positional)
        self.variadic = next((one.name for one in parameters if one.kind is Parameter.VAR_POSITIONAL), None)
        self.takes_any_keyword = any(one.kind is Parameter.VAR_KEYWORD for one in parameters)
        # A decorator may supply arguments, so then only the call itself can tell whether they fit.
        self.is_undecorated = len(layers) == 1
        self._to_fit = inspect.Signature(parameters) if self.is_undecorated else None

    def check(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise the `TypeError` that the call would."""
        try:
            if self._to_fit is not None:
                self._to_fit.bind(*args, **kwargs)
        except TypeError as problem:
            raise TypeError(f"{name}(): {problem}") from None
