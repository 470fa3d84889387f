"""The unchanged ms-swift, on SmolLM2. It would contact its own hub, so it runs with loopback only."""

import importlib.util
import json
import os
import pathlib
import signal
import sys
import time

import pytest
from helpers import marked

pytestmark = pytest.mark.needs("root, ms-swift, and the model from huggingface.co")

WITH_RANKWISE = [sys.executable, "-m", "rankwise.swift"]
ALONE = [sys.executable, "-m", "swift.cli.main"]
OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]

# It scores by length, so that the file depends on every score having reached its own answer.
REWARD = """
import os

from swift.rewards import ORM, orms
from swift.utils import get_dist_setting, use_hf_hub

class Length(ORM):
    def __call__(self, infer_requests, **kwargs):
        assert use_hf_hub()
        if devices := os.getenv("CUDA_VISIBLE_DEVICES"):
            assert len(devices.split(",")) == get_dist_setting()[3]
        return [1 / len(request.messages[-1]["content"]) for request in infer_requests]

orms["length"] = Length
"""


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    assert importlib.util.find_spec("ray") is None
    folder = tmp_path_factory.mktemp("swift")
    pairs = [("Name a colour.", "Red"), ("Say hello.", "Hi"), ("What is 2 + 2?", "4"), ("Name a fruit.", "Fig")]
    rows = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    names = "config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    files = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names]
    return {
        "model": os.path.dirname(files[0]),
        "model_type": "llama",
        "template": "chatml",
        "torch_dtype": "float32",
        "dataset": str(folder / "data.jsonl"),
        "external_plugins": str(folder / "reward.py"),
        "dataset_shuffle": False,
        "use_hf": True,
    }


def sampling(common, samplers=None, judges=1, **more):
    groups = {
        "samplers": {"device": "CPU", "ranks": samplers, "workers": ["sampler"]},
        "judges": {"device": "GPU", "ranks": list(range(judges)), "workers": ["prm", "orm"]},
    }
    own = {
        "sampler_engine": "transformers",
        "engine_kwargs": {"template_type": "chatml"},
        "temperature": 0,
        "num_return_sequences": 1,
        "max_new_tokens": 6,
        "num_sampling_batch_size": 2,
        "orm_model": "length",
        "output_file": "samples.jsonl",
    }
    return common | own | ({"use_ray": True, "device_groups": groups} if samplers else {}) | more


def training(common, **more):
    own = {
        "check_model": False,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "max_steps": 3,
        "gradient_accumulation_steps": 1,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "dataloader_num_workers": 0,
        "device_groups": {"nproc_per_node": 2, "default": {"device": "CPU", "ranks": 2, "workers": ["default"]}},
    }
    return common | own | more


