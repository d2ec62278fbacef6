"""Transformers' classifiers. No code is ever taken from a hub, a folder or a server."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

from looseknit.errors import UsageError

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

_NAMES_CODE = ("auto_map", "quantization", "implementation", "custom", "kernel", "_path")
_OF_THE_SOURCE = ("architectures", "id2label", "label2id", "dtype", "transformers_version")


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
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        loaded = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    if tokenizer.get_vocab_size() <= len(loaded.all_special_tokens):
        raise UsageError(f"--model {name} has no tokenizer. Put its files in that folder.")
    architecture = {k: v for k, v in config.to_dict().items() if k not in _OF_THE_SOURCE}
    if architecture.get("pad_token_id") is None:  # GPT's classifier finds a text's end by it
        architecture["pad_token_id"] = loaded.pad_token_id or loaded.eos_token_id
    return _without_code(architecture), tokenizer


def build(architecture: dict[str, Any], classes: int) -> Classifier:
    with _loading(str(architecture.get("model_type"))):
        kind = transformers.AutoModelForSequenceClassification
        config = _config(architecture, classes)
        return Classifier(kind.from_config(config, trust_remote_code=False, dtype=torch.float32))


def load_pretrained(name: str, architecture: dict[str, Any], classes: int) -> Classifier:
    with _loading(name):
        transformer = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            config=_config(architecture, classes),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # a head for other classes
            trust_remote_code=False,
            use_safetensors=True,
        )
    return Classifier(transformer)


def _config(architecture: dict[str, Any], classes: int) -> Any:
    return transformers.AutoConfig.for_model(**_without_code(architecture), num_labels=classes)


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    suspect = {key for key in value if any(word in str(key) for word in _NAMES_CODE)}
    suspect -= {key for key in suspect if type(value[key]) is int}  # such as conv_kernel_size
    kept = (key for key in value if key not in suspect and not str(key).startswith("_"))
    return {key: _without_code(value[key]) for key in kept}


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()  # a new head is expected
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        reason = str(error).strip().split("\n")[0][:300]
        raise UsageError(
            f"The model {name} cannot be loaded: {reason} Give --model a Hugging Face name or "
            "folder with safetensors weights, or albert to start from scratch."
        ) from None
