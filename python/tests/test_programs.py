"""Scripts, notebooks and installations, each with a driver of its own."""

import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import uuid

import jupyter_client
import pytest
from helpers import PATIENCE, Probe, config, eventually, fails, marked

import rankwise as rw

CHECKOUT = pathlib.Path(__file__).parents[2]


def test_classes_of_a_script_keep_their_identity_parents_and_source_and_it_runs_once(script):
    source = """
    import dataclasses, enum, linecache
    print("the script runs")
    linecache.getlines(__file__)
    os.remove(__file__)
    SEEN = []

    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Point:
        colour: Colour
        def note(self):
            SEEN.append(self)

    class Odd(Exception):
        pass

    class Base:
        made = 0
        def make(self):
            Base.made += 1
            return Base.made

    @rw.worker
    class Maker(Base):
        @rw.function(execute="first")
        def check(self, point, base):
            return isinstance(point, Point) and point.colour is Colour.RED, super().make(), point

        @rw.function
        def fail(self):
            raise Odd("from the script")

    maker = rw.Cluster(cpu=2).spawn(Maker)
    point = Point(Colour.RED)
    assert [maker.check(point, Base()) for _ in range(2)] == [(True, 1, point), (True, 2, point)]
    point.note()
    assert SEEN == [point]
    try:
        maker.fail()
    except rw.Error as error:
        print(type(error.__cause__) is Odd, error)
    """
    output = script(source).output()
    assert output.count("the script runs") == 1 and "True group" in output
    assert re.search(r'script_0.py", line \d+, in fail\n +raise Odd\("from the script"\)', output), output


def test_a_worker_keeps_what_it_did_to_a_class_and_takes_what_the_driver_changed(script):
    source = """
    MODEL, RATE = None, 1

    class Base:
        cache = {}
        size = 1
        @rw.function(execute="first")
        def state(self, *_):
            return self.cache, self.size, MODEL, RATE

        def load(self):
            global MODEL
            self.cache["key"] = MODEL = "loaded"

    @rw.worker
    class Actor(Base):
        def __init__(self):
            self.load()

    @rw.worker
    class Reference(Base):
        pass

    cluster = rw.Cluster(cpu=1)
    actor = cluster.spawn(Actor)
    cluster.spawn(Reference)
    cluster.launch(lambda: Actor.size)
    assert actor.state(Base()) == ({"key": "loaded"}, 1, "loaded", 1)
    Base.size = RATE = 2
    assert actor.state(Base()) == ({"key": "loaded"}, 2, "loaded", 1)
    assert cluster.spawn(Actor).state() == ({"key": "loaded"}, 2, "loaded", 2)
    print("passed")
    """
    assert script(source).output() == "passed\n"


