"""Factorization machines as scikit-learn estimators."""

import copy
import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from joblib import effective_n_jobs
from pydantic import ValidationError
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import (
    _check_sample_weight,
    _check_y,
    check_is_fitted,
    validate_data,
)

from looseknit.errors import UsageError, quoted
from looseknit.files.columns import plain
from looseknit.fm.fit import Figures
from looseknit.fm.fitted import Fitted, cross_validated_loss
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.memory_table import MemoryTable, needs_encoding
from looseknit.fm.model_file import Folded
from looseknit.fm.reading.schema import Columns, Schema
from looseknit.fm.recipe import dim_of
from looseknit.fm.rows import ALL_ONES, Rows, unless_ones
from looseknit.fm.scores import probabilities
from looseknit.fm.settings import LearningSettings, Loss, Solver
from looseknit.runs.folder import RunFolder
from looseknit.settings import complaint

_NOT_OF_LEARNING = {"encode", "categorical", "numeric", "random_state", "n_jobs"}
_MOST_ROWS_TO_COMPARE = 20_000
"""More fill so many bins that amounts lose little by being encoded."""


class _FactorizationMachine(BaseEstimator):  # type: ignore[misc]
    _loss: ClassVar[Loss]

    def __init__(
        self,
        dim: int | None = None,
        *,
        solver: Solver = "sgd",
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        l1: float | None = None,
        l2: float | None = None,
        v_lr: float | None = None,
        v_l2: float | None = None,
        v_init: float | None = None,
        v_threshold: int | None = None,
        min_count: int | None = None,
        keep_negatives: float | None = None,
        intercept: bool | None = None,
        shuffle: bool | None = None,
        val_share: float | None = None,
        early_stopping: int | None = None,
        encode: bool | None = None,
        categorical: Sequence[str | int] | None = None,
        numeric: Sequence[str | int] | None = None,
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.dim, self.solver, self.epochs, self.batch_size = dim, solver, epochs, batch_size
        self.lr, self.l1, self.l2 = lr, l1, l2
        self.v_lr, self.v_l2, self.v_init, self.v_threshold = v_lr, v_l2, v_init, v_threshold
        self.min_count, self.keep_negatives = min_count, keep_negatives
        self.intercept, self.shuffle = intercept, shuffle
        self.val_share, self.early_stopping = val_share, early_stopping
        self.encode, self.categorical, self.numeric = encode, categorical, numeric
        self.random_state, self.n_jobs = random_state, n_jobs

    @property
    def intercept_(self) -> float:
        return self._folded().intercept

    @property
    def coef_(self) -> Array:
        """w, as a dense array that is made when asked for."""
        folded, dense = self._by_column(), np.zeros(self.n_features_in_, np.float32)
        dense[folded.ids(folded.linear)] = folded.w(folded.linear)
        return dense

    @property
    def factors_(self) -> Array:
        """V, with a row for each column of X. It is made when asked for."""
        folded = self._by_column()
        dense = np.zeros((self.n_features_in_, self._fitted.model.dim), np.float32)
        dense[folded.ids(folded.factored)] = folded.V(folded.factored)
        return dense

    def save(
        self, path: str | os.PathLike[str], *, label: str | None = None, overwrite: bool = False
    ) -> None:
        """Write a run folder, which `looseknit.load` and the commands take like any other.

        `label` is what files call the labels' column. Default: the name of y, or else "label".
        """
        check_is_fitted(self)
        columns = self._columns if label is None else _with_label(self._columns, plain(label))
        schema = Schema(format="parquet" if columns else "libsvm", columns=columns)
        folder = RunFolder.at(path)
        if not overwrite and (folder.model.exists() or folder.saved()):
            raise UsageError(f"{path} already holds a run. Name another, or give overwrite=True.")
        self._fitted.save(folder, schema, overwrite)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fitted")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(copy.deepcopy(state))  # joblib may have mapped the arrays read-only

    def _train(self, X: Any, y: Any, labels: Array, sample_weight: Any, partial: bool) -> Self:
        before = self._fitted if partial and self.__sklearn_is_fitted__() else None
        if not before:  # if this fails, the old model must not pass for one of the new classes
            self.__dict__.pop("_fitted", None)
        settings = self._settings()
        if before and dim_of(settings) != before.model.dim:
            raise UsageError("dim has changed since the model was fitted. Call fit to start anew.")
        weights = _check_sample_weight(
            sample_weight, labels, dtype=np.float64, ensure_non_negative=True
        )
        if not weights.any():
            raise UsageError("Every sample weight is zero.")
        rows = (
            self._more_rows(X)
            if before
            else self._first_rows(X, y, labels, weights, settings, partial)
        )
        rows = _labelled(rows, labels)
        self.__dict__.pop("_fitted", None)  # if training diverges, there must be none
        threads = effective_n_jobs(self.n_jobs)
        self._fitted = Fitted.train(rows, weights, settings, threads, partial, before)
        history, self.history_ = self._fitted.history, self._fitted.epochs
        self.n_iter_ = history.earlier + history.epoch
        return self

    def _first_rows(
        self,
        X: Any,
        y: Any,
        labels: Array,
        weights: Array,
        settings: LearningSettings,
        partial: bool,
    ) -> Rows:
        """These decide, for good, whether X is a table or a matrix."""
        categorical, numeric = (
            [] if given is None else [given] if isinstance(given, str) else list(given)
            for given in (self.categorical, self.numeric)
        )
        if self.encode is False and (categorical or numeric):
            raise UsageError("categorical and numeric have no effect with encode=False.")
        encode = True if categorical or numeric else self.encode
        if encode is None:
            encode = needs_encoding(X)
        if encode is None:  # the first rows of a stream do not show what its ids will teach
            is_small = not partial and len(labels) <= _MOST_ROWS_TO_COMPARE
            encode = not is_small or _is_better_encoded(X, labels, weights, settings)
        self._columns = None
        if encode:
            table, name = MemoryTable(X), getattr(y, "name", None)
            columns = table.choose_columns(labels, name, categorical, numeric, partial)
            validate_data(self, X, skip_check_array=True)
            rows, self._columns = table.training_rows(columns)
            return rows
        matrix = validate_data(self, X, accept_sparse="csr", dtype=np.float32)
        self._widths = {self.n_features_in_}
        return _as_rows(matrix)

    def _more_rows(self, X: Any) -> Rows:
        if self._columns:
            table = MemoryTable(X)
            for name in table.first_row if table.has_names and self._columns.header else ():
                if plain(name) not in self._columns.names:
                    raise UsageError(
                        f"X has a column {quoted(name)} that the first call lacked. "
                        "Leave it out, or call fit to start anew."
                    )
            rows, self._columns = table.training_rows(self._columns)
            return rows
        matrix = _checked(X)
        if matrix.shape[1] <= self.n_features_in_:
            return self._rows(X)
        known = list(getattr(self, "feature_names_in_", ()))
        names = list(getattr(X, "column_names", getattr(X, "columns", known)))
        if names[: len(known)] != known:
            raise UsageError("New columns must come after those that the estimator knows.")
        validate_data(self, X, skip_check_array=True)
        self._widths.add(self.n_features_in_)
        return _as_rows(matrix)

    def _rows(self, X: Any) -> Rows:
        if self._columns:
            return MemoryTable(X).rows(self._columns)
        if getattr(X, "shape", ())[1:2] in [(n,) for n in self._widths - {self.n_features_in_}]:
            return _as_rows(_checked(X))
        return _as_rows(validate_data(self, X, accept_sparse="csr", dtype=np.float32, reset=False))

    def _targets(self, y: Any, numeric: bool) -> Array:
        if y is None:
            raise UsageError("The estimator requires y to be passed, but the target y is None.")
        return _check_y(y, y_numeric=numeric, estimator=self)

    def _settings(self) -> LearningSettings:
        given = {k: v for k, v in self.get_params().items() if k not in _NOT_OF_LEARNING}
        if not isinstance(seed := self.random_state, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        try:
            settings = LearningSettings(loss=self._loss, seed=int(seed), **given)
        except ValidationError as error:
            raise UsageError(complaint(error)) from None
        settings.check(spell=str)
        return settings

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._fitted.outputs(self._rows(X), effective_n_jobs(self.n_jobs))

    def _folded(self) -> Folded:
        check_is_fitted(self)
        return Folded(self._fitted.model, self._fitted.lineage.objective)

    def _by_column(self) -> Folded:
        folded = self._folded()
        if self._columns:
            raise AttributeError(
                "X was encoded as a table, so weights belong to its values, not to its columns. "
                "To see them, save the estimator and use `looseknit export`; or give encode=False."
            )
        return folded

    _fitted: Fitted
    _columns: Columns | None
    """If X is a table."""
    _widths: set[int]
    """If X is a matrix: every width that it has been trained at."""
    history_: list[Figures]
    n_iter_: int


def _streams(estimator: _FactorizationMachine) -> bool:
    if estimator.solver != "sgd":
        raise AttributeError('partial_fit needs solver="sgd".')
    return True


class FMClassifier(ClassifierMixin, _FactorizationMachine):  # type: ignore[misc]
    """A factorization machine for two classes, on a data frame, an array or a sparse matrix.

    The parameters are the options of `looseknit train fm`, and None is an option's default.
    `random_state` is `--seed`, and `n_jobs` is `--threads`. X is encoded as that command encodes
    a table if it holds text, categories or numbers that act as ids; `encode` overrules that.

        FMClassifier(dim=8).fit(X, y).predict_proba(X)[:, 1]
    """

    _loss = "logistic"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model, and keep the epoch that does best on the rows that it sets aside."""
        check_classification_targets(targets := self._targets(y, numeric=False))
        self.classes_ = _two_classes(targets)
        labels = (targets == self.classes_[1]).astype(np.float32)
        return self._train(X, y, labels, sample_weight, partial=False)

    @available_if(_streams)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over these rows. The first call needs `classes`, unless `y` has both."""
        check_classification_targets(targets := self._targets(y, numeric=False))
        if not self.__sklearn_is_fitted__():
            self.classes_ = _two_classes(targets if classes is None else classes)
        known = self.classes_
        if not all(
            np.isin(given, known).all() for given in (targets, classes) if given is not None
        ):
            raise UsageError(f"The classes are {known.tolist()}, and there are others here.")
        labels = (targets == known[1]).astype(np.float32)
        return self._train(X, y, labels, sample_weight, partial=True)

    def save(
        self, path: str | os.PathLike[str], *, label: str | None = None, overwrite: bool = False
    ) -> None:
        """Write a run folder, which predicts the chance of the second class."""
        check_is_fitted(self)
        first, second = self.classes_.tolist()
        if self.classes_.dtype.kind in "iuf" and not first <= 0 < second:
            raise UsageError(
                f"A run takes labels over 0 as positive, so it would not tell {first} from "
                f"{second}. Fit on y == {second}."
            )
        super().save(path, label=label, overwrite=overwrite)

    def decision_function(self, X: Any) -> Array:
        """The log odds of the second class."""
        return self._outputs(X)

    def predict_proba(self, X: Any) -> Array:
        """For each row, the chance of each of `classes_`."""
        return probabilities(np.outer(self._outputs(X), [-1, 1]))

    def predict(self, X: Any) -> Array:
        """The likelier class of each row."""
        second = self._outputs(X) > 0
        return self.classes_[second.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags


class FMRegressor(RegressorMixin, _FactorizationMachine):  # type: ignore[misc]
    """A factorization machine with squared loss. Its parameters are those of `FMClassifier`."""

    _loss = "squared"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model, and keep the epoch that does best on the rows that it sets aside."""
        labels = self._targets(y, numeric=True).astype(np.float32)
        return self._train(X, y, labels, sample_weight, partial=False)

    @available_if(_streams)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One pass over these rows."""
        labels = self._targets(y, numeric=True).astype(np.float32)
        return self._train(X, y, labels, sample_weight, partial=True)

    def predict(self, X: Any) -> Array:
        """A number for each row, in the units of y."""
        return self._outputs(X)


def _with_label(columns: Columns | None, label: str) -> Columns:
    if not columns or not columns.header:
        raise UsageError("label has no effect unless X was a table whose columns have names.")
    names = [name for name in columns.names if name != columns.label]
    if label in ("", *names):
        raise UsageError(f"label is {quoted(label)}. Give a name that no column of X has.")
    return columns.model_copy(update={"names": [*names, label], "label": label})


def _two_classes(y: Any) -> Array:
    classes = np.unique(y)
    if len(classes) > 2:
        raise UsageError(
            f"Only binary classification is supported. The type of the target is "
            f"{type_of_target(y)}. Wrap the estimator in OneVsRestClassifier."
        )
    if len(classes) < 2:
        raise UsageError("The data has one class, and a classifier needs two.")
    return classes


def _is_better_encoded(X: Any, labels: Array, weights: Array, settings: LearningSettings) -> bool:
    """Ids and amounts can look alike. Only the labels tell them apart."""
    plain_rows, table = _labelled(_as_rows(_checked(X)), labels), MemoryTable(X)
    try:
        columns = table.choose_columns(labels, None, [], [], begins_a_stream=False)
    except UsageError:  # such as that no column would be learnt from
        return False
    encoded_rows = _labelled(table.training_rows(columns)[0], labels)
    encoded = cross_validated_loss(encoded_rows, weights, settings)
    return encoded < cross_validated_loss(plain_rows, weights, settings)


def _labelled(rows: Rows, labels: Array) -> Rows:
    if rows.size != len(labels):
        raise UsageError(f"X has {rows.size:,} rows, and y has {len(labels):,}.")
    return rows._replace(labels=labels)


def _checked(X: Any) -> Any:
    return check_array(X, accept_sparse="csr", dtype=np.float32, input_name="X")


def _as_rows(X: Any) -> Rows:
    matrix = scipy.sparse.csr_array(X, copy=True)
    matrix.check_format()  # the kernels trust the offsets
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    starts, ids = matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint64)
    return Rows(np.zeros(X.shape[0], np.float32), ALL_ONES, starts, ids, unless_ones(matrix.data))
