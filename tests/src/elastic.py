"""A DistributedDataParallel script that goes on from its checkpoint at any size, and ends once a file `stop` is there.

Each step is on the whole batch, so the weights do not depend on the sizes. At the end it checks that they do not.
"""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed.nn

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()


def fresh():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 1).double(), torch.randn(60, 8).double()


def learn(model, inputs):
    model.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True)).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.001 * parameter.grad


(network, inputs), first = fresh(), 0
if os.path.exists("state.pt"):
    first, state = torch.load("state.pt")
    network.load_state_dict(state)
model = torch.nn.parallel.DistributedDataParallel(network)

for step in range(first, 10_000):
    learn(model, inputs[rank::ranks])
    if rank == 0:
        torch.save((step + 1, network.state_dict()), "state.new")
        os.rename("state.new", "state.pt")
        print(f"a step on {ranks} ranks\n", end="")
    is_last = torch.tensor(os.path.exists("stop"))
    dist.broadcast(is_last, 0)
    if is_last:
        break
    time.sleep(0.05)

alone, _ = fresh()
for _ in range(step + 1):
    learn(alone, inputs)
torch.testing.assert_close(network.weight, alone.weight)
dist.barrier()
del model
dist.destroy_process_group()
