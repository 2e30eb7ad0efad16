"""The first output token of a T5 model, which is all that a yes-or-no score needs.

Three savings over `model(...)`: padding never reaches a linear layer; a decoder that has one position
attends to itself with weight 1; and its single query is carried into the encoder's space, so that keys
and values are not projected for every prompt position.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class T5FirstToken:
    """Works on the model's own weights. Sums, norms and the output layer are in float32."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config
        self.dtype = model.shared.weight.dtype
        self.output_weight = model.lm_head.weight.float()

    def __call__(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Logits for right-padded prompts, one row each."""
        padding = torch.where(mask, 0.0, -torch.inf)[:, None, :]
        state = self._decode(self._encode(ids, mask, padding), padding)
        if self.config.scale_decoder_outputs:
            state = state * self.config.d_model**-0.5
        return functional.linear(state, self.output_weight)

    def _encode(self, ids: Tensor, mask: Tensor, padding: Tensor) -> Tensor:
        encoder = self.model.encoder
        length = ids.shape[1]
        bias = encoder.block[0].layer[0].SelfAttention.compute_bias(length, length).float() + padding[:, None]
        # Each padded place borrows an earlier token's row; `padding` keeps it out of every sum.
        spread = (mask.flatten().cumsum(0) - 1).view_as(mask)
        state = encoder.embed_tokens(ids[mask]).float()
        for block in encoder.block:
            attending, feeding = block.layer
            attention = attending.SelfAttention
            normed = self._norm(state, attending.layer_norm).to(self.dtype)
            query, key, value = (
                self._heads(project(normed).float()[spread]).transpose(1, 2)
                for project in (attention.q, attention.k, attention.v)
            )
            mixed = functional.scaled_dot_product_attention(query, key, value, bias, scale=1.0)
            state += attention.o(mixed.transpose(1, 2)[mask].flatten(1).to(self.dtype))
            state += self._feed_forward(state, feeding)
        return self._norm(state, encoder.final_layer_norm)[spread]

    def _decode(self, encoded: Tensor, padding: Tensor) -> Tensor:
        decoder = self.model.decoder
        state = (
            decoder.embed_tokens.weight[self.config.decoder_start_token_id].float().repeat(len(encoded), 1)
        )
        for block in decoder.block:
            own, crossing, feeding = block.layer
            state += own.SelfAttention.o(
                own.SelfAttention.v(self._norm(state, own.layer_norm).to(self.dtype))
            )
            state += self._cross_attend(state, crossing, encoded, padding)
            state += self._feed_forward(state, feeding)
        return self._norm(state, decoder.final_layer_norm)

    def _cross_attend(self, state: Tensor, layer: Any, encoded: Tensor, padding: Tensor) -> Tensor:
        attention = layer.EncDecAttention
        by_head = (self.config.num_heads, self.config.d_kv, -1)
        query = self._heads(attention.q(self._norm(state, layer.layer_norm).to(self.dtype)))
        probe = torch.einsum("bhk,hkd->bhd", query, attention.k.weight.view(by_head)).float()
        weights = (probe @ encoded.transpose(1, 2) + padding).softmax(-1)
        mixed = torch.einsum(
            "bhd,hkd->bhk", (weights @ encoded).to(self.dtype), attention.v.weight.view(by_head)
        )
        result: Tensor = attention.o(mixed.flatten(1))
        return result

    def _feed_forward(self, state: Tensor, layer: Any) -> Tensor:
        result: Tensor = layer.DenseReluDense(self._norm(state, layer.layer_norm).to(self.dtype))
        return result

    def _norm(self, state: Tensor, norm: Any) -> Tensor:
        return functional.rms_norm(state, state.shape[-1:], norm.weight.float(), norm.variance_epsilon)

    def _heads(self, projected: Tensor) -> Tensor:
        return projected.view(*projected.shape[:-1], self.config.num_heads, self.config.d_kv)
