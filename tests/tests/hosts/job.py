"""Two ranks on two hosts pass arrays through a call, a `Remote` and a collective. Then one raises."""

import os
import sys

import numpy as np

import rankwise as rw


@rw.worker
class Stage:
    def __init__(self):
        print("built")

    @rw.function
    def host(self):
        return os.uname().nodename

    @rw.function(dispatch="slice", collect="flatten")
    def keep(self, numbers):
        # Unevenly, so that the second rank has to fetch a part from the first.
        return rw.Remote(np.concatenate([numbers, np.zeros(1000 * (1 - rw.context().rank), numbers.dtype)]))

    @rw.function(dispatch="slice", collect="first")
    def add(self, rows):
        total = np.array(rows.fetch().sum())
        rw.context().comm.all_reduce(total)
        return int(total)

    @rw.function
    def fail(self):
        raise ValueError("on purpose")


groups = {"default": {"device": "CPU", "ranks": 2, "workers": ["default"], "strategy": "strict_spread"}}
with rw.Cluster({"device_groups": groups}) as cluster:
    print("main runs")
    stage = cluster.spawn(Stage)
    print(f"on {stage.host()} the sum is {stage.add(stage.keep(np.arange(1_000_000)))}")
    try:
        stage.fail.options(on_rank=1)()
    except rw.Error as error:
        print(error)
        sys.exit(3)
