"""The examples on real models."""

import pathlib
import re
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.needs("transformers, and the models from huggingface.co")

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples" / "python"


def test_the_indexer_has_the_vectors_of_one_plain_process(program, tmp_path):
    passages = [f"Passage {number} is about {'very ' * (number % 7)}small\u2028things." for number in range(40)]
    (tmp_path / "corpus").write_text("\n".join(passages))
    indexer = program([sys.executable, EXAMPLES / "index.py", tmp_path / "corpus", tmp_path / "index.npz"])
    assert "40/40" in indexer.output()

    import torch
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        plain = [model(**tokenizer(passage, return_tensors="pt")).last_hidden_state[0] for passage in passages]
    index = np.load(tmp_path / "index.npz")
    assert list(index["lengths"]) == list(map(len, plain))
    np.testing.assert_allclose(index["vectors"], torch.nn.functional.normalize(torch.cat(plain)), rtol=0, atol=1e-5)


def test_post_training_raises_the_reward(program):
    output = program([sys.executable, EXAMPLES / "post_train.py", "--steps", "4"]).output()
    rewards = list(map(float, re.findall(r"mean reward ([\d.]+)", output)))
    assert len(rewards) == 4
    assert rewards[-1] > rewards[0] + 0.2, output
