"""An ordinary DistributedDataParallel script, which knows nothing of its launcher.

Usage: ddp.py CHECKPOINT [kill|raise]. With the second argument, the last rank fails once at step 12.
"""

import os
import signal
import sys

import torch
import torch.distributed as dist

# DDP imports it. Once there is a process group, its default arguments would keep that for good.
import torch.distributed.nn

checkpoint, fault = sys.argv[1], sys.argv[2:]
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
inputs = torch.randn(256, 8)
targets = inputs.sin().sum(1, keepdim=True)
network = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
first = 0
if os.path.exists(checkpoint):
    first, state = torch.load(checkpoint)
    network.load_state_dict(state)
    print(f"resuming from step {first}\n", end="")
model = torch.nn.parallel.DistributedDataParallel(network)

for step in range(first, 20):
    if fault and (step, first, rank) == (12, 0, ranks - 1):
        if fault == ["kill"]:
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError("this shard is corrupt")
    model.zero_grad()
    torch.nn.functional.mse_loss(model(inputs[rank::ranks]), targets[rank::ranks]).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    if rank == 0 and step == 9:
        torch.save((step + 1, network.state_dict()), checkpoint)

if rank == 0:
    print(f"final loss {torch.nn.functional.mse_loss(network(inputs), targets).item():.9f}\n", end="")
dist.barrier()
# Gloo's threads end with the group's last reference. One that outlives the interpreter can abort the process.
del model
dist.destroy_process_group()
