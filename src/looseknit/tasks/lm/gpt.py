"""A small GPT in Llama's form: RMS norms, rotary positions, SwiGLU and tied embeddings.

It is written out here because importing Transformers takes each worker seconds. Its parameters
have the names of `LlamaModel`'s, so that an export is a plain copy.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from torch.utils.checkpoint import checkpoint

from looseknit.tasks.lm.model import LanguageModel
from looseknit.tasks.lm.settings import HEAD_SIZE, GptShape

_ROTARY_BASE, _NORM_EPS, _FIRST_SPREAD = 10_000.0, 1e-6, 0.02

Rotation = tuple[Tensor, Tensor]
Past = list[Tensor]
"""A layer's keys and values so far, or nothing before the first token."""


class Gpt(LanguageModel):
    def __init__(self, shape: GptShape, context: int, activation_checkpointing: bool) -> None:
        super().__init__()
        self.shape, self.longest, self._recompute = shape, context, activation_checkpointing
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.width)
        self.layers = nn.ModuleList(_TransformerBlock(shape.width) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, _NORM_EPS)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                # As in GPT-2, so that the residual stream does not grow with the depth.
                is_output = name.endswith(("o_proj.weight", "down_proj.weight"))
                nn.init.normal_(weight, std=_FIRST_SPREAD / (2 * shape.layers) ** (is_output / 2))

    def forward(self, windows: Tensor) -> Tensor:
        ids, positions = windows.unbind(-1)
        places, mask = torch.arange(ids.shape[1], device=ids.device), None
        if (positions != places).any():  # attention is faster with no mask
            back = places[:, None] - places
            mask = (back >= 0) & (back <= positions[:, None, :, None])
        x, rotation = self.embed_tokens(ids), _rotation(places)  # only distances matter
        for layer in self.layers:
            if self._recompute and self.training:
                x = checkpoint(layer, x, rotation, mask, use_reentrant=False)
            else:
                x = layer(x, rotation, mask)
        return self._logits(x)

    def read_on(self, ids: Tensor, cache: list[Past] | None) -> tuple[Tensor, list[Past]]:
        known = cache[0][0].shape[2] if cache else 0
        cache, places = (
            cache or [[] for _ in self.layers],
            torch.arange(len(ids), device=ids.device),
        )
        x, rotation = self.embed_tokens(ids[None, known:]), _rotation(places[known:])
        for layer, past in zip(self.layers, cache, strict=True):
            x = layer(x, rotation, places[known:, None] >= places, past)
        return self._logits(x[0, -1]), cache

    def as_transformers(self) -> Any:
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=self.shape.vocab_size,
            hidden_size=self.shape.width,
            intermediate_size=_inner_width(self.shape.width),
            num_hidden_layers=self.shape.layers,
            num_attention_heads=self.shape.width // HEAD_SIZE,
            max_position_embeddings=self.longest,
            rope_parameters={"rope_type": "default", "rope_theta": _ROTARY_BASE},
            rms_norm_eps=_NORM_EPS,
            tie_word_embeddings=True,
        )
        llama = LlamaForCausalLM(config)
        llama.model.load_state_dict(self.state_dict())
        return llama

    def _logits(self, x: Tensor) -> Tensor:
        return linear(self.norm(x), self.embed_tokens.weight)


class _TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(width, _NORM_EPS)
        self.self_attn = _Attention(width)
        self.post_attention_layernorm = nn.RMSNorm(width, _NORM_EPS)
        self.mlp = _SwiGlu(width)

    def forward(
        self, x: Tensor, rotation: Rotation, mask: Tensor | None, past: Past | None = None
    ) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, mask, past)
        return x + self.mlp(self.post_attention_layernorm(x))


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        projections = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = projections

    def forward(
        self, x: Tensor, rotation: Rotation, mask: Tensor | None, past: Past | None
    ) -> Tensor:
        q, k, v = (  # (batch, heads, time, HEAD_SIZE)
            project(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = _rotate(q, rotation), _rotate(k, rotation)
        if past:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        if past is not None:
            past[:] = k, v
        mixed = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class _SwiGlu(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, _inner_width(width), bias=False)
        self.up_proj = nn.Linear(width, _inner_width(width), bias=False)
        self.down_proj = nn.Linear(_inner_width(width), width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x))


def _inner_width(width: int) -> int:
    """About 8/3 of it, which has as many weights as a plain layer of 4 times the width."""
    return round(width * 8 / 3 / 32) * 32


def _rotation(places: Tensor) -> Rotation:
    exponents = torch.arange(0, HEAD_SIZE, 2, device=places.device) / HEAD_SIZE
    angles = places[:, None] * _ROTARY_BASE**-exponents
    return angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = rotation
    return (x * cos + x.roll(HEAD_SIZE // 2, dims=-1) * sin).to(x.dtype)