def test_workers_have_the_drivers_interpreter_path_and_arguments_and_import_nothing_large(script, tmp_path):
    for folder, name in ("lib", "on_the_path"), ("elsewhere", "by_its_file"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{name}.py").write_text("def name():\n    return __name__\n")
    source = f"""
    import importlib.util
    cluster = rw.Cluster(cpu=1)
    sys.path.insert(0, "{tmp_path}/lib")
    import on_the_path
    spec = importlib.util.spec_from_file_location("by_its_file", "{tmp_path}/elsewhere/by_its_file.py")
    by_its_file = sys.modules["by_its_file"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(by_its_file)

    def facts():
        large = {{"torch", "numpy", "asyncio"}} & sys.modules.keys()
        return sys.executable, sys.path, on_the_path.name(), large

    assert cluster.launch(facts) == [facts()] and not facts()[3]
    assert cluster.launch(by_its_file.name) == ["by_its_file"]
    print(cluster.launch(lambda: rw.context().driver_args) == [sys.argv])
    """
    assert script(source).output() == "True\n"


def wrapper(folder, prelude):
    """An interpreter that runs `prelude` first."""
    (folder / "sitecustomize.py").write_text(prelude)
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={folder}:$PYTHONPATH exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    return python


@pytest.mark.parametrize(
    ("prelude", "text"),
    [
        ("import rankwise._native as native; native.release = lambda: 'Rankwise 9'", "has Rankwise 9, and the driver"),
        ("import sys; sys.modules['rankwise'] = None", "cannot import rankwise"),
    ],
)
def test_an_interpreter_with_another_package_or_none_is_refused_by_name(tmp_path, prelude, text):
    cluster = rw.Cluster(config(default={"ranks": 1, "python": wrapper(tmp_path, prelude)}))
    with cluster, fails("SPAWN", text, node=os.uname().nodename):
        cluster.spawn(Probe)


def test_an_interpreter_that_is_missing_is_named():
    cluster = rw.Cluster(config(default={"ranks": 1, "python": "/no/such/python"}))
    with cluster, fails("SPAWN", "/no/such/python", "the group's `python`"):
        cluster.spawn(Probe)


@pytest.mark.needs("Debian's Python, of another version than this one")
def test_another_python_is_refused_by_name():
    cluster = rw.Cluster(config(default={"ranks": 1, "python": "/usr/bin/python3"}))
    with cluster, fails("SPAWN", "/usr/bin/python3 is Python 3.", f"the driver runs Python 3.{sys.version_info.minor}"):
        cluster.spawn(Probe)


def test_output_comes_through_sys_stdout_while_the_call_runs(three, capsys, tmp_path):
    def talk():
        import tqdm

        print("café")
        list(tqdm.trange(3))
        eventually((tmp_path / "go").exists)

    call = three.spawn(Probe).one.start(talk)
    seen = ["", ""]

    def is_shown():
        seen[:] = map(str.__add__, seen, capsys.readouterr())
        return "[default 0] café\n" in seen[0] and re.search(r"\[default 0\] 100%.*3/3", seen[1])

    eventually(is_shown)
    (tmp_path / "go").touch()
    call.result()


def test_status_logs_and_the_timeline_show_a_python_job(script, tmp_path):
    source = """
    @rw.worker
    class Talker:
        @rw.function
        def talk(self):
            print("talking")
            while not rw.context().is_cancelled:
                time.sleep(0.01)

    call = rw.Cluster(cpu=1).spawn(Talker).talk.start()
    sys.stdin.read()
    """

    def command(*args):
        return subprocess.check_output([sys.executable, "-m", "rankwise", *args], text=True)

    driver = script(source, RANKWISE_TIMELINE=str(tmp_path / "trace.json"))
    driver.read_until("talking")
    status = command("status")
    assert "script_0.py" in status and "Talker.talk" in status
    driver.output()
    assert "talking" in command("logs")
    assert '"Talker.talk"' in json.dumps(json.loads((tmp_path / "trace.json").read_text()))


def test_the_command_runs_scripts_in_its_own_environment(tmp_path):
    (tmp_path / "rank.py").write_text("import os, sys; print(os.environ['RANK'] + sys.executable + '\\n', end='')")
    run = [sys.executable, "-m", "rankwise", "run", "--nproc-per-node", "2", tmp_path / "rank.py"]
    assert sorted(subprocess.check_output(run, text=True).split()) == [f"{rank}{sys.executable}" for rank in (0, 1)]


def test_a_notebook_has_output_in_its_cell_survives_an_interrupt_and_leaves_nothing(tmp_path):
    mark = f"TEST_MARK={uuid.uuid4()}"
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel(env=os.environ | dict([mark.split("=")]))
    client = manager.blocking_client()

    def run(cell, on_output=lambda text: None):
        shown = []

        def take(message):
            content = message["content"]
            shown.append(content.get("text", "") + content.get("ename", "") + content.get("evalue", ""))
            on_output(shown[-1])

        client.execute_interactive(cell, output_hook=take, timeout=PATIENCE)
        return "".join(shown)

    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        cell = """
import time, rankwise as rw
@rw.worker
class Talker:
    @rw.function
    def say(self, text):
        print(text.upper())
    @rw.function
    def sleep(self):
        print("sleeping")
        while not rw.context().is_cancelled:
            time.sleep(0.01)
talker = rw.Cluster(cpu=1).spawn(Talker)
"""
        assert run(cell) == ""
        for word in ("one", "two", "three") * 5:
            assert run(f"talker.say('{word}');") == f"[default 0] {word.upper()}\n"
        assert run("def shout(text):\n    return text.uper()") == ""
        assert run("class Odd:\n    def upper(self):\n        return shout('')") == ""
        shown = run("talker.say(Odd())")
        assert all(line in shown for line in ("print(text.upper())", "return shout('')", "return text.uper()"))
        assert "KeyboardInterrupt" in run(
            "talker.sleep()", lambda text: "sleeping" in text and manager.interrupt_kernel()
        )
        assert run("await talker.say.start('alive');") == "[default 0] ALIVE\n"
        assert len(marked(mark)) == 4
        os.kill(manager.provisioner.pid, signal.SIGKILL)
        eventually(lambda: not marked(mark))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("page", ["README.md", "docs/handles.md", "docs/python.md", "docs/terms.md"])
def test_the_manuals_programs_run(script, page):
    blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
    ours = [block for block in blocks if "import ray" not in block]
    assert ours
    script("\n".join(ours)).output()


@pytest.mark.needs("the built wheel, in RANKWISE_WHEEL, and Debian's Python with venv")
def test_the_wheel_runs_the_quickstart_in_a_fresh_environment_with_no_rust(tmp_path):
    wheel = os.environ["RANKWISE_WHEEL"]
    assert "-cp311-abi3-" in wheel
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", tmp_path], check=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", tmp_path / "bin/python", "install", wheel], check=True)
    (tmp_path / "quickstart.py").write_text((CHECKOUT / "examples/python/quickstart.py").read_text())

    def run(*command):
        env = {"PATH": f"{tmp_path}/bin", "HOME": str(tmp_path)}
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True)

    output = run("python", "quickstart.py")
    assert "[sample_group 2] got 1 of the prompts" in output and "mean reward: 17.0" in output
    assert run("rankwise", "--version") == f"rankwise {rw.__version__}\n"


def test_a_script_may_cache_a_function_and_each_rank_has_its_own_cache(script):
    driver = script("""
        import functools

        @functools.lru_cache(maxsize=50)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        @rw.function(dispatch="balance", chunk=1, collect="flatten")
        def work(numbers):
            return [(fibonacci(*numbers), fibonacci.cache_info().misses, fibonacci.cache_info().maxsize)]

        fibonacci(3)
        with rw.Cluster(cpu=1) as cluster:
            print(cluster.launch(work, [10, 11]))
    """)
    assert driver.output() == "[(55, 11, 50), (89, 12, 50)]\n"
