"""How alike answers and generated clauses are: the cosine of their sentence embeddings."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from .. import weights_folder
from .hub import load_quietly
from .serving import serve

TEXTS_A_PASS = 128


class SentenceEncoder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokenizer: Any = AutoTokenizer.from_pretrained(weights_folder(name))
        self.network = load_quietly(AutoModel, weights_folder(name))

    def forward(self, texts: list[str]) -> Tensor:
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(
            self.network.device
        )
        summed = (self.network(**inputs)[0].float() * inputs["attention_mask"][..., None]).sum(1)
        return nn.functional.normalize(summed)


def load(device: str, name: str, precision: str) -> Callable[..., list[Any]]:
    return serve(SentenceEncoder(name), cosines, device, precision)


def cosines(model: SentenceEncoder, batch: list[list[list[str]]]) -> list[list[list[float]]]:
    """For each [clauses, answers], the table of [clause][answer]."""
    texts = sorted({text for pair in batch for side in pair for text in side}, key=lambda t: (len(t), t))
    passes = [model(texts[start : start + TEXTS_A_PASS]) for start in range(0, len(texts), TEXTS_A_PASS)]
    vector = dict(zip(texts, torch.cat(passes).cpu().double().numpy(), strict=True))
    return [
        [[round(float(vector[clause] @ vector[answer]), 4) for answer in answers] for clause in clauses]
        for clauses, answers in batch
    ]
