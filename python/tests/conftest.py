import itertools
import os
import signal
import subprocess
import sys
import textwrap
import uuid

import pytest
from helpers import PATIENCE, marked

import rankwise as rw


@pytest.fixture(scope="session", autouse=True)
def own_state_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored, which the tests' programs would inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def three():
    """A cluster of three ranks, for tests that leave it unharmed."""
    with rw.Cluster(cpu=3) as cluster:
        yield cluster


class Script(subprocess.Popen):
    """A driver of its own. Everything that it starts inherits its mark."""

    def __init__(self, command, env):
        self.mark = f"TEST_MARK={uuid.uuid4()}"
        env = os.environ | env | dict([self.mark.split("=")])
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.PIPE}
        super().__init__(command, env=env, text=True, start_new_session=True, **pipes)

    def read_until(self, text):
        seen = ""
        for line in self.stdout:
            seen += line
            if text in line:
                return seen
        pytest.fail(f"no {text!r} in:\n{seen}")

    def finish(self):
        self.stdin.close()
        output = self.stdout.read()
        return self.wait(PATIENCE), output

    def output(self):
        status, output = self.finish()
        assert status == 0, output
        return output


@pytest.fixture
def program():
    started = []

    def start(command, **env):
        started.append(Script(command, env))
        return started[-1]

    yield start
    for driver in started:
        for pid in marked(driver.mark):
            os.kill(pid, signal.SIGKILL)
        driver.wait()
        driver.stdout.close()


@pytest.fixture
def script(program, tmp_path):
    numbers = itertools.count()

    def start(source, **env):
        file = tmp_path / f"script_{next(numbers)}.py"
        file.write_text("import os, sys, time\nimport rankwise as rw\n" + textwrap.dedent(source))
        return program([sys.executable, "-u", file], **env)

    return start


@pytest.fixture(autouse=True)
def bounded(request):
    def give_up(*_):
        pytest.fail("the test hangs")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm((15 if request.node.get_closest_marker("needs") else 5) * PATIENCE)
    yield
    signal.alarm(0)
