"""The text task's options, and what a run remembers of its text. Imports no torch."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from looseknit.settings import Settings

Truncation = Literal["head", "ends", "cyclic"]

DEFAULT_MODEL = "google/bert_uncased_L-2_H-128_A-2"
FROM_SCRATCH = "albert"


class TextColumns(Settings):
    """For tables and JSON Lines. A column is given by name, or by position from 1."""

    label: str | None = None
    """The column of classes. Default: the one named label, class or the like."""
    text: list[str] | None = None
    """The columns to read, which are joined. Default: the one named text or the like."""
    ignore: list[str] | None = None
    """Columns to pass over."""


class TextSettings(TextColumns):
    model: str | None = None
    """A Hugging Face name or folder, or albert for a small one from scratch.
    Default: google/bert_uncased_L-2_H-128_A-2."""
    lora: int | None = Field(None, ge=1, le=4096)
    """Freeze a pretrained model, and train adapters of this rank on its linear layers."""
    labels: str | None = None
    """A file that lists the classes, one a line. Default: those in the data."""
    max_length: int | None = Field(None, ge=3, le=1 << 16)
    """Tokens a text, with the model's own at both ends. Default: whole texts, if they fit it."""
    truncation: Truncation | None = None
    """What is kept of a longer text: its head, both its ends, or in training a window that wraps
    round. Default: ends if the model is too short for the data, and else head."""
    vocab: str | None = None
    """For albert: a WordPiece vocab.txt, which may have a vocab_map_ids.txt beside it."""
    vocab_size: int | None = Field(None, ge=16, le=1 << 20)
    """For albert: the size of the vocabulary.
    Default: what --vocab needs, or 11,682 for one that is built from the data."""


class TextSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Literal["text"] = "text"
    model: str
    classes: list[str] = Field(min_length=2)
    codes: list[str]
    """What else the data may call each class. Empty if nothing."""
    columns: TextColumns
    max_length: int = Field(ge=3, le=1 << 16)
    truncation: Truncation
    server_truncation: Truncation
    maps_ids: bool
    """Whether there is a vocab_map_ids.txt."""
    architecture: dict[str, Any]
    """Transformers' config."""
    lora: int | None = Field(None, ge=1, le=4096)
