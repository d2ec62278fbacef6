"""The language task's options, and what a run remembers of its model. Imports no torch."""

from typing import Any, Literal

from pydantic import Field

from looseknit.settings import Settings

FROM_SCRATCH = "gpt"
BYTES_ALONE = 257
HEAD_SIZE = 32
LONGEST_CONTEXT = 1 << 20


class LmSettings(Settings):
    model: str | None = None
    """A Hugging Face name or folder, or gpt for a small one from scratch. Default: gpt."""
    context: int | None = Field(None, ge=2, le=LONGEST_CONTEXT)
    """The tokens in a window, which is one example.
    Default: up to 256 for a pretrained model; else 128."""
    lora: int | None = Field(None, ge=1, le=4096)
    """Freeze a pretrained model, and train adapters of this rank on its linear layers."""
    activation_checkpointing: bool | None = None
    """Compute each layer again in the backward pass, to save memory."""
    text: list[str] | None = None
    """The fields to read, which are joined. Default: prompt and completion, or else text."""
    layers: int | None = Field(None, ge=1, le=256)
    """For gpt: the number of layers. Default: 3."""
    width: int | None = Field(None, ge=HEAD_SIZE, le=1 << 14, multiple_of=HEAD_SIZE)
    """For gpt: the width of a layer, a multiple of 32. Default: 128."""
    vocab: str | None = None
    """For gpt: the tokenizer.json of an earlier run, in place of learning a vocabulary."""
    vocab_size: int | None = Field(None, ge=BYTES_ALONE, le=1 << 20)
    """For gpt: the most tokens to learn. 257 is bytes alone. Default: 4096."""


class Sampling(Settings):
    max_tokens: int = Field(100, ge=1)
    """The most to write. The model may end its text sooner."""
    temperature: float = Field(0.8, ge=0, allow_inf_nan=False)
    """Lower is more predictable. 0 always takes the likeliest token."""
    top_k: int | None = Field(None, ge=1)
    """Draw from only so many of the likeliest tokens."""
    top_p: float = Field(0.95, gt=0, le=1)
    """Draw from the fewest tokens that have this probability together."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The same seed gives the same text."""


class GptShape(Settings):
    vocab_size: int = Field(ge=1, le=1 << 20)
    layers: int = Field(3, ge=1, le=256)
    width: int = Field(128, ge=HEAD_SIZE, le=1 << 14, multiple_of=HEAD_SIZE)


class PretrainedShape(Settings):
    config: dict[str, Any]
    """Transformers' own."""
    lora: int | None = Field(ge=1, le=4096)


class LmSpec(Settings):
    name: Literal["lm"] = "lm"
    shape: GptShape | PretrainedShape
    context: int = Field(ge=2, le=LONGEST_CONTEXT)
    activation_checkpointing: bool
    text: list[str] | None
    tokenizer: dict[str, str]
    """Its special tokens and chat template, as Transformers names them."""
    tokenizer_checksum: int
    """So that workers whose vocabularies differ are told."""