@pytest.fixture
def swift(program, tmp_path):
    def start(launcher, command, config, name, **env):
        file = tmp_path / f"{name}.json"
        file.write_text(json.dumps(config | {"output_dir": str(tmp_path / name)}))
        home = {"MODELSCOPE_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "cache")}
        # The judges' GPUs are only declared. No judge uses one.
        env["RANKWISE_DEVICES"] = "gpu:3"
        return program([*OFFLINE, *launcher, command, file], OMP_NUM_THREADS="1", **home, **env)

    return start


def test_sample_writes_the_file_that_it_writes_alone(swift, common, tmp_path):
    """With 3 samplers there are fewer prompts than ranks, and with 3 judges fewer answers."""
    alone = swift(WITH_RANKWISE, "sample", sampling(common), "alone")
    for samplers, judges in (1, 3), (2, 1), (3, 1):
        output = swift(WITH_RANKWISE, "sample", sampling(common, samplers, judges), str(samplers)).output()
        assert f"[samplers {samplers - 1}]" in output
        assert "differs" not in output
    assert "runs by itself" in alone.output()
    files = [(tmp_path / name / "samples.jsonl").read_text() for name in ("alone", "1", "2", "3")]
    assert [json.loads(line)["messages"][1]["content"] for line in files[0].splitlines()] == ["Red", "Hi", "4", "Fig"]
    assert files == files[:1] * 4


def losses(folder):
    (log,) = folder.glob("*/logging.jsonl")
    return [entry["loss"] for entry in map(json.loads, log.read_text().splitlines()) if "loss" in entry]


def test_sft_has_the_losses_that_it_has_under_torchrun(swift, common, tmp_path):
    swift(ALONE, "sft", training(common), "torchrun", NPROC_PER_NODE="2", MASTER_ADDR="127.0.0.1").output()
    swift(WITH_RANKWISE, "sft", training(common, use_ray=True), "ours").output()
    assert len(set(losses(tmp_path / "ours"))) == 3
    assert losses(tmp_path / "ours") == losses(tmp_path / "torchrun")


def pid_of(job, group, rank):
    title = f"rankwise::worker {group} {rank}".encode()
    (pid,) = (pid for pid in marked(job.mark) if title in pathlib.Path(f"/proc/{pid}/cmdline").read_bytes())
    return pid


@pytest.mark.parametrize("command", ["sample", "sft"])
def test_a_killed_rank_ends_the_job_by_name_with_no_grace(swift, common, command):
    """Under `sample` that rank is idle, while the driver waits for another group, which never answers."""
    config, sign, group, rank = {
        "sample": (sampling(common, 1, dataset=common["dataset"] + "#1000"), "Sampling index:1", "judges", 0),
        "sft": (training(common, use_ray=True, max_steps=100_000), "'loss'", "default", 1),
    }[command]
    patient = {"rankwise": {"shutdown_grace": "1h", "liveness_timeout": "1h"}}
    job = swift(WITH_RANKWISE, command, config | patient, "killed")
    job.read_until(sign)
    if command == "sample":
        os.kill(pid_of(job, "samplers", 0), signal.SIGSTOP)
    os.kill(pid_of(job, group, rank), signal.SIGKILL)
    killed = time.monotonic()
    status, output = job.finish()
    print(f"it ended {time.monotonic() - killed:.2f} s after the kill")
    assert status == 1
    assert f"group `{group}`, rank {rank}" in output.split("error: ")[-1], output
    assert "SIGKILL" in output
    assert marked(job.mark) == []


def test_ctrl_c_ends_the_job_with_no_grace(swift, common):
    config = training(common, use_ray=True, max_steps=100_000, rankwise={"shutdown_grace": "1h"})
    job = swift(WITH_RANKWISE, "sft", config, "interrupted")
    job.read_until("'loss'")
    os.kill(job.pid, signal.SIGINT)
    status, output = job.finish()
    assert (status, output.splitlines()[-1]) == (130, "error: interrupted"), output
    assert marked(job.mark) == []


def test_a_missing_role_is_said_before_any_rank_starts(swift, common):
    config = sampling(common, 1)
    config["device_groups"]["samplers"]["workers"] = ["samplr"]
    status, output = swift(WITH_RANKWISE, "sample", config, "misspelt").finish()
    assert status == 1
    assert "no device group has the role `sampler`" in output
    assert "judges 0" not in output
    assert "warning: group" not in output


@pytest.mark.parametrize(("body", "said"), [("pass", "error: "), ("{} = None", "warning: ")])
def test_another_helper_is_said_at_the_start(program, tmp_path, body, said):
    (tmp_path / "swift").mkdir()
    names = "initialize = teardown = ray_inited = is_worker = worker = execute_all_sync"
    files = {"__init__": "", "version": "__version__ = '9.9'", "ray_utils": f"class RayHelper: {body.format(names)}"}
    for name, source in files.items():
        (tmp_path / "swift" / f"{name}.py").write_text(source)
    (tmp_path / "job.yaml").touch()
    _, output = program([*WITH_RANKWISE, "sft", tmp_path / "job.yaml"], PYTHONPATH=str(tmp_path)).finish()
    assert output.startswith(f"{said}the `RayHelper` of ms-swift 9.9 differs from that of 4.6.0")
