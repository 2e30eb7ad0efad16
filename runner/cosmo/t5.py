"""The original T5, written for short texts with many outputs an input.

An input is encoded once and its cross-attention keys are projected once, however many tails and latents
use them. Parameters have transformers' names, so the same adapter fits either implementation.
"""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

from .t5_steps import T5Steps
from .tokens import MASKED, KeysValues, Memory, Tails, key_bias, pad


class Attention(nn.Module):
    def __init__(self, config: dict[str, Any], *, positions: bool = False) -> None:
        super().__init__()
        self.heads, self.max_distance = (
            config["num_heads"],
            config.get("relative_attention_max_distance", 128),
        )
        outer, inner = config["d_model"], config["d_kv"] * self.heads
        self.q, self.k, self.v = (nn.Linear(outer, inner, bias=False) for _ in range(3))
        self.o = nn.Linear(inner, outer, bias=False)
        if positions:
            self.relative_attention_bias = _table(config["relative_attention_num_buckets"], self.heads)

    def split(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, -1, (self.heads, -1)).transpose(1, 2)

    def keys_values(self, states: Tensor) -> KeysValues:
        return self.split(self.k(states)).contiguous(), self.split(self.v(states)).contiguous()

    def mix(self, queries: Tensor, keys_values: KeysValues, bias: Tensor) -> Tensor:
        # At these lengths two products beat the fused kernel, whose bfloat16 gradient is slow on a CPU.
        keys, values = keys_values
        shares = (self.split(queries) @ keys.mT + bias).softmax(-1)
        return (shares @ values).transpose(1, 2).flatten(2)

    def forward(self, states: Tensor, bias: Tensor, keys_values: KeysValues | None = None) -> Any:
        return self.o(self.mix(self.q(states), keys_values or self.keys_values(states), bias))

    def position_bias(self, length: int, *, causal: bool) -> Tensor:
        """[head, query, key]: exact buckets for near positions, logarithmic ones for far."""
        table = self.relative_attention_bias.weight
        places = torch.arange(length, device=table.device)
        ahead = places[None] - places[:, None]
        buckets = len(table) if causal else len(table) // 2
        exact, distance = buckets // 2, ahead.abs()
        far = (distance.clamp(min=1) / exact).log() / math.log(self.max_distance / exact) * (buckets - exact)
        bucket = torch.where(distance < exact, distance, (exact + far.long()).clamp(max=buckets - 1))
        if causal:
            return table[bucket].permute(2, 0, 1).masked_fill(ahead > 0, MASKED)
        return table[bucket + buckets * (ahead > 0)].permute(2, 0, 1)


class FeedForward(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.wi = nn.Linear(config["d_model"], config["d_ff"], bias=False)
        self.wo = nn.Linear(config["d_ff"], config["d_model"], bias=False)

    def forward(self, states: Tensor) -> Any:
        return self.wo(self.wi(states).relu_())


class Norm(nn.RMSNorm):
    """Hands on the type that the linear layers compute in, while the residual stream stays float32."""

    def forward(self, x: Tensor) -> Tensor:
        # Two passes over the states, where torch's own takes four on a CPU.
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        normed: Tensor = (x * (mean_square + self.eps).rsqrt()).mul_(self.weight)
        kind = x.device.type
        return normed.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else normed


def _table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding(rows, width, _weight=torch.empty(rows, width))


def _stack(config: dict[str, Any], depth: int, *, decoder: bool) -> Any:
    def norm() -> Norm:
        return Norm(config["d_model"], config["layer_norm_epsilon"])

    def block(first: bool) -> nn.Module:
        parts: dict[str, nn.Module] = {"SelfAttention": Attention(config, positions=first)}
        if decoder:
            parts["EncDecAttention"] = Attention(config)
        parts["DenseReluDense"] = FeedForward(config)
        layers = [nn.ModuleDict({name: part, "layer_norm": norm()}) for name, part in parts.items()]
        return nn.ModuleDict({"layer": nn.ModuleList(layers)})

    blocks = nn.ModuleList(block(index == 0) for index in range(depth))
    return nn.ModuleDict({"block": blocks, "final_layer_norm": norm()})


class T5(nn.Module):
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        super().__init__()
        self.start, self.end = config["decoder_start_token_id"], config["eos_token_id"]
        with torch.device("meta"):
            self.shared = _table(config["vocab_size"], config["d_model"])
            self.encoder = _stack(config, config["num_layers"], decoder=False)
            self.decoder = _stack(
                config, config.get("num_decoder_layers", config["num_layers"]), decoder=True
            )
        stored = load_file(folder / "model.safetensors")
        self.load_state_dict({name: stored[name].float() for name in self.state_dict()}, assign=True)

    @property
    def embeddings(self) -> Tensor:
        return self.shared.weight

    def encode(self, sources: list[list[int]]) -> Memory:
        ids, present = pad(sources, self.embeddings.device)
        positions = self.encoder.block[0].layer[0].SelfAttention.position_bias(ids.shape[1], causal=False)
        states, bias = self.shared(ids), positions + key_bias(present)
        for block in self.encoder.block:
            own, dense = block.layer
            states = states + own.SelfAttention(own.layer_norm(states), bias)
            states = states + dense.DenseReluDense(dense.layer_norm(states))
        states = self.encoder.final_layer_norm(states)
        crossing = [block.layer[1].EncDecAttention.keys_values(states) for block in self.decoder.block]
        return Memory(states, present, crossing)

    def logits(self, memory: Memory, tails: Tails, latents: Tensor, shortlist: Tensor) -> Tensor:
        """[token, try, shortlist] for every token of every tail, given latents of [tail, try, width].

        An input's tails lie end to end in one row, hidden from each other by the mask. T5's positions
        are relative, so this changes nothing and leaves next to no padding.
        """
        device, tries = latents.device, latents.shape[1]
        ids, present = pad(
            [[t for tail in group for t in (self.start, *tail[:-1])] for group in tails], device
        )
        lengths = torch.tensor([len(tail) for group in tails for tail in group], device=device)
        tail_at = torch.full_like(ids, -1).masked_scatter(present, torch.repeat_interleave(lengths))
        positions = self.decoder.block[0].layer[0].SelfAttention.position_bias(ids.shape[1], causal=True)
        bias = torch.where((tail_at[:, None] == tail_at[..., None])[:, None], positions, MASKED)
        bias, source_bias = bias.repeat_interleave(tries, dim=0), key_bias(memory.present)
        states = (self.shared(ids)[:, None] + latents[tail_at].transpose(1, 2)).flatten(0, 1)
        for block, keys_values in zip(self.decoder.block, memory.keys_values, strict=True):
            own, cross, dense = block.layer
            states = states + own.SelfAttention(own.layer_norm(states), bias)
            by_input = cross.layer_norm(states).reshape(len(ids), -1, states.shape[-1])
            states = states + cross.EncDecAttention(by_input, source_bias, keys_values).view_as(states)
            states = states + dense.DenseReluDense(dense.layer_norm(states))
        real = states.unflatten(0, (-1, tries)).transpose(1, 2)[present]
        return self.project(real, self.embeddings.index_select(0, shortlist))

    def steps(self, memory: Memory, inputs: Tensor, latents: Tensor, shortlist: Tensor) -> T5Steps:
        return T5Steps(self, memory, inputs, latents, shortlist)

    def project(self, states: Tensor, output_embeddings: Tensor) -> Tensor:
        return linear(self.decoder.final_layer_norm(states) * states.shape[-1] ** -0.5, output_embeddings)
