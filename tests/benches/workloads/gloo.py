"""One rank of Gloo's all-reduce, timed as Rankwise's is."""

import json
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
ranks = dist.get_world_size()
for name, length, runs in (("1", 1, 500), ("16mib", 1 << 22, 20)):
    values = torch.ones(length)
    dist.all_reduce(values)
    start = time.perf_counter()
    for _ in range(runs):
        dist.all_reduce(values, dist.ReduceOp.MAX)
    micros = round((time.perf_counter() - start) / runs * 1e6, 2)
    assert bool((values == ranks).all())
    if dist.get_rank() == 0:
        workload = f"hosts_allreduce_{name}_{ranks}"
        print(json.dumps({"system": "gloo", "workload": workload, "value": micros, "unit": "us"}))
dist.destroy_process_group()
