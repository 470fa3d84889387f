"""Times calls and bulk data through the Python API, and checks every result. It prints one JSON line for each figure."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rankwise as rw

MIB = 1 << 20


@rw.worker
class Subject:
    @rw.function
    def echo(self, value: Any) -> Any:
        return value

    @rw.function
    def read_each_page(self, data: Any) -> int:
        return int(data[::4096].sum())

    @rw.function(dispatch="slice", collect="flatten")
    def double(self, numbers: Any) -> Any:
        return 2 * numbers

    @rw.function(dispatch="slice", collect="flatten")
    def lengths(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]


def measure(workload: str, runs: int, work: Callable[[], Any], expected: Any, calls: int = 1) -> None:
    """The median of `runs`, after a tenth as many to warm up."""
    if not np.array_equal(work(), expected):
        raise SystemExit(f"{workload} gave a wrong result")
    times = []
    for _ in range(runs + runs // 10):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    micros = statistics.median(times[-runs:]) * 1e6 / calls
    print(json.dumps({"system": "rankwise_python", "workload": workload, "value": round(micros, 1), "unit": "us"}))


sizes = {f"r{ranks}": ranks for ranks in (1, 4, 16)}
groups = {name: {"device": "CPU", "ranks": ranks, "workers": [name]} for name, ranks in sizes.items()}
with rw.Cluster({"device_groups": groups}) as cluster:
    one, four, sixteen = (cluster.spawn_in(name, Subject) for name in sizes)

    def in_flight_together() -> list[list[int]]:
        calls = [one.echo.start(7) for _ in range(1000)]
        return [call.result() for call in calls]

    measure("call_p50", 2000, lambda: one.echo(7), [7])
    measure("pipelined_call", 10, in_flight_together, [[7]] * 1000, calls=1000)
    measure("fanout_4", 1000, lambda: four.echo(7), [7] * 4)
    measure("fanout_16", 200, lambda: sixteen.echo(7), [7] * 16)

    floats, texts = np.arange(MIB, dtype=np.float32), [f"{number:32}" for number in range(10_000)]
    small, large = np.ones(MIB, np.uint8), np.ones(64 * MIB, np.uint8)
    measure("slice_f32_4", 50, lambda: four.double(floats), 2 * floats)
    measure("slice_strings_4", 50, lambda: four.lengths(texts), [32] * len(texts))
    measure("echo_1mib", 100, lambda: one.echo(small)[0], small)
    measure("echo_64mib", 10, lambda: one.echo(large)[0], large)
    measure("broadcast_64mib_4", 10, lambda: four.read_each_page(large), [16384] * 4)
