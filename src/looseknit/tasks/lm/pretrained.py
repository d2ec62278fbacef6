"""Transformers' causal models, whole or with LoRA adapters."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor

from looseknit.errors import UsageError
from looseknit.tasks import hugging_face
from looseknit.tasks.lm.model import LanguageModel
from looseknit.tasks.lm.settings import FROM_SCRATCH, LONGEST_CONTEXT, PretrainedShape

_EXAMPLE = "distilbert/distilgpt2"
_OF_THE_TOKENIZER = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
_CACHES = ("cache", "past_key_values")  # Transformers renamed it


class Pretrained(LanguageModel):
    def __init__(self, transformer: Any, lora: int | None, activation_checkpointing: bool) -> None:
        super().__init__()
        self.longest, kind = longest_context(transformer.config), transformer.config.model_type
        self._has_adapters = bool(lora)
        is_causal, self._keeps_segments_apart = _probe(transformer.eval())
        if not is_causal:
            raise UsageError(
                f"A {kind} model sees the tokens that it is to predict. Give --model a causal one, "
                f"such as {_EXAMPLE}."
            )
        if activation_checkpointing:
            if not transformer.supports_gradient_checkpointing:
                raise UsageError(f"A {kind} model cannot do --activation-checkpointing.")
            renamed = getattr(transformer, "activation_checkpointing_enable", None)
            (renamed or transformer.gradient_checkpointing_enable)({"use_reentrant": False})
        with hugging_face.loading(kind, FROM_SCRATCH):
            self.transformer = (
                hugging_face.with_adapters(transformer, lora) if lora else transformer
            )

    def forward(self, windows: Tensor) -> Tensor:
        ids, positions = windows.unbind(-1)
        if self._keeps_segments_apart:
            return self.transformer(input_ids=ids, position_ids=positions, use_cache=False).logits
        starts = (positions.flatten() == 0).nonzero().flatten().tolist()
        segments = ids.flatten().tensor_split(starts[1:])
        logits = [self.transformer(input_ids=one[None], use_cache=False).logits for one in segments]
        return torch.cat(logits, dim=1).view(*ids.shape, -1)

    def read_on(self, ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        new = ids[-1:] if cache else ids
        output = self.transformer(input_ids=new[None], use_cache=True, **cache or {})
        return output.logits[0, -1], {name: x for name, x in output.items() if name in _CACHES}

    def as_transformers(self) -> Any:
        return self.transformer.merge_and_unload() if self._has_adapters else self.transformer


def fetch(name: str) -> tuple[dict[str, Any], str, dict[str, str]]:
    """A model's config, its tokenizer.json, and what else its tokenizer knows."""
    config, tokenizer = hugging_face.fetch(name, FROM_SCRATCH)
    if type(hugging_face.config_of(config)) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(
            f"--model {name} is not a causal language model. Give one, such as {_EXAMPLE}."
        )
    rows = getattr(hugging_face.config_of(config).get_text_config(), "vocab_size", math.inf)
    if tokenizer.vocab_size > rows:
        raise UsageError(f"--model {name} has more tokens than embeddings. Give it its tokenizer.")
    known = {key: getattr(tokenizer, key) for key in _OF_THE_TOKENIZER}
    known = {key: value for key, value in known.items() if isinstance(value, str)}
    return config, tokenizer.backend_tokenizer.to_str(), known


def build(shape: PretrainedShape) -> Any:
    with hugging_face.loading(str(shape.config.get("model_type")), FROM_SCRATCH):
        return transformers.AutoModelForCausalLM.from_config(
            hugging_face.config_of(shape.config), trust_remote_code=False, dtype=torch.float32
        )


def load(name: str, shape: PretrainedShape) -> Any:
    with hugging_face.loading(name, FROM_SCRATCH):
        transformer, found = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=hugging_face.config_of(shape.config),
            dtype=torch.float32,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    if missing := sorted(found["missing_keys"]):
        raise UsageError(
            f"--model {name} has no weights for {missing[0]}. Give a whole causal language model."
        )
    return transformer


def longest_context(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", 0) or LONGEST_CONTEXT


@torch.no_grad()
def _probe(transformer: Any) -> tuple[bool, bool]:
    """Whether it is causal, and whether positions that start again hide what came before.

    Most architectures pack sequences so. Others ignore the positions, and say nothing.
    """

    def logits(ids: list[int], **more: Tensor) -> Tensor:
        return transformer(input_ids=torch.tensor([ids]), use_cache=False, **more).logits[0]

    def are_equal(a: Tensor, b: Tensor) -> bool:
        return bool((a - b).norm() <= 1e-5 * b.norm())

    whole = logits([4, 5, 6, 7])
    is_causal = are_equal(whole[:2], logits([4, 5, 8, 9])[:2])
    try:
        packed = logits([4, 5, 6, 7], position_ids=torch.tensor([[0, 1, 0, 1]]))
    except (TypeError, ValueError):
        return is_causal, False
    alone = logits([6, 7])
    # First weights may pass nothing from token to token, and then the probe shows nothing.
    return is_causal, are_equal(packed[2:], alone) and not are_equal(whole[2:], alone)
