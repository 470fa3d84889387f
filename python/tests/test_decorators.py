import subprocess
import sys

import pytest

import rankwise as rw


def plain(self, items):
    pass


def stream(self, items):
    yield


@pytest.mark.parametrize(
    ("options", "code", "fix"),
    [
        ({"dispatch": "slise"}, plain, 'the choices are "all", "slice", "balance", or a function of yours'),
        ({"execute": max}, plain, "`execute` cannot be"),
        ({"chunk": 2}, plain, "`chunk` needs"),
        ({"dispatch": "balance", "chunk": 0}, plain, "a number above 0"),
        ({"concurrent": True}, plain, "make it `async`"),
        ({"execute": "any", "collect": "sum"}, plain, "nothing to collect"),
        ({"execute": "first", "dispatch": "slice"}, plain, "only one rank runs"),
        ({"skip_empty": True}, plain, "`skip_empty` needs"),
        ({"whole": ["items"]}, plain, "nothing is cut here"),
        ({"dispatch": "slice", "whole": ["itms"]}, plain, "`itms`, which is no parameter"),
        ({"retry": True}, stream, "would repeat its items"),
        ({"collect": "flatten"}, stream, "one by one"),
    ],
)
def test_options_that_make_no_sense_raise_at_the_decorator(options, code, fix):
    with pytest.raises(ValueError) as caught:
        rw.function(**options)(code)
    assert fix in str(caught.value) and code.__name__ in str(caught.value)


def test_a_class_that_makes_no_sense_raises_at_the_decorator():
    def mark(**members):
        return rw.worker(group="actor")(type("Odd", (), members))

    with pytest.raises(ValueError, match="no role `critic`"):
        mark(judge=rw.function(group="critic")(lambda self: None))
    with pytest.raises(ValueError, match="no argument to cut"):
        mark(step=rw.function(dispatch="slice")(lambda self: None))
    with pytest.raises(ValueError, match="one `@rankwise.snapshot` and one"):
        mark(save=rw.snapshot(lambda self: None))
    with pytest.raises(TypeError, match="Odd.load"):
        mark(save=rw.snapshot(lambda self: None), load=rw.restore(lambda self: None))
    with pytest.raises(ValueError, match="twice"):
        rw.worker(group=["a", "a"])
    with pytest.raises(TypeError, match="group="):
        rw.worker("sampler")
    with pytest.raises(TypeError, match="no option `dispach`"):
        rw.function(dispach="slice")


TYPED = """
from collections.abc import AsyncIterator, Iterator
from typing import Any, assert_type

import rankwise as rw


def longest(parts: list[str]) -> int:
    return max(map(len, parts))


@rw.worker(group="reward")
class Scorer:
    def __init__(self, bias: float) -> None: ...

    @rw.function()
    def each(self) -> int:
        return 1

    @rw.function(dispatch="slice", collect="flatten")
    def score(self, texts: list[str], scale: float) -> list[float]:
        return []

    @rw.function(execute="any", concurrent=True)
    async def ask(self) -> str:
        return ""

    @rw.function()
    def echo(self, value: Any) -> Any:
        return value

    @rw.function(collect=longest)
    def name(self) -> str:
        return ""

    @rw.function(execute="first")
    async def tokens(self) -> AsyncIterator[str]:
        yield ""

    @rw.function
    def numbers(self) -> Iterator[int]:
        yield 1


@rw.function(dispatch="slice", collect="sum")
def count(lines: list[str]) -> int:
    return 0


async def main(cluster: rw.Cluster) -> None:
    scorer = cluster.spawn(Scorer, 0.5)
    assert_type(scorer.each(), list[int])
    assert_type(scorer.score(["a"], scale=2.0), list[float])
    assert_type(scorer.score.options(timeout=5).start([], 1).result(), list[float])
    assert_type(await scorer.ask.start(), str)
    assert_type(scorer.name(), int)
    assert_type(scorer.echo(1), Any)
    assert_type(scorer.tokens(), rw.Stream[str])
    assert_type(scorer.numbers(), rw.Stream[tuple[int, int]])
    assert_type(cluster.launch(count, ["a"]), int)
    assert_type(cluster.launch(longest, ["a"]), list[int])
    assert_type(rw.Remote([1]).fetch(), list[int])
    cluster.spawn(Scorer, "text")  # type: ignore[arg-type]
    scorer.score(["a"])  # type: ignore[call-arg]
"""


def test_a_checker_knows_a_calls_arguments_and_result(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "typed.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert checked.returncode == 0, checked.stdout
