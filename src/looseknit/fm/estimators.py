"""Factorization machines as scikit-learn estimators."""

import copy
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from joblib import effective_n_jobs
from pydantic import ValidationError
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from looseknit.errors import UsageError
from looseknit.fm.data.dataset import Dataset
from looseknit.fm.data.loading import Split, fill
from looseknit.fm.engine import Engine
from looseknit.fm.fit import Fit, FitHistory
from looseknit.fm.kernels.compiling import Array
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.lineage import Lineage, pose
from looseknit.fm.model import Model
from looseknit.fm.model_file import Folded
from looseknit.fm.reading.blocks import Block
from looseknit.fm.recipe import DEFAULT_VAL_SHARE, choose_recipe, dim_of
from looseknit.fm.rows import ALL_ONES, Rows, unless_ones
from looseknit.fm.scores import outputs_of, probabilities
from looseknit.fm.settings import LearningSettings, Loss, Solver
from looseknit.settings import complaint

_BLOCK_ROWS = 1 << 16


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
        random_state: Any = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.dim, self.solver, self.epochs, self.batch_size = dim, solver, epochs, batch_size
        self.lr, self.l1, self.l2 = lr, l1, l2
        self.v_lr, self.v_l2, self.v_init, self.v_threshold = v_lr, v_l2, v_init, v_threshold
        self.min_count, self.keep_negatives = min_count, keep_negatives
        self.intercept, self.shuffle = intercept, shuffle
        self.val_share, self.early_stopping = val_share, early_stopping
        self.random_state, self.n_jobs = random_state, n_jobs

    @property
    def intercept_(self) -> float:
        return self._folded().intercept

    @property
    def coef_(self) -> Array:
        """w, as a dense array that is made when asked for."""
        folded, dense = self._folded(), np.zeros(self.n_features_in_, np.float32)
        dense[folded.ids(folded.linear)] = folded.w(folded.linear)
        return dense

    @property
    def factors_(self) -> Array:
        """V, with a row for each column of X. It is made when asked for."""
        folded = self._folded()
        dense = np.zeros((self.n_features_in_, self._model.dim), np.float32)
        dense[folded.ids(folded.factored)] = folded.V(folded.factored)
        return dense

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(copy.deepcopy(state))  # joblib may have mapped the arrays read-only

    def _checked(self, X: Any, *y: Any, reset: bool = False, **options: Any) -> Any:
        return validate_data(
            self, X, *y, accept_sparse="csr", dtype=np.float32, reset=reset, **options
        )

    def _train(self, X: Any, labels: Array, sample_weight: Any, partial: bool) -> Self:
        weights = _check_sample_weight(sample_weight, X, ensure_non_negative=True)
        settings, goes_on = self._settings(), partial and self.__sklearn_is_fitted__()
        if goes_on and dim_of(settings) != self._model.dim:
            raise UsageError("dim has changed since the model was fitted. Call fit to start anew.")
        model = self._model if goes_on else Model(dim_of(settings))
        self.__dict__.pop("_model", None)  # if training diverges, there must be none
        engine = Engine(model, effective_n_jobs(self.n_jobs))
        share = DEFAULT_VAL_SHARE if settings.val_share is None else settings.val_share
        data, rows = Dataset(engine), _as_rows(X, labels, weights)
        firsts = range(0, rows.size, _BLOCK_ROWS)
        blocks = (
            (0, Block(rows.take(np.arange(n, min(n + _BLOCK_ROWS, rows.size))), n)) for n in firsts
        )
        facts = fill(data, blocks, Split(0 if partial else share, settings.seed, 1), engine.team)
        if not facts.train.rows:
            raise UsageError("Every sample weight is zero.")
        recipe = choose_recipe(settings, facts.train, **{"epochs": 1} if partial else {})
        problem, self._lineage = pose(
            engine, data, facts, recipe, self._lineage if goes_on else None
        )
        fit = Fit(problem, facts.held.rows > 0, FitHistory(self.n_iter_ if goes_on else 0))
        self.history_ = list(fit.epochs())
        if not partial:
            fit.final_scores()
        self._model, self.n_iter_ = model, fit.history.earlier + fit.history.epoch
        return self

    def _settings(self) -> LearningSettings:
        given = self.get_params()
        seed, _ = given.pop("random_state"), given.pop("n_jobs")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        try:
            settings = LearningSettings(loss=self._loss, seed=int(seed), **given)
        except ValidationError as error:
            raise UsageError(complaint(error)) from None
        settings.check(spell=str)
        return settings

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        X, engine = self._checked(X), Engine(self._model, effective_n_jobs(self.n_jobs))
        rows = _as_rows(X, np.zeros(X.shape[0]), ALL_ONES)
        return outputs_of(engine.margins(engine.with_keys(rows)), self._objective())

    def _objective(self) -> Objective:
        return Objective(self._loss == "logistic", self._lineage.offset, self._lineage.scale)

    def _folded(self) -> Folded:
        check_is_fitted(self)
        return Folded(self._model, self._objective())

    _model: Model
    _lineage: Lineage
    n_iter_: int


def _streams(estimator: _FactorizationMachine) -> bool:
    if estimator.solver != "sgd":
        raise AttributeError('partial_fit needs solver="sgd".')
    return True


class FMClassifier(ClassifierMixin, _FactorizationMachine):  # type: ignore[misc]
    """A factorization machine for two classes, on SciPy sparse or dense input.

    The parameters are the options of `looseknit train fm`, and None is an option's default.
    `random_state` is `--seed`, and `n_jobs` is `--threads`.

    >>> FMClassifier(dim=8).fit(X, y).predict_proba(X)[:, 1]
    """

    _loss = "logistic"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y = self._checked(X, y, reset=True)
        check_classification_targets(y)
        self.classes_ = _two_classes(y)
        return self._train(X, y == self.classes_[1], sample_weight, partial=False)

    @available_if(_streams)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """One pass over these rows. The first call needs `classes`, unless `y` has both."""
        first = not self.__sklearn_is_fitted__()
        X, y = self._checked(X, y, reset=first)
        check_classification_targets(y)
        if first:
            self.classes_ = _two_classes(y if classes is None else classes)
        if not all(
            np.isin(given, self.classes_).all() for given in (y, classes) if given is not None
        ):
            raise UsageError(
                f"The classes are {self.classes_.tolist()}, and there are others here."
            )
        return self._train(X, y == self.classes_[1], sample_weight, partial=True)

    def decision_function(self, X: Any) -> Array:
        """The log odds of the second class."""
        return self._outputs(X)

    def predict_proba(self, X: Any) -> Array:
        return probabilities(np.outer(self._outputs(X), [-1, 1]))

    def predict(self, X: Any) -> Array:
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
        X, y = self._checked(X, y, reset=True, y_numeric=True)
        return self._train(X, y, sample_weight, partial=False)

    @available_if(_streams)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One pass over these rows."""
        X, y = self._checked(X, y, reset=not self.__sklearn_is_fitted__(), y_numeric=True)
        return self._train(X, y, sample_weight, partial=True)

    def predict(self, X: Any) -> Array:
        return self._outputs(X)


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


def _as_rows(X: Any, labels: Array, weights: Array) -> Rows:
    matrix = scipy.sparse.csr_array(X, copy=True)
    matrix.check_format()  # the kernels trust the offsets
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    starts, ids = matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint64)
    weights = unless_ones(np.array(weights, np.float32))
    return Rows(np.array(labels, np.float32), weights, starts, ids, unless_ones(matrix.data))
