"""Factorization machines. `FMClassifier` and `FMRegressor` are scikit-learn estimators."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from looseknit.fm.estimators import FMClassifier, FMRegressor

__all__ = ["FMClassifier", "FMRegressor"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # the command needs no scikit-learn, which takes a second to import
        return getattr(import_module("looseknit.fm.estimators"), name)
    raise AttributeError(f"module 'looseknit.fm' has no attribute {name!r}")
