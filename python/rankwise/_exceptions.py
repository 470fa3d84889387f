"""How an exception gets from a worker to its caller. Its text always does, and the object itself where it can."""

import contextlib
import os
import pickle
from typing import Any

from ._errors import Error, ErrorKind
from ._pickling import dump

_LARGEST_PICKLE = 1 << 20
_PACKAGE = os.path.dirname(__file__) + os.sep


class _WithoutInit:
    """Arrives as the exception. Pickle would call its `__init__` with its `args`, which many do not take."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self.exception), self.exception.args), vars(self.exception)


def _rebuild(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    exception = kind.__new__(kind)
    exception.args = args
    return exception


def _pickled(exception: BaseException) -> bytes | None:
    for form in exception, _WithoutInit(exception):
        with contextlib.suppress(Exception):
            pickled = dump(form)
            if len(pickled) <= _LARGEST_PICKLE and str(pickle.loads(pickled)) == str(exception):
                return pickled
    return None


def text_of(exception: BaseException) -> str:
    import traceback

    report = traceback.TracebackException.from_exception(exception)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PACKAGE)]
    if isinstance(exception, Error) and exception._message is not None and exception.rank is not None:
        # Whoever gets it is told the group and the rank apart, and the message has the callee's own traceback.
        text = f"{exception._message}\nCalled from (most recent call last):\n{''.join(report.stack.format())}"
        return text.rstrip().encode(errors="backslashreplace").decode()
    # The first line stands for the failure where several are listed.
    headline = f"{type(exception).__name__}: {report}".splitlines()[0].removesuffix(": ")
    text = "".join(report.format()).rstrip().removeprefix(headline).removeprefix("\n")
    return f"{headline}\n{text}".rstrip().encode(errors="backslashreplace").decode()


def _framework_error(exception: BaseException | None) -> Error | None:
    seen = set()
    while exception is not None and not isinstance(exception, Error) and id(exception) not in seen:
        seen.add(id(exception))
        exception = exception.__cause__
    return exception if isinstance(exception, Error) else None


def failure_from(exception: BaseException) -> tuple[str, bytes | None, bytes | None]:
    """Its text, its pickle, and the report of the framework's error that it goes back to."""
    inner = _framework_error(exception)
    # A failed call of the worker's own passes on what its callee raised.
    own = exception.__cause__ if inner is exception else exception
    return text_of(exception), None if own is None else _pickled(own), inner._report if inner else None


def error_from(kind: str, text: str, *, exception: bytes | None, report: bytes, **fields: object) -> Error:
    error = Error(text, ErrorKind(kind))
    vars(error).update(fields, _report=report)
    if exception is not None:
        with contextlib.suppress(Exception):
            error.__cause__ = pickle.loads(exception)
    return error
