"""Shows the ranks' output through whatever `sys.stdout` and `sys.stderr` are at that moment."""

import _thread
import contextlib
import sys

from . import _native


class _Streams:
    def is_terminal(self, name: str) -> bool:
        stream = getattr(sys, name)
        # A notebook draws a line again too.
        return type(stream).__module__.startswith("ipykernel.") or bool(stream.isatty())

    def write(self, name: str, output: bytes) -> None:
        stream = getattr(sys, name)
        if stream is None or getattr(stream, "closed", False):
            return
        encoding = getattr(stream, "encoding", None) or "utf-8"
        # A reader that has gone, like `head`, wants no more.
        with contextlib.suppress(BrokenPipeError):
            stream.write(output.decode(errors="replace").encode(encoding, "replace").decode(encoding))
            stream.flush()


def start_printer() -> _native.Printer:
    printer = _native.Printer()
    # A notebook would tie a `threading.Thread` to the cell that started it.
    _thread.start_new_thread(printer.run, (_Streams(),))
    return printer
