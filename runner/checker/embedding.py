"""Pool loaders for sentence embeddings: the mean of an encoder's token states, at unit length."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import transformers

from .. import weights_folder


@cache
def _encoder(device: str, name: str) -> Callable[[list[str]], torch.Tensor]:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(weights_folder(name))
    model = transformers.AutoModel.from_pretrained(weights_folder(name)).to(device).eval()

    def encode(texts: list[str]) -> torch.Tensor:
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(device)
        states = model(**inputs).last_hidden_state.float() * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(1))

    return encode


def load_vectors(device: str, name: str) -> Callable[[list[list[str]]], list[list[float]]]:
    """Items are `[text]`."""
    encode = _encoder(device, name)
    return lambda batch: encode([text for (text,) in batch]).double().round(decimals=5).tolist()


def load_similarity(device: str, name: str) -> Callable[[list[list[str]]], list[float]]:
    """Items are `[text, text]`, and results their cosines."""
    encode = _encoder(device, name)

    def compare(batch: list[list[str]]) -> list[float]:
        first, second = (encode(list(texts)) for texts in zip(*batch, strict=True))
        return (first * second).sum(1).tolist()

    return compare
