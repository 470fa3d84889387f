"""Rank 5 stays in a loop, and the others in a barrier. They print for as long as there is no file `quiet`."""

import os
import threading


def keep_printing():
    while not os.path.exists("quiet"):
        os.write(1, b".\n")
        threading.Event().wait(0.2)


def load_batch():
    for _ in range(10**12): pass  # fmt: skip


def train():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    print(f"rank {dist.get_rank()} is there\n", end="")
    if dist.get_rank() == 5:
        load_batch()
    dist.barrier()
    dist.destroy_process_group()


threading.Thread(target=keep_printing, daemon=True).start()
train()
