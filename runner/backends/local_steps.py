"""Next-token logits for a batch of prompts, one step at a time, for both kinds of hub model."""

from typing import Any

import torch
from torch import Tensor


class CausalSteps:
    """Prompts are left-padded, so every row's next token is in the last place."""

    def __init__(self, model: Any, ids: Tensor, mask: Tensor) -> None:
        self.model, self.ids, self.mask = model, ids, mask.long()
        self.cache: Any = None

    def logits(self) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -self.ids.shape[1] :]
        return self._forward(input_ids=self.ids, position_ids=positions, logits_to_keep=1)

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        """Go on with `rows` alone, each followed by its token."""
        self._keep(rows, tokens)
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)

    def _keep(self, rows: Tensor, tokens: Tensor) -> None:
        if len(rows) < len(self.mask):
            self.cache.reorder_cache(rows)
        self.ids, self.mask = tokens[:, None], self.mask[rows]

    def _forward(self, **inputs: Any) -> Tensor:
        output = self.model(**inputs, attention_mask=self.mask, cache=self.cache, use_cache=True)
        self.cache = output.cache
        logits: Tensor = output.logits[:, -1].float()
        return logits


class Seq2SeqSteps(CausalSteps):
    """The prompt goes through the encoder once, and the decoder starts from its start token."""

    def __init__(self, model: Any, ids: Tensor, mask: Tensor) -> None:
        super().__init__(model, torch.full_like(ids[:, :1], model.config.decoder_start_token_id), mask)
        self.encoded = model.get_encoder()(input_ids=ids, attention_mask=self.mask).last_hidden_state

    def logits(self) -> Tensor:
        return self._forward(decoder_input_ids=self.ids, encoder_outputs=(self.encoded,))

    def advance(self, rows: Tensor, tokens: Tensor) -> None:
        self._keep(rows, tokens)
        self.encoded = self.encoded[rows]
