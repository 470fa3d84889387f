"""A sampler group continues prompts, and a reward group scores the results."""

import sys

import rankwise as rw


@rw.worker(group="sampler")
class Sampler:
    def __init__(self, ending: str) -> None:
        self.ending = ending

    @rw.function(dispatch="slice", collect="flatten")
    def generate(self, prompts: list[str]) -> list[str]:
        print(f"got {len(prompts)} of the prompts")
        return [f"{prompt} {self.ending} {rw.context().rank}" for prompt in prompts]


@rw.worker(group="reward")
class Reward:
    @rw.function(dispatch="slice", collect="mean")
    def score(self, texts: list[str]) -> float:
        return sum(map(len, texts)) / max(len(texts), 1)


CONFIG = {
    "device_groups": {
        "sample_group": {"device": "CPU", "ranks": 3, "workers": ["sampler"]},
        "reward_group": {"device": "CPU", "ranks": 2, "workers": ["reward"]},
    }
}

with rw.Cluster(sys.argv[1] if len(sys.argv) > 1 else CONFIG) as cluster:
    sampler = cluster.spawn(Sampler, "from rank")
    reward = cluster.spawn(Reward)

    texts = sampler.generate(["Hello", "Bonjour", "Hola", "Ciao"])
    print(texts)
    print("mean reward:", reward.score(texts))
