"""Runs a script as `torchrun --run-path` does, which also records its exception in the rank's error file."""

import importlib
import importlib.util
import runpy
import sys

del sys.argv[0]
sys.path[:] = filter(None, sys.path)
run = runpy.run_path
if importlib.util.find_spec("torch"):
    run = importlib.import_module("torch.distributed.elastic.multiprocessing.errors").record(run)
run(sys.argv[0], run_name="__main__")
