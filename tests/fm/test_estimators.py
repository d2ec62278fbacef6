import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.sparse import clicks, dense_model, margins, train, write_libsvm

from looseknit.fm import FMClassifier, FMRegressor

_ORDER = "A repeated row changes the batches, the counts and the rows that are set aside."


@parametrize_with_checks(
    [FMClassifier(), FMRegressor()],
    expected_failed_checks=lambda estimator: {
        "check_sample_weight_equivalence_on_dense_data": _ORDER,
        "check_sample_weight_equivalence_on_sparse_data": _ORDER,
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_it_is_the_model_that_the_command_trains(tmp_path):
    X, y = clicks()
    model = FMClassifier(dim=4).fit(scipy.sparse.csc_matrix(X), np.array(["no", "yes"])[y])
    run = train(tmp_path / "run", write_libsvm(tmp_path / "a.svm", X, y), "--dim=4")
    ours = model.intercept_, model.coef_, model.factors_
    for a, b in zip(ours, dense_model(run, X.shape[1]), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)
    np.testing.assert_allclose(model.decision_function(X), margins(X, *ours), atol=1e-5)
    assert set(model.predict(X)) == {"no", "yes"}


def test_passes_of_partial_fit_are_epochs():
    X, y = clicks()
    model = FMClassifier()
    for _ in range(3):
        model = pickle.loads(pickle.dumps(model.partial_fit(X, y)))  # as joblib would
    whole = FMClassifier(epochs=3, val_share=0).fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X), whole.predict_proba(X))


def test_partial_fit_learns_from_a_stream_of_small_parts():
    (X, y), model = clicks(6000), FMClassifier()
    for part in np.split(np.arange(5000), 250):
        model.partial_fit(X[part], y[part], classes=[0, 1])
    assert model.score(X[5000:], y[5000:]) > max(y.mean(), 1 - y.mean()) + 0.05


def test_memory_follows_the_columns_in_use():
    X = scipy.sparse.csr_array(([1.0, 1.0], [5, 2**40], [0, 1, 2]), shape=(2, 2**41))
    assert FMRegressor(epochs=200, l1=0).fit(X, [1, 3]).predict(X) == pytest.approx([1, 3], abs=0.4)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(lr=-1), "lr is -1"),
        (dict(solver="bcd", dim=4), "linear model"),
        (dict(solver="lbfgs", batch_size=4), "batch_size has no effect"),
        (dict(lr=1e25, v_lr=1e25), "diverged"),
    ],
)
def test_a_bad_parameter_is_named(options, words):
    with pytest.raises(ValueError, match=words):
        FMClassifier(**options).fit(*clicks(300))
