import contextlib
import pathlib
import time

import pytest

import rankwise as rw

PATIENCE = 60


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.01)


def marked(mark):
    """The live processes that have this entry in their environment."""
    pids = []
    for folder in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (folder / "environ").read_bytes().split(b"\0"):
                pids.append(int(folder.name))
    return pids


def config(settings=None, **groups):
    groups = {name: {"device": "CPU", "workers": [name], **keys} for name, keys in groups.items()}
    return {"device_groups": groups, "rankwise": settings or {}}


@contextlib.contextmanager
def fails(kind, *texts, **fields):
    with pytest.raises(rw.Error) as caught:
        yield caught
    assert caught.value.kind is rw.ErrorKind[kind], caught.value
    for text in texts:
        assert text in str(caught.value)
    assert {name: getattr(caught.value, name) for name in fields} == fields


@rw.worker
class Probe:
    """Runs whatever function it is sent."""

    @rw.function
    def run(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    @rw.function(execute="first")
    def one(self, function, *args):
        return function(*args)

    @rw.function(execute="first")
    def echo(self, value):
        return value

    @rw.function(dispatch="slice")
    def parts(self, batch):
        return batch

    @rw.function(dispatch="slice", collect="flatten")
    def mapped(self, function, *batches):
        return function(*batches)

    @rw.function(collect="sum")
    def summed(self, function):
        return function(rw.context().rank)

    @rw.function(dispatch="slice", collect="mean")
    def averaged(self, function, batch):
        return function(batch)
