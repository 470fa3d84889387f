"""The reward model of `cargo run --bin reward_model`. It is an ordinary class, which a Rust trait declares."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rankwise as rw


class Scorer:
    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForSequenceClassification.from_pretrained(model).to(rw.context().device)

    def score(self, pairs: list[dict[str, str]]) -> torch.Tensor:
        """How well each answer fits its question."""
        questions, answers = ([pair[key] for pair in pairs] for key in ("question", "answer"))
        batch = self.tokenizer(questions, answers, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            return self.model(**batch.to(self.model.device)).logits[:, 0]
