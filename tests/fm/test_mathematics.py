import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from support.sparse import as_rows, clicks, margins, sigmoid

from looseknit.fm import FMClassifier, FMRegressor
from looseknit.fm.engine import Engine
from looseknit.fm.index import UNKNOWN, Index
from looseknit.fm.kernels.gradients import BatchWeights, Objective
from looseknit.fm.model import Model
from looseknit.fm.scores import Scores
from looseknit.fm.team import Team

EXACT = dict(val_share=0, shuffle=False)


@pytest.mark.parametrize("logistic", [True, False])
@pytest.mark.parametrize("dim", [0, 1, 5, 16, 17, 40])
def test_margins_and_gradients_match_autograd(dim, logistic):
    random = np.random.default_rng(dim)
    X = random.normal(size=(50, 30)) * (random.random((50, 30)) < 0.3)
    y, weights = random.integers(2, size=50), random.random(50)
    w, V = random.normal(0, 0.3, 30), random.normal(0, 0.2, (30, dim))
    factored = np.flatnonzero(random.random(30) < 0.7 * (dim > 0))
    V[np.setdiff1d(np.arange(30), factored)] = 0
    engine, ids = Engine(model := Model(dim), threads=1), np.arange(30, dtype=np.uint64)
    piece = dict(intercept=[0.3], ids=ids, w=w, V_ids=ids[factored], V=V[factored])
    model.parameters = model.restored(iter([piece]))
    rows = engine.with_keys(as_rows(X, y, weights))
    shapes = (1, 31, 0, (1 + len(factored), model.width))
    ours = BatchWeights(*(np.zeros(shape, np.float32) for shape in shapes))
    loss = engine.add_gradient(rows, Objective(logistic), ours)

    leaves = [torch.tensor(a, requires_grad=True) for a in (np.float64(0.3), w, V)]
    f, target = margins(torch.tensor(X), *leaves), torch.tensor(y, dtype=torch.float64)
    losses = torch.nn.functional.softplus(f) - target * f if logistic else (f - target) ** 2 / 2
    (expected := losses @ torch.tensor(weights)).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(engine.margins(rows), f.detach(), atol=1e-5)
    gradients = leaves[0].grad, leaves[1].grad, leaves[2].grad[factored]
    for a, b in zip((ours.intercept[0], ours.w[1:], ours.V[1:, :dim]), gradients, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_sgd_is_ftrl_on_w_and_adagrad_on_the_factors_of_frequent_features():
    X, y = clicks(200, values=20)
    lr, l1, l2, v_lr, v_l2, threshold = 0.3, 0.6, 0.1, 0.05, 0.02, 9
    options = dict(dim=3, intercept=False, v_init=0.2, **EXACT)
    first = FMClassifier(epochs=1, l1=0, v_lr=1e-30, v_threshold=0, **options).fit(X, y).factors_
    rates = dict(lr=lr, l1=l1, l2=l2, v_lr=v_lr, v_l2=v_l2, v_threshold=threshold)
    model = FMClassifier(epochs=3, batch_size=25, **rates, **options).fit(X, y)

    (w, z, n), (V, a), has = np.zeros((3, 100)), np.zeros((2, 100, 3)), np.zeros(100, bool)
    for start in [*range(0, 200, 25)] * 3:
        x, touched = X[start : start + 25], X[start : start + 25].any(0)
        p = sigmoid(margins(x, 0, w, V)) - y[start : start + 25]
        g_V = x.T @ (p[:, None] * (x @ V)) - (p @ x**2)[:, None] * V + v_l2 * V
        g = (p @ x + l2 * w) * touched
        z, n = z - g + (np.hypot(n, g) - n) * w / lr, np.hypot(n, g)
        w = np.sign(z) * np.maximum(abs(z) - l1, 0) * lr / (1 + n)
        moved = touched & has
        a[moved] = np.hypot(a, g_V)[moved]
        V[moved] -= (v_lr * g_V / (a + 1))[moved]
        due = (X.sum(0) > threshold) & (w != 0) & ~has
        V[due], has = first[due], has | due
    assert 0 < has.sum() < np.count_nonzero(w) < 100
    np.testing.assert_allclose(model.coef_, w, atol=1e-5)
    np.testing.assert_allclose(model.factors_, V, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dict(solver="lbfgs", dim=0, l2=2), dict(C=0.5)),
        (dict(solver="bcd", l1=2, epochs=400), dict(C=0.5, l1_ratio=1, solver="saga")),
    ],
)
def test_the_batch_solvers_reach_the_optimum_of_logistic_regression(ours, theirs):
    X, y = clicks(500)
    weights = np.random.default_rng(0).uniform(0.5, 2, 500)
    model = FMClassifier(val_share=0, **ours).fit(X, y, weights)
    peer = LogisticRegression(tol=1e-8, max_iter=5000, random_state=0, **theirs).fit(X, y, weights)
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=6e-3)


