"""A rank that notes what it was started with, in `seen`, and prints on both streams. ACT may ask for more."""

import json
import os
import signal
import sys
import time
from pathlib import Path

act, _, detail = os.environ.get("ACT", "").partition(":")
rank, size, attempt = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))


def say(text, stream=1):
    os.write(stream, f"<{text}>\n".encode())


def on_signal(number, _frame):
    say(f"rank {rank} got {signal.Signals(number).name}")
    os._exit(0)


def await_all():
    for _ in range(6000):
        if len(list(Path("seen").glob(f"{attempt}.*.json"))) == size:
            return
        time.sleep(0.01)


if act == "signal":
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGALRM"):
        signal.signal(getattr(signal, name), on_signal)
if act == "join":
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=detail, rank=rank, world_size=size)
    dist.barrier()
    say(f"launched: {dist.is_torchelastic_launched()}")
    dist.destroy_process_group()

say(f"out of rank {rank}")
say(f"loss, of rank {rank}")
say(f"err of rank {rank}", stream=2)
note = Path(f"seen/{attempt}.{rank}.new")
note.write_text(json.dumps({"name": __name__, "arguments": sys.argv[1:], "variables": dict(os.environ)}))
note.rename(note.with_suffix(".json"))

if act == "signal":
    if rank == 0:
        await_all()
        os.kill(int(os.environ["LAUNCHER"]), getattr(signal, detail))
    time.sleep(60)
if act == "fail" and rank == size - 1 and attempt < int(detail):
    await_all()
    raise ValueError("this shard is corrupt")
