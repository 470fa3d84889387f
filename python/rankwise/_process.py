"""The life of a worker process."""

import faulthandler
import signal
import sys
from typing import NoReturn

from . import _context, _native
from ._node import note_interpreter


def main(drivers_release: str) -> NoReturn:
    if drivers_release != _native.release():
        sys.exit(
            f"{sys.executable} has {_native.release()}, and the driver has {drivers_release}; "
            "install the same version on every machine"
        )
    del sys.argv[1:]
    _context.is_in_worker = True
    note_interpreter()
    # The stack of a crash then stands in the error, as the rank's last output.
    faulthandler.enable()
    # What a signal means for the job is for the driver to say.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.serve())
