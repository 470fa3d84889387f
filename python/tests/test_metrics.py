"""A job's own numbers."""

import json
import os
import subprocess
import sys

import numpy as np
from helpers import Probe, fails

import rankwise as rw


def test_any_kind_of_number_reaches_the_status():
    def record():
        import torch

        context = rw.context()
        context.metric("int", context.rank)
        context.metric("numpy", np.float32(0.5))
        context.metric("tensor", torch.ones(1, requires_grad=True) * 3)
        context.metric("nan", float("nan"))

    with rw.Cluster(cpu=2) as cluster:
        probe = cluster.spawn(Probe)
        probe.run(record)
        with fails("METHOD", "TypeError", "str"):
            probe.one(lambda: rw.context().metric("text", "1"))
        status = json.loads(subprocess.check_output([sys.executable, "-m", "rankwise", "status", "--json"]))
    (job,) = (job for job in status["jobs"] if f"(pid {os.getpid()} " in job["name"] and job["metrics"])
    assert {metric["name"]: list(metric["latest"].values()) for metric in job["metrics"]} == {
        "int": [0, 1],
        "numpy": [0.5, 0.5],
        "tensor": [3, 3],
        "nan": [None, None],
    }
