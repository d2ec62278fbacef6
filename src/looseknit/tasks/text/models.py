"""Transformers' classifiers."""

from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

from looseknit.tasks import hugging_face
from looseknit.tasks.text.settings import FROM_SCRATCH

PADDING = -1

SMALL_ALBERT = dict(
    model_type="albert",
    embedding_size=128,
    hidden_size=312,
    num_hidden_layers=4,
    num_hidden_groups=1,
    num_attention_heads=12,
    intermediate_size=1248,
    hidden_act="gelu",
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    classifier_dropout_prob=0.0,
    max_position_embeddings=512,
    type_vocab_size=2,
    initializer_range=0.02,
    layer_norm_eps=1e-12,
)


class Classifier(nn.Module):
    """Takes token ids that end in `PADDING`, and gives logits."""

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, ids: Tensor) -> Tensor:
        mask = ids != PADDING
        longest, padding = int(mask.sum(dim=1).max()), self.transformer.config.pad_token_id or 0
        ids, mask = ids.masked_fill(~mask, padding)[:, :longest], mask[:, :longest]
        return self.transformer(input_ids=ids, attention_mask=mask.long()).logits


def fetch(name: str) -> tuple[dict[str, Any], Tokenizer]:
    """A pretrained model's architecture and tokenizer."""
    architecture, loaded = hugging_face.fetch(name, FROM_SCRATCH)
    if architecture.get("pad_token_id") is None:  # GPT's classifier finds a text's end by it
        architecture["pad_token_id"] = loaded.pad_token_id or loaded.eos_token_id
    return architecture, Tokenizer.from_str(loaded.backend_tokenizer.to_str())


def build(
    architecture: dict[str, Any], classes: int, lora: int | None = None, weights: str | None = None
) -> Classifier:
    """`weights` is the name or folder of a pretrained model."""
    with hugging_face.loading(weights or str(architecture.get("model_type")), FROM_SCRATCH):
        kind = transformers.AutoModelForSequenceClassification
        transformer = hugging_face.classifier(kind, architecture, classes, weights)
        if not lora:
            return Classifier(transformer)
        parts, body = transformer.named_children(), transformer.base_model
        head = [name for name, part in parts if part is not body and [*part.parameters()]]
        return Classifier(hugging_face.with_adapters(transformer, lora, whole=head))


def most_tokens(architecture: dict[str, Any]) -> int:
    """RoBERTa and its like number their positions from after that of the padding."""
    most = architecture.get("max_position_embeddings") or architecture.get("n_positions") or 1 << 16
    with torch.device("meta"):
        parts = dict(build(architecture, 2).named_modules())
    tables = (part for name, part in parts.items() if name.endswith("position_embeddings"))
    padding = getattr(next(tables, None), "padding_idx", None)
    return most if padding is None else most - padding - 1
