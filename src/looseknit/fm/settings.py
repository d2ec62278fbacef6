"""The options of `train fm`, from the command line and from config files. Imports no Numba."""

import os
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    TypeAdapter,
    field_validator,
)

from looseknit.errors import UsageError, option
from looseknit.settings import Settings

Format = Literal[
    "libsvm", "libffm", "criteo", "criteo_test", "adfea", "rec", "csv", "tsv", "parquet"
]
Solver = Literal["sgd", "lbfgs", "bcd"]
Loss = Literal["logistic", "squared"]


def _fits_float32(number: float) -> float:
    if number and not 1e-30 <= number <= 1e30:
        raise ValueError("Give a number from 1e-30 to 1e30")
    return number


Rate = Annotated[float, Field(gt=0, allow_inf_nan=False), AfterValidator(_fits_float32)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), AfterValidator(_fits_float32)]

_LEAST_MEMORY = 100_000
_SOLVERS_OF = {
    "batch_size": ("sgd",),
    "v_lr": ("sgd",),
    "keep_negatives": ("sgd",),
    "shuffle": ("sgd", "bcd"),
    "lr": ("sgd", "bcd"),
    "l1": ("sgd", "bcd"),
    "min_count": ("lbfgs", "bcd"),
}
_OF_FACTORS = ("v_lr", "v_l2", "v_init", "v_threshold")


class InputSettings(Settings):
    """For every command that reads rows."""

    format: Format | None = None
    """The kind of the files. Default: by each file's name and first lines."""
    max_bad_rows: int = Field(0, ge=0)
    """How many lines that cannot be read to pass over."""
    ffm_ids: Literal["global", "by-field"] | None = None
    """How libffm's ids are numbered. Default: by-field if fields share ids in training."""


class ColumnSettings(Settings):
    """For tables. A column is given by name, or by position from 1."""

    label: str | None = None
    """The column to predict. Default: the one named label, click, target, rating or y."""
    weight: str | None = None
    """A column of row weights."""
    categorical: list[str] | None = None
    """Columns in which each value is a feature. Default: by what they hold."""
    numeric: list[str] | None = None
    """Columns to cut into bins. Default: by what they hold."""
    multi_valued: list[str] | None = None
    """Columns with several categories in a cell. Default: by what they hold."""
    value_separator: str | None = Field(None, min_length=1)
    """Between the values of --multi-valued. Default: the first there is of | ; , and a space."""
    time: list[str] | None = None
    """Columns of times, to learn the hour and weekday of. Default: where those show an effect."""
    ignore: list[str] | None = None
    """Columns to leave out."""


class LearningSettings(Settings):
    solver: Solver = "sgd"
    """FTRL with AdaGrad, L-BFGS, or block coordinate descent on a linear model."""
    loss: Loss | None = None
    """Logistic for clicks, squared for amounts. Default: logistic if every label is 0, 1 or -1."""
    dim: int | None = Field(None, ge=0, le=4096)
    """Factors a feature; 0 gives a linear model. Default: 16."""
    epochs: int | None = Field(None, ge=1)
    """The most passes over the data. Default: 30 for sgd, 100 for the others."""
    batch_size: int | None = Field(None, ge=1, le=1 << 24)
    """For one worker. Default: it grows with the rows seen, up to a size that suits the data."""
    seed: int = Field(0, ge=0, lt=2**32)
    """For the first factors, the order of rows, and which are set aside."""
    lr: Rate | None = None
    """The learning rate of the linear weights."""
    l1: Amount | None = None
    """The penalty that sets linear weights to zero."""
    l2: Amount | None = None
    """The penalty on their squares."""
    v_lr: Rate | None = None
    """The learning rate of the factors."""
    v_l2: Amount | None = None
    """The penalty on their squares."""
    v_init: Rate | None = None
    """New factors are uniform in plus or minus this."""
    v_threshold: int | None = Field(None, ge=0, lt=2**32)
    """Only a feature that is seen more often than this gets factors."""
    min_count: int | None = Field(None, ge=1, lt=2**32)
    """For lbfgs and bcd: leave out features that are seen less often."""
    keep_negatives: float | None = Field(None, gt=0, le=1)
    """Train each epoch on this share of the negative rows. Predictions stay calibrated."""
    intercept: bool | None = None
    """Whether the model has a constant term. Default: it has."""
    shuffle: bool | None = None
    """Whether each epoch takes the rows in a new order. Default: it does."""
    val_share: float | None = Field(None, ge=0, le=0.5)
    """With no --val, the share of rows to set aside. Default: 0.1, up to 256 MB of the files."""
    early_stopping: int | None = Field(None, ge=0)
    """Stop after so many epochs with no better validation loss. 0 runs all, and keeps the last."""

    @property
    def allows_centring(self) -> bool:
        """The intercept takes up the features' means."""
        return self.intercept is not False

    def check(self, spell: Callable[[str], str] = option) -> None:
        """For what no single option shows. `spell` gives a setting's name as the user wrote it."""
        for name, solvers in _SOLVERS_OF.items():
            if getattr(self, name) is not None and self.solver not in solvers:
                raise UsageError(f"{spell(name)} has no effect with the solver {self.solver}.")
        if self.solver == "bcd" and self.dim:
            raise UsageError(f"The solver bcd trains a linear model. Leave {spell('dim')} out.")
        for name in _OF_FACTORS:
            if getattr(self, name) is not None and (self.dim == 0 or self.solver == "bcd"):
                raise UsageError(f"{spell(name)} has no effect on a linear model.")


class ThreadSettings(Settings):
    threads: int | None = Field(None, ge=1, le=1024)
    """For each worker. Only 1 gives the same model every time. Default: its share of the cores."""

    def thread_count(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.threads or max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class ResourceSettings(ThreadSettings):
    """These may change when a run resumes."""

    memory: str = "4GB"
    """For each worker's rows, the model aside. More data than fits is kept on disk."""
    cache: str | None = None
    """A local folder for that data, which later runs reuse. Default: one that is removed after."""
    max_delay: int | None = Field(None, ge=0, le=64)
    """How many of another's batches the weights may lack. 0 is synchronous. Default: no limit."""

    @field_validator("memory")
    @classmethod
    def _is_a_size(cls, text: str) -> str:
        try:
            if _bytes_in(text) >= _LEAST_MEMORY:
                return text
        except ValueError:
            pass
        raise ValueError("Give a size of 100KB or more with its unit, such as 500MB")

    def budget(self) -> int:
        return _bytes_in(self.memory)


def _bytes_in(text: str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(text))
