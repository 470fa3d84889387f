"""Teaches SmolLM2 to answer with numbers, by GRPO, in the shape of a verl job.

Samplers generate, a reward group scores, DDP trainers step, and the new weights go straight to the samplers.
"""

import argparse
from typing import Any

import numpy as np

import rankwise as rw

PROMPTS = ["My favourite is", "The answer is", "It costs", "We need"]
NEW_TOKENS = 6


class Policy:
    """The model, of which the last two layers learn."""

    def __init__(self, name: str) -> None:
        # Only here, so that the driver and the reward group start without them.
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.device = rw.context().device
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(self.device)
        self.model.requires_grad_(False)
        self.weights = list(self.model.model.layers[-2:].requires_grad_().parameters())

    def share_weights(self) -> None:
        """Both groups call this. The first trainer's weights replace everyone's."""
        comm = rw.context().comm.across("trainer", "sampler")
        for weight in self.weights:
            on_host = weight.detach().cpu()
            comm.broadcast(on_host, root=0)
            weight.data.copy_(on_host)


@rw.worker(group="sampler")
class Sampler(Policy):
    def __init__(self, name: str) -> None:
        import torch

        super().__init__(name)
        torch.manual_seed(rw.context().rank_seed)

    @rw.function(execute="first")
    def width(self, prompts: list[str]) -> int:
        """The most tokens of any. Every sampler pads to that, so that their rollouts can be joined."""
        return max(map(len, self.tokenizer(prompts)["input_ids"]))

    @rw.function(dispatch="slice", collect="flatten", skip_empty=True)
    def generate(self, prompts: list[str], width: int) -> tuple[list[str], Any]:
        """The answers, and for the trainers a reference to their tokens, which stay here."""
        batch = self.tokenizer(prompts, padding="max_length", max_length=width, return_tensors="pt").to(self.device)
        sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        tokens = self.model.generate(**batch, **sampling)
        mask = tokens.new_ones(tokens.shape)
        mask[:, :width] = batch["attention_mask"]
        return self.tokenizer.batch_decode(tokens[:, width:]), rw.Remote({"input_ids": tokens, "attention_mask": mask})

    @rw.function
    def take_weights(self) -> None:
        self.share_weights()


@rw.worker(group="reward")
class Reward:
    @rw.function(dispatch="slice", collect="flatten")
    def score(self, answers: list[str]) -> list[float]:
        return [min(sum(map(str.isdigit, answer)) / NEW_TOKENS, 1) for answer in answers]


@rw.worker(group="trainer")
class Trainer(Policy):
    def __init__(self, name: str, learning_rate: float) -> None:
        import torch

        super().__init__(name)
        torch.distributed.init_process_group("gloo" if self.device == "cpu" else None)
        self.parallel = torch.nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.Adam(self.weights, learning_rate)

    @rw.function(dispatch="slice", collect="mean")
    def step(self, rollouts: rw.Remote[Any], advantages: Any) -> float:
        batch = {name: column.to(self.device) for name, column in rollouts.fetch().items()}
        logits = self.parallel(**batch, logits_to_keep=NEW_TOKENS + 1).logits[:, :-1]
        chosen = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, -NEW_TOKENS:, None])
        loss = -(chosen.sum(dim=(1, 2)) * chosen.new_tensor(advantages)).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return float(loss.item())

    @rw.function
    def give_weights(self) -> None:
        self.share_weights()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--config", help="with the roles sampler, reward and trainer (default: 2, 1 and 2 CPU ranks)")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--answers", type=int, default=8, help="for each prompt")
parser.add_argument("--learning-rate", type=float, default=2e-3)
options = parser.parse_args()

sizes = {"sampler": 2, "reward": 1, "trainer": 2}
groups = {role: {"device": "CPU", "ranks": ranks, "workers": [role]} for role, ranks in sizes.items()}
with rw.Cluster(options.config or {"device_groups": groups}) as cluster:
    sampler = cluster.spawn(Sampler, options.model)
    reward = cluster.spawn(Reward)
    trainer = cluster.spawn(Trainer, options.model, options.learning_rate)

    width = sampler.width(PROMPTS)
    for step in range(options.steps):
        answers, rollouts = sampler.generate([prompt for prompt in PROMPTS for _ in range(options.answers)], width)
        rewards = np.reshape(reward.score(answers), (len(PROMPTS), options.answers))
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-6)
        trainer.step(rollouts, advantages.ravel())
        giving = trainer.give_weights.start()
        sampler.take_weights()
        giving.result()
        print(f"step {step}: mean reward {rewards.mean():.3f}, as in {PROMPTS[0]}{answers[0]!r}")