def test_squared_loss_reaches_the_optimum_of_ridge_regression_in_any_units():
    X, _ = clicks(500)
    y = 5000 + 300 * X @ np.random.default_rng(0).normal(size=X.shape[1])
    model = FMRegressor(solver="lbfgs", dim=0, l2=3, val_share=0).fit(X, y)
    np.testing.assert_allclose(model.predict(X), Ridge(alpha=3).fit(X, y).predict(X), atol=1)


@pytest.mark.parametrize("solver", ["sgd", "lbfgs"])
def test_factors_learn_what_a_linear_model_cannot(solver):
    (X, y), test = clicks(20_000), clicks(5000, seed=1)
    penalty = dict(v_l2=3) if solver == "lbfgs" else {}
    models = FMClassifier(0, solver=solver), FMClassifier(4, solver=solver, **penalty)
    linear, full = (roc_auc_score(test[1], m.fit(X, y).decision_function(test[0])) for m in models)
    assert full > linear + 0.03


def test_predictions_stay_calibrated_when_negatives_are_dropped():
    X, y = clicks(20_000)
    model = FMClassifier(keep_negatives=0.2).fit(X, y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), abs=0.02)
    assert model.history_[0]["objective"] < 0.6 * FMClassifier().fit(X, y).history_[0]["objective"]


def test_a_weight_of_two_is_the_row_twice():
    X, y = clicks(100)
    options = dict(batch_size=1000, epochs=5, v_threshold=0, **EXACT)
    weighted = FMClassifier(**options).fit(X, y, np.repeat([2, 1], 50))
    repeated = FMClassifier(**options).fit(np.vstack([X[:50], X]), np.append(y[:50], y))
    np.testing.assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=1e-5)


def auc(scores, labels, weights):
    summed = Scores(Objective(logistic=True))
    for part in (slice(70), slice(70, None)):
        summed.add(as_rows(np.ones((200, 1))[part], labels[part], weights[part]), scores[part])
    return summed.over(Team()).get("auc")


@pytest.mark.parametrize("seed", range(20))
def test_auc_is_exact_with_ties_and_weights(seed):
    random = np.random.default_rng(seed)
    scores, weights = random.integers(1 + seed, size=200).astype(np.float32), random.random(200)
    positive = random.random(200) < 0.3
    expected = roc_auc_score(positive, scores, sample_weight=weights)
    assert auc(scores, positive, weights) == pytest.approx(expected, abs=1e-7)
    assert auc(scores, positive, []) == pytest.approx(roc_auc_score(positive, scores), abs=1e-12)
    assert auc(scores, np.ones(200, bool), weights) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_index_numbers_ids_as_a_dict_would(seed):
    random, index, expected = np.random.default_rng(seed), Index(), {}
    pool = np.append(
        random.integers(2**63, size=3000, dtype=np.uint64) << seed, np.uint64([0, 2**64 - 1])
    )
    for size in (0, 1, 10, 100_000):
        ids = random.choice(pool[100:], size)
        assert index.add(ids).tolist() == [expected.setdefault(i, len(expected) + 1) for i in ids]
    assert index.find(pool).tolist() == [expected.get(i, UNKNOWN) for i in pool]
