"""The `rankwise` command."""

import signal
import sys

from . import _native
from ._node import note_interpreter


def main() -> int:
    # No Python code runs meanwhile, so Python's own handler would swallow Ctrl-C.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    note_interpreter()
    return _native.run_command(["rankwise", *sys.argv[1:]])
