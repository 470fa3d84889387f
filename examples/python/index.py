"""Embeds every token of each line of a file, as ColBERT's indexer does: one function, launched on all ranks."""

import argparse
import functools
import pathlib
from typing import Any

import numpy as np
from tqdm import tqdm

import rankwise as rw


@functools.cache
def load(name: str) -> tuple[Any, Any]:
    """Once on each rank. The driver never imports PyTorch."""
    from transformers import AutoModel, AutoTokenizer

    return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).requires_grad_(False)


@rw.function(dispatch="balance", chunk=16, collect="flatten")
def embed(passages: list[str], name: str) -> tuple[Any, Any]:
    """A unit vector for each token, and how many tokens each passage has."""
    tokenizer, model = load(name)
    batch = tokenizer(passages, padding=True, truncation=True, return_tensors="pt").to(rw.context().device)
    is_token = batch["attention_mask"].bool()
    vectors = model.to(rw.context().device)(**batch).last_hidden_state[is_token]
    return (vectors / vectors.norm(dim=1, keepdim=True)).cpu().numpy(), is_token.sum(dim=1).cpu().numpy()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", type=pathlib.Path, help="one passage on each line, also on a blank one")
parser.add_argument("index", help="the .npz file to write")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--device", default="CPU")
parser.add_argument("--ranks", type=int, default=2)
options = parser.parse_args()

with options.corpus.open(encoding="utf-8-sig") as corpus:
    passages = [line.removesuffix("\n") for line in corpus]
if not passages:
    parser.error(f"{options.corpus} has no passages")
group = {"device": options.device, "ranks": options.ranks, "workers": ["default"]}
with rw.Cluster({"device_groups": {"indexers": group}}) as cluster, tqdm(unit="passage") as bar:
    vectors, lengths = cluster.launch.options(progress=bar)(embed, passages, options.model)
np.savez(options.index, vectors=vectors, lengths=lengths)
print(f"{len(vectors)} vectors of {len(lengths)} passages")
