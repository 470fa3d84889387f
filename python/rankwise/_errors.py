"""The one exception that the framework raises."""

import enum
from collections.abc import Sequence


class ErrorKind(enum.Enum):
    """What went wrong, in the terms of what a caller can do next."""

    CONFIG = "Config"
    """The config, a `RANKWISE_` variable or the program's set-up is wrong."""
    PLACEMENT = "Placement"
    """The groups do not fit on the nodes, or did not get them in time."""
    SPAWN = "Spawn"
    """A process could not start, or a constructor failed."""
    ARGUMENT = "Argument"
    """The arguments could not be split or sent. The function did not run."""
    METHOD = "Method"
    """The function raised, or gave a result that could not be sent or joined."""
    PANIC = "Panic"
    """Rust code panicked. Its worker lives on."""
    WORKER_LOST = "WorkerLost"
    """A rank died, froze or was cut off. The call may have run, in part or whole."""
    RESTARTED = "Restarted"
    """The group lost its state and was restarted. This call did not run."""
    TIMEOUT = "Timeout"
    """The call's time ran out. Ranks that have it still finish it."""
    COLLECTIVE = "Collective"
    """The ranks did not all enter the same collective."""
    TOO_LARGE = "TooLarge"
    """An argument or result is larger than `max_message`."""
    AUTH = "Auth"
    """A peer did not prove the token."""
    STOPPED = "Stopped"
    """The call was cancelled, the objects were stopped, or the cluster was shut down."""
    NETWORK = "Network"
    """The head or a node could not be reached, or runs another version."""
    CHECKPOINT = "Checkpoint"
    """A checkpoint cannot be written or read, or does not fit the program."""
    DEADLOCK = "Deadlock"
    """Calls wait for each other in a circle, and this one was failed to break it."""


class Error(Exception):
    """A failure, traced to its first cause. A worker's own exception is its `__cause__`, if that can be rebuilt."""

    __module__ = "rankwise"

    rank: int | None = None
    """The rank to blame."""
    group: str | None = None
    """The name of the device group concerned."""
    function: str | None = None
    """The function that was called, as `Class.function`."""
    node: str | None = None
    """The name of the blamed rank's node."""
    pid: int | None = None
    """The blamed rank's process id on its node."""
    last_output: Sequence[str] = ()
    """The last lines that the blamed rank printed."""
    log_file: str | None = None
    """The file, on the blamed rank's node, that has its whole output."""
    _report: bytes | None = None
    _message: str | None = None

    def __init__(self, text: str, kind: ErrorKind = ErrorKind.METHOD) -> None:
        super().__init__(text)
        self.kind = kind
